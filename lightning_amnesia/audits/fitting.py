"""Training a throwaway model in a Trainer that leaves nothing behind."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.setup import QUIET_TRAINER, Setup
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


@dataclass
class _Batches:
    """Wraps a list of batches, which Lightning would otherwise take for a list of loaders."""

    batches: Sequence[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class _PrepareFit(Callback):
    """Gives the accelerator the CPU's seed, and lets a scheduler run without the validation metric that it monitors."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_device(trainer.strategy.root_device, torch.initial_seed())
        for config in trainer.lr_scheduler_configs:
            config.strict = False


def fit_quietly(model: nn.Module, batches: Iterable[Batch], trainer_kwargs: Mapping[str, object]) -> None:
    """Train `model` with its own `training_step` and optimisers, and without its `configure_callbacks`."""
    if not is_lightning_module(model):
        raise AmnesiaError(f"{type(model).__name__} cannot be trained in a Trainer. Pass a LightningModule.")
    options = {**QUIET_TRAINER, "limit_val_batches": 0, "num_sanity_val_steps": 0, **trainer_kwargs}
    callbacks = options.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    options["callbacks"] = [*deepcopy(callbacks), _PrepareFit()]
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
    """Return a copy of `model` that was trained for `epochs` more, by default on the model's device."""
    device = next(model.parameters()).device
    try:
        copy = copy_of(model)
    except (RuntimeError, TypeError) as error:
        raise AmnesiaError(
            f"The comeback test cannot copy the model: {error}. Audit a model freshly loaded from its checkpoint."
        ) from error
    options = {"max_epochs": epochs, **trainer_kwargs}
    if "accelerator" not in options:
        options["accelerator"] = device.type
        options.setdefault("devices", [device.index] if device.type == "cuda" else 1)
    with with_hooks_of(copy, setup.datamodule, transfer_hooks(setup.datamodule)):
        fit_quietly(copy, batches, options)
    return copy.to(device)
