"""Telling a regression from binary labels, where each output has one target, by the module's own loss function."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.frameworks import is_lightning_module, isolate_rng
from lightning_amnesia.internals.losses import last_operations
from lightning_amnesia.internals.trainers import takes_batch_idx
from lightning_amnesia.samples.batches import Batch, copy_tensors

Prediction = tuple[Tensor, Tensor] | Tensor  # (outputs, targets), or one loss per sample
Predict = Callable[[Any, Batch], Prediction]  # predict(model, batch), for the user's own class of model


class Task(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()
    CLASSES = auto()  # whose targets are one-hot, or smoothed
    REGRESSION = auto()


_BINARY = {"BinaryCrossEntropyWithLogits", "BinaryCrossEntropy", "LogSigmoid"}  # names of autograd operations
_REGRESSION = {"MseLoss", "SmoothL1Loss", "HuberLoss"}
_LOGARITHMS = {"Log", "Log1P", "Softplus"}  # a cross-entropy written by hand, such as a focal loss
_RESHAPING = {"View", "UnsafeView", "Squeeze", "Unsqueeze", "Select", "Slice", "ReshapeAlias", "ToCopy", "Clone"}
_TASKS: WeakKeyDictionary[nn.Module, Task | None] = WeakKeyDictionary()


def interpreted(model: nn.Module, batch: Batch, predict: Predict, given: bool) -> Prediction:
    """What `predict` returns, with classes as logits and integer targets. `given` says that it is the user's."""
    predicted = predict(model, batch)
    if isinstance(predicted, Tensor) or predicted[0].numel() != predicted[1].numel():
        return predicted
    outputs, targets = predicted[0].float().reshape(predicted[1].shape), predicted[1]
    if not bool(((targets >= 0) & (targets <= 1)).all()):
        _TASKS[model] = _TASKS.get(model) or (Task.REGRESSION if targets.is_floating_point() else None)
        return predicted
    hard, within = bool(((targets == 0) | (targets == 1)).all()), bool(((outputs >= 0) & (outputs <= 1)).all())
    if model not in _TASKS:
        _TASKS[model] = _task_of(model, batch, predict, hard)
    task = _TASKS[model] or _guess(model, outputs, targets, hard, given)
    if task is Task.REGRESSION or (task is Task.CLASSES and (not targets.is_floating_point() or targets.ndim < 2)):
        return predicted
    if task is Task.CLASSES:
        return (
            (outputs, targets.argmax(1))
            if hard
            else _mean_per_sample(functional.cross_entropy(outputs, targets, reduction="none"))
        )
    logits = outputs.logit(1e-7) if task is Task.PROBABILITIES and within else outputs
    if hard:
        return logits, targets.long().squeeze(1) if targets.shape[1:] == (1,) else targets.long()
    return _mean_per_sample(functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none"))


def _mean_per_sample(losses: Tensor) -> Tensor:
    return losses.reshape(len(losses), -1).mean(1)


def _task_of(model: nn.Module, batch: Batch, predict: Predict, hard: bool) -> Task | None:
    """The task that the loss of `training_step` implies. None if the step cannot run here or its loss is unknown."""
    if not is_lightning_module(model) or not model.automatic_optimization:
        return None
    with suppress(Exception), torch.inference_mode(False), torch.enable_grad(), isolate_rng():
        with keeping_attributes(model), muted(model):
            batch_idx = [0] if takes_batch_idx(model.training_step) else []
            loss = model.training_step(copy_tensors(batch), *batch_idx)
            outputs = predict(model, copy_tensors(batch))[0]
        loss = loss["loss"] if isinstance(loss, Mapping) else loss
        if not isinstance(loss, Tensor):
            return None
        names = {name for name, _ in last_operations(loss)}
        last = next((name for name, _ in last_operations(outputs) if name not in _RESHAPING), None)
        if not names & _BINARY and (names & _REGRESSION or "LogSoftmax" in names):
            return Task.REGRESSION if names & _REGRESSION else Task.CLASSES
        if names & _BINARY or (hard and names & _LOGARITHMS and last != "Softplus"):
            return Task.PROBABILITIES if last == "Sigmoid" else Task.LOGITS
        return Task.REGRESSION if names & {"Pow", "Abs"} and not names & {"Sigmoid", *_LOGARITHMS} else None
    return None


def _guess(model: nn.Module, outputs: Tensor, targets: Tensor, hard: bool, given: bool) -> Task:
    """Judge by the values: outputs far outside 0 to 1, for targets of 0 and 1, can only be logits."""
    if not targets.is_floating_point():
        return Task.LOGITS
    if hard and not bool(((outputs < -1) | (outputs > 2)).any()):
        if given:
            return Task.REGRESSION
        raise AmnesiaError(
            "The targets are zeros and ones as floats, and we cannot tell whether the outputs are logits, "
            "probabilities or a regression. Pass `predict`, a function of the model and a batch that returns logits "
            "and integer labels, or one loss per sample."
        )
    task = _TASKS[model] = Task.LOGITS if hard else Task.REGRESSION
    return task
