"""How a fit of a request is shaped."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.training.fit import Fit

Report = TypeVar("Report")


class Hooks(ABC, Generic[Report]):
    """In the order in which they are called. All after `configure` may run in a spawned process, so it must pickle."""

    kind: int  # of the recorded steps
    title: str  # of the progress bar
    steps: float = math.inf  # that it plans to take
    changes_batches = False  # whether `on_batch` is needed
    trains_on_samples = False  # on those of the request; their steps then keep no update
    keeps_weights = True  # whether it is an error if starting the fit changes them
    resumes = continues = False  # as for Recorder
    gives_result = True  # whether its weights become the request's

    @abstractmethod
    def configure(self, fit: Fit) -> None:
        """Set the length of the fit."""

    def setup(self, fit: Fit) -> None:
        """Before any other callback's `setup`, and before the module's."""

    @abstractmethod
    def before_optimizers(self, fit: Fit) -> None:
        """After the module's `setup`, and before it is wrapped for DDP and asked for its optimisers."""

    @abstractmethod
    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        """This rank's loader from each of `fit.sources`."""

    @abstractmethod
    def on_start(self, fit: Fit) -> None:
        """The optimisers and the data are ready. With `steps` at 0, no batch follows."""

    @abstractmethod
    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        """For a store that keeps snapshots."""

    def before_epoch(self, fit: Fit) -> None:
        """Before any other callback's `on_train_epoch_start`."""

    def before_fetch(self, fit: Fit) -> None:
        """Before each batch is loaded."""

    def before_batch(self, fit: Fit, batch: Batch, batch_idx: int) -> None:
        """Before the batch is recorded."""

    def before_step(self, fit: Fit, step: int) -> None:
        """Before the first batch of each optimiser step."""

    def on_batch(self, fit: Fit, batch: Batch, numbers: np.ndarray) -> Batch:
        """The batch that `training_step` gets. `numbers` are its samples."""
        return batch

    def after_step(self, fit: Fit) -> None:
        """After the last batch of each optimiser step."""

    def after_batch(self, fit: Fit) -> None:
        """Before any other callback's `on_train_batch_end`."""

    @abstractmethod
    def on_end(self, fit: Fit) -> Report:
        """After the last step: what the caller gets back. Raises if the result must not be committed."""
