"""How a method shapes the training that a request runs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch import LightningModule

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.requests.context import Context
from lightning_amnesia.samples.source import Source
from lightning_amnesia.weights import parameters_of, weights_hash

if TYPE_CHECKING:
    from lightning_amnesia.training.loop import RequestLoop


def require_weights(module: LightningModule, expected: str) -> None:
    if weights_hash(parameters_of(module)) != expected:
        raise RequestError(
            "Starting a fit changed the model's weights. Make its setup() and configure_model() leave existing "
            "layers alone, and use the precision of the training run."
        )


class Hooks(ABC):
    """In the order in which they are called. All but `configure` may run in a spawned process, so it must pickle."""

    kind: int  # of the recorded steps
    title: str  # of the progress bar
    changes_batches = False  # whether `on_batch` is needed
    resumes = False  # whether its optimisers go on from the state of the steps before
    measures = True  # whether it reports the validation loss

    def __init__(self, context: Context) -> None:
        self.context = context
        self.run = context.run  # the settings that it trains with
        self.steps: float = math.inf  # that it plans to take
        self.admitted: set[int] = set()  # forgotten samples that it trains on nevertheless; their steps keep no update
        self.notices: list[Notice] = []  # for the receipt
        self.details: dict[str, Any] = {}

    @abstractmethod
    def configure(self, trainer: RequestTrainer) -> None:
        """Set the length of the fit."""

    @abstractmethod
    def before_optimizers(self, module: LightningModule) -> None:
        """After the module's `setup`, and before it is wrapped for DDP and asked for its optimisers."""

    @abstractmethod
    def loaders(self, sources: list[Source], trainer: RequestTrainer) -> list[Any]:
        """This rank's loader from each source."""

    def given_weights(self, module: LightningModule) -> AbstractContextManager[None]:
        """Inside it, `module` has the weights that the request was given."""
        return nullcontext()

    @abstractmethod
    def on_start(self, loop: RequestLoop) -> None:
        """The optimisers and the data are ready. With `steps` at 0, no batch follows."""

    @abstractmethod
    def snapshot_schedule(self, trainer: RequestTrainer) -> SnapshotSchedule:
        """For a store that keeps snapshots."""

    def before_epoch(self, loop: RequestLoop) -> None:  # noqa: B027
        """Before any other callback's `on_train_epoch_start`."""

    def before_batch(self, loop: RequestLoop, batch_idx: int) -> None:  # noqa: B027
        """Before the batch is recorded."""

    def before_step(self, loop: RequestLoop, step: int) -> None:  # noqa: B027
        """Before the first batch of each optimiser step."""

    def on_batch(self, module: LightningModule, batch: Any, numbers: np.ndarray) -> Any:
        """The batch that `training_step` gets. `numbers` are its samples."""
        return batch

    def after_step(self, loop: RequestLoop) -> None:  # noqa: B027
        """After the last batch of each optimiser step."""

    @abstractmethod
    def on_end(self, loop: RequestLoop) -> None:
        """After the last step. Raises if the result must not be committed."""
