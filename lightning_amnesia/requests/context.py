"""What a method works with, and what it hands back."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from torch import Tensor

from lightning_amnesia.errors import Notice
from lightning_amnesia.requests.plan import Plan
from lightning_amnesia.requests.request import Request
from lightning_amnesia.samples.source import Selection
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import KnownWeights
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.store.transaction import Progress, Transaction


@dataclass
class Context:
    """Picklable, for strategies that spawn processes."""

    request: Request
    plan: Plan
    transaction: Transaction
    start: KnownWeights  # of the model as it was given
    original: dict[str, Tensor]  # copies of all its tensors that the request may change, by plain name
    excluded: set[int]  # this request's samples and those of all earlier ones
    untrained: np.ndarray  # these two as for Selection
    known_safe: np.ndarray | None
    step_sizes: np.ndarray  # the `samples` and `batches` of each step that led to the weights
    seed: int
    loggers: list[Logger]
    scratch: str  # a folder that is deleted after the request
    earlier: list[Receipt]  # of all requests so far
    last_validation: Any  # the validation loaders of the model's last Trainer
    within_run: bool = False  # `global_step` must stay below the run's last

    @property
    def run(self) -> TrainingRun:
        return self.transaction.manifest.training

    @property
    def selection(self) -> Selection:
        return Selection(
            self.request.ids, self.transaction, self.excluded, self.untrained, self.known_safe, self.fixed_batches
        )

    @cached_property
    def seen(self) -> np.ndarray:
        """By sample, whether the given weights have met it."""
        transaction = self.transaction
        return Index(transaction.folder, transaction.manifest).seen(self.plan.lineage, transaction.registry.size)

    @property
    def batch_size(self) -> int:
        """Of one rank, in the last step."""
        step = self.step_sizes[-1]
        return int(step["samples"] // step["batches"]) // (self.run.processes or 1)

    @property
    def progress(self) -> Progress:
        """Where the run stood at these weights. Formats 1 and 2 only know it roughly."""
        start = self.start
        if start.global_step is None or start.epoch is None:
            return Progress(start.logger_step, start.logger_step, max(self.run.epochs - 1, 0))
        return Progress(start.logger_step, start.global_step, start.epoch)

    @property
    def fixed_batches(self) -> bool:
        """Whether the module has only ever seen one size of batch, and so may not work with another."""
        sizes = self.step_sizes[self.step_sizes["batches"] > 0]
        return len(np.unique(sizes["samples"] / sizes["batches"])) == 1


@dataclass
class Outcome:
    """`transaction` is the context's own, or the one that came back from a spawned process."""

    transaction: Transaction
    progress: Progress
    steps: int = 0
    notices: list[Notice] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # the receipt's fields that only this method knows
