"""Training a throwaway model in a Trainer that leaves nothing behind."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.attributes import with_hooks_of, without_own_callbacks
from lightning_amnesia.internals.copying import copy_of
from lightning_amnesia.internals.frameworks import (
    Callback,
    is_lightning_module,
    namespace_of,
    quiet_lightning,
    seed_device,
)
from lightning_amnesia.internals.trainers import set_root_folder, transfer_hooks
from lightning_amnesia.samples.batches import Batch

_QUIET = {
    "devices": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "limit_val_batches": 0,
    "logger": False,
    "num_sanity_val_steps": 0,
}


@dataclass
class _Batches:
    """Lightning would take a bare list of batches for a list of loaders."""

    batches: Sequence[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class _Preparation(Callback):
    """Seeds the accelerator as the CPU was, and lets a scheduler that watches a validation metric go without it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_device(trainer.strategy.root_device, torch.initial_seed())
        for config in trainer.lr_scheduler_configs:
            config.strict = False


def fit_quietly(model: nn.Module, batches: Iterable[Batch], trainer_kwargs: Mapping[str, object]) -> None:
    """Train `model` with its own `training_step` and optimisers, and without its `configure_callbacks`."""
    if not is_lightning_module(model):
        raise AmnesiaError(f"{type(model).__name__} cannot be trained in a Trainer. Pass a LightningModule.")
    options = {**_QUIET, **trainer_kwargs}
    callbacks = options.get("callbacks") or []
    options["callbacks"] = [*deepcopy(callbacks if isinstance(callbacks, list) else [callbacks]), _Preparation()]
    if not model.training:
        model.train()
    with quiet_lightning(), without_own_callbacks(model), TemporaryDirectory() as scratch:
        trainer = namespace_of(model).Trainer(**options)
        set_root_folder(trainer, scratch)
        trainer.fit(model, _Batches(batches) if isinstance(batches, Sequence) else batches)
    if trainer.global_step == 0:
        raise AmnesiaError("The Trainer took no optimiser step. Check the data and, in Python, `trainer_kwargs`.")


def fine_tuned_copy(
    model: nn.Module, batches: Iterable[Batch], epochs: int, trainer_kwargs: Mapping[str, object], setup: Setup
) -> nn.Module:
    """A copy of `model`, trained on for `epochs` on the device that it is on."""
    device = next(model.parameters()).device
    try:
        copy = copy_of(model)
    except (RuntimeError, TypeError) as error:
        raise AmnesiaError(
            f"The comeback test cannot copy the model: {error}. Audit a model freshly loaded from its checkpoint."
        ) from error
    place = {"accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}
    if "accelerator" in trainer_kwargs:
        place = {}
    with with_hooks_of(copy, setup.datamodule, transfer_hooks(setup.datamodule)):
        fit_quietly(copy, batches, {**place, "max_epochs": epochs, **trainer_kwargs})
    return copy.to(device)
