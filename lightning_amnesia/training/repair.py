"""Training a copy of the model on from its present weights, at the recorded run's last epoch and step."""

import copy
import math
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.evaluation.steps import training_losses, without_trace
from lightning_amnesia.internals import fit_loop, request_fit, trainers
from lightning_amnesia.internals.frameworks import isolate_rng, seed_device
from lightning_amnesia.internals.tensors import is_plain, keeping_layers
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.attributes import digests_of, hand_over
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.fits import Options
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.cost import repair_steps
from lightning_amnesia.training.data import training_data
from lightning_amnesia.training.fit import Fit, Hooks
from lightning_amnesia.training.fresh import copy_of_module, rebuilt
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.record import Record
from lightning_amnesia.weights import parameters_of, tensors_of

_MOST_VALIDATION_BATCHES = 1000  # where the store does not say how many training read; a loader may be endless
_REPEATS_THE_END = Notice(
    "not-carried-over", "The module fails past the run's last global_step, so the repair repeated the run's last steps."
)


class Repair(Hooks[Any]):
    """Trains for one long epoch under the last epoch's number, with fresh optimisers whose rates we set.

    `share` is its length, as a share of the training steps; None is the default.
    """

    kind = REPAIR
    title = "Repairing"
    steps: int
    start: dict[str, Tensor]  # the user's model's tensors

    def __init__(self, share: float | None = None) -> None:
        self.share = share

    def configure(self, fit: Fit) -> None:
        self.steps = repair_steps(fit.record.samples.training_steps, self.share)
        self._start_at(fit, fit.changes.progress.global_step)
        trainers.keep_first_iterator(fit.trainer)

    def _start_at(self, fit: Fit, first_step: int) -> None:
        """Set the Trainer's counters, and raise its limits as far as the repair goes past the recorded run's."""
        run, epoch, optimizer_count = fit.run, fit.changes.progress.epoch, fit.record.samples.optimizers
        end = first_step + self._global_steps(fit)
        fit_loop.set_position(fit.trainer, epoch, first_step)
        max_epochs = run.max_epochs if run.max_epochs < 0 else max(run.max_epochs, epoch + 1)
        max_steps = run.max_steps if run.max_steps < 0 else max(run.max_steps, end)
        fit_loop.set_limits(fit.trainer, max_epochs, max_steps)
        fit.trainer.estimated_steps = max(run.estimated_steps, end // optimizer_count, 1)

    def _global_steps(self, fit: Fit) -> int:
        """Return how far `global_step` moves. Under manual optimisation it counts every optimiser's steps."""
        return self.steps * fit.record.samples.optimizers

    def before_optimizers(self, fit: Fit) -> None:
        optimizers.unfreeze_trained(fit.module, fit.run)
        trainers.set_default_metrics(fit.trainer, fit.run.metrics)

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        if not self.steps:
            return [source.original for source in fit.sources]
        batches, seed = self.steps * fit.trainer.accumulate_grad_batches, fit.options.seed
        return [source.loader(batches, *fit.place, seed + number) for number, source in enumerate(fit.sources)]

    def on_start(self, fit: Fit) -> None:
        trainer = fit.trainer
        self._load_start(fit.module)
        trainers.set_default_metrics(trainer, fit.run.metrics)  # the sanity check drops them
        torch.default_generator.manual_seed(fit.options.seed + trainer.global_rank)
        seed_device(trainer.strategy.root_device, fit.options.seed + trainer.global_rank)
        optimizers.match_the_run(trainer, fit.run)
        self._rates = optimizers.Rates(trainer, repair_rates(fit.record))
        fit.patches.enter_context(request_fit.holding_schedulers(trainer.lr_scheduler_configs))

    def _load_start(self, module: LightningModule) -> None:
        """Undo what hooks have done to the module's tensors, such as a `setup` that makes new layers."""
        own = {tensor.data_ptr() for tensor in tensors_of(module).values() if is_plain(tensor)}
        # Frozen parameters are the user's own memory, and quantised ones cannot be written.
        values = {name: each for name, each in self.start.items() if is_plain(each) and each.data_ptr() not in own}
        fit_state.load_weights(module, values, {})

    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        return SnapshotSchedule(0, math.inf)  # only the one that every fit ends with

    def before_epoch(self, fit: Fit) -> None:
        """Prepare to undo the epoch's first hooks. The last epoch has had them once, so a decay must not happen again.

        They still run, since a model from a checkpoint lacks the attributes that they set.
        """
        module, undo = fit.module, ExitStack()
        undo.callback(self._load_start, module)
        undo.enter_context(keeping_layers(module))
        undo.callback(hand_over(module, module, _attributes_that_training_set(fit.record, module)))
        for optimizer in fit.trainer.optimizers:
            undo.enter_context(request_fit.adding_only_new_parameters(optimizer))
        self._undo_epoch_hooks = undo

    def before_fetch(self, fit: Fit) -> None:
        self._undo_epoch_hooks.close()

    def before_batch(self, fit: Fit, batch: Batch, batch_idx: int) -> None:
        """End on the run's last step if the module keeps a table of the run's steps, which the repair would overrun."""
        if not fit.steps and self._overruns_a_table(fit, batch):  # the module's own start hooks have run by now
            self._start_at(fit, max(0, fit.trainer.global_step - self._global_steps(fit)))
            fit.changes.notices.append(_REPEATS_THE_END)

    def _overruns_a_table(self, fit: Fit, batch: Batch) -> bool:
        """Return whether the module's hooks for one batch raise an IndexError at the repair's last step."""
        trainer, module, optimizer = fit.trainer, fit.module, fit.trainer.optimizers[0]
        self_updated = [p for name, p in parameters_of(module).items() if name in fit.run.self_updated]
        batch = copy.deepcopy(batch)
        first_step = trainer.global_step
        fit_loop.set_global_step(trainer, first_step + self._global_steps(fit) - 1)
        overruns = False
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
        fit_loop.set_global_step(trainer, first_step)
        return any(fit.ranks.gather(overruns))

    def before_step(self, fit: Fit, step: int) -> None:
        self._rates.scale(rate_factor(step, self.steps))

    def after_epoch(self, fit: Fit) -> None:
        fit_loop.stop_after_this_batch(fit.trainer)

    def on_end(self, fit: Fit) -> Any:
        reset_averages(fit.module, fit.run)


def run_repair(launcher: Launcher, given: GivenModel, repair: Repair) -> Any:
    """Train a copy of the user's model, give the model the result, and return what the repair's `on_end` returns."""
    record, model = launcher.record, given.module
    module = _module_to_repair(given, record.run)
    optimizers.set_modes(module, record.run)
    repair.start = {name: tensor.detach() for name, tensor in tensors_of(model).items()}
    trainer = launcher.trainers.make(module, record.run, defaults=_validation_options(record))
    report = launcher.fit(trainer, module, training_data(model, launcher.data.training, launcher.data.ids), repair)
    if lost := parameters_of(model).keys() - parameters_of(module).keys():
        raise RequestError(
            f"A hook removed the parameter {min(lost)} during the repair. Change the model's layers after the fit, or "
            "use an exact method."
        )
    given.receive(module)
    return report


def _module_to_repair(given: GivenModel, run: TrainingRun) -> LightningModule:
    """Return a copy of the user's model. One that cannot be copied is rebuilt from its hyperparameters."""
    model = given.module
    try:
        return copy_of_module(model, given.frozen)
    except RequestError:
        module = rebuilt(model, run.changed_attributes)
        if module is None:
            raise
    hand_over(model, module, run.changed_attributes)
    fit_state.load_weights(module, tensors_of(model), fit_state.extra_state_of(model))
    return module


def _validation_options(record: Record) -> Options:
    """Return the Trainer options by which a repair validates as the last recorded fit did."""
    if not record.run.validated:
        return {"limit_val_batches": 0}
    manifest = record.manifest
    recorded = manifest.setups[manifest.fits[-1].setup].trainer if manifest.fits else {}
    return {
        "limit_val_batches": recorded.get("limit_val_batches", _MOST_VALIDATION_BATCHES),
        "num_sanity_val_steps": recorded.get("num_sanity_val_steps", 0),
    }


def _attributes_that_training_set(record: Record, module: LightningModule) -> list[str]:
    """Return the paths of the module's attributes that are no longer as the last recorded fit found them."""
    manifest = record.manifest
    before = manifest.setups[manifest.fits[-1].setup].digests if manifest.fits else {}
    now = digests_of({"module": module})
    comparable = now.keys() & before.keys()
    return [path for path in record.run.changed_attributes if path in comparable and before[path] != now[path]]


def rate_factor(step: int, steps: int) -> float:
    """Return the share of the full rate at this step: a short warm-up, a plateau, and a linear decay."""
    warm_up = (step + 1) / min(defaults.SHORTEST_REPAIR / 3, 1 + steps / 4)
    decay = (1 - step / steps) / defaults.REPAIR_DECAY
    return min(1.0, warm_up, decay)


def repair_rates(record: Record) -> dict[str, dict[str, float]]:
    """Return each parameter's mean rate in the last part of training, or its peak if it has none there.

    The outer keys are the optimisers' numbers.
    """
    training = record.samples.training
    means = record.index.mean_rates(training[int((1 - defaults.RATE_WINDOW) * len(training)) :])
    rates = {number: dict(peaks) for number, peaks in record.run.rates.items()}
    for (number, name), mean in zip(record.manifest.slots, means.tolist(), strict=True):
        if mean > 0 and name in rates.get(str(number), ()):
            rates[str(number)][name] = min(float(f"{mean:.9g}"), rates[str(number)][name])
    return rates


@torch.no_grad()
def reset_averages(module: nn.Module, run: TrainingRun) -> None:
    """Set each moving average that the module keeps of a parameter to that parameter, as at the start of training."""
    if run.self_updated:
        tensors = tensors_of(module)
        for average, parameter in run.self_updated.items():
            if average in tensors and parameter in tensors:
                tensors[average].copy_(tensors[parameter])
