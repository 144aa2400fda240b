"""What a run put between its loader and its model: transfer hooks, precision and the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import is_lightning_module, namespace_of, quiet_lightning
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, copy_tensors, map_tensors

QUIET_TRAINER = {  # the options of a Trainer that runs on one device, and prints and writes nothing
    "devices": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "logger": False,
}


@dataclass(frozen=True)
class Setup:
    """The Trainer, DataModule, batch size and device with which a model is run outside a fit."""

    trainer: Trainer | None = None  # for its precision, and for hooks and steps that read it
    datamodule: LightningDataModule | None = None
    batch_size: int | None = None
    device: torch.device | None = None  # None leaves each model where it is

    @classmethod
    def of(
        cls,
        *models: nn.Module,
        datamodule: LightningDataModule | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        device: torch.device | None = None,
    ) -> "Setup":
        """Return a Setup whose missing values come from the last Trainer of the first model that has one."""
        trainer = next(filter(None, map(trainers.attached_trainer, models)), None)
        if trainer:
            datamodule = trainers.datamodule_of(trainer) if datamodule is None else datamodule
            batch_size = batch_size or trainers.batch_size_of(trainer)
            if precision not in (None, trainer.precision):
                trainer = None
        if trainer is None and (precision is not None or is_lightning_module(models[0])):
            trainer = _idle_trainer(models[0], precision, device)
        return cls(trainer, datamodule, batch_size, device)

    def transferred(self, model: nn.Module, batch: Batch) -> Batch:
        """Return a copy of a loader's batch as `training_step` would get it."""
        weight = typical_weight(model)
        batch = copy_tensors(batch)
        hooks = {name: getattr(model, name) for name in trainers.TRANSFER_HOOKS} if is_lightning_module(model) else {}
        hooks |= {name: getattr(self.datamodule, name) for name in trainers.transfer_hooks(self.datamodule)}
        before, transfer, after = map(hooks.get, trainers.TRANSFER_HOOKS)
        if weight.dtype != torch.float32:
            batch = map_tensors(batch, lambda each: each.to(weight.dtype) if each.is_floating_point() else each)
        batch = before(batch, 0) if before else batch
        batch = transfer(batch, weight.device, 0) if transfer else move_data_to_device(batch, weight.device)
        return after(batch, 0) if after else batch

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """Run the model in the Trainer's precision. The Trainer says that it is validating, so no hook augments."""
        if self.trainer is None:
            yield
            return
        with (
            trainers.validating(self.trainer, model, self.datamodule),
            trainers.precision_context(self.trainer, typical_weight(model).dtype),
        ):
            yield


def _idle_trainer(model: nn.Module, precision: str | None, device: torch.device | None) -> Trainer:
    """Return a Trainer that never fits. It supplies the precision, and a `self.trainer` for the module to read."""
    accelerator = "cuda" if (device or typical_weight(model).device).type == "cuda" else "cpu"
    try:
        with quiet_lightning():
            return namespace_of(model).Trainer(accelerator=accelerator, precision=precision, **QUIET_TRAINER)
    except ValueError as error:
        raise AmnesiaError(f"Cannot score with `precision` {precision!r}: {error}") from error
