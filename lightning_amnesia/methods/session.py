"""What a method may do."""

from collections.abc import Callable

import numpy as np
from lightning.pytorch import LightningModule

from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import factory
from lightning_amnesia.training.data import training_data
from lightning_amnesia.training.hooks import Hooks, Report
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.launch import run_fit
from lightning_amnesia.training.repair import Repair
from lightning_amnesia.training.replay.fits import recorded_fits
from lightning_amnesia.training.restart import Restart
from lightning_amnesia.training.restoring import restore
from lightning_amnesia.training.trainer import make_trainer
from lightning_amnesia.training.updates.removal import Removal, Updates, take_stored_updates
from lightning_amnesia.weights import load_tensors, tensors_of


class Session:
    """A method's access to the model and to training. All of that leaves the samples out, and is recorded.

    Its `model` is the user's LightningModule, which the method changes in place.
    """

    def __init__(self, model: LightningModule, job: Job, trainer: RequestTrainer | None) -> None:
        self.model, self._job, self._unused_trainer = model, job, trainer

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self._job.run

    def repair(self, share: float | None = None) -> None:
        """Train on for this share of the training steps; by default a tenth."""
        self.train(Repair(share))

    def train(self, hooks: Hooks[Report], model: LightningModule | None = None) -> Report:
        """Run a fit that `hooks` shape, such as a subclass of `Repair`, and return what their `on_end` returns."""
        job, trainer, self._unused_trainer = self._job, self._unused_trainer, None
        if trainer is None:
            trainer = make_trainer(self.model, job.settings.trainer_kwargs, hooks.recorded_run(job), False, job.scratch)
        data = training_data(self.model, job.settings.data, job.settings.ids)
        return run_fit(job, trainer, self.model if model is None else model, data, hooks)

    def stored_updates(self, removal: Removal) -> Updates:
        """What `removal` takes from each parameter, in a store of updates. It needs no data."""
        return take_stored_updates(self._job, self.model, removal)

    def replay(self, point: RestorePoint | None, serials: np.ndarray) -> int:
        """Go back to `point`, or with None stay, and repeat these steps. Returns how many samples the data lacked."""
        job, self._unused_trainer = self._job, None  # each recorded fit has settings of its own
        fits = recorded_fits(job, serials)
        if point:
            restore(job, self.model, point)
        else:
            job.transaction.drop_abandoned_models()
            if len(job.samples.lineage) < job.manifest.steps:  # they may be from an abandoned branch
                job.transaction.drop_metrics({})
        return len(set[int]().union(*map(self.train, fits)))

    def restart(self, start: RestorePoint | Callable[[], LightningModule], stopped_early: bool) -> int:
        """Run the whole recipe from a restore point or a new model. Returns how many samples the data lacked."""
        if isinstance(start, RestorePoint):
            restore(self._job, self.model, start)
            return self.train(Restart(stopped_early))
        new = start()
        factory.check_new(self._job, self.model, new)
        self._job.transaction.go_back_to(None)
        missing = self.train(Restart(stopped_early), new)
        factory.check_shapes(self.model, new, complete=True)
        load_tensors(self.model, tensors_of(new))
        self._job.changes.validated = self._job.checksums(self.model)
        return missing
