"""Forget-set and retain-set curves, through the Trainer's logger."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_amnesia.errors import AmnesiaError, Check
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.sets import as_held, comparable_sets, scoring
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import Callback, isolate_rng
from lightning_amnesia.samples.batches import Batch


class ForgettingMetrics(Callback):
    """Logs accuracy and loss on the samples to forget and on samples to keep.

    Args:
        forget: batches of the samples that are, or may be, forgotten.
        retain: batches of samples that the model should keep.
        predict: `predict(model, batch)` where neither `forward` nor `training_step` gives each sample a score.
        every_n_steps: how often to measure during training; by default after each epoch.
    """

    def __init__(
        self,
        forget: Iterable[Batch],
        retain: Iterable[Batch],
        *,
        predict: Predict | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        self.sets = {"forget": forget, "retain": retain}
        for name, batches in self.sets.items():
            if isinstance(batches, Iterator):
                raise AmnesiaError(f"`{name}` can be read only once. Pass a DataLoader or a list of batches.")
        if every_n_steps is not None and every_n_steps < 1:
            raise AmnesiaError(f"every_n_steps is {every_n_steps}. Pass 1 or more, or None for once an epoch.")
        self.predict = predict
        self.every_n_steps = every_n_steps
        self.loggers: list[Logger] = []  # those of the last fit, so that unlearning continues its curves
        self._logged_step = -1

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Return `forget_loss` and `retain_loss`, and for classifiers `forget_accuracy` and `retain_accuracy`."""
        return self._evaluate(model, Setup.of(model))

    def _evaluate(self, model: nn.Module, setup: Setup) -> dict[str, float]:
        values: dict[str, float] = {}
        sets, _ = comparable_sets(self.sets, model, self.predict, setup)
        for name, batches in sets.items():
            values |= self._measure(model, name, batches, setup)
        return values

    def _measure(self, model: nn.Module, name: str, batches: Iterable[Batch], setup: Setup) -> dict[str, float]:
        """Return one set's mean accuracy and loss. A sample whose loss is NaN makes the mean infinite."""
        correct, losses = [], []
        # The loader may share its generator with the training loader, or be that loader.
        with isolate_rng(0, batches), scoring(model, self.predict, setup) as score:
            for held in map(as_held, batches):
                scores = score(held.batch)
                losses.append(scores.loss[: held.own].nan_to_num(nan=torch.inf, posinf=torch.inf).cpu())
                if scores.correct is not None:
                    correct.append(scores.correct[: held.own].cpu())
        if not losses:
            raise AmnesiaError(f"The `{name}` loader gave no batch. Give it at least one sample.")
        columns = {f"{name}_accuracy": correct, f"{name}_loss": losses}
        return {key: float(torch.cat(parts).double().mean()) for key, parts in columns.items() if parts}

    def log_to(
        self, loggers: Iterable[Logger], model: nn.Module, step: int, setup: Setup | None = None
    ) -> dict[str, float]:
        """Evaluate, and write the values at `step` under `amnesia/`."""
        values = self._evaluate(model, setup or Setup.of(model))
        for logger in loggers:
            logger.log_metrics({f"amnesia/{key}": value for key, value in values.items()}, step=step)
        return values

    def log_checks(self, loggers: Iterable[Logger], checks: Mapping[str, Check], step: int) -> None:
        """Write each check's figures under `amnesia_checks/`. `passed` is 1 or 0, and absent if it can't tell."""
        values = {
            f"amnesia_checks/{name}/{key}": float(value)
            for name, check in checks.items()
            for key in ("before", "after", "limit", "points", "passed")
            if (value := getattr(check, key)) is not None
        }
        if values:
            for logger in loggers:
                logger.log_metrics(values, step=step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loggers = list(trainer.loggers)
        self._logged_step = trainer.global_step
        # Score one batch of each set, so that a wrong format fails now and not after an epoch. A model with lazy
        # weights is skipped, since that call would initialise them.
        if self.loggers and not any(map(is_lazy, pl_module.parameters())):
            setup = Setup.of(pl_module)
            sets, _ = comparable_sets(self.sets, pl_module, self.predict, setup)
            for name, batches in sets.items():
                with isolate_rng(0, batches):
                    first = list(islice(batches, 1))
                self._measure(pl_module, name, first, setup)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if self.every_n_steps and trainer.global_step - self._logged_step >= self.every_n_steps:
            self._log_training(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._logged_step:
            self._log_training(trainer, pl_module)

    def _log_training(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_step = trainer.global_step
        if trainer.loggers:
            self.log_to(trainer.loggers, pl_module, trainer.global_step)
