"""Computing the samples' spared update, for the model and for the store's old models."""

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
    """The samples' updates and the directions to spare. It measures the model, so create it before weights change."""

    def __init__(self, passes: Passes, own_rows: OwnRows, tick: Callable[[], object]) -> None:
        """`tick` is called after each round of passes over the data, to advance a progress bar."""
        self.passes = passes
        self.record = passes.record
        self.own_rows = own_rows
        self.tick = tick
        self.coverage = passes.changes.coverage = usable_coverage(passes)
        self._used_stand_ins: list[int] = []
        retained = passes.retained(passes.budget.curvature, passes.options.seed + 1)
        self._directions = SparedDirections(passes, retained, tick)
        self.updates: Updates | None
        if self.coverage.recomputes:
            self.updates = self._recomputed(self.coverage.samples, self.coverage.serials, passes.budget.snapshots)
        else:
            self.updates = StoredUpdates(self.record, self.coverage.serials, passes.options.progress)

    def _recomputed(self, numbers: np.ndarray, serials: np.ndarray, count: int) -> RecomputedUpdates | None:
        """Return these samples' updates in these steps, from about `count` snapshots, or None if none was recorded."""
        visits = recorded_visits(self.record, numbers, serials)
        kept = kept_snapshots(self.record)
        if adoption := self.record.samples.adoption:
            kept = [snapshot for snapshot in kept if snapshot.serial >= adoption.serials]
        if not len(visits[0]) or not kept:
            return None
        stride = max(1, round(len(kept) / count))
        return RecomputedUpdates(self.passes, visits, kept[(stride - 1) // 2 :: stride], self.tick)

    def new_stand_ins(self, count: int) -> tuple[np.ndarray, RecomputedUpdates | None]:
        """Return up to `count` retained samples that have not been stand-ins yet, and their updates."""
        passes = self.passes
        numbers = passes.retained_samples(count, passes.options.seed + 3, but=self._used_stand_ins)
        self._used_stand_ins += numbers.tolist()
        return numbers, self._recomputed(numbers, self.record.samples.lineage, passes.budget.snapshots)

    def spare(self, update: Sums) -> Sums:
        """Return the update without the directions that retained samples use, and without the samples' own rows."""
        self.own_rows.reset(update, to=0)
        spared = self._directions.spare(update)
        self.own_rows.reset(spared, to=0)
        return spared

    def cleaned_early_model(self) -> dict[str, Tensor]:
        """Return the early model's weight matrices, projected onto the inputs that retained samples have."""
        early = self.passes.early
        return {
            name: self._directions.on_used_inputs(name, early[name].view(parameter.shape).float())
            for name, parameter in self.passes.trained.items()
            if parameter.ndim > 1 and name in early
        }

    @cached_property
    def update(self) -> Sums:
        """The spared update, which is what a strength of 1 subtracts."""
        return self.spare(self.updates.total()) if self.updates else {}

    def scrub(self, strength: float, measure: Callable[[], None] | None = None, write: bool = True) -> None:
        """Take the spared update out of the store's old models.

        `measure` is called for each scrubbed model that can tell a sample's hardness, with its weights in the module.
        """
        coverage = self.coverage
        lineage = self.record.samples.lineage
        updates = self.updates
        if not coverage.recomputes:  # whole steps do not take the samples out well enough to measure with
            measure = None
        elif self.passes.budget.share < 1:  # on a reduced budget, `self.updates` skips some snapshots
            updates = self._recomputed(coverage.samples, coverage.serials, defaults.SNAPSHOTS)

        def amount(sums: Sums) -> Sums:
            return {name: each.mul_(strength) for name, each in self.spare(sums).items()}

        def inspect(snapshot: Snapshot, state: snapshots.State) -> None:
            share = np.searchsorted(lineage, snapshot.serial) / len(lineage)
            if measure and defaults.HARDNESS_FROM <= share <= defaults.HARDNESS_TO:
                with borrowing(self.passes.module, state.weights | state.buffers):
                    measure()

        write = write and self.passes.options.commit
        scrub(self.record, updates, amount, self.own_rows, write, inspect if measure else None)
