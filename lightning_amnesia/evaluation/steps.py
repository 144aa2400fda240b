"""Calling a module's `training_step` and `validation_step` outside the training loop."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import NamedTuple, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_amnesia.internals.attributes import keeping_attributes, keeping_buffers, keeping_values, muted
from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.internals.request_fit import capturing_logs, without_steps
from lightning_amnesia.internals.trainers import takes_batch_idx
from lightning_amnesia.samples.batches import Batch

# A logged name that has only these words, such as "val_loss", is the total loss and not a part of it.
_TOTAL_LOSS_WORDS = {"loss", "total", "val", "valid", "validation", "eval", "dev", "step"}


class Loss(NamedTuple):
    """A loss that `training_step` returned, or passed to `manual_backward`."""

    value: Tensor
    parameters: list[Tensor] | None = None  # under manual optimisation, those of the optimiser that steps on it


def training_losses(module: LightningModule, batch: Batch, batch_idx: int = 0) -> list[Loss]:
    """Run `training_step` and return its losses. No backward pass and no optimiser step takes place."""
    step: Callable[..., object] = module.training_step
    losses: list[Loss] = []
    waiting: list[Tensor] = []  # passed to `manual_backward` since the last optimiser step

    def note_backward(loss: Tensor, *_: object, **__: object) -> None:
        waiting.append(loss)

    def note_step(number: int, closure: Callable[[], object] | None) -> None:
        if closure:
            closure()
        groups = module.trainer.optimizers[number].param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        losses.extend(Loss(loss, parameters) for loss in waiting)
        waiting.clear()

    # Gradients are always on, since some losses hold a gradient as a penalty.
    with torch.inference_mode(False), torch.enable_grad(), without_steps(module, note_backward, note_step):
        output = step(batch, batch_idx) if takes_batch_idx(step) else step(batch)
    losses.extend(map(Loss, waiting))
    returned = output.get("loss") if isinstance(output, Mapping) else output
    if not losses and isinstance(returned, Tensor):
        losses.append(Loss(returned))
    return losses


def total_of(losses: list[Loss]) -> float:
    """Return the sum of a step's losses, or NaN if it gave none."""
    return sum(float(loss.value.detach().float().sum()) for loss in losses) if losses else torch.nan


def validation_loss(module: LightningModule, batch: Batch) -> float:
    """Run `validation_step` and return what it logs or returns as its loss, or NaN."""
    with capturing_logs(module) as logged:
        output = _call_on_first_batch(module.validation_step, batch)
    values = logged | (dict(output) if isinstance(output, Mapping) else {})
    losses = [name for name, value in values.items() if "loss" in str(name).lower() and _is_number(value)]
    totals = [name for name in losses if _TOTAL_LOSS_WORDS.issuperset(re.findall("[a-z]+", name.lower()))]
    if not totals and len(losses) != 1:  # none, or several parts such as "kl_loss" and "reconstruction_loss"
        return torch.nan
    name = totals[0] if totals else losses[0]
    return float(torch.as_tensor(values[name]))


def start_validation(module: LightningModule, batch: Batch) -> None:
    """Run the module's hooks that come before `validation_step`."""
    module.on_validation_start()
    module.on_validation_epoch_start()
    _call_on_first_batch(module.on_validation_batch_start, batch)


def _call_on_first_batch(hook: Callable[..., object], batch: Batch) -> object:
    """Call `hook(batch, batch_idx=0, dataloader_idx=0)`, with as many of those indices as it takes."""
    indices = [0] * min(2, len(signature(hook).parameters) - 1)
    return hook(batch, *indices)


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)


@contextmanager
def without_trace(module: LightningModule, self_updated: list[Tensor]) -> Iterator[None]:
    """Mute logging, and afterwards put back attributes, buffers and the parameters that a step changes by itself."""
    with keeping_attributes(module), keeping_buffers(module), keeping_values(self_updated), muted(module):
        yield


@contextmanager
def step_modes(module: nn.Module, train_mode: bool) -> Iterator[None]:
    """Put the module in eval mode as a validation loop does, through its own hook if it has one.

    With `train_mode`, the user's own layers stay in train mode. Recurrent layers always stay in it, without their
    dropout: cuDNN has no backward pass for them in eval mode.
    """
    modes = [(part, part.training) for part in module.modules()]
    dropouts = [(part, part.dropout) for part, _ in modes if isinstance(part, nn.RNNBase)]
    try:
        if overrides(module, "on_validation_model_eval"):
            module.train()  # in a fit, the hook finds the module in train mode
            cast(LightningModule, module).on_validation_model_eval()
        else:
            module.eval()
        for part, _ in modes:
            if train_mode and not any(_is_torch_layer(kind) for kind in type(part).__mro__):
                part.training = True
        for layer, _ in dropouts:
            layer.training = True
            layer.dropout = 0.0
        yield
    finally:
        if overrides(module, "on_validation_model_train"):
            cast(LightningModule, module).on_validation_model_train()
        for part, mode in modes:
            part.training = mode
        for layer, dropout in dropouts:
            layer.dropout = dropout


def _is_torch_layer(kind: type) -> bool:
    return kind is not nn.Module and kind.__module__.startswith("torch.nn.")
