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
from lightning_amnesia.training.job import Job

Sums = dict[str, Tensor]  # by parameter name, on the host


class OldModel(NamedTuple):
    """A snapshot, and the samples' updates that are in it."""

    snapshot: Snapshot
    state: snapshots.State
    updates: Sums


class StoredUpdates:
    """The whole steps that held the samples, batch-mates included."""

    def __init__(self, job: Job, serials: np.ndarray) -> None:
        self.job, self.serials = job, serials

    def total(self) -> Sums:
        """Return their sum, as far as it is left in the request's weights."""
        job = self.job
        return self._sum(job.samples.lineage, job.start.averaged, job.settings.progress)

    def old_models(self, kept: list[Snapshot]) -> Iterator[OldModel]:
        job, lineage = self.job, self.job.samples.lineage
        for snapshot in kept:
            state = snapshots.read(job.transaction.folder, job.manifest, snapshot)
            yield OldModel(snapshot, state, self._sum(lineage[lineage <= snapshot.serial], False, False))

    def _sum(self, lineage: np.ndarray, averaged: bool, progress: bool) -> Sums:
        job = self.job
        reach = reach_of(job.index, lineage, self.serials, averaged)
        bar = tqdm(reach.by_slot(), "Reading", len(reach.serials), unit="step", delay=1, disable=not progress)
        return sum_updates(job.transaction.folder, job.manifest, job.index.updates(reach.serials), bar)
