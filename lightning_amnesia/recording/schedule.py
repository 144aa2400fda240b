"""When old models are stored: snapshots to recompute gradients at, and the anchor that a request pulls towards."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.store.manifest import Snapshot

_PER_RUN = 7
_FIRST = 10


@dataclass(frozen=True)
class SnapshotSchedule:
    """Often at first, then once an epoch or seven times a run, and after ten epochs each tenth of the steps so far.

    The growing gap bounds the store without trusting `total`, which early stopping makes far too large.
    """

    total: float  # steps; infinite if unknown
    per_epoch: float
    only: int | None = None  # a repair takes a single snapshot, at this step

    def after(self, step: float) -> float:
        """The step count at which the next snapshot is due, if the last was at `step`."""
        if self.only:
            return self.only if step < self.only else math.inf
        regular = min(self.per_epoch, self.total / _PER_RUN)
        gap = max(regular, step / 10) if math.isfinite(regular) else max(_FIRST, step / 4)
        first = max(_FIRST, regular / 9) if math.isfinite(regular) else _FIRST
        return step + max(1, int(min(gap, 2 * step or first)))

    def count(self) -> int:
        step, count = self.after(0), 0
        while step <= self.total:
            step, count = self.after(step), count + 1
        return max(count, 1)


def nearest_anchor(snapshots: list[Snapshot], lineage: np.ndarray, training_steps: int) -> Snapshot | None:
    """The old model on `lineage` that is nearest, by ratio, to a tenth of the training."""
    found = [snapshot for snapshot in snapshots if snapshot.serial in lineage]
    target = max(1, defaults.ANCHOR * training_steps)
    return min(found, key=lambda one: abs(math.log((np.searchsorted(lineage, one.serial) + 1) / target)), default=None)
