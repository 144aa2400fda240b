"""Testing the subtraction on retained samples. The correction does not aim at these, so it is independent evidence."""

import math
from itertools import chain

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import CannotMeasure
from lightning_amnesia.methods.amnesiac.plan import StandIns
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.weights import Weights


def try_on_stand_ins(subtraction: Subtraction, checker: Checker, strength: float) -> StandIns | None:
    """Subtract the updates of a batch of retained samples for a moment, and measure their advantage over the probes.

    These are other samples than those that set the strength. Like the probes they are drawn at random, so the two need
    no matching by hardness. Return None if there are no updates to subtract, or no probes.
    """
    passes = subtraction.passes
    if not subtraction.update or not subtraction.coverage.recomputes:
        return None
    try:
        probes = checker.probes
    except CannotMeasure:
        return None
    numbers, updates = subtraction.new_stand_ins(passes.group_size)
    if updates is None:
        return None
    batches = list(chain(*passes.groups_of(numbers.tolist())))
    own = checker.before(batches).margin
    unseen = checker.before(probes).margin
    with Weights(passes.trained).trying(subtraction.spare(updates.total()), strength):
        after = _advantage(passes.margins(batches).numpy(), passes.margins(probes).numpy())
    effective_count = math.sqrt(len(own) * min(len(numbers), len(own)))  # a sample's tokens are correlated
    interval = defaults.SIGNIFICANT_ERRORS * math.sqrt(1 / effective_count + 1 / len(unseen))
    return StandIns(len(numbers), _advantage(own, unseen), after, interval)


def _advantage(own: np.ndarray, unseen: np.ndarray) -> float:
    """Return the difference of the mean margins, in standard deviations of the unseen ones."""
    return float(own.mean() - unseen.mean()) / max(float(unseen.std()), 1e-12)
