"""What a method may do."""

from collections.abc import Callable

from lightning.pytorch import LightningModule

from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.data import training_data
from lightning_amnesia.training.hooks import Hooks, Report
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.launch import run_fit
from lightning_amnesia.training.repair import Repair
from lightning_amnesia.training.replay.run import ExactRun
from lightning_amnesia.training.trainer import make_trainer
from lightning_amnesia.training.updates.removal import Removal, Updates, take_stored_updates


class Session:
    """A method's access to the model and to training. All of that leaves the samples out, and is recorded.

    Its `model` is the user's LightningModule, which the method changes in place.
    """

    def __init__(
        self, model: LightningModule, job: Job, trainer: RequestTrainer | None, undo: list[Callable[[], None]]
    ) -> None:
        self._undo = undo
        self.model, self._job, self._unused_trainer = model, job, trainer

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self._job.run

    def repair(self, share: float | None = None) -> None:
        """Train on for this share of the training steps; by default a tenth."""
        self.train(Repair(share))

    def train(self, hooks: Hooks[Report]) -> Report:
        """Run a fit that `hooks` shape, such as a subclass of `Repair`, and return what their `on_end` returns."""
        job, trainer, self._unused_trainer = self._job, self._unused_trainer, None
        if trainer is None:
            trainer = make_trainer(self.model, job.settings.trainer_kwargs, job.run, job.scratch)
        data = training_data(self.model, job.settings.data, job.settings.ids)
        return run_fit(job, trainer, self.model, data, hooks)

    def stored_updates(self, removal: Removal) -> Updates:
        """What `removal` takes from each parameter, in a store of updates. It needs no data."""
        return take_stored_updates(self._job, self.model, removal)

    def replay(self, point: RestorePoint | None) -> tuple[RestorePoint | None, int]:
        """Go back to `point`, or with None stay, and repeat the later steps with fresh objects.

        Returns the point that it could start from, and how many samples the data lacked.
        """
        run = ExactRun(self._job, self.model, self._undo)
        if point is None:
            run.stay()
            return None, 0
        return run.rewind(point)

    def restart(self, start: RestorePoint | Callable[[], LightningModule]) -> int:
        """Run every recorded fit again, from a first restore point or a new model. Returns the count of absent rows."""
        return ExactRun(self._job, self.model, self._undo).retrain(start)
