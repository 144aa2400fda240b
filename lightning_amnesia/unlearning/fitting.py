"""Running a request's Trainer: the training run's options and the user's, and none of its side effects."""

import logging
import math
import os
import pickle
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import is_overridden

from lightning_amnesia.errors import RequestError
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.frameworks import NAMESPACES, namespace_of
from lightning_amnesia.recording import internals
from lightning_amnesia.recording.callback import AmnesiacCallback
from lightning_amnesia.recording.ranks import in_process_group
from lightning_amnesia.recording.weights import is_sharded
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.unlearning.context import Context, Outcome
from lightning_amnesia.unlearning.repair import Repair

_INHERITED = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
_LENGTHS = ("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches", "fast_dev_run")
_PATIENCE = 120
_LEFT_OUT = (
    AmnesiacCallback,
    ForgettingMetrics,
    *(kind for space in NAMESPACES for kind in (space.callbacks.Checkpoint, space.callbacks.EarlyStopping)),
)


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise RequestError(f"`model` is a {type(model).__name__}. Pass the LightningModule; load a checkpoint first.")
    if any(map(is_sharded, model.parameters())):
        raise RequestError(
            "The model is sharded. Load its checkpoint into a whole model in one process, and pass that."
        )


def runs_on_every_rank(trainer: Any, given: dict[str, Any]) -> bool:
    """Whether each rank runs the user's script, and so its own call of `unlearn`."""
    together = trainer.world_size > 1 and not _spawns(trainer) if trainer else _joins_the_group(given)
    if together and in_process_group() and not internals.all_ranks_arrive(_PATIENCE):
        raise RequestError(
            f"The other ranks did not call unlearn() within {_PATIENCE} seconds. Call it on every rank, or on one "
            "with trainer_kwargs={'devices': 1}."
        )
    return together


def _joins_the_group(given: dict[str, Any]) -> bool:
    return in_process_group() and given.get("devices") != 1


def _spawns(trainer: Any) -> bool:
    return "MultiProcessing" in type(trainer.strategy.launcher).__name__


def find_data(model: Any, data: Any) -> Any:
    """`data`, or else the module itself if it makes its own loader, or else what its last Trainer was given."""
    lightning = namespace_of(model)
    if not isinstance(model, lightning.LightningModule):
        raise RequestError(f"A {type(model).__name__} cannot be trained. Pass the LightningModule, or repair=0.")
    if data is not None:
        if isinstance(data, torch.utils.data.Dataset):
            raise RequestError("`data` is a Dataset. Pass the training DataLoader or LightningDataModule.")
        return data
    trainer = internals.attached_trainer(model)
    last = trainer and internals.given_training_data(trainer)
    if last is not None:
        return last
    if is_overridden("train_dataloader", model, lightning.LightningModule):
        return model
    raise RequestError(
        "This request needs the training data, and the model has none. Pass data=<the training DataLoader or "
        "LightningDataModule>, or repair=0 to subtract recorded steps without a repair."
    )


def make_trainer(model: Any, store: DeltaStore, method: str, given: dict[str, Any]) -> Any:
    """A Trainer without our callback yet. It is made early, as it says which rank this process is."""
    training = store.manifest.training
    on_cuda = training.get("device") == "cuda" and torch.cuda.is_available()
    options = {name: training[name] for name in _INHERITED if name in training}
    options |= {"accelerator": "cuda" if on_cuda else "cpu", "devices": 1, "enable_progress_bar": False}
    if in_process_group() and not {"devices", "strategy"} & given.keys():
        nodes = training.get("nodes", 1)
        options |= {"strategy": "ddp", "devices": torch.distributed.get_world_size() // nodes, "num_nodes": nodes}
    if "plugins" in given:
        del options["precision"]
    options |= given
    if method != "retrain":
        options = {name: value for name, value in options.items() if name not in _LENGTHS}
        options |= {"max_epochs": 1, "limit_val_batches": 0}
    elif not {"max_epochs", "max_steps"} & given.keys():
        options["max_epochs"] = max(1, training["epochs"])
        options["max_steps"] = int((store.index.steps()["kind"][store.lineage] == TRAINING).sum())
    callbacks = options.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, (list, tuple)) else [callbacks]
    options |= {
        "callbacks": [callback for callback in callbacks if not isinstance(callback, _LEFT_OUT)],
        "logger": given.get("logger", namespace_of(model).loggers.logger.DummyLogger()),  # modules use self.logger
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "reload_dataloaders_every_n_epochs": 0,
        "overfit_batches": 0,
    }
    with _quiet():
        return namespace_of(model).Trainer(**options)


