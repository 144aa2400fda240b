"""Where the samples' summed update comes from."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.updates import sum_updates
from lightning_amnesia.unlearning.context import Context

# From a parameter's name, the sum so far and how much it has shrunk since: a tensor, and how much of it to take
# out of an old model in the store.
Scrub = Callable[[str, Tensor, float], tuple[Tensor, float]]


class UpdateSource(Protocol):
    notices: list[Notice]

    def total(self, scrub: Scrub | None, progress: bool) -> dict[str, Tensor]:
        """The sum by parameter name. With `scrub`, the transaction also gets old models that lack it."""


class StoredUpdates:
    """The recorded updates of the steps that held the samples."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.notices: list[Notice] = []

    def total(self, scrub: Scrub | None, progress: bool) -> dict[str, Tensor]:
        plan, folder, manifest = self.context.plan, self.context.transaction.folder, self.context.transaction.manifest
        index, serials = Index(folder, manifest), np.unique(plan.visits[0])
        reaches = index.reaches(plan.lineage, serials, self.context.start.averaged)
        factors = ((serial, reach) for serial, reach, _ in reaches)
        bar = tqdm(factors, "Reading", len(serials), unit="step", delay=1, disable=not progress)
        return sum_updates(folder, manifest, index.updates(serials), bar)
