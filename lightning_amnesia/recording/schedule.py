"""When snapshots are taken."""

import math
from dataclasses import dataclass

_PER_RUN = 12
_FIRST = 10


@dataclass(frozen=True)
class SnapshotSchedule:
    """Often at first, then once an epoch or twelve times a run, and after ten epochs each tenth of the steps so far.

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
        return step + max(1, round(min(gap, 2 * step or _FIRST)))

    def count(self) -> int:
        step, count = self.after(0), 0
        while step <= self.total:
            step, count = self.after(step), count + 1
        return max(count, 1)
