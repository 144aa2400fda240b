"""Whether a request has harmed the model on samples that it should keep, or has only cost what their loss must."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import Check
from lightning_amnesia.evaluation.intervals import percentiles
from lightning_amnesia.evaluation.predictions import Measurement, Predictions

_WRECKED = 0.5  # of the way to the early model's loss


class Points(NamedTuple):
    """What some requests lost, as in a `Check`."""

    points: float = 0
    auc_points: float = 0


class _Loss(NamedTuple):
    """The points that one measure of quality has lost."""

    measure: str
    points: float
    error: float  # the standard error


def harm_check(
    before: Measurement,
    after: Measurement,
    far: float | None,
    counted: np.ndarray | None = None,
    earlier: Points | None = None,
    retrained: bool = False,
) -> Check:
    """Judge whether the model got worse. Targets that are not `counted` may.

    `far` is the loss of a model that has learnt little. The points that `earlier` requests lost count too, or many
    small losses would add up unseen. A model that was `retrained` also differs from the old one as two seeds do, so it
    takes more to show that it is worse.

    A loss moves with a model's confidence as much as with its quality. So where we can count points of accuracy, AUC
    or explained variance, they decide, and the loss only has to stay far from that of a wreck.
    """
    if not math.isfinite(before.loss):
        return Check.unknown("the loss before the request is not finite")
    way = max(abs(before.loss), 0 if far is None or not math.isfinite(far) else far - before.loss)
    old, new = before.predictions, after.predictions
    if old is not None and new is not None and np.isnan(new.loss).sum() > np.isnan(old.loss).sum():
        return Check(before.loss, math.nan, before.loss, False, "some samples' losses are no longer numbers")
    if old is None or new is None or len(old) != len(new) or np.isnan(old.error).any():
        limit = before.loss + defaults.LOSS_COST * way
        return Check(before.loss, after.loss, limit, after.loss <= limit, "by the loss alone")
    counted = np.ones(len(old), bool) if counted is None else counted
    excused = max(0.0, float((new.loss - old.loss)[~counted].sum())) / len(old)
    limit = before.loss + _WRECKED * way + excused
    losses = list(_losses(old[counted], new[counted]))
    verdicts: list[bool | None] = [bool(after.loss <= limit)]
    texts = []
    for loss, lost_earlier in zip(losses, earlier or Points(), strict=False):
        verdicts.append(_verdict(loss.points + max(lost_earlier, 0), loss.error, retrained))
        texts.append(_describe(loss, lost_earlier))
    reason = ", and ".join(texts)
    if not counted.all():
        reason += f". {1 - counted.mean():.0%} of the targets were left out, since the forgotten data stood for them"
    passed = False if False in verdicts else None if None in verdicts else True
    auc_points = losses[1].points if len(losses) > 1 else None
    return Check(before.loss, after.loss, limit, passed, reason, losses[0].points, auc_points)


def _losses(old: Predictions, new: Predictions) -> Iterator[_Loss]:
    """Yield the loss of accuracy or explained variance, and for binary targets that of the AUC."""
    scale, measure = (1, "accuracy") if old.classes.any() else (_variance(old), "explained variance")
    lost = 100 * (new.error - old.error) / scale
    yield _Loss(measure, float(lost.mean()), float(lost.std()) / math.sqrt(len(lost)))
    positive = old.target == 1
    if (old.classes == 2).all() and positive.any() and not positive.all():  # accuracy overlooks a rare class
        sides = [100 * (_ranks(old, side) - _ranks(new, side)) for side in (positive, ~positive)]
        yield _Loss("AUC", float(sides[0].mean()), math.sqrt(sum(each.var() / len(each) for each in sides)))


def _ranks(found: Predictions, side: np.ndarray) -> np.ndarray:
    """Return for each target of one class the share of the other class that is ranked on the right side of it."""
    return percentiles(found.margin[side], -found.margin[~side])


def _verdict(points: float, error: float, retrained: bool) -> bool | None:
    if points <= defaults.MOST_POINTS:
        return True
    by_chance = defaults.MOST_POINTS + math.sqrt(2) * defaults.SURE * error if retrained else defaults.SURE * error
    return None if points <= by_chance else False


def _describe(loss: _Loss, earlier: float) -> str:
    change = "is unchanged"
    if round(loss.points, 1):
        change = f"{'fell' if loss.points > 0 else 'rose'} by {abs(loss.points):.1f} points"
        change += f" (± {defaults.SURE * loss.error:.1f})"
    return f"{loss.measure} {change}" + (f", after {earlier:.1f} lost by earlier requests" if earlier >= 0.05 else "")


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
