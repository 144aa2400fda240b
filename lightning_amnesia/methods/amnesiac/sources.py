"""Where the samples' summed update comes from."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia.errors import Notice
from lightning_amnesia.requests.context import Context
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.store.updates import sum_updates

Sums = dict[str, Tensor]  # by parameter name
# Gets each old model on the weights' lineage, with the samples' updates that are in it.
OldModelVisitor = Callable[[Snapshot, snapshots.State, Iterator[tuple[str, Tensor]]], None]


class UpdateSource(Protocol):
    notices: list[Notice]

    def total(self, visit: OldModelVisitor, progress: bool) -> Sums:
        """The samples' updates, as far as they are left in the request's weights."""


class StoredUpdates:
    """The recorded updates of the steps that held the samples."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.notices: list[Notice] = []

    def total(self, visit: OldModelVisitor, progress: bool) -> Sums:
        plan, transaction = self.context.plan, self.context.transaction
        serials = np.unique(plan.visits[0])
        for snapshot in [one for one in transaction.manifest.snapshots if one.serial in plan.lineage]:
            early = self.sum_of(serials[serials <= snapshot.serial], plan.lineage[plan.lineage <= snapshot.serial])
            visit(snapshot, snapshots.read(transaction.folder, transaction.manifest, snapshot), iter(early.items()))
        return self.sum_of(serials, plan.lineage, self.context.start.averaged, progress)

    def sum_of(self, serials: np.ndarray, lineage: np.ndarray, averaged: bool = False, progress: bool = False) -> Sums:
        folder, manifest = self.context.transaction.folder, self.context.transaction.manifest
        index = Index(folder, manifest)
        factors = ((serial, reach) for serial, reach, _ in index.reaches(lineage, serials, averaged))
        bar = tqdm(factors, "Reading", len(serials), unit="step", delay=1, disable=not progress)
        return sum_updates(folder, manifest, index.updates(serials), bar)
