"""The loggers and the checkpoint callback that hooks expect to find, all writing to a scratch folder."""

import os
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_amnesia.internals.frameworks import Callback, namespace_of, overrides
from lightning_amnesia.store.run import TrainingRun

_END_HOOKS = ("on_train_end", "on_fit_end", "teardown")


class _Experiment:
    """Takes any call, attribute and item, as in `experiment["images"].append(...)`."""

    def __getattr__(self, name: str) -> "_Experiment":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "_Experiment":
        return self

    __getitem__ = __setitem__ = __call__


class _OfflineLogger(DummyLogger):
    """For a service such as Weights & Biases, where a request must not start or extend a run unasked."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    experiment = _Experiment()  # type: ignore[assignment]
    log_dir = save_dir = root_dir = property(lambda self: self.folder)  # type: ignore[assignment]

    def __getattr__(self, name: str) -> _Experiment:
        return getattr(self.experiment, name)


def logger_stand_ins(model: LightningModule, run: TrainingRun, scratch: str) -> list[Logger]:
    """One for each of the run's loggers, and at least one: callbacks such as LearningRateMonitor need it."""
    made = []
    for number, kind in enumerate(run.loggers or [""]):
        folder = os.path.join(scratch, f"logger-{number}")
        os.makedirs(os.path.join(folder, "lightning_logs", "version_0"), exist_ok=True)
        local = kind in ("TensorBoardLogger", "CSVLogger")
        made.append(getattr(namespace_of(model).loggers, kind)(folder, version=0) if local else _OfflineLogger(folder))
    return made


def checkpoint_stand_in(model: LightningModule, run: TrainingRun, scratch: str) -> list[Callback]:
    """A ModelCheckpoint that has the run's best score and saves nothing, if the run had one."""
    if run.checkpointing is None:
        return []
    folder, recorded = os.path.join(scratch, "checkpoints"), run.checkpointing
    os.makedirs(folder, exist_ok=True)
    kind = namespace_of(model).callbacks.ModelCheckpoint
    saver = kind(folder, monitor=recorded.get("monitor"), mode=recorded.get("mode", "min"), save_top_k=0)
    if recorded.get("best_model_score") is not None:
        saver.best_model_score = saver.current_score = torch.tensor(recorded["best_model_score"])
    return [saver]


class SaveBestStandIn(Callback):
    """Gives the module's end hooks a best checkpoint to load or export. The run's own would bring the samples back."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saver: Any = trainer.checkpoint_callback
        if saver and any(overrides(pl_module, hook) for hook in _END_HOOKS):
            saver.best_model_path = saver.last_model_path = os.path.join(saver.dirpath, "best.ckpt")
            trainer.save_checkpoint(saver.best_model_path)
