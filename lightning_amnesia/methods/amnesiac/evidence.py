"""Evidence that the correction did not aim at: what the subtraction alone does to retained samples."""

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

    They did not set the strength. They are drawn at random, as the probes are, so they need no matching.
    Returns None if there are no updates to subtract, or no probes.
    """
    passes = subtraction.passes
    if not subtraction.update or not subtraction.coverage.recomputes:
        return None
    try:
        probes = checker.probes
    except CannotMeasure:
        return None
    numbers = subtraction.new_stand_ins(passes.group_size)
    if (updates := subtraction.recomputed(numbers, passes.record.samples.lineage, passes.budget.snapshots)) is None:
        return None
    batches = list(chain(*passes.groups_of(numbers.tolist())))
    own, unseen = checker.before(batches).margin, checker.before(probes).margin
    with Weights(passes.trained).trying(subtraction.spare(updates.total()), strength):
        after = _advantage(passes.margins(batches).numpy(), passes.margins(probes).numpy())
    independent = math.sqrt(len(own) * min(len(numbers), len(own)))  # a sample's tokens are partly alike
    interval = defaults.SURE * math.sqrt(1 / independent + 1 / len(unseen))
    return StandIns(len(numbers), _advantage(own, unseen), after, interval)


def _advantage(own: np.ndarray, unseen: np.ndarray) -> float:
    return float(own.mean() - unseen.mean()) / max(float(unseen.std()), 1e-12)
