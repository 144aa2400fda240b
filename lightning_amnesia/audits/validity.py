"""Reasons to distrust an attack that finds nothing, each as a sentence with its remedy."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lightning_amnesia.audits.intervals import Estimate, all_finite, auc, spread_auc
from lightning_amnesia.audits.observation import Outputs, Results, Samples
from lightning_amnesia.audits.shift import MOST_OVERLAP, overlap
from lightning_amnesia.evaluation.harm import harm_check
from lightning_amnesia.evaluation.predictions import Measurement, Predictions

_RESIDUAL_BAND = 0.25  # a residual whose interval lies wholly further from 0 rules out "consistent"


def about_samples(samples: Mapping[str, Samples]) -> Iterator[str]:
    """Yield a caveat for sets that overlap or repeat samples.

    Sets that overlap look alike whatever the model knows, and repeats make intervals too narrow.
    """
    for first, second in (("forget", "unseen"), ("unseen", "forget"), ("unseen", "retain"), ("forget", "retain")):
        if (share := overlap(samples[first], samples[second])) > MOST_OVERLAP:
            yield f"{share:.0%} of `{first}` is also in `{second}`. Pass sets that do not overlap."
    for name in ("forget", "unseen"):
        keys = samples[name].keys
        if keys is not None and (distinct := len(np.unique(keys))) < 0.8 * len(keys):
            yield f"`{name}` has only {distinct} distinct samples in {len(keys)}. Pass each sample once."


def about_model(model: Results, others: Sequence[Results], retain_labels: np.ndarray | None) -> Iterator[str]:
    """Yield a caveat if the model is broken. It then gives no sample away, but may recall them once it is repaired."""
    retain = model["retain"]
    remedy = "Repair it, then audit again."
    if not all_finite([retain.margin]):
        yield f"The model's scores on `retain` are NaN or infinite. {remedy}"
    elif len(retain.margin) > 1 and np.ptp(retain.margin) == 0:
        yield f"The model gives every retained sample the same score. {remedy}"
    elif _at_chance(retain, retain_labels):
        yield f"The model does no better than guessing on `retain`. {remedy}"
    elif any(_far_worse(model["retain"], o["retain"]) and _far_worse(model["unseen"], o["unseen"]) for o in others):
        yield f"The model is far worse than the original or a reference on retained and unseen samples. {remedy}"


def about_harm(model: Results, original: Results, references: Sequence[Results]) -> Iterator[str]:
    """Yield a caveat if a request's own check finds `retain` harmed, against the original and against every reference.

    A model that has forgotten everybody passes every attack. A cost that retraining has too is no harm.
    """
    after = _measurement(model["retain"])
    far = float(original["unseen"].loss.mean())
    checks = [harm_check(_measurement(other["retain"]), after, far) for other in (original, *references)]
    if all(check.passed is False for check in checks):
        yield (
            f"The retained samples were harmed: their loss went from {checks[0].before:.3g} to {after.loss:.3g}; "
            f"{checks[0].reason}. Forgetting everybody hides the forget set from any attack."
        )


def _measurement(outputs: Outputs) -> Measurement:
    """Convert for `harm_check`, which here reads only the losses, the errors, and that there are classes."""
    predictions = None
    if outputs.correct is not None:
        unused = np.ones(len(outputs.loss))
        predictions = Predictions(
            loss=outputs.loss, error=1 - outputs.correct, margin=unused, swapped=unused, target=unused, classes=unused
        )
    return Measurement(float(outputs.loss.mean()), predictions)


def about_margins(margin: np.ndarray, references: np.ndarray, tolerance: float, alpha: float) -> Iterator[str]:
    """Yield a caveat if the forget set's margins are not distributed as they are under the references."""
    level = auc(margin, references.ravel(), alpha)
    spread = spread_auc(margin, references.ravel(), alpha)
    if abs(level.value - 0.5) > 2 * tolerance or spread.low > 0.5 + tolerance / 2:
        yield (
            f"The forget set's margins differ from those under the references (AUC {level.value:.3f}, "
            f"spread AUC {spread.value:.3f}; 0.5 is alike). More references would show whether seeds differ as much."
        )


def about_residual(residual: Estimate | None) -> Iterator[str]:
    if residual is not None and (residual.low > _RESIDUAL_BAND or residual.high < -_RESIDUAL_BAND):
        yield f"The residual, {residual}, shows that the model is unlike the references: 0 is retraining, 1 untouched."


def _at_chance(outputs: Outputs, labels: np.ndarray | None) -> bool:
    """Return whether the balanced accuracy is at most a tenth above that of guessing."""
    if labels is None or outputs.correct is None or len(classes := np.unique(labels)) < 2:
        return False
    return bool(np.mean([outputs.correct[labels == label].mean() for label in classes]) <= 1.1 / len(classes))


def _far_worse(model: Outputs, other: Outputs) -> bool:
    """Return whether the model has lost a fifth of the other's accuracy or, without classes, has twice its loss."""
    if model.correct is not None and other.correct is not None:
        return bool(model.correct.mean() < 0.8 * other.correct.mean())
    return bool(model.loss.mean() - other.loss.mean() > abs(other.loss.mean()))
