"""The recorded recipe once more, from the first restore point or on a model from the user's factory."""

from collections.abc import Iterable

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_amnesia.errors import Notice
from lightning_amnesia.internals import request_fit
from lightning_amnesia.internals.averaging import averaging_callbacks
from lightning_amnesia.recording.description import kind_of
from lightning_amnesia.recording.forecast import schedule_of
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.hooks import Hooks
from lightning_amnesia.training.repair import keep_validation_whole
from lightning_amnesia.training.restoring import missing_notices
from lightning_amnesia.weights import parameters_of

_STOPPED_EARLY = Notice(
    "not-exact",
    "EarlyStopping chose the run's length from a model that knew the samples, and this run is as long. To be exact, "
    "pass max_epochs in `trainer_kwargs`.",
)


class Restart(Hooks[int]):
    """The module's own optimisers and schedulers run as they did in training. Reports the samples that it lacked."""

    kind = TRAINING
    title = "Retraining"
    keeps_weights = False  # a new model may make its layers in `setup`

    def __init__(self, stopped_early: bool) -> None:
        self.stopped_early, self._missing = stopped_early, 0

    def configure(self, fit: Fit) -> None:
        if not {"max_epochs", "max_steps"} & fit.job.settings.trainer_kwargs.keys():
            request_fit.set_epochs(fit.trainer, max(1, fit.run.epochs))
            request_fit.set_max_steps(fit.trainer, len(fit.job.samples.training))
            if self.stopped_early:
                fit.job.changes.doubts.append(_STOPPED_EARLY)
                fit.trainer.steered_by = ["EarlyStopping"]

    def before_optimizers(self, fit: Fit) -> None:
        optimizers.freeze_untrained(fit.module, fit.run)
        keep_validation_whole(fit)

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        job, sources = fit.job, fit.sources
        if sources[0].pass_length() is not None:  # a stream does not say what it holds
            needed = np.setdiff1d(job.seen.nonzero()[0], list(job.excluded))
            self._missing = len(np.setdiff1d(needed, np.concatenate([source.present() for source in sources])))
            job.changes.notices += missing_notices(job, self._missing, len(needed), "the recorded training")
        return [source.loader(None, *fit.place, job.seed + number) for number, source in enumerate(sources)]

    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        return schedule_of(fit.trainer)

    def on_start(self, fit: Fit) -> None:
        trainer, run, job = fit.trainer, fit.run, fit.job
        self.steps = schedule_of(trainer).total
        waiting = [config for config in trainer.lr_scheduler_configs if isinstance(config.scheduler, ReduceLROnPlateau)]
        if waiting and trainer.enable_validation and not job.seen[job.samples.numbers].all():
            text = (
                "Some of the samples were never trained on. If they are in the validation data, ReduceLROnPlateau "
                "has used them again. Take them out of it."
            )
            job.changes.doubts.append(Notice("not-exact", text))
        if waiting and not trainer.enable_validation and run.validated:
            fit.patches.enter_context(request_fit.holding_schedulers(waiting))
            text = (
                "There was no validation data, so ReduceLROnPlateau never lowered the rate. Pass a DataModule "
                "that has it."
            )
            fit.job.changes.notices.append(Notice("not-carried-over", text))
        if run.averaging and not averaging_callbacks(trainer):
            text = (
                "Training averaged its weights, and this run did not. Pass the callback in `trainer_kwargs` to do so."
            )
            fit.job.changes.notices.append(Notice("not-carried-over", text))
        self._recorded = [settings.kind for settings in run.optimizers if settings.kind], run.trained()

    def on_end(self, fit: Fit) -> int:
        kinds, trained = self._recorded
        found = [kind_of(optimizer) for optimizer in fit.trainer.optimizers]
        if kinds and [kind.rpartition(".")[2] for kind in kinds] != [kind.rpartition(".")[2] for kind in found]:
            text = f"Training ended with the optimisers {listed(kinds)}, and this run with {listed(found)}."
            fit.job.changes.notices.append(Notice("not-carried-over", text))
        held = {
            id(p) for optimizer in fit.trainer.optimizers for group in optimizer.param_groups for p in group["params"]
        }
        parameters = parameters_of(fit.module).items()
        if idle := [name for name, p in parameters if name in trained and not (id(p) in held and p.requires_grad)]:
            text = (
                f"Training changed {listed(idle)}, and this run did not. Pass the callback that unfroze them in "
                "`trainer_kwargs`."
            )
            fit.job.changes.notices.append(Notice("not-carried-over", text))
        return self._missing
