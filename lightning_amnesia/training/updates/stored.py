"""Summing the stored updates of the steps that held the samples."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia.store import snapshots
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.store.updates import sum_updates
from lightning_amnesia.training.job import Job

Sums = dict[str, Tensor]  # by parameter name
# Gets each old model on the weights' lineage, with the samples' updates that are in it.
OldModelVisitor = Callable[[Snapshot, snapshots.State, Iterator[tuple[str, Tensor]]], None]


def total(job: Job, serials: np.ndarray, visit: OldModelVisitor, progress: bool) -> Sums:
    """The updates of these steps, as far as they are left in the request's weights."""
    lineage = job.samples.lineage
    for snapshot in [one for one in job.manifest.snapshots if one.serial in lineage]:
        early = sum_of(job, serials[serials <= snapshot.serial], lineage[lineage <= snapshot.serial])
        visit(snapshot, snapshots.read(job.transaction.folder, job.manifest, snapshot), iter(early.items()))
    return sum_of(job, serials, lineage, job.start.averaged, progress)


def sum_of(job: Job, serials: np.ndarray, lineage: np.ndarray, averaged: bool = False, progress: bool = False) -> Sums:
    index = job.index
    factors = ((serial, reach) for serial, reach, _ in index.reaches(lineage, serials, averaged))
    bar = tqdm(factors, "Reading", len(serials), unit="step", delay=1, disable=not progress)
    return sum_updates(job.transaction.folder, job.manifest, index.updates(serials), bar)
