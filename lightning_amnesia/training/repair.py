"""Training on from the present weights, in a way that looks to the module like the end of the recorded run."""

import copy
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice
from lightning_amnesia.evaluation.steps import training_losses, without_trace
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.request_trainer import Timeline
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.cost import repair_steps
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.hooks import Hooks
from lightning_amnesia.training.job import Job
from lightning_amnesia.weights import parameters_of, tensors_of

_STEPS_PER_VALIDATION_BATCH = 10  # the validation loop only runs for the hooks' sake, so it is kept short
_REPEATS_THE_END = Notice(
    "not-carried-over", "The module fails past the run's last global_step, so the repair repeated the run's last steps."
)


def rate_factor(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / min(defaults.SHORTEST_REPAIR / 3, 1 + steps / 4), (1 - step / steps) / defaults.DECAY)


def timeline_at(job: Job, steps: int, ending_here: bool = False) -> Timeline:
    """For a fit of this many steps that starts at the present weights' `global_step`, or else ends there."""
    run, (_, first, epoch), last = job.run, job.changes.progress, math.inf
    counted = steps * job.samples.optimizers  # manual optimisation counts every optimiser's steps
    if ending_here:
        first, last = max(0, first - counted), first - 1
    return Timeline(
        epoch,
        first,
        run.max_epochs if run.max_epochs < 0 else max(run.max_epochs, epoch + 1),
        run.max_steps if run.max_steps < 0 else max(run.max_steps, first + counted),
        max(run.estimated_steps, (first + counted) // job.samples.optimizers, 1),
        last,
    )


def keep_validation_whole(fit: Fit) -> None:
    """A few batches serve most modules. Hooks that sum up a pass get all of it, and no sanity check."""
    trainer, given = fit.trainer, fit.job.settings.trainer_kwargs
    if trainer.limit_val_batches and trainers.reads_whole_validation(trainer):
        if "num_sanity_val_steps" not in given:
            trainer.num_sanity_val_steps = 0
        if "limit_val_batches" not in given:
            fit.patches.enter_context(trainers.validating_wholly(trainer))


def repair_rates(job: Job) -> dict[str, dict[str, float]]:
    """By optimiser and parameter: the mean rate of the last part of training, or the peak if it has none there."""
    training = job.samples.training
    means = job.index.mean_rates(training[int((1 - defaults.RATE_WINDOW) * len(training)) :])
    rates = {number: dict(peaks) for number, peaks in job.run.rates.items()}
    for (number, name), mean in zip(job.manifest.slots, means.tolist(), strict=True):
        if mean > 0 and name in rates.get(str(number), ()):
            rates[str(number)][name] = min(float(f"{mean:.9g}"), rates[str(number)][name])
    return rates


@torch.no_grad()
def reset_followers(module: nn.Module, run: TrainingRun) -> None:
    """Set each moving average that the module keeps of a parameter to that parameter, as at the start of training."""
    if run.self_updated:
        tensors = tensors_of(module)
        for name, leader in run.self_updated.items():
            if name in tensors and leader in tensors:
                tensors[name].copy_(tensors[leader])


class Repair(Hooks[Any]):
    """One long epoch under the last epoch's number, with fresh optimisers whose rates we set.

    `share` is its length, as a share of the training steps; None is the default.
    """

    kind = REPAIR
    title = "Repairing"
    steps: int

    def __init__(self, share: float | None = None) -> None:
        self.share = share

    def configure(self, fit: Fit) -> None:
        job, trainer = fit.job, fit.trainer
        self.steps = repair_steps(job.samples.training_steps, self.share)
        trainer.timeline = timeline_at(job, self.steps)
        trainers.keep_first_iterator(trainer)
        if "limit_val_batches" not in job.settings.trainer_kwargs:
            validates = self.steps and job.run.validated
            trainer.limit_val_batches = max(2, self.steps // _STEPS_PER_VALIDATION_BATCH) if validates else 0

    def before_optimizers(self, fit: Fit) -> None:
        optimizers.unfreeze_trained(fit.module, fit.run)
        keep_validation_whole(fit)

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        if not self.steps:
            return [source.original for source in fit.sources]
        batches = self.steps * fit.trainer.accumulate_grad_batches
        return [source.loader(batches, *fit.place, fit.job.seed + number) for number, source in enumerate(fit.sources)]

    def on_start(self, fit: Fit) -> None:
        request_fit.set_epochs(fit.trainer, 1)  # Lightning has copied the timeline's
        fit.patches.enter_context(optimizers.keeping_options(fit.trainer.optimizers))
        optimizers.match_the_run(fit.trainer, fit.run)
        self._rates = optimizers.Rates(fit.trainer, repair_rates(fit.job))
        fit.patches.callback(self._rates.close)
        fit.patches.enter_context(request_fit.holding_schedulers(fit.trainer.lr_scheduler_configs))

    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        return SnapshotSchedule(0, math.inf)  # only the one that every fit ends with

    def before_batch(self, fit: Fit, batch: Batch, batch_idx: int) -> None:
        """A module may keep a table with an entry for each of the run's steps, which `global_step` must not pass."""
        if not fit.steps and _overruns(fit, batch, self.steps):  # the module's own start hooks have run by now
            fit.trainer.timeline = timeline_at(fit.job, self.steps, ending_here=True)
            fit.job.changes.notices.append(_REPEATS_THE_END)

    def before_step(self, fit: Fit, step: int) -> None:
        self._rates.scale(rate_factor(step, self.steps))

    def on_end(self, fit: Fit) -> Any:
        reset_followers(fit.module, fit.run)


def _overruns(fit: Fit, batch: Batch, steps: int) -> bool:
    """Whether the module's hooks of one batch raise an IndexError at the last of these steps. They leave no trace."""
    trainer, module, present = fit.trainer, fit.module, fit.trainer.timeline
    assert present
    trainer.timeline = replace(present, first_step=present.first_step + steps * fit.job.samples.optimizers - 1)
    self_updated = [p for name, p in parameters_of(module).items() if name in fit.run.self_updated]
    batch, optimizer, overruns = copy.deepcopy(batch), trainer.optimizers[0], False
    with isolate_rng(), without_trace(module, self_updated), suppress(Exception):  # others show in the fit itself
        try:
            module.on_train_batch_start(batch, 0)
            with trainer.precision_plugin.train_step_context():
                losses = training_losses(module, batch)
            module.on_before_zero_grad(optimizer)
            module.on_before_optimizer_step(optimizer)
            module.on_train_batch_end({"loss": losses[0].value.detach() if losses else None}, batch, 0)
        except IndexError:
            overruns = True
    trainer.timeline = present
    return any(fit.ranks.gather(overruns))
