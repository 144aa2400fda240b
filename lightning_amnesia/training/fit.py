"""Running a request's Trainer, and leaving the module as it was found apart from its weights."""

import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning_utilities import is_overridden
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import NAMESPACES, callback_types, namespace_of, quiet_lightning
from lightning_amnesia.internals.patch import MethodPatch, do_nothing
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.requests.context import Context, Outcome
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.hooks import Hooks
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.repair import timeline_at
from lightning_amnesia.training.trainer import differences, make_trainer, spawns, usable_callbacks
from lightning_amnesia.training.validation import open_validator


def fit(trainer: RequestTrainer | None, model: LightningModule, hooks: Hooks) -> Outcome:
    """Train `model`, which need not be the request's own, on the request's data."""
    assert trainer
    context, lightning = hooks.context, namespace_of(model)
    data, validation = (
        finding.training_data(context.request.model, context.request.data, context.request.ids),
        context.last_validation,
    )
    if isinstance(context.request.validation, DataLoader):
        validation = context.request.validation
    handover = Path(context.scratch, "outcome") if spawns(trainer) else None
    loop = RequestLoop(trainer, hooks, handover)
    hooks.notices += differences(trainer, hooks.run)
    hooks.configure(trainer)
    trainers.callbacks_of(trainer).insert(0, loop)
    trainer.around_run = loop.running
    trainers.continue_curves_from(trainer, context.start.logger_step)
    with ExitStack() as stack:
        stack.enter_context(quiet_lightning())
        last = trainers.attached_trainer(context.request.model)
        if finding.is_datamodule(data):
            validation = None
            stack.callback(setattr, data, "trainer", data.trainer)
            if (
                last
                and trainers.datamodule_of(last) is data
                and not is_overridden("teardown", data, lightning.LightningDataModule)
            ):
                stack.enter_context(MethodPatch(data, "setup", do_nothing))  # a second one may split the data anew
        stack.enter_context(as_found(model))
        stack.enter_context(
            MethodPatch(model, "configure_callbacks", partial(_own_callbacks, hooks.kind == TRAINING, loop.closing))
        )
        if not is_overridden("configure_optimizers", model, lightning.LightningModule):
            vars(model)["configure_optimizers"] = partial(optimizers.from_the_record, model, hooks.run)
            stack.callback(vars(model).pop, "configure_optimizers")
        train_mode(model, hooks.run)
        try:
            trainer.fit(model, data, validation)
        except SystemExit:
            if not isinstance(loop.exception, KeyboardInterrupt):
                raise
        if isinstance(loop.exception, KeyboardInterrupt):  # Lightning turns it into an exit
            raise loop.exception
    outcome = pickle.loads(handover.read_bytes()) if handover and handover.exists() else loop.outcome
    if outcome is None:
        raise RequestError("The request's Trainer ended without training. Check `data` and trainer_kwargs.")
    return outcome


@contextmanager
def validating(context: Context) -> Iterator[dict[str, float]]:
    """For a change that needs no training: fills in the validation loss before and after it, if there is one."""
    request, figures = context.request, dict[str, float]()
    model, lightning = request.model, namespace_of(request.model)
    last = trainers.attached_trainer(model)
    owners = [request.data, model, last and trainers.datamodule_of(last)]
    offered = [owner for owner in owners if _has_validation(owner)]
    wanted = offered or any(x is not None for x in (request.validation, request.tolerance, context.last_validation))
    if not wanted or not isinstance(model, lightning.LightningModule):
        yield figures
        return
    alone = replace(
        request,
        trainer_kwargs={"devices": 1}
        | {key: request.trainer_kwargs[key] for key in request.trainer_kwargs.keys() & {"accelerator", "precision"}},
    )
    trainer = make_trainer(alone, context.run, False, context.scratch)
    trainer.timeline = timeline_at(context, 0)
    datamodule = next(filter(finding.is_datamodule, owners), None)
    with quiet_lightning(), as_found(model):
        trainers.attach(trainer, model, datamodule)
        validator = open_validator(trainer, context, Ranks(False))
        before = validator.loss() if validator else None
    yield figures
    if validator and before is not None:
        with quiet_lightning(), as_found(model):
            trainers.attach(trainer, model, datamodule)
            figures |= {"before": before, "after": validator.loss()}


def _has_validation(owner: Any) -> bool:
    bases = [kind for space in NAMESPACES for kind in (space.LightningModule, space.LightningDataModule)]
    return any(isinstance(owner, base) and is_overridden("val_dataloader", owner, base) for base in bases)


def _own_callbacks(from_scratch: bool, closing: Any, configure_callbacks: Callable[[], Any]) -> list[Any]:
    """They are part of the module's recipe, apart from those that a request never runs."""
    kept = usable_callbacks(configure_callbacks(), from_scratch)
    return [*(callback for callback in kept if not isinstance(callback, callback_types("ProgressBar"))), closing]


def train_mode(model: LightningModule, run: TrainingRun) -> None:
    """Lightning leaves modes as it finds them, so put each submodule in the one that it was trained in."""
    evaluated = set(run.eval_mode)
    for name, module in model.named_modules():
        module.training = plain_name(name) not in evaluated


@contextmanager
def as_found(model: LightningModule) -> Iterator[None]:
    """Afterwards the module has its own Trainer, modes, device and types again, and Ctrl-C its own handler."""
    trainer, weight = trainers.attached_trainer(model), next(model.parameters(), None)
    device, dtype = (None, None) if weight is None else (weight.device, weight.dtype)
    modes = [(module, module.training) for module in model.modules()]
    needs = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        model.trainer = trainer  # type: ignore[assignment]
        model.zero_grad()
        if device is not None:
            model.to(device)
            if next(model.parameters()).dtype != dtype:
                model.to(dtype)
        for module, mode in modes:
            module.training = mode
        for parameter, needed in needs:
            parameter.requires_grad = needed
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGINT, handler)
