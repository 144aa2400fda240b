"""The samples' update in the directions that retained samples do not use, for the model and for the old models."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.training.passes import Passes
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
from lightning_amnesia.weights import borrowing


class Subtraction:
    """Finds the directions to spare as it is made, so make it before the weights change."""

    def __init__(self, passes: Passes, own_rows: OwnRows, tick: Callable[[], object]) -> None:
        """`tick` is called after each of its rounds of passes, for a progress bar."""
        self.passes = passes
        self.record = passes.record
        self.own_rows = own_rows
        self.tick = tick
        self.coverage = passes.changes.coverage = usable_coverage(passes)
        self._stand_ins: list[int] = []
        self._directions = SparedDirections(
            passes, passes.retained(passes.budget.curvature, self.passes.options.seed + 1), tick
        )
        self.updates: Updates | None = StoredUpdates(self.record, self.coverage.serials, passes.options.progress)
        if self.coverage.recomputes:
            self.updates = self.recomputed(self.coverage.samples, self.coverage.serials, passes.budget.snapshots)

    def recomputed(self, numbers: np.ndarray, serials: np.ndarray, count: int) -> RecomputedUpdates | None:
        """Return the samples' updates in these steps, from about `count` snapshots. None if none was recorded."""
        visits, kept = recorded_visits(self.record, numbers, serials), kept_snapshots(self.record)
        if adoption := self.record.samples.adoption:
            kept = [snapshot for snapshot in kept if snapshot.serial >= adoption.serials]
        if not len(visits[0]) or not kept:
            return None
        stride = max(1, round(len(kept) / count))
        return RecomputedUpdates(self.passes, visits, kept[(stride - 1) // 2 :: stride], self.tick)

    def new_stand_ins(self, count: int) -> np.ndarray:
        """Choose at most `count` retained samples to try the subtraction on, of which none has been used for that."""
        numbers = self.passes.retained_samples(count, self.passes.options.seed + 3, but=self._stand_ins)
        self._stand_ins += numbers.tolist()
        return numbers

    def spare(self, update: Sums) -> Sums:
        """Return the update without what would move the retained samples, or the rows that are reset."""
        self.own_rows.reset(update, to=0)
        spared = self._directions.spare(update)
        self.own_rows.reset(spared, to=0)
        return spared

    def cleaned_early_model(self) -> dict[str, Tensor]:
        """Return the early model's weight matrices, made blind to the inputs that retained samples lack."""
        early = self.passes.early
        return {
            name: self._directions.on_used_inputs(name, early[name].view(parameter.shape).float())
            for name, parameter in self.passes.trained.items()
            if parameter.ndim > 1 and name in early
        }

    @cached_property
    def update(self) -> Sums:
        """What a strength of 1 subtracts."""
        return self.spare(self.updates.total()) if self.updates else {}

    def scrub(self, strength: float, measure: Callable[[], None] | None = None, write: bool = True) -> None:
        """Take the spared update out of the store's old models.

        `measure` is called while the module has the weights of each of those that can then tell a sample's hardness.
        """
        lineage, updates = self.record.samples.lineage, self.updates
        if self.coverage.recomputes and self.passes.budget.share < 1:  # its own updates skip some snapshots
            updates = self.recomputed(self.coverage.samples, self.coverage.serials, defaults.SNAPSHOTS)

        if not self.coverage.recomputes:  # whole steps do not take the samples out well enough to measure with
            measure = None

        def amount(sums: Sums) -> Sums:
            return {name: each.mul_(strength) for name, each in self.spare(sums).items()}

        def inspect(snapshot: Snapshot, state: snapshots.State) -> None:
            share = np.searchsorted(lineage, snapshot.serial) / len(lineage)
            if measure and defaults.HARDNESS_FROM <= share <= defaults.HARDNESS_TO:
                with borrowing(self.passes.module, state.weights | state.buffers):
                    measure()

        write = write and self.passes.options.commit
        scrub(self.record, updates, amount, self.own_rows, write, inspect if measure else None)
