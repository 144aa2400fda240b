"""Running a request's Trainer, and leaving the module as it was found apart from its weights."""

import gc
import pickle
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

from lightning.pytorch import Callback, LightningModule
from torch import multiprocessing
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.frameworks import (
    callback_types,
    overrides,
    quiet_lightning,
)
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.hooks import Hooks, Report
from lightning_amnesia.training.job import Data, Job
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.trainer import differences, usable_callbacks


def run_fit(
    job: Job, trainer: RequestTrainer, model: LightningModule, data: Data | None, hooks: Hooks[Report]
) -> Report:
    """Train `model` on the retained part of `data`, and add what that does to `job.changes`."""
    fit, run = Fit(trainer, job), job.run
    validation = job.settings.validation if isinstance(job.settings.validation, DataLoader) else job.last_validation
    handover = Path(job.scratch, f"outcome-{uuid4().hex}") if request_fit.spawns(trainer) else None
    loop = RequestLoop(fit, hooks, model, handover)
    if hooks.kind == TRAINING and job.last_validation is not None:
        validation = job.last_validation
    job.changes.notices += differences(trainer, run) if hooks.gives_result else ()
    if trainer.strategy.root_device.type != "cpu":
        gc.collect()  # an earlier Trainer, such as a control's, may still hold the device's memory
    hooks.configure(fit)
    trainers.callbacks_of(trainer).insert(0, loop)
    trainer.around_run = loop.running
    trainers.continue_curves_from(trainer, job.changes.progress.logger_step)
    with ExitStack() as stack:
        stack.enter_context(quiet_lightning())
        if handover:  # by default, each tensor that goes to another process keeps a file handle open
            stack.callback(multiprocessing.set_sharing_strategy, multiprocessing.get_sharing_strategy())
            multiprocessing.set_sharing_strategy("file_system")
        if finding.is_datamodule(data):
            validation = None
            stack.callback(setattr, data, "trainer", data.trainer)
            if job.data_is_set_up:
                stack.enter_context(request_fit.skipping_setup(data))
        stack.enter_context(as_found(model))
        own_callbacks = partial(_own_callbacks, hooks.kind == TRAINING, loop.closing)
        stack.enter_context(request_fit.changing_own_callbacks(model, own_callbacks))
        if not overrides(model, "configure_optimizers"):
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
    if hooks.kind != TRAINING and not handover:
        job.data_is_set_up |= finding.stays_set_up(data)
    return report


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
