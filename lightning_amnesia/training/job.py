"""What all the Trainers of one request share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from lightning_amnesia.errors import Check, Notice
from lightning_amnesia.evaluation.expectation import Hardness
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.internals.trainers import Data as Data
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.source import Selection
from lightning_amnesia.store.coverage import Coverage
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import KnownWeights, Manifest
from lightning_amnesia.store.receipt import Receipt, Subject, Verification
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.store.transaction import Progress, Transaction
from lightning_amnesia.training.cost import requests_before

_MEASUREMENTS = 4  # of the user's ForgettingMetrics while a method works, besides those before and after it


@dataclass(frozen=True)
class Settings:
    """The arguments of `Unlearner.unlearn` that shape its training, whatever the method."""

    data: Data | None
    ids: SampleIds
    validation: Data | None
    tolerance: float | None
    metrics: ForgettingMetrics | None
    trainer_kwargs: dict[str, Any]
    commit: bool
    progress: bool
    unrelated: list[str]  # the callback's patterns too

    def __getstate__(self) -> dict[str, object]:
        """A spawned process gets its data and its Trainer from Lightning, and these may not pickle."""
        return vars(self) | {"data": None, "trainer_kwargs": dict.fromkeys(self.trainer_kwargs)}


@dataclass
class Changes:
    """What the request has done so far. A spawned process sends it back."""

    transaction: Transaction
    progress: Progress
    steps: int = 0
    notices: list[Notice] = field(default_factory=list)
    doubts: list[Notice] = field(default_factory=list)  # why restored weights may still depend on the samples
    verification: Verification | None = None  # as far as an exact method's controls go, without those doubts
    validation: dict[str, float] = field(default_factory=dict)  # the loss "before" and "after"
    checks: dict[str, Check] = field(default_factory=dict)  # of the weights as they were when the checks last ran
    hardness: list[Hardness] = field(default_factory=list)  # for the check `forgetting`, which may follow a repair
    replayed: set[str] = field(default_factory=set)  # the tensors of other state that an exact method made anew
    other_state: dict[str, str] = field(default_factory=dict)  # as for the receipt
    coverage: Coverage | None = None  # of the updates that were summed
    in_validation: list[Id] | None = None  # as for Subject
    scrubbed: bool | None = None  # whether the samples are out of the old models; None until that has been tried


@dataclass
class Job:
    """Picklable, for strategies that spawn processes."""

    settings: Settings
    samples: Footprint
    subject: Subject  # as the request named it
    accept: list[str]
    barred_names: tuple[list[Id], list[Id]]  # all ids and labels that must stay out
    start: KnownWeights  # of the model as it was given
    original: dict[str, Tensor]  # copies of all its tensors that the request may change, by plain name
    excluded: set[int]  # this request's samples and those of all earlier ones
    untrained: np.ndarray  # these two as for Selection
    known_safe: np.ndarray | None
    seed: int
    loggers: list[Logger]
    scratch: str  # a folder that is deleted after the request
    earlier: list[Receipt]  # of all requests so far
    last_validation: Data | None  # the validation loaders of the model's last Trainer
    data_is_set_up: bool  # it is that Trainer's DataModule, and a second `setup` might split it anew
    first_new_serial: int  # of any steps that the request records
    changes: Changes
    late: set[str] = field(default_factory=set)  # the given model's tensors that were set after the last step

    @property
    def transaction(self) -> Transaction:
        return self.changes.transaction

    @property
    def manifest(self) -> Manifest:
        return self.transaction.manifest

    @property
    def run(self) -> TrainingRun:
        return self.manifest.training

    @property
    def index(self) -> Index:
        return Index(self.transaction.folder, self.manifest)

    @property
    def selection(self) -> Selection:
        allowed = self.excluded, self.untrained, self.known_safe
        return Selection(
            self.settings.ids,
            self.transaction,
            *allowed,
            self.fixed_batches,
            self.samples.numbers,
            self.subject.samples,
        )

    @cached_property
    def seen(self) -> np.ndarray:
        """By sample, whether the given weights have been trained on it."""
        return self.index.seen(self.samples.lineage, self.transaction.registry.size)

    @property
    def since_training(self) -> list[Receipt]:
        """The approximate requests that led from the trained model to the given one, if the validation losses tell."""
        return requests_before(self.changes.validation["before"], self.earlier) if self.changes.validation else []

    @property
    def batch_size(self) -> int:
        """Of one rank: the usual one in the last steps, where an epoch's last batch may be short."""
        sizes = np.sort(self._batch_sizes[-100:])
        return max(1, int(sizes[len(sizes) // 2])) if len(sizes) else 1

    @property
    def fixed_batches(self) -> bool:
        """Whether the module has only ever seen one size of batch, and so may not work with another."""
        return len(np.unique(self._batch_sizes)) == 1

    @cached_property
    def _batch_sizes(self) -> np.ndarray:
        if adoption := self.samples.adoption:
            return np.array([*adoption.batch_sizes, *adoption.batch_sizes[-1:]])
        if self.manifest.dataset.mixes:  # a step's samples include its items' partners
            tables = [chunk.batches for chunk in self.index]
            if sizes := [table["samples"][table["loader"] == 0] for table in tables if len(table)]:
                return np.concatenate(sizes)
        steps = self.samples.steps[self.samples.steps["batches"] > 0]
        return steps["samples"] / steps["batches"] / (self.run.processes or 1)

    def log_curves(self, model: nn.Module, step: int, steps: float) -> None:
        """Log the user's ForgettingMetrics now and then, before this one of a fit's or a correction's `steps`."""
        metrics = self.settings.metrics
        if metrics and self.loggers and step:
            every = metrics.every_n_steps or max(1, round(min(steps, 10**4) / _MEASUREMENTS))
            if step % every == 0:
                metrics.log_to(self.loggers, model, self.changes.progress.logger_step + step)
