"""Training on from the given weights, in a way that looks to the module like the end of the recorded run."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.request_trainer import RequestTrainer, Timeline
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.requests.check import has_recovered, recovery_target
from lightning_amnesia.requests.choices import optimizer_count, repair_steps
from lightning_amnesia.requests.context import Context
from lightning_amnesia.samples.source import Source
from lightning_amnesia.store.format import REPAIR, TRAINING
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.hooks import Hooks, require_weights
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.weights import parameters_of

_STEPS_PER_VALIDATION_BATCH = 10  # the validation loop only runs for the hooks' sake, so it is kept short


def rate_factor(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / min(defaults.SHORTEST_REPAIR / 3, 1 + steps / 4), (1 - step / steps) / defaults.DECAY)


def timeline_at(context: Context, steps: int) -> Timeline:
    """For a fit of this many steps from the request's weights."""
    run, (_, first, epoch), last = context.run, context.progress, math.inf
    each = optimizer_count(context.transaction.manifest)
    counted = steps * each  # manual optimisation counts every optimiser's steps
    if context.within_run:
        first, last = max(0, first - counted), first - 1
    max_epochs = max(run.epochs, 1) if run.max_epochs is None else run.max_epochs
    return Timeline(
        epoch,
        first,
        max_epochs if max_epochs < 0 else max(max_epochs, epoch + 1),
        run.max_steps if run.max_steps < 0 else max(run.max_steps, first + counted),
        max(run.estimated_steps, (first + counted) // each, 1),
        last,
    )


def repair_rates(context: Context) -> dict[str, dict[str, float]]:
    """By optimiser and parameter: the mean rate of the last part of training, or the peak if it has none there."""
    manifest = context.transaction.manifest
    training = context.plan.lineage[context.step_sizes["kind"] == TRAINING]
    means = Index(context.transaction.folder, manifest).mean_rates(
        training[int((1 - defaults.RATE_WINDOW) * len(training)) :]
    )
    rates = {number: dict(peaks) for number, peaks in context.run.rates.items()}
    for (number, name), mean in zip(manifest.slots, means.tolist(), strict=True):
        if mean > 0 and name in rates.get(str(number), ()):
            rates[str(number)][name] = min(float(f"{mean:.9g}"), rates[str(number)][name])
    return rates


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
    may_extend = False  # whether it trains on if the validation loss has not recovered

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        fraction = context.request.repair
        training = context.plan.training_steps / optimizer_count(context.transaction.manifest)
        self.steps = repair_steps(training, fraction)
        self._extension = int(defaults.EXTENSION * self.steps) if self.may_extend and fraction is None else 0
        if self._extension and self.steps > defaults.SHORTEST_REPAIR:  # rounding must not pass the promised limit
            self._extension = min(
                self._extension, int((1 + defaults.EXTENSION) * defaults.REPAIR * training) - self.steps
            )

    def configure(self, trainer: RequestTrainer) -> None:
        context, run = self.context, self.context.run
        if context.within_run:
            text = "The module failed past the run's last global_step, so the repair repeated the run's last steps."
            self.notices.append(Notice("not-carried-over", text))
        trainer.timeline = timeline_at(context, self.steps)
        trainers.keep_first_iterator(trainer)
        if "limit_val_batches" not in context.request.trainer_kwargs:
            validates = self.steps and (run.validated or not run.optimizers)  # older stores do not say
            trainer.limit_val_batches = max(2, self.steps // _STEPS_PER_VALIDATION_BATCH) if validates else 0

    def before_optimizers(self, module: LightningModule) -> None:
        optimizers.unfreeze_trained(module, self.context.run)

    def loaders(self, sources: list[Source], trainer: RequestTrainer) -> list[Any]:
        if not self.steps:
            return [source.original for source in sources]
        batches = (self.steps + self._extension) * trainer.accumulate_grad_batches
        place = trainer.global_rank, trainer.world_size
        return [source.loader(batches, *place, self.context.seed + number) for number, source in enumerate(sources)]

    def on_start(self, loop: RequestLoop) -> None:
        require_weights(loop.module, self.context.start.weights_hash)
        loop.trainer.fit_loop.max_epochs = 1  # Lightning has copied the timeline's
        optimizers.match_the_run(loop.trainer, self.context.run)
        self.rates = optimizers.Rates(loop.trainer, repair_rates(self.context))
        loop.patches += optimizers.hold_still(loop.trainer.lr_scheduler_configs)

    def snapshot_schedule(self, trainer: RequestTrainer) -> SnapshotSchedule:
        return SnapshotSchedule(math.inf, math.inf, only=max(1, self.steps // 2))

    def before_step(self, loop: RequestLoop, step: int) -> None:
        cycle = (step, self.steps) if step < self.steps else (step - self.steps, self._extension)
        self.rates.scale(rate_factor(*cycle))

    def after_step(self, loop: RequestLoop) -> None:
        if loop.steps != self.steps or self._extension <= 0:
            return
        target = recovery_target(loop.validation_before, self.context.earlier)
        if loop.validator is None or has_recovered(loop.validator.loss(), target):
            loop.trainer.should_stop = True
        else:
            loop.extend(self._extension)
            if not self.context.within_run:
                loop.trainer.timeline = timeline_at(self.context, self.steps + self._extension)

    def on_end(self, loop: RequestLoop) -> None:
        reset_followers(loop.module, self.context.run)
