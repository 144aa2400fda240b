"""Running a request's Trainer, and leaving the module as it was found apart from its weights."""

import gc
import pickle
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import uuid4

from lightning.pytorch import Callback, LightningModule
from lightning_utilities import is_overridden
from torch.utils.data import DataLoader

from lightning_amnesia.errors import AmnesiaError, Check, RequestError
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.distributed import alone
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import (
    NAMESPACES,
    callback_types,
    is_lightning_module,
    namespace_of,
    quiet_lightning,
)
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.tensors import SampleGradients, typical_weight
from lightning_amnesia.samples.loaders import WrongRows
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.hooks import Hooks, Report
from lightning_amnesia.training.job import Data, Job
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.repair import timeline_at
from lightning_amnesia.training.start import check_start
from lightning_amnesia.training.trainer import differences, make_trainer, on_one_device, usable_callbacks
from lightning_amnesia.training.validation import open_validator


def run_fit(
    job: Job, trainer: RequestTrainer, model: LightningModule, data: Data | None, hooks: Hooks[Report]
) -> Report:
    """Train `model` on the retained part of `data`, and add what that does to `job.changes`."""
    fit, run, lightning = Fit(trainer, job), job.run, namespace_of(model)
    validation = job.settings.validation if isinstance(job.settings.validation, DataLoader) else job.last_validation
    handover = Path(job.scratch, f"outcome-{uuid4().hex}") if request_fit.spawns(trainer) else None
    loop = RequestLoop(fit, hooks, model, handover)
    if hooks.kind == TRAINING and job.last_validation is not None:
        validation = job.last_validation
    job.changes.notices += differences(trainer, run) if hooks.validates else ()
    if trainer.strategy.root_device.type != "cpu":
        gc.collect()  # an earlier Trainer, such as a control's, may still hold the device's memory
    hooks.configure(fit)
    trainers.callbacks_of(trainer).insert(0, loop)
    trainer.around_run = loop.running
    trainers.continue_curves_from(trainer, job.changes.progress.logger_step)
    with ExitStack() as stack:
        stack.enter_context(quiet_lightning())
        if finding.is_datamodule(data):
            validation = None
            stack.callback(setattr, data, "trainer", data.trainer)
            if job.data_is_set_up:
                stack.enter_context(request_fit.skipping_setup(data))
        stack.enter_context(as_found(model))
        own_callbacks = partial(_own_callbacks, hooks.kind == TRAINING, loop.closing)
        stack.enter_context(request_fit.changing_own_callbacks(model, own_callbacks))
        if not is_overridden("configure_optimizers", model, lightning.LightningModule):
            stack.enter_context(request_fit.making_optimizers(model, partial(optimizers.from_the_record, model, run)))
        if hooks.kind != TRAINING:
            optimizers.set_modes(model, run)
        try:
            trainer.fit(model, data, validation)
        except SystemExit:
            if not isinstance(loop.exception, KeyboardInterrupt):
                raise
        if isinstance(loop.exception, KeyboardInterrupt):  # Lightning turns it into an exit
            raise loop.exception
    outcome = pickle.loads(handover.read_bytes()) if handover and handover.exists() else loop.outcome
    if outcome is None:
        raise RequestError("The request's Trainer ended without training. Check `data` and `trainer_kwargs`.")
    job.changes, report = outcome
    return report


def check_without_training(job: Job, model: LightningModule) -> None:
    """For a change that needed no Trainer: measures what the data at hand allows."""
    settings, last = job.settings, trainers.attached_trainer(model)
    owners = [settings.data, model, last and trainers.datamodule_of(last)]
    job.changes.checks = dict.fromkeys(("forgetting", "retained", "validation"), Check.unknown("no data was given"))
    given = settings.data, settings.validation, settings.tolerance, last
    if not is_lightning_module(model) or not (any(map(_has_data, owners)) or any(each is not None for each in given)):
        return
    with suppress(RequestError):  # while the model still has its own Trainer; the checks will say if there is none
        settings = replace(settings, data=finding.training_data(model, settings.data, settings.ids))
    placement = {key: value for key, value in settings.trainer_kwargs.items() if key in ("accelerator", "precision")}
    trainer = make_trainer(model, on_one_device(settings.trainer_kwargs, job.run) | placement, job.run, job.scratch)
    trainer.timeline, fit = timeline_at(job, 0), Fit(trainer, job)
    with quiet_lightning(), as_found(model), FileGuard(job.scratch, job.transaction.folder).active(), fit.patches:
        fit.patches.enter_context(alone())
        trainers.attach(trainer, model, next(filter(finding.is_datamodule, owners), None))
        optimizers.set_modes(model, job.run)
        unknown, sample_gradients = None, SampleGradients(model)
        sample_gradients.collect(False)
        fit.patches.callback(sample_gradients.collect)
        try:
            finding.check_hooks(model, settings.data, settings.ids, job.run)
            fit.open_data(finding.training_loaders(model, settings.data, settings.ids))
        except WrongRows:
            raise
        except AmnesiaError as error:  # this request needs no data, so that is no reason to refuse it
            unknown = Check.unknown(str(error).rstrip("."))
        fit.validate_on(open_validator(trainer, job, fit.ranks))
        if fit.validator:
            with fit.given_weights():
                job.changes.validation["before"] = fit.validator.loss()
            job.changes.validation["after"] = fit.validator.loss()
        job.changes.checks = Checker(fit).checks()
        if unknown:
            job.changes.checks |= {"forgetting": unknown, "retained": unknown}
        else:
            check_start(fit)


def _has_data(owner: object) -> bool:
    hooks = "train_dataloader", "val_dataloader"
    bases = [kind for space in NAMESPACES for kind in (space.LightningModule, space.LightningDataModule)]
    return any(isinstance(owner, base) and is_overridden(hook, owner, base) for base in bases for hook in hooks)


def _own_callbacks(replays: bool, closing: Callback, own: Sequence[Callback] | Callback) -> list[Callback]:
    """They are part of the module's recipe, apart from those that a request never runs."""
    kept = usable_callbacks(own, replays)
    return [*(callback for callback in kept if not isinstance(callback, callback_types("ProgressBar"))), closing]


@contextmanager
def as_found(model: LightningModule) -> Iterator[None]:
    """Afterwards the module has its own Trainer, modes, device and types again, and Ctrl-C its own handler."""
    trainer, weight = trainers.attached_trainer(model), typical_weight(model)
    device, dtype = weight.device, weight.dtype
    modes = [(module, module.training) for module in model.modules()]
    needs = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        model.trainer = trainer  # type: ignore[assignment]
        model.zero_grad()
        model.to(device)
        if typical_weight(model).dtype != dtype:
            model.to(dtype)
        for module, mode in modes:
            module.training = mode
        for parameter, needed in needs:
            parameter.requires_grad = needed
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGINT, handler)
