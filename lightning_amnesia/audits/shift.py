"""Whether unseen samples can fairly be compared with the forget set. Nothing here looks at the audited model."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from lightning_amnesia.audits.intervals import auc, tail_excess
from lightning_amnesia.audits.observation import Samples

MOST_OVERLAP = 0.05  # the share of a set that may recur in another, as duplicates in real data do
_ALPHA = 0.005  # the false-positive rate of each test here; a false positive can only prevent a verdict
_MOST_SEARCHED = 5000  # retained samples, among which the nearest neighbours are found
_FEWEST_PER_CLASS = 5  # a class counts as removed only if `forget` has this many of it, and `retain` of a typical class


@dataclass(frozen=True)
class DistributionShift:
    """How the forget set differs from the unseen samples."""

    harder: bool = False  # a model that never saw them would score them lower: mislabelled samples, outliers
    easier: bool = False
    removed_classes: tuple[int, ...] = ()  # in the forget set, and absent from `retain`
    unmatched_classes: tuple[int, ...] = ()  # in the forget set, and absent from `unseen`
    unseen_is_retained: bool = False  # part of `unseen` was trained on, so it scores too high
    unseen_weights: np.ndarray | None = None  # give the unseen samples the forget set's mix of classes

    @property
    def unlike(self) -> bool:
        """Whether the unseen samples are no fair comparison for the forget set."""
        return self.harder or self.easier


def find_shift(
    forget: Samples, retain: Samples, unseen: Samples, reference_margins: tuple[np.ndarray, np.ndarray] | None
) -> DistributionShift:
    """Return how the forget set differs from the unseen samples, in its classes and in how hard it is.

    Hardness is judged by the references' margins on both sets, or else by each sample's nearest retained neighbours.
    """
    removed: tuple[int, ...] = ()
    unmatched: tuple[int, ...] = ()
    weights = None
    if forget.labels is not None and retain.labels is not None and unseen.labels is not None:
        classes, counts = np.unique(forget.labels, return_counts=True)
        enough_retained = len(retain.labels) >= _FEWEST_PER_CLASS * len(np.unique(retain.labels))
        if enough_retained and _mix_differs(forget.labels, retain.labels):
            absent = ~np.isin(classes, retain.labels)
            removed = tuple(classes[absent & (counts >= _FEWEST_PER_CLASS)].tolist())
        if _mix_differs(forget.labels, unseen.labels):
            missing = ~np.isin(classes, unseen.labels)
            if counts[missing].sum() > 0.05 * counts.sum():
                unmatched = tuple(classes[missing].tolist())
            else:
                weights = class_weights(unseen.labels, like=forget.labels)
    if reference_margins is not None:
        measures = [reference_margins]
    else:
        measures = list(zip(_ease(forget, retain), _ease(unseen, retain), strict=False))
    return DistributionShift(
        harder=bool(unmatched) or any(_scores_higher(-own, -other, weights) for own, other in measures),
        easier=bool(unmatched) or any(_scores_higher(own, other, weights) for own, other in measures),
        removed_classes=removed,
        unmatched_classes=unmatched,
        unseen_is_retained=overlap(unseen, retain) > MOST_OVERLAP,
        unseen_weights=weights,
    )


def overlap(first: Samples, second: Samples) -> float:
    """Return the share of `first` that is also in `second`, or 0 if their samples cannot be recognised."""
    if first.keys is None or second.keys is None:
        return 0.0
    return float(np.isin(first.keys, second.keys).mean())


def class_weights(labels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return a weight for each label, under which `labels` has the mix of classes of `like`."""
    classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return (np.array([(like == label).sum() for label in classes]) / counts)[index]


def _mix_differs(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether some class is over-represented in `first`, by exact tests that hold for rare classes too."""
    classes, counts = np.unique(first, return_counts=True)
    totals = counts + np.array([(second == label).sum() for label in classes])
    p_values = stats.hypergeom.sf(counts - 1, len(first) + len(second), len(first), totals)
    return bool(p_values.min() * len(classes) < 0.05)


def _scores_higher(forget: np.ndarray, unseen: np.ndarray, weights: np.ndarray | None) -> bool:
    """Return whether the forget set scores significantly higher, as a whole or in the top tenth."""
    if auc(forget, unseen, _ALPHA, other_weights=weights).low > 0.5:
        return True
    return tail_excess(forget, unseen, 0.1, weights).p_value < _ALPHA / 2


def _ease(samples: Samples, retain: Samples) -> list[np.ndarray]:
    """Return measures of each sample's ease: how near retained samples are, and how well their targets agree."""
    if samples.sketches is None or retain.sketches is None or samples.sketches.shape[1:] != retain.sketches.shape[1:]:
        return []
    kept = np.random.default_rng(0).permutation(len(retain.sketches))[:_MOST_SEARCHED]
    known = torch.from_numpy(retain.sketches[kept])
    scale = known.std(0, correction=0)
    scale = scale.clamp(min=max(float(scale.median()) / 10, 1e-6))
    parts = [
        torch.cdist(part / scale, known / scale).topk(min(25, len(kept)), largest=False)
        for part in torch.from_numpy(samples.sketches).split(1024)
    ]
    nearest = kept[torch.cat([part.indices for part in parts]).numpy()]
    measures = [-torch.cat([part.values[:, 0] for part in parts]).numpy()]
    if samples.labels is not None and retain.labels is not None:
        measures.append((retain.labels[nearest] == samples.labels[:, None]).mean(1))
    elif samples.values is not None and retain.values is not None:
        measures.append(-np.abs(retain.values[nearest[:, :5]].mean(1) - samples.values))
    return measures
