"""Outputs with one target each: a regression, or yes-or-no labels? The module's own loss function tells."""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.frameworks import isolate_rng
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.losses import last_operations
from lightning_amnesia.internals.tensors import copy_tensors
from lightning_amnesia.internals.trainers import takes_batch_idx


class Task(Enum):
    LOGITS = "BinaryCrossEntropyWithLogits", "LogSigmoid"  # the operations that give each away
    PROBABILITIES = ("BinaryCrossEntropy",)
    CLASSES = ("LogSoftmax",)  # whose targets are one-hot, or smoothed
    REGRESSION = "MseLoss", "SmoothL1Loss", "HuberLoss", "Pow", "Abs"


_TASKS: WeakKeyDictionary[nn.Module, Task | None] = WeakKeyDictionary()


def interpreted(model: nn.Module, batch: Any, predicted: Any, given: bool) -> Any:
    """`predicted`, with classes as logits and integer targets. It comes from the user's `predict` if `given`."""
    if isinstance(predicted, Tensor) or predicted[0].numel() != predicted[1].numel():
        return predicted
    outputs, targets = predicted[0].float().reshape(predicted[1].shape), predicted[1]
    hard, within = bool(((targets == 0) | (targets == 1)).all()), bool(((outputs >= 0) & (outputs <= 1)).all())
    if model not in _TASKS:
        _TASKS[model] = _task_of(model, batch)
    task = _TASKS[model] or _guess(model, outputs, targets, hard, given)
    if task is Task.REGRESSION or not bool(((targets >= 0) & (targets <= 1)).all()):
        return predicted
    if task is Task.CLASSES:
        if not targets.is_floating_point() or targets.ndim < 2:
            return predicted
        return (
            (outputs, targets.argmax(1))
            if hard
            else _each(functional.cross_entropy(outputs, targets, reduction="none"))
        )
    logits = outputs.logit(1e-7) if task is Task.PROBABILITIES and within else outputs
    if hard:
        return logits, targets.long().squeeze(1) if targets.shape[1:] == (1,) else targets.long()
    return _each(functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none"))


def _each(losses: Tensor) -> Tensor:
    return losses.reshape(len(losses), -1).mean(1)


def _task_of(model: Any, batch: Any) -> Task | None:
    """None if there is no `training_step` that runs here and only returns a loss that we know."""
    if not getattr(model, "automatic_optimization", False):
        return None
    with suppress(Exception), torch.inference_mode(False), torch.enable_grad(), isolate_rng():
        with keeping_attributes(model), muted(model):
            output = model.training_step(copy_tensors(batch), *[0] * takes_batch_idx(model.training_step))
        names = {name for name, _ in last_operations(output["loss"] if isinstance(output, Mapping) else output)}
        return next((task for task in Task if names.intersection(task.value)), None)
    return None


def _guess(model: nn.Module, outputs: Tensor, targets: Tensor, hard: bool, given: bool) -> Task:
    """No regression on zeros and ones strays far from them, and no probability does."""
    if not targets.is_floating_point():
        return Task.LOGITS
    if hard and not bool(((outputs < -1) | (outputs > 2)).any()):
        if given:
            return Task.REGRESSION
        raise AmnesiaError(
            "The targets are zeros and ones as floats, and we cannot tell whether the outputs are logits, "
            "probabilities or a regression. Pass predict=lambda model, batch: (logits, labels.long()), or a function "
            "that returns one loss per sample."
        )
    task = _TASKS[model] = Task.LOGITS if hard else Task.REGRESSION
    return task
