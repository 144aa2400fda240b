"""Training on from the given weights, in a way that looks to the module like the end of the recorded run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.request_trainer import RequestTrainer, Timeline
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.recording.weights import parameters_of, weights_hash
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.unlearning.context import Context
from lightning_amnesia.unlearning.methods.amnesiac import strength
from lightning_amnesia.unlearning.training import optimizers
from lightning_amnesia.unlearning.training.hooks import Hooks
from lightning_amnesia.unlearning.training.loop import RequestLoop
from lightning_amnesia.unlearning.training.retained import Source

_WARM_UP = 10  # steps
_DECAY = 0.65  # the last fraction of the repair, over which the rate falls to zero
_STEPS_PER_VALIDATION_BATCH = 10  # the validation loop only runs for the hooks' sake, so it is kept short


def rate_factor(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / min(_WARM_UP, 1 + steps / 4), (1 - step / steps) / _DECAY)


def default_steps(context: Context) -> int:
    manifest = context.transaction.manifest
    return strength.default_repair(_steps_per_optimizer(context), strength.hit_fraction(context.plan, manifest))


def _optimizer_count(context: Context) -> int:
    return max(1, len({optimizer for optimizer, _ in context.transaction.manifest.slots}))


def _steps_per_optimizer(context: Context) -> int:
    return context.plan.training_steps // _optimizer_count(context)


@torch.no_grad()
def reset_followers(module: nn.Module, run: TrainingRun) -> None:
    """Set each moving average that the module keeps of a parameter to that parameter, as at the start of training."""
    if run.self_updated:
        parameters = parameters_of(module)
        for name, leader in run.self_updated.items():
            if name in parameters and leader in parameters:
                parameters[name].copy_(parameters[leader])


class Repair(Hooks):
    """One long epoch under the last epoch's number, with fresh optimisers whose rates we set."""

    kind = REPAIR
    title = "Repairing"
    steps: int

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        fraction = context.request.repair
        self.steps = default_steps(context)
        if fraction is not None:
            self.steps = math.ceil(fraction * context.plan.training_steps / _optimizer_count(context) - 1e-9)

    def configure(self, trainer: RequestTrainer) -> None:
        context, run = self.context, self.context.run
        _, first, epoch = context.progress
        counted = self.steps * _optimizer_count(context)  # manual optimisation counts every optimiser's steps
        if context.within_run:
            first, last = max(0, first - counted), first - 1
            text = "The module failed past the run's last global_step, so the repair repeated the run's last steps."
            self.notices.append(Notice("not-carried-over", text))
        end = first + counted
        max_epochs = max(run.epochs, 1) if run.max_epochs is None else run.max_epochs
        trainer.timeline = Timeline(
            epoch,
            first,
            max_epochs if max_epochs < 0 else max(max_epochs, epoch + 1),
            run.max_steps if run.max_steps < 0 else max(run.max_steps, end),
            max(run.estimated_steps, end // _optimizer_count(context), 1),
            last if context.within_run else math.inf,
        )
        trainers.keep_first_iterator(trainer)
        if "limit_val_batches" not in context.request.trainer_kwargs:
            trainer.limit_val_batches = max(2, self.steps // _STEPS_PER_VALIDATION_BATCH) if self.steps else 0

    def before_optimizers(self, module: LightningModule) -> None:
        optimizers.unfreeze_trained(module, self.context.run)

    def loaders(self, sources: list[Source], trainer: RequestTrainer) -> list[Any]:
        if not self.steps:
            return [source.original for source in sources]
        batches, place = self.steps * trainer.accumulate_grad_batches, (trainer.global_rank, trainer.world_size)
        return [source.loader(batches, *place, self.context.seed + number) for number, source in enumerate(sources)]

    def on_start(self, loop: RequestLoop) -> None:
        if weights_hash(parameters_of(loop.module)) != self.context.start.weights_hash:
            raise RequestError(
                "Starting a fit changed the model's weights. Make its setup() and configure_model() leave existing "
                "layers alone, and repair in the precision of the training run."
            )
        optimizers.match_the_run(loop.trainer, self.context.run)
        self.rates = optimizers.Rates(loop.trainer, self.context.run.rates)
        loop.patches += optimizers.hold_still(loop.trainer.lr_scheduler_configs)

    def snapshot_schedule(self, trainer: RequestTrainer) -> SnapshotSchedule:
        return SnapshotSchedule(math.inf, math.inf, only=max(1, self.steps // 2))

    def rate_factor(self, step: int) -> float:
        return rate_factor(step, self.steps)

    def before_step(self, loop: RequestLoop, step: int, probe_loss: Callable[[], float]) -> None:
        self.rates.scale(self.rate_factor(step))

    def on_end(self, loop: RequestLoop) -> None:
        reset_followers(loop.module, self.context.run)
