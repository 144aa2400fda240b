"""Whether a request has harmed the model on samples that it should keep, or has only cost what their loss must."""

import math

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import Check
from lightning_amnesia.evaluation.predictions import Measurement, Predictions

_WRECKED = 0.5  # of the way to the early model's loss


def harm_check(
    before: Measurement,
    after: Measurement,
    far: float | None,
    counted: np.ndarray | None = None,
    earlier: float = 0,
    retrained: bool = False,
) -> Check:
    """`far` is the loss of a model that has learnt little. Targets that are not `counted` may get worse.

    The points that `earlier` requests lost count too, or many small losses would add up unseen. A model that was
    `retrained` also differs from the old one as two seeds do, so it takes more to show that it is worse.

    A loss moves with a model's confidence as much as with its quality. So where we can count points of accuracy or of
    explained variance, they decide, and the loss only has to stay far from that of a wreck.
    """
    if not math.isfinite(before.loss):
        return Check.unknown("the loss before the request is not finite")
    way = max(abs(before.loss), 0 if far is None or not math.isfinite(far) else far - before.loss)
    old, new = before.predictions, after.predictions
    if old is None or new is None or len(old) != len(new) or np.isnan(old.error).any():
        limit = before.loss + defaults.LOSS_COST * way
        return Check(before.loss, after.loss, limit, after.loss <= limit, "by the loss alone")
    counted = np.ones(len(old), bool) if counted is None else counted
    scale, unit = (1, "accuracy") if old.classes.any() else (_variance(old), "explained variance")
    lost = 100 * (new.error - old.error)[counted] / scale
    points, error = float(lost.mean()), float(lost.std()) / math.sqrt(len(lost))
    excused = max(0.0, float((new.loss - old.loss)[~counted].sum())) / len(old)
    limit = before.loss + _WRECKED * way + excused
    total = points + max(earlier, 0)
    by_chance = defaults.MOST_POINTS + math.sqrt(2) * defaults.SURE * error if retrained else defaults.SURE * error
    passed = True if total <= defaults.MOST_POINTS else None if total <= by_chance else False
    reason = f"{abs(points):.1f} points of {unit} {'lost' if points > 0 else 'gained'} (± {defaults.SURE * error:.1f})"
    if earlier > 0:
        reason += f", after {earlier:.1f} lost by earlier requests"
    if not counted.all():
        reason += f", apart from {1 - counted.mean():.0%} of the targets that the forgotten data stood for"
    return Check(before.loss, after.loss, limit, passed if after.loss <= limit else False, reason, points)


def _variance(found: Predictions) -> float:
    """Of the targets: two samples' differ by twice that."""
    return max(float(np.square(found.swapped).mean()) / 2, float(found.target.var()), 1e-30)


def still_taught(
    old: Predictions, new: Predictions, forgotten: Predictions | None, retained: Predictions | None, share: float
) -> np.ndarray:
    """Which unseen targets the retained data can still teach, after `share` of the data has gone.

    Those of a class that only the forgotten samples had cannot. A large request may have taken any other part of the
    distribution with it, so there the same share of the targets, those that got worst, is excused.
    """
    counted = np.ones(len(old), bool)
    if forgotten is not None and retained is not None and old.classes.any():
        counted = ~np.isin(old.target, np.setdiff1d(forgotten.target, retained.target))
    if counted.all() and share > defaults.LARGE_REQUEST:
        counted[np.argsort(old.loss - new.loss)[: math.ceil(share * len(old))]] = False
    return counted if counted.any() else ~counted
