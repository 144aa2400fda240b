"""When a fit takes the snapshots at which a request recomputes gradients."""

import math
from dataclasses import dataclass

from lightning_amnesia import defaults

_GROWTH = 1.5  # each snapshot comes after this many times the steps of the one before
_FIRST_OF_AN_EPOCH = 1 / 4  # the latest first snapshot, since early stopping can make `total` far too large
_FIRST_IF_UNKNOWN = 10  # steps
_FIRST_OF_THE_HISTORY = 0.1  # a later fit takes none until it has added this share to the steps before it


@dataclass(frozen=True)
class SnapshotSchedule:
    """Spaces a fit's snapshots geometrically, from about 3% of its steps to its last."""

    total: float  # steps; infinite if unknown
    per_epoch: float

    def after(self, step: int, history: int = 0) -> float:
        """Return the fit's step count at which the next snapshot is due. `history` counts the steps of earlier fits."""
        if step >= self.total:
            return math.inf
        first = min(defaults.EARLY * self.total, _FIRST_OF_AN_EPOCH * self.per_epoch)
        first = first / math.sqrt(_GROWTH) if math.isfinite(first) else _FIRST_IF_UNKNOWN
        earliest = max(step + 1, first, _FIRST_OF_THE_HISTORY * history)
        if math.isinf(self.total):
            return math.ceil(max(earliest, _GROWTH * step))
        due = self.total
        while round(due / _GROWTH) >= earliest:
            due /= _GROWTH
        return round(due)

    def count(self) -> int:
        """Return how many snapshots a store keeps of a first fit."""
        step, count = self.after(0), 0
        while step <= self.total and count < defaults.SNAPSHOTS:
            step, count = self.after(int(step)), count + 1
        return max(count, 1)
