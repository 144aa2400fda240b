"""One fit of a request, as its hooks see it."""

from collections.abc import Callable

from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.store.ids import Id
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.open_data import OpenData


def _nothing() -> None:
    """Before the fit has started."""


class Fit(OpenData):
    """The Trainer and the data. `job` is for `training/` alone: a method reads the rest."""

    def __init__(self, trainer: RequestTrainer, job: Job) -> None:
        super().__init__(trainer, job)
        self.steps = 0  # begun so far
        self.ranks = Ranks(False)
        self.log: FitLog | None = None  # of a fit that runs a recorded one again
        self.pass_over: Callable[[], None] = _nothing  # a batch was loaded, and is not trained on

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return self.trainer.global_rank, self.trainer.world_size

    @property
    def samples(self) -> dict[int, Id]:
        """The request's samples: each one's id, by the number that the store and `sources` know it by."""
        return dict(zip(self.job.samples.numbers.tolist(), self.job.samples.ids, strict=True))

    @property
    def metrics(self) -> ForgettingMetrics | None:
        return self.job.settings.metrics
