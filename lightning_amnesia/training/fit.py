"""One fit of a request, and the hooks by which a method shapes it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.ids import Id
from lightning_amnesia.training.open_data import OpenData

Report = TypeVar("Report")


class Fit(OpenData):
    """A running fit as its hooks see it: the Trainer, its module and the retained data."""

    steps = 0  # begun so far
    ranks = Ranks(False)
    log: FitLog | None = None  # describes the fit to the store, if it runs a recorded one again
    skip_batch: Callable[[], None]  # tells the recorder that a batch was loaded, and is not trained on

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return self.trainer.global_rank, self.trainer.world_size

    @property
    def samples(self) -> dict[int, Id]:
        """The request's samples: each one's id, by the number that the store and `sources` know it by."""
        samples = self.record.samples
        return dict(zip(samples.numbers.tolist(), samples.ids, strict=True))

    @property
    def metrics(self) -> ForgettingMetrics | None:
        return self.curves.metrics

    def report_missing(self, missing: int, needed: int, what: str) -> None:
        """Refuse data that lacks retained samples before the fit has trained, or add a notice if that is accepted."""
        if not missing:
            return
        owner = "The model's own data" if self.data.training is None else "`data`"
        text = f"{owner} lacks {missing:,} of the {needed:,} samples of {what}, so the model would lose them too."
        if self.options.commit and "skipped-samples" not in self.options.accept:
            raise RequestError(
                f"{text} Pass `data` with the samples of every fit. If they are meant to go, name 'skipped-samples' in "
                "`accept`."
            )
        self.changes.notices.append(Notice("skipped-samples", text, loud=True))


class Hooks(ABC, Generic[Report]):
    """Shapes a fit. The methods are listed in the order in which they are called.

    All of them after `configure` may run in a spawned process, so a subclass must pickle.
    """

    kind: int  # of the steps that it records: TRAINING or REPAIR
    title: str  # of the progress bar
    steps: float = math.inf  # that it plans to take
    changes_batches = False  # whether `on_batch` is needed
    trains_on_samples = False  # on those of the request; their steps then keep no update
    resumes = False  # its optimisers start with the state that earlier recorded steps left
    continues = False  # it goes on in the middle of a recorded fit
    gives_result = True  # whether its weights become the request's

    def configure(self, fit: Fit) -> None:
        """Prepare the Trainer, before `fit` is called on it."""

    def setup(self, fit: Fit) -> None:
        """Run before any other callback's `setup`, and before the module's."""

    @abstractmethod
    def before_optimizers(self, fit: Fit) -> None:
        """Run after the module's `setup`, and before it is wrapped for DDP and asked for its optimisers."""

    @abstractmethod
    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        """Return this rank's loader for each of `fit.sources`."""

    @abstractmethod
    def on_start(self, fit: Fit) -> None:
        """Run once the optimisers and the data are ready. With `steps` at 0, no batch follows."""

    @abstractmethod
    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        """Return the schedule by which the fit's snapshots are taken."""

    def before_epoch(self, fit: Fit) -> None:
        """Run before any other callback's `on_train_epoch_start`."""

    def before_fetch(self, fit: Fit) -> None:
        """Run before each batch is loaded."""

    def before_batch(self, fit: Fit, batch: Batch, batch_idx: int) -> None:
        """Run before the batch is recorded."""

    def before_step(self, fit: Fit, step: int) -> None:
        """Run before the first batch of each optimiser step."""

    def on_batch(self, fit: Fit, batch: Batch, numbers: np.ndarray) -> Batch:
        """Return the batch that `training_step` gets. `numbers` are its samples."""
        return batch

    def after_step(self, fit: Fit) -> None:
        """Run after the last batch of each optimiser step."""

    def after_batch(self, fit: Fit) -> None:
        """Run before any other callback's `on_train_batch_end`."""

    def after_epoch(self, fit: Fit) -> None:
        """Run before any other callback's `on_train_epoch_end`."""

    @abstractmethod
    def on_end(self, fit: Fit) -> Report:
        """Return what the fit's caller gets back, after the last step. Raise if the result must not be committed."""
