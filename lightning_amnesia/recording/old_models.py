"""Taking snapshots during a fit."""

import math
from collections.abc import Callable

from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.history import lineage_of
from lightning_amnesia.store.old_models import surplus
from lightning_amnesia.store.transaction import Transaction


class OldModels:
    """`capture()` gives the present state, and is called on every rank. Only the `first` rank writes."""

    def __init__(
        self,
        transaction: Transaction,
        schedule: SnapshotSchedule,
        first: bool,
        capture: Callable[[], snapshots.State],
    ) -> None:
        self.transaction, self.first, self.capture = transaction, first, capture
        self.schedule, self._wanted = schedule, transaction.manifest.keeps_snapshots
        self._slots = 0  # when the last one was taken
        manifest = transaction.manifest
        optimizers = max(1, len(manifest.training.optimizers))
        self._history = len(lineage_of(manifest, manifest.head)) // optimizers
        self._due = schedule.after(0, self._history) if self._wanted else math.inf

    def after_step(self, steps: int) -> None:
        unfrozen = 0 < self._slots < len(self.transaction.manifest.slots)
        if steps >= self._due or unfrozen:
            self._take(steps)

    def ensure(self, steps: int) -> None:
        """Take a snapshot if this fit has none: its steps could not be recomputed without one."""
        if steps and self._wanted and not self._slots:
            self._take(steps)

    def _take(self, steps: int) -> None:
        state, manifest = self.capture(), self.transaction.manifest
        if self.first:
            manifest.snapshots.append(self.transaction.write_snapshot(manifest.head, state))
            for snapshot in surplus(manifest.snapshots, lineage_of(manifest, manifest.head)):
                manifest.snapshots.remove(snapshot)
                self.transaction.dropped.append(snapshot.name)
        self._slots, self._due = len(manifest.slots), self.schedule.after(steps, self._history)
