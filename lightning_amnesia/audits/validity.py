"""Reasons to distrust an attack that finds nothing, each as a sentence with its remedy."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lightning_amnesia.audits.observation import Outputs, Samples
from lightning_amnesia.audits.shift import OVERLAP
from lightning_amnesia.evaluation.harm import harm_check
from lightning_amnesia.evaluation.intervals import Estimate, all_finite, auc, spread_auc
from lightning_amnesia.evaluation.predictions import Measurement, Predictions

RESIDUAL_BAND = 0.25


def about_samples(samples: Mapping[str, Samples]) -> Iterator[str]:
    """Sets that overlap look alike whatever the model knows, and repeats make intervals too narrow."""
    keys = {name: found.keys for name, found in samples.items() if found.keys is not None}
    for first, second in (("forget", "unseen"), ("unseen", "forget"), ("unseen", "retain"), ("forget", "retain")):
        if first in keys and second in keys and (fraction := np.isin(keys[first], keys[second]).mean()) > OVERLAP:
            yield f"{fraction:.0%} of `{first}` is also in `{second}`. Pass sets that do not overlap."
    for name in ("forget", "unseen"):
        if name in keys and (distinct := len(np.unique(keys[name]))) < 0.8 * len(keys[name]):
            yield f"`{name}` has only {distinct} distinct samples in {len(keys[name])}. Pass each sample once."


def about_model(
    model: Mapping[str, Outputs], others: Sequence[Mapping[str, Outputs]], retain_labels: np.ndarray | None
) -> Iterator[str]:
    """A broken model knows nothing about any sample, and may recall them all once it is repaired."""
    retain, remedy = model["retain"], "Repair it, then audit again."
    if not all_finite([retain.margin]):
        yield f"The model's scores on `retain` are NaN or infinite. {remedy}"
    elif len(retain.margin) > 1 and np.ptp(retain.margin) == 0:
        yield f"The model gives every retained sample the same score. {remedy}"
    elif _at_chance(retain, retain_labels):
        yield f"The model does no better than guessing on `retain`. {remedy}"
    elif any(all(_far_worse(model[name], other[name]) for name in ("retain", "unseen")) for other in others):
        yield f"The model is far worse than the original or a reference on retained and unseen samples. {remedy}"


def about_harm(
    model: Mapping[str, Outputs], original: Mapping[str, Outputs], references: Sequence[Mapping[str, Outputs]]
) -> Iterator[str]:
    """A model that has forgotten everybody passes every attack. What retraining costs as well is no harm."""
    after, far = _measurement(model["retain"]), float(original["unseen"].loss.mean())
    checks = [harm_check(_measurement(other["retain"]), after, far) for other in (original, *references)]
    if all(check.passed is False for check in checks):
        yield (
            f"The retained samples were harmed: their loss went from {checks[0].before:.3g} to {after.loss:.3g}; "
            f"{checks[0].reason}. Forgetting everybody hides the forget set from any attack."
        )


def _measurement(found: Outputs) -> Measurement:
    if found.correct is None:
        return Measurement(float(found.loss.mean()), None)
    ones = np.ones(len(found.loss))  # the check reads only the loss, the error, and that there are classes
    return Measurement(
        float(found.loss.mean()), Predictions(found.loss, found.margin, found.margin, 1 - found.correct, ones, ones)
    )


def about_level(margin: np.ndarray, references: np.ndarray, tolerance: float, alpha: float) -> Iterator[str]:
    """For an unusual forget set: its margins must be distributed as under the references."""
    theirs = references.ravel()
    level, spread = auc(margin, theirs, alpha), spread_auc(margin, theirs, alpha)
    if abs(level.value - 0.5) > 2 * tolerance or spread.low > 0.5 + tolerance / 2:
        yield (
            f"The forget set's margins differ from those under the references (AUC {level.value:.3f}, "
            f"spread AUC {spread.value:.3f}; 0.5 is alike). More references would show whether seeds differ as much."
        )


def about_residual(residual: Estimate | None) -> Iterator[str]:
    if residual is not None and (residual.low > RESIDUAL_BAND or residual.high < -RESIDUAL_BAND):
        yield f"The residual, {residual}, shows that the model is unlike the references: 0 is retraining, 1 untouched."


def _at_chance(outputs: Outputs, labels: np.ndarray | None) -> bool:
    if labels is None or outputs.correct is None or len(classes := np.unique(labels)) < 2:
        return False
    return bool(np.mean([outputs.correct[labels == label].mean() for label in classes]) <= 1.1 / len(classes))


def _far_worse(ours: Outputs, theirs: Outputs) -> bool:
    if ours.correct is not None and theirs.correct is not None:
        return bool(ours.correct.mean() < 0.8 * theirs.correct.mean())
    return bool(ours.loss.mean() - theirs.loss.mean() > abs(theirs.loss.mean()))
