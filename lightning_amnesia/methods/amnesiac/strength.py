"""Choosing how many times the spared update to subtract. Sparing shrinks it, so the answer is often well above 1."""

from itertools import chain

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.methods.amnesiac.baseline import WATCHED_GROUPS, Baseline
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.weights import Weights

_FIRST_TRY = 0.5  # on stand-ins; it is also the least that they can set
_TRIES = 2
_LARGEST_GROWTH = 8  # from one try to the next
_FEW_TARGETS = 256  # where a batch has fewer, the stand-ins are two batches
_LOWERINGS = 3
_BEARABLE = 1.1  # times a limit
_LEAST_KEPT = 0.25  # of the strength, however low the samples end: their expected margins are only an estimate


def choose_strength(subtraction: Subtraction, baseline: Baseline) -> tuple[float, str]:
    """Return the strength and how it was chosen."""
    if not subtraction.update:
        return 0.0, "nothing was recorded of these samples"
    has_gradients = subtraction.passes.record.samples.coverage.recomputes and len(subtraction.passes.sources) == 1
    if has_gradients and baseline.validates and (calibrated := _on_stand_ins(subtraction, baseline)):
        wanted, reason = calibrated, "set on retained stand-ins"
    else:
        wanted, reason = defaults.BLIND_STRENGTH, "the default, as no stand-ins could set it"
    strength = _bearable(subtraction, baseline, wanted)
    return strength, reason if strength == wanted else f"{reason}, then lowered"


def _on_stand_ins(subtraction: Subtraction, baseline: Baseline) -> float | None:
    """Return the strength that takes from some retained samples the advantage that they have over unseen ones."""
    passes = subtraction.passes
    batches = 2 if len(baseline.retained[0][1]) < _FEW_TARGETS and passes.budget.share == 1 else 1
    numbers = subtraction.new_stand_ins(batches * passes.group_size)
    if (updates := subtraction.recomputed(numbers, passes.record.samples.lineage, passes.budget.snapshots)) is None:
        return None
    advantage = float(baseline.all_retained.margin.mean() - baseline.on_probes.margin.mean())
    stand_ins, update = list(chain(*passes.groups_of(numbers.tolist()))), subtraction.spare(updates.total())
    weights, before, strength = Weights(passes.trained), passes.margins(stand_ins), _FIRST_TRY
    for _ in range(_TRIES):
        with weights.trying(update, strength):
            fall = float((before - passes.margins(stand_ins)).mean())
        strength = max(_FIRST_TRY, strength * min(_LARGEST_GROWTH, advantage / max(fall, 1e-6)))
    return strength


def _bearable(subtraction: Subtraction, baseline: Baseline, wanted: float) -> float:
    """Lower the strength until the retained margins move little, and the samples' do not end clearly too low."""
    passes, watched = subtraction.passes, baseline.retained[:WATCHED_GROUPS]
    others = list(chain(*(group for group, _ in watched)))
    held = np.concatenate([found.margin for _, found in watched])
    most_moved = defaults.MOST_MOVED * max(float(baseline.on_probes.margin.std()), 1e-12)
    own = list(chain(*baseline.own[: 2 * WATCHED_GROUPS]))
    if own:
        before = np.concatenate([found.margin for found in baseline.on_own[: 2 * WATCHED_GROUPS]])
        expected = baseline.expected()
        most_fall = float((before - expected.mean[: len(before)]).mean()) + defaults.SURE * expected.error
    strength = wanted
    for _ in range(_LOWERINGS):
        with Weights(passes.trained).trying(subtraction.update, strength):
            excess = float(np.sqrt(np.mean((passes.margins(others).numpy() - held) ** 2))) / most_moved
            if own:
                fall = float((before - passes.margins(own).numpy()).mean())
                excess = max(excess, min(fall / most_fall, strength / (_LEAST_KEPT * wanted)))
        if excess <= _BEARABLE:
            break
        strength /= excess if np.isfinite(excess) else _LARGEST_GROWTH
    return strength
