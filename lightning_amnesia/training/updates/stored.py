"""Summing the stored updates of the steps that held the samples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia.store import snapshots
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.store.reach import reach_of
from lightning_amnesia.store.updates import sum_updates
from lightning_amnesia.training.record import Record

Sums = dict[str, Tensor]  # by parameter name, on the host


class OldModel(NamedTuple):
    """A snapshot, and the samples' updates that are in it."""

    snapshot: Snapshot
    state: snapshots.State
    updates: Sums


class StoredUpdates:
    """The stored updates of the steps that held the samples. They include the batch-mates' part."""

    def __init__(self, record: Record, serials: np.ndarray, progress: bool = False) -> None:
        self.record = record
        self.serials = serials
        self.progress = progress

    def total(self) -> Sums:
        """Return the sum of the updates, as far as it is left in the request's weights."""
        return self._sum(self.record.samples.lineage, self.record.start.averaged, self.progress)

    def old_models(self, kept: list[Snapshot]) -> Iterator[OldModel]:
        """Yield each snapshot with the sum of the updates up to it."""
        lineage = self.record.samples.lineage
        for snapshot in kept:
            updates = self._sum(lineage[lineage <= snapshot.serial], averaged=False, progress=False)
            yield OldModel(snapshot, self.record.read_snapshot(snapshot), updates)

    def _sum(self, lineage: np.ndarray, averaged: bool, progress: bool) -> Sums:
        record = self.record
        reach = reach_of(record.index, lineage, self.serials, averaged)
        bar = tqdm(
            reach.by_slot(), desc="Reading", total=len(reach.serials), unit="step", delay=1, disable=not progress
        )
        return sum_updates(record.folder, record.manifest, record.index.updates(reach.serials), bar)
