"""The loggers and the checkpoint callback that hooks expect to find, all writing to a scratch folder."""

import os
from typing import cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_amnesia.internals.frameworks import Callback, namespace_of, overrides
from lightning_amnesia.store.run import TrainingRun

_END_HOOKS = ("on_train_end", "on_fit_end", "teardown")


class _Experiment:
    """Accepts and ignores any call, attribute and item, as in `experiment["images"].append(...)`."""

    def __getattr__(self, name: str) -> "_Experiment":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "_Experiment":
        return self

    __getitem__ = __setitem__ = __call__


class _OfflineLogger(DummyLogger):
    """Replaces the logger of a service such as Weights & Biases. A request must not start or extend a run there."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    experiment = _Experiment()  # type: ignore[assignment]
    log_dir = save_dir = root_dir = property(lambda self: self.folder)  # type: ignore[assignment]

    def __getattr__(self, name: str) -> _Experiment:
        return getattr(self.experiment, name)


def logger_stand_ins(model: LightningModule, run: TrainingRun, scratch: str) -> list[Logger]:
    """Return a logger for each of the run's, and at least one: callbacks such as LearningRateMonitor need it."""
    loggers = []
    for number, class_name in enumerate(run.loggers or [""]):
        folder = os.path.join(scratch, f"logger-{number}")
        os.makedirs(os.path.join(folder, "lightning_logs", "version_0"), exist_ok=True)
        if class_name in ("TensorBoardLogger", "CSVLogger"):
            logger_class = getattr(namespace_of(model).loggers, class_name)
            loggers.append(logger_class(folder, version=0))
        else:
            loggers.append(_OfflineLogger(folder))
    return loggers


def checkpoint_stand_in(model: LightningModule, run: TrainingRun, scratch: str) -> Callback | None:
    """Return a ModelCheckpoint that has the run's best score and saves nothing, or None if the run had none."""
    recorded = run.checkpointing
    if recorded is None:
        return None
    folder = os.path.join(scratch, "checkpoints")
    os.makedirs(folder, exist_ok=True)
    saver = namespace_of(model).callbacks.ModelCheckpoint(
        folder, monitor=recorded.get("monitor"), mode=recorded.get("mode", "min"), save_top_k=0
    )
    if recorded.get("best_model_score") is not None:
        saver.best_model_score = saver.current_score = torch.tensor(recorded["best_model_score"])
    return saver


class SaveBestStandIn(Callback):
    """Saves the final weights as the best checkpoint, for the module's end hooks to load or export.

    The run's own best checkpoint would bring the samples back.
    """

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saver = cast(ModelCheckpoint | None, trainer.checkpoint_callback)
        if saver and any(overrides(pl_module, hook) for hook in _END_HOOKS):
            saver.best_model_path = saver.last_model_path = os.path.join(str(saver.dirpath), "best.ckpt")
            trainer.save_checkpoint(saver.best_model_path)
