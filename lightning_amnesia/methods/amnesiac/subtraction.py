"""A default request's passes: find the directions to spare, set the strength, subtract, and correct.

docs/method.md explains each step.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_amnesia import defaults
from lightning_amnesia.errors import RequestError
from lightning_amnesia.evaluation.predictions import Predictions
from lightning_amnesia.methods.amnesiac.correction import Aim, Correction, Weights
from lightning_amnesia.methods.amnesiac.goals import Expectation, expectation, goals_for, of_lost_classes
from lightning_amnesia.samples.rebatching import Held
from lightning_amnesia.training.passes import Group, Passes
from lightning_amnesia.training.updates.own_rows import OwnRows
from lightning_amnesia.training.updates.recomputed import RecomputedUpdates
from lightning_amnesia.training.updates.scrubbing import (
    Updates,
    kept_snapshots,
    recorded_visits,
    scrub,
    usable_coverage,
)
from lightning_amnesia.training.updates.spared import SparedDirections
from lightning_amnesia.training.updates.stored import StoredUpdates, Sums

_FIRST_TRY, _LARGEST_GROWTH, _CALIBRATIONS = 0.5, 8, 2  # of the strength on stand-ins
_FEW_TARGETS = 256  # stand-ins with fewer in a batch are two batches
_LOWERINGS, _BEARABLE = 3, 1.1  # how often the strength may be lowered, and the excess at which it is not
_WATCHED_GROUPS = 2  # of retained samples, and at most twice as many of the forgotten, while it is lowered


class Subtraction:
    """Holds what the steps share. Each part is measured when it is first needed, before the weights change."""

    def __init__(self, passes: Passes, own_rows: OwnRows, bar: tqdm) -> None:
        self.passes, self.job, self.own_rows, self.bar = passes, passes.job, own_rows, bar
        self.coverage = self.job.changes.coverage = usable_coverage(passes)
        self.weights = Weights(passes.trained)
        self.correction = Correction(passes, self.weights, self.spare)

    # The update

    @cached_property
    def updates(self) -> Updates | None:
        """The samples' updates. None if they were trained on only before an adoption."""
        if not self.coverage.recomputes:
            return StoredUpdates(self.job, self.coverage.serials)
        return self._recomputed(self.coverage.samples, self.coverage.serials)

    def _recomputed(self, numbers: np.ndarray, serials: np.ndarray) -> RecomputedUpdates | None:
        visits, kept = recorded_visits(self.job, numbers, serials), kept_snapshots(self.job)
        if self.job.samples.adoption:
            kept = [snapshot for snapshot in kept if snapshot.serial >= self.job.samples.adoption.serials]
        if not len(visits[0]) or not kept:
            return None
        stride = max(1, round(len(kept) / self.passes.budget.snapshots))
        return RecomputedUpdates(self.passes, visits, kept[(stride - 1) // 2 :: stride], self._tick)

    @cached_property
    def _directions(self) -> SparedDirections:
        retained = self.passes.retained(self.passes.budget.curvature, self.job.seed + 1)
        return SparedDirections(self.passes, retained, self._tick)

    def spare(self, update: Sums) -> Sums:
        """Return the update without what would move the retained samples, or the rows that are reset."""
        self.own_rows.reset(update, to=0)
        spared = self._directions.spare(update)
        self.own_rows.reset(spared, to=0)
        return spared

    @cached_property
    def update(self) -> Sums:
        """What a strength of 1 subtracts."""
        return self.spare(self.updates.total()) if self.updates else {}

    def scrub(self, strength: float) -> None:
        """Take the spared update out of the store's old models."""

        def amount(sums: Sums) -> Sums:
            return {name: each.mul_(strength) for name, each in self.spare(sums).items()}

        scrub(self.job, self.updates if strength else None, amount, self.own_rows)

    # What the model scores before it is changed

    @cached_property
    def can_correct(self) -> bool:
        """Whether the samples can be scored, and an early model says how hard they are."""
        return self.job.samples.early is not None and len(self.passes.sources) == 1 and not len(self.passes.missing)

    @cached_property
    def _own(self) -> list[Group]:
        return self.passes.groups_of(self.passes.forgotten())

    @cached_property
    def _retained(self) -> list[tuple[Group, Predictions]]:
        """The groups that the correction holds. A large request goes through them several times."""
        count = self.passes.budget.corrections(1) + 1 if self.can_correct else _WATCHED_GROUPS
        measured = ((group, self.passes.measure(group)) for group in self.passes.retained(count, self.job.seed + 2))
        return [(group, found.predictions) for group, found in measured if found.predictions]

    @cached_property
    def _validates(self) -> bool:
        return self.passes.can_score_validation()

    @cached_property
    def _probes(self) -> tuple[Group, Predictions]:
        """Unseen samples, or retained ones if there are none, and the model's predictions on them."""
        if self._validates:
            probes = list(chain(*self.passes.probes[::2]))
            return probes, self._predictions(probes)
        groups, found = zip(*self._retained[: self.passes.budget.checks // 2 + 1], strict=True)
        return list(chain(*groups)), Predictions.joined(found)

    @cached_property
    def _expected(self) -> Expectation:
        (probes, trained), own = self._probes, list(chain(*self._own))
        with self.passes.early_weights():
            early_own, early_probes = self._predictions(own), self._predictions(probes)
        samples = len(self.passes.trained_samples)
        expected = expectation(early_own.margin, early_probes, trained, samples)
        mean = expected.mean
        if not self._validates:  # the probes were trained on, so aim no higher than the early model knew the samples
            mean = np.minimum(mean, early_own.margin)
        if len(early_own) == samples:
            retained = Predictions.joined(found for _, found in self._retained)
            lost = of_lost_classes(early_own, retained, len(retained) / self.job.seen.sum())
            is_wrong = trained.swapped != trained.margin
            if lost.any() and is_wrong.any():  # its validation samples are known too, so it gets a wrong label's margin
                mean = np.where(lost, trained.swapped[is_wrong].mean(), mean)
        return Expectation(mean, expected.deviation, expected.error)

    def _predictions(self, batches: Iterable[Held]) -> Predictions:
        if (found := self.passes.measure(batches).predictions) is None:
            raise RequestError("training_step gave no loss for these samples. Use an exact method.")
        return found

    # The strength

    def choose_strength(self) -> tuple[float, str]:
        """Return the strength and how it was chosen."""
        if not self.update:
            return 0.0, "nothing was recorded of these samples"
        if not self.coverage.recomputes:
            wanted, reason = 1.0, "whole stored steps"
        elif (calibrated := self._strength_on_stand_ins() if self._validates else None) is None:
            wanted, reason = defaults.BLIND_STRENGTH, "the default without validation data"
        else:
            wanted, reason = calibrated, "set on retained stand-ins"
        strength = self._bearable(wanted)
        return strength, reason if strength == wanted else f"{reason}, and lowered so as not to overshoot"

    def _strength_on_stand_ins(self) -> float | None:
        """Return the strength that takes from retained samples the advantage that they have over unseen ones."""
        passes, retained = self.passes, Predictions.joined(found for _, found in self._retained)
        batches = 2 if len(self._retained[0][1]) < _FEW_TARGETS and passes.budget.share == 1 else 1
        numbers = passes.retained_samples(batches * passes.group_size, self.job.seed + 3)
        if (updates := self._recomputed(numbers, self.job.samples.lineage)) is None:
            return None
        advantage = float(retained.margin.mean() - self._probes[1].margin.mean())
        stand_ins = list(chain(*passes.groups_of(numbers.tolist())))
        update, before, strength = self.spare(updates.total()), passes.margins(stand_ins), _FIRST_TRY
        for _ in range(_CALIBRATIONS):
            with self.weights.trying(update, strength):
                fall = float((before - passes.margins(stand_ins)).mean())
            strength = max(0, strength * min(_LARGEST_GROWTH, advantage / max(fall, 1e-6)))
        return strength

    def _bearable(self, strength: float) -> float:
        """Lower the strength until the retained margins move little, and the samples' stay above what is expected."""
        margins, watched = self.passes.margins, self._retained[:_WATCHED_GROUPS]
        others = list(chain(*(group for group, _ in watched)))
        held = np.concatenate([found.margin for _, found in watched])
        deviation = max(float(self._probes[1].margin.std()), 1e-12)
        own = list(chain(*self._own[: 2 * _WATCHED_GROUPS])) if self.can_correct else []
        mine = float(margins(own).mean()) if own else 0
        room = mine - self._expected.lowest if own else np.inf
        if room <= 0:
            return 0.0
        for _ in range(_LOWERINGS):
            with self.weights.trying(self.update, strength):
                moved = np.sqrt(np.mean((margins(others).numpy() - held) ** 2)) / deviation
                fall = mine - float(margins(own).mean()) if own else 0
            excess = float(np.nan_to_num(max(moved / defaults.MOST_MOVED, fall / room), nan=_LARGEST_GROWTH))
            if excess <= _BEARABLE:
                break
            strength /= excess
        return strength

    # The correction

    def correct(self, strength: float) -> None:
        """Subtract the update over the first third of the steps, and bring the samples' margins to their goals."""
        expected, others = self._expected, self._held
        self.reset_rows()
        with self.weights.trying(self.update, strength):
            subtracted = [self.passes.margins(group) for group in self._own]
        now = torch.cat(subtracted).double().numpy()
        goals = goals_for(now, expected)
        if self.own_rows or not self._validates:  # the probes are then unlike the samples, and lie too high
            goals = np.minimum(goals, now)
        parts = torch.from_numpy(goals).float().split([len(each) for each in subtracted])
        share = defaults.WEIGHT * len(self.passes.trained_samples)
        self._aims = [Aim(group, part, share / max(len(part), 1)) for group, part in zip(self._own, parts, strict=True)]
        steps = self.passes.budget.corrections(len(self._own))
        turns = max(1, steps // 3)
        for step in range(steps):
            if step < turns:
                self.weights.subtract(self.update, strength / turns)
            self.job.log_curves(self.passes.module, step, steps)
            self._take_step(others)

    @property
    def own_batches(self) -> int:
        return len(self._own)

    def correct_further(self, steps: int) -> None:
        """Take more steps towards the same goals."""
        for _ in range(steps):
            self._take_step(self._held)

    @cached_property
    def _held(self) -> list[Aim]:
        margins = ((group, torch.from_numpy(found.margin).float()) for group, found in self._retained)
        return [Aim(group, each, 1 / len(each)) for group, each in margins]

    def _take_step(self, others: list[Aim]) -> None:
        step = self.correction.steps
        own = self._aims[step % len(self._aims)]
        self.correction.step(own, others[step % len(others)], others[(step + 1) % len(others)])
        self._tick()

    def reset_rows(self) -> None:
        self.own_rows.reset(self.weights.parameters)
        self.weights = self.correction.weights = Weights(self.passes.trained)

    def _tick(self) -> None:
        self.bar.total = max(self.bar.total, self.bar.n + 1)  # it began as a guess
        self.bar.update()
