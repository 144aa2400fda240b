"""Keeping old models during a fit: snapshots, or in a store of updates only the anchor."""

import math
from collections.abc import Callable

import numpy as np

from lightning_amnesia.recording.schedule import AnchorSchedule, SnapshotSchedule, nearest_anchor
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.history import lineage_of
from lightning_amnesia.store.transaction import Transaction


class OldModels:
    """`capture()` gives the present state, and is called on every rank. Only the `first` rank writes."""

    def __init__(
        self,
        transaction: Transaction,
        schedule: SnapshotSchedule,
        kind: int,
        first: bool,
        capture: Callable[[], snapshots.State],
    ) -> None:
        self.transaction, self.first, self.capture = transaction, first, capture
        manifest = transaction.manifest
        self._anchor_only = manifest.keep == "steps"
        self._slots = 0  # when the last one was taken
        self.schedule: SnapshotSchedule | AnchorSchedule = schedule
        if self._anchor_only:
            self.schedule = AnchorSchedule(schedule.total, len(self._lineage()))
        wanted = not self._anchor_only or (kind == TRAINING and manifest.attribution != "step")
        self._due = self.schedule.after(0) if wanted else math.inf

    def after_step(self, steps: int) -> None:
        unfrozen = not self._anchor_only and 0 < self._slots < len(self.transaction.manifest.slots)
        if steps >= self._due or unfrozen:
            self._take(steps)
            self._drop_candidates(later_too=False)

    def ensure(self, steps: int) -> None:
        """Take a snapshot if this fit has none: its steps could not be recomputed without one."""
        if steps and not self._anchor_only and not self._slots:
            self._take(steps)

    def finish(self) -> None:
        """Keep only the best anchor, now that the length of the training is known."""
        self._drop_candidates(later_too=True)

    def _take(self, steps: int) -> None:
        state, manifest = self.capture(), self.transaction.manifest
        if self.first:
            manifest.snapshots.append(self.transaction.write_snapshot(manifest.head, state))
        self._slots, self._due = len(manifest.slots), self.schedule.after(steps)

    def _lineage(self) -> np.ndarray:
        return lineage_of(self.transaction.manifest, self.transaction.manifest.head)

    def _drop_candidates(self, later_too: bool) -> None:
        manifest, lineage = self.transaction.manifest, self._lineage()
        if self._anchor_only and (best := nearest_anchor(manifest.snapshots, lineage, len(lineage))):
            for other in list(manifest.snapshots):
                if other is not best and (later_too or other.serial < best.serial):
                    manifest.snapshots.remove(other)
                    self.transaction.dropped.append(other.name)
