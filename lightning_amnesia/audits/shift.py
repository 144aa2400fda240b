"""Whether unseen samples can fairly be compared with the forget set. Nothing here looks at the audited model."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from lightning_amnesia.audits.observation import Samples
from lightning_amnesia.evaluation.intervals import auc, tail_excess

ALPHA = 0.005  # of each test here; a false positive can only prevent a verdict
OVERLAP = 0.05  # the share of a set that may recur in another, as duplicates in real data do
NEIGHBOURS = 5000  # the most retained samples that are searched
EXPECTED = 5  # a class counts as removed only if `retain` is large enough to have held this many of each class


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
        return self.harder or self.easier


def compare(
    forget: Samples, retain: Samples, unseen: Samples, reference_margins: tuple[np.ndarray, np.ndarray] | None
) -> DistributionShift:
    """Judge by the references' margins on forget and unseen samples, or else by the nearest retained samples."""
    removed: tuple[int, ...] = ()
    unmatched: tuple[int, ...] = ()
    weights = None
    if forget.labels is not None and retain.labels is not None and unseen.labels is not None:
        classes, counts = np.unique(forget.labels, return_counts=True)
        absent = ~np.isin(classes, retain.labels)
        if _mix_differs(forget.labels, retain.labels):
            enough = len(retain.labels) >= EXPECTED * len(np.unique(retain.labels))
            removed = tuple(classes[absent & (counts >= EXPECTED)].tolist()) if enough else ()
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
    harder = bool(unmatched) or any(_above(-ours, -theirs, weights) for ours, theirs in measures)
    easier = bool(unmatched) or any(_above(ours, theirs, weights) for ours, theirs in measures)
    trained_on = (
        unseen.keys is not None and retain.keys is not None and np.isin(unseen.keys, retain.keys).mean() > OVERLAP
    )
    return DistributionShift(harder, easier, removed, unmatched, bool(trained_on), weights)


def class_weights(labels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Weights under which `labels` has the mix of classes of `like`."""
    classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return (np.array([(like == label).sum() for label in classes]) / counts)[index]


def _mix_differs(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some class is over-represented in `first`, by exact tests that hold for rare classes too."""
    classes, counts = np.unique(first, return_counts=True)
    totals = counts + np.array([(second == label).sum() for label in classes])
    chances = stats.hypergeom.sf(counts - 1, len(first) + len(second), len(first), totals)
    return bool(chances.min() * len(classes) < 0.05)


def _above(ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray | None) -> bool:
    return auc(ours, theirs, ALPHA, None, weights).low > 0.5 or tail_excess(ours, theirs, 0.1, weights)[2] < ALPHA / 2


def _ease(samples: Samples, retain: Samples) -> list[np.ndarray]:
    """How near each sample is to retained ones, and how well its target agrees with theirs."""
    if samples.sketches is None or retain.sketches is None or samples.sketches.shape[1:] != retain.sketches.shape[1:]:
        return []
    kept = np.random.default_rng(0).permutation(len(retain.sketches))[:NEIGHBOURS]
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
