"""Forget-set and retain-set curves, through the Trainer's logger."""

from collections.abc import Iterable, Iterator
from itertools import islice

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn.parameter import is_lazy
from torchmetrics import MeanMetric

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import Predict, labels_of, score_batches
from lightning_amnesia.internals.frameworks import Callback, evaluating, isolate_rng
from lightning_amnesia.samples.batches import Batch


class ForgettingMetrics(Callback):
    """Logs accuracy and loss on the samples to forget and on samples to keep.

    Args:
        forget: batches of the samples that are, or may be, forgotten.
        retain: batches of samples that the model should keep.
        predict: `predict(model, batch)` for batches other than `(inputs, labels, ...)` and Hugging Face dicts.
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
        """`forget_loss` and `retain_loss`, and for tasks with classes `forget_accuracy` and `retain_accuracy`."""
        values: dict[str, float] = {}
        with evaluating(model):
            for name, batches in self.sets.items():
                values |= {f"{name}_{key}": value for key, value in self._measure(model, name, batches).items()}
        return values

    def _measure(self, model: nn.Module, name: str, batches: Iterable[Batch]) -> dict[str, float]:
        means: dict[str, MeanMetric] = {}
        with isolate_rng(0, batches):  # it may share its generator with the training loader, or be that loader
            for scores in score_batches(model, batches, self.predict):
                for key, values in (("accuracy", scores.correct), ("loss", scores.loss)):
                    if values is not None:
                        if key not in means:
                            means[key] = MeanMetric(sync_on_compute=False)
                        means[key].update(values.nan_to_num(nan=float("inf"), posinf=float("inf")).cpu())
        if not means:
            raise AmnesiaError(f"The `{name}` loader gave no batch. Give it at least one sample.")
        return {key: float(mean.compute()) for key, mean in means.items()}

    def log_to(self, loggers: Iterable[Logger], model: nn.Module, step: int) -> dict[str, float]:
        """Evaluate, and write the values at `step` under `amnesia/`."""
        values = self.evaluate(model)
        for logger in loggers:
            logger.log_metrics({f"amnesia/{key}": value for key, value in values.items()}, step=step)
        return values

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loggers, self._logged_step = list(trainer.loggers), trainer.global_step
        if self.loggers:  # a batch that we cannot read must show now, and not after an epoch
            lazy = any(map(is_lazy, pl_module.parameters()))
            with evaluating(pl_module), trainer.precision_plugin.forward_context():
                for name, batches in self.sets.items():
                    with isolate_rng(0, batches):
                        first = list(islice(batches, 1))
                    if not lazy:
                        self._measure(pl_module, name, first)
                    elif first and not self.predict:  # a forward pass would initialise the lazy weights
                        labels_of(first[0])

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if self.every_n_steps and trainer.global_step - self._logged_step >= self.every_n_steps:
            self._log_training(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._logged_step:
            self._log_training(trainer, pl_module)

    def _log_training(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_step = trainer.global_step
        if trainer.loggers:
            with trainer.precision_plugin.forward_context():
                self.log_to(trainer.loggers, pl_module, trainer.global_step)
