"""Logging the user's ForgettingMetrics while a request works."""

import os
from dataclasses import dataclass, field

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn

from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.trainer import TrainerKwargs, as_list

_MEASUREMENTS = 4  # while a method works, besides those before and after it


@dataclass(frozen=True)
class Curves:
    """The user's metrics, if any, and the loggers that get them."""

    metrics: ForgettingMetrics | None = None
    loggers: list[Logger] = field(default_factory=list)

    def log_if_due(self, model: nn.Module, first_step: int, step: int, steps: float) -> None:
        """Log at a few of the `steps` of a fit or a correction, which began at the logger's `first_step`."""
        if self.metrics and self.loggers and step:
            every = self.metrics.every_n_steps or max(1, round(min(steps, 10**4) / _MEASUREMENTS))
            if step % every == 0:
                self.metrics.log_to(self.loggers, model, first_step + step)


def loggers_for(
    model: LightningModule,
    metrics: ForgettingMetrics | None,
    given: TrainerKwargs,
    trainer: Trainer | None,
    run: TrainingRun,
) -> list[Logger]:
    """Return the loggers that the user has chosen, or else one that continues the training run's TensorBoard curves."""
    if "logger" in given:
        chosen = as_list(given["logger"])
        if trainer and chosen:
            return list(trainer.loggers)
        return [logger for logger in chosen if logger is not True]
    if metrics is None:
        return []
    if metrics.loggers:
        return metrics.loggers
    if run.tensorboard and os.path.isdir(run.tensorboard):
        board = namespace_of(model).loggers.TensorBoardLogger
        return [board(run.tensorboard, name="", version="", default_hp_metric=False)]
    return []