def loggers_for(model: Any, metrics: Any, trainer: Any, given: dict[str, Any], training: dict[str, Any]) -> list[Any]:
    """Where the request's curves go: where the user says, or else where the training run's went."""
    if "logger" in given:
        return (
            list(trainer.loggers) if trainer else [logger for logger in _as_list(given["logger"]) if logger is not True]
        )
    if metrics is None or metrics.loggers:
        return metrics.loggers if metrics else []
    folder = training.get("tensorboard")
    if folder and os.path.isdir(folder):
        return [namespace_of(model).loggers.TensorBoardLogger(folder, name="", version="", default_hp_metric=False)]
    return []


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value] if value else []


def repair_steps(share: float, training_steps: int, optimizers: int) -> int:
    return math.ceil(share * training_steps / max(optimizers, 1) - 1e-9)


def fit(trainer: Any, model: Any, data: Any, context: Context, validation: Any = None) -> Outcome:
    with ExitStack() as stack:
        handover = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "outcome" if _spawns(trainer) else None
        repair = Repair(context, handover)
        stack.callback(repair.close)
        stack.enter_context(_quiet())
        last = internals.attached_trainer(model)
        if (
            last
            and last.datamodule is data
            and not is_overridden("teardown", data, namespace_of(model).LightningDataModule)
        ):
            stack.callback(
                internals.MethodPatch(data, "setup", _nothing).undo
            )  # a second setup() may split the data anew
        stack.enter_context(_as_found(model))
        trainer.callbacks.insert(0, repair)
        internals.continue_curves_from(trainer, context.logger_step)
        _train_mode(model, context.transaction.manifest.training)
        try:
            is_datamodule = isinstance(data, namespace_of(model).LightningDataModule)
            trainer.fit(model, None if data is model else data, None if is_datamodule else validation)
        except SystemExit:
            if not isinstance(repair.exception, KeyboardInterrupt):
                raise
        if isinstance(repair.exception, KeyboardInterrupt):  # Lightning turns it into an exit
            raise repair.exception
        outcome = pickle.loads(handover.read_bytes()) if handover and handover.exists() else repair.outcome
    if outcome is None:
        raise RequestError("The request's Trainer ended without training. Check `data` and trainer_kwargs.")
    return outcome


def _nothing(*_: Any, **__: Any) -> list[Any]:
    return []


def _train_mode(model: Any, training: dict[str, Any]) -> None:
    """Lightning leaves modes as it finds them, so put each submodule in the one that it was trained in."""
    evaluated = set(training.get("eval_mode", ()))
    for name, module in model.named_modules():
        module.training = internals.plain_name(name) not in evaluated


@contextmanager
def _as_found(model: Any) -> Iterator[None]:
    """Afterwards the module has its own Trainer, modes, device and types again, and Ctrl-C its own handler."""
    trainer, weight = internals.attached_trainer(model), next(model.parameters())
    device, dtype = weight.device, weight.dtype
    modes = [(module, module.training) for module in model.modules()]
    needs = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    handler = signal.getsignal(signal.SIGINT)
    no_callbacks = internals.MethodPatch(model, "configure_callbacks", _nothing)  # they may save checkpoints
    try:
        yield
    finally:
        no_callbacks.undo()
        model.trainer = trainer
        model.zero_grad()
        model.to(device)
        if next(model.parameters()).dtype != dtype:
            model.to(dtype)
        for module, mode in modes:
            module.training = mode
        for parameter, needed in needs:
            parameter.requires_grad_(needed)
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _quiet() -> Iterator[None]:
    """The user has seen Lightning's banners and tips once already."""
    names = [f"{package}.utilities.rank_zero" for package in ("lightning.pytorch", "lightning.fabric")]
    loggers = [logging.getLogger(name) for name in (*names, "pytorch_lightning.utilities.rank_zero")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\.")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
