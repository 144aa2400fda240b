"""The private parts of Lightning's WeightAveraging callback."""

from collections.abc import Callable

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_amnesia.internals.frameworks import callback_types
from lightning_amnesia.internals.patch import MethodPatch, private
from lightning_amnesia.internals.trainers import callbacks_of


def averaging_callbacks(trainer: Trainer) -> list[Callback]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, callback_types("WeightAveraging"))]


def average_of(callback: Callback) -> AveragedModel:
    return private(callback, "_average_model")


def patch_averaging(
    callback: Callback, update: Callable[..., None], swap: Callable[..., None], adopt: Callable[..., None]
) -> list[MethodPatch]:
    """Wrap the callback's methods that update the average, swap it in for validation, and copy it to the model."""
    return [
        MethodPatch(average_of(callback), "update_parameters", update),
        MethodPatch(callback, "_swap_models", swap),
        MethodPatch(callback, "_copy_average_to_current", adopt),
    ]


def restart_averages(trainer: Trainer, model: nn.Module) -> None:
    """Overwrite a Trainer's averaged weights with those of `model`, so that it neither uses nor saves the old ones."""
    for average in filter(None, map(average_of, averaging_callbacks(trainer))):
        with torch.no_grad():
            for own, new in zip(average.module.state_dict().values(), model.state_dict().values(), strict=True):
                own.copy_(new)
        average.n_averaged.zero_()
