"""The recorded recipe once more, from the first restore point or on a model from the user's factory."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_amnesia.errors import Notice
from lightning_amnesia.internals.averaging import averaging_callbacks
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.methods.restoring import missing_notices, restore
from lightning_amnesia.methods.retrain.factory import check_new, check_shapes
from lightning_amnesia.recording.description import kind_of
from lightning_amnesia.recording.forecast import schedule_of
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.requests.context import Context, Outcome
from lightning_amnesia.requests.route import unrestorable
from lightning_amnesia.samples.source import Source
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.fit import fit
from lightning_amnesia.training.hooks import Hooks
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.weights import borrowing, load_tensors, parameters_of, tensors_of


def retrain(context: Context, trainer: RequestTrainer | None) -> Outcome:
    request, point = context.request, context.plan.route.first_point
    if request.model_factory is None:
        assert point
        notices = unrestorable(context.transaction.manifest, point) + restore(context, point)
        outcome = fit(trainer, request.model, Restart(context))
        outcome.notices[:0] = notices
        return outcome
    new = request.model_factory()
    check_new(context, new)
    context.transaction.go_back_to(None)
    outcome = fit(trainer, new, Restart(context))
    check_shapes(request.model, new, complete=True)
    load_tensors(request.model, tensors_of(new))
    return outcome


class Restart(Hooks):
    """The module's own optimisers and schedulers run as they did in training."""

    kind = TRAINING
    title = "Retraining"

    def configure(self, trainer: RequestTrainer) -> None:
        if not {"max_epochs", "max_steps"} & self.context.request.trainer_kwargs.keys():
            trainer.fit_loop.max_epochs = max(1, self.context.run.epochs)
            trainer.fit_loop.epoch_loop.max_steps = self.context.plan.training_steps
            self.notices += self.context.plan.retraining_doubts
            trainer.steered_by = ["EarlyStopping"] * bool(self.context.plan.retraining_doubts)

    def given_weights(self, module: LightningModule) -> AbstractContextManager[None]:
        return borrowing(module, self.context.original)

    def before_optimizers(self, module: LightningModule) -> None:
        optimizers.freeze_untrained(module, self.context.run)

    def loaders(self, sources: list[Source], trainer: RequestTrainer) -> list[Any]:
        if sources[0].pass_length() is not None:  # a stream does not say what it holds
            needed = np.setdiff1d(self.context.seen.nonzero()[0], list(self.context.excluded))
            missing = len(np.setdiff1d(needed, np.concatenate([source.present() for source in sources])))
            self.details["skipped_samples"] = missing
            self.notices += missing_notices(self.context, missing, len(needed), "the recorded training")
        place = trainer.global_rank, trainer.world_size
        return [source.loader(None, *place, self.context.seed + number) for number, source in enumerate(sources)]

    def snapshot_schedule(self, trainer: RequestTrainer) -> SnapshotSchedule:
        return schedule_of(trainer)

    def on_start(self, loop: RequestLoop) -> None:
        trainer, run = loop.trainer, self.context.run
        self.steps = schedule_of(trainer).total
        waiting = [config for config in trainer.lr_scheduler_configs if isinstance(config.scheduler, ReduceLROnPlateau)]
        if waiting and trainer.enable_validation and not self.context.seen[self.context.plan.numbers].all():
            text = (
                "Some of the samples were never trained on. If they are in the validation data, ReduceLROnPlateau "
                "has used them again. Take them out of it."
            )
            self.notices.append(Notice("not-exact", text))
        if waiting and not trainer.enable_validation and (run.validated or not run.optimizers):
            loop.patches += optimizers.hold_still(waiting)
            text = (
                "There was no validation data, so ReduceLROnPlateau never lowered the rate. Pass a DataModule "
                "that has it."
            )
            self.notices.append(Notice("not-carried-over", text))
        if run.averaging and not averaging_callbacks(trainer):
            text = "Training averaged its weights, and this run did not. Pass the callback in trainer_kwargs to do so."
            self.notices.append(Notice("not-carried-over", text))
        self._recorded = [settings.kind for settings in run.optimizers], run.trained()

    def on_end(self, loop: RequestLoop) -> None:
        kinds, trained = self._recorded
        found = [kind_of(optimizer) for optimizer in loop.trainer.optimizers]
        if kinds and [kind.rpartition(".")[2] for kind in kinds] != [kind.rpartition(".")[2] for kind in found]:
            text = f"Training ended with the optimisers {listed(kinds)}, and this run with {listed(found)}."
            self.notices.append(Notice("not-carried-over", text))
        held = {
            id(p) for optimizer in loop.trainer.optimizers for group in optimizer.param_groups for p in group["params"]
        }
        parameters = parameters_of(loop.module).items()
        if idle := [name for name, p in parameters if name in trained and not (id(p) in held and p.requires_grad)]:
            text = (
                f"Training changed {listed(idle)}, and this run did not. Pass the callback that unfroze them in "
                "trainer_kwargs."
            )
            self.notices.append(Notice("not-carried-over", text))
