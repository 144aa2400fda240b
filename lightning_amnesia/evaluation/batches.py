"""Finding a batch's labels and scoring its samples, for metrics, audits and relabelling."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter, signature

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn import functional

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.targets import Predict, Prediction, interpreted
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, map_tensors

IGNORED = -100  # the label that torch and Hugging Face leave out of a loss
_REMEDY = "Pass `predict`, a function of the model and a batch that returns (outputs, targets) or one loss per sample."


@dataclass(frozen=True)
class Scores:
    """One value per sample. `correct` is None unless the task has classes."""

    loss: Tensor
    margin: Tensor  # the label's logit minus the log-sum-exp of the others; otherwise minus the loss
    correct: Tensor | None = None


def labels_of(batch: Batch) -> Tensor:
    """The labels of `(inputs, labels, ...)` or of a Hugging Face style dict."""
    labels = None
    if isinstance(batch, Mapping):
        labels = batch.get("labels", batch.get("label"))
    elif isinstance(batch, (tuple, list)) and len(batch) > 1:
        labels = batch[1]
    if not isinstance(labels, Tensor):
        raise AmnesiaError(
            f"A batch of type {type(batch).__name__} is neither (inputs, labels, ...) nor a dict with 'labels'. "
            + _REMEDY
        )
    return labels


def default_predict(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Call the model on a batch of a known shape."""
    labels = labels_of(batch)
    try:
        if isinstance(batch, Mapping):
            outputs = _call_with_dict(model, batch)
        else:
            outputs = _call_with_dict(model, batch[0]) if isinstance(batch[0], Mapping) else model(batch[0])
    except NotImplementedError as error:
        raise AmnesiaError(f"{type(model).__name__} has no forward(). Add one. Or: {_REMEDY}") from error
    except (TypeError, AttributeError, KeyError) as error:
        raise AmnesiaError(f"{type(model).__name__}.forward() does not take this batch ({error}). {_REMEDY}") from error
    outputs = outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs
    outputs = getattr(outputs, "logits", outputs)
    if not isinstance(outputs, Tensor):
        raise AmnesiaError(f"The model returned a {type(outputs).__name__}, not logits. {_REMEDY}")
    if outputs.ndim == 3 and outputs.shape[:2] == labels.shape and not labels.is_floating_point():
        if isinstance(batch, Mapping) and _is_causal(batch, labels):
            outputs, labels = outputs[:, :-1], labels[:, 1:]
        outputs = outputs.transpose(1, 2)
    return outputs, labels


def prediction(model: nn.Module, batch: Batch, predict: Predict | None) -> Prediction:
    """Predict on the model's device and in its floating-point type."""
    weight = typical_weight(model)
    batch = move_data_to_device(batch, weight.device)  # it also moves objects with their own `to`, such as graphs
    batch = map_tensors(batch, lambda tensor: tensor.to(weight.dtype) if tensor.is_floating_point() else tensor)
    return interpreted(model, batch, predict or default_predict, given=predict is not None)


def _call_with_dict(model: nn.Module, batch: Mapping[str, Batch]) -> object:
    accepted = signature(model.forward).parameters
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in accepted.values()):
        return model(**batch)
    named = {key: value for key, value in batch.items() if key in accepted}
    return model(**named) if named else model(batch)


def _is_causal(batch: Mapping[str, Batch], labels: Tensor) -> bool:
    """Causal language models are given their inputs as labels, and shift them inside."""
    tokens = batch.get("input_ids")
    if tokens is None or tokens.shape != labels.shape:
        return False
    return bool((tokens == labels)[labels != IGNORED].all())


def scores_from(predicted: Prediction) -> Scores:
    """Per-sample scores from what a `Predict` function returned."""
    if isinstance(predicted, Tensor):
        if predicted.ndim != 1:
            raise AmnesiaError(f"`predict` returned a tensor of shape {tuple(predicted.shape)}. {_REMEDY}")
        return Scores(predicted.float(), -predicted.float())
    outputs, targets = predicted
    outputs = outputs.float()
    if outputs.numel() == targets.numel():
        outputs = outputs.reshape(targets.shape)
        if targets.is_floating_point():
            loss = (outputs - targets).square().reshape(len(targets), -1).mean(1)
            return Scores(loss, -loss)
        outputs = torch.stack([torch.zeros_like(outputs), outputs], 1)  # one logit for two classes
    if outputs.shape[:1] + outputs.shape[2:] != targets.shape or targets.is_floating_point():
        raise AmnesiaError(
            f"Outputs of shape {tuple(outputs.shape)} do not fit {targets.dtype} targets of shape "
            f"{tuple(targets.shape)}. {_REMEDY}"
        )
    targets = targets.long()
    loss = functional.cross_entropy(outputs, targets, reduction="none", ignore_index=IGNORED)
    correct = (outputs.argmax(1) == targets).float()
    if targets.ndim == 1:
        own = outputs.gather(1, targets[:, None])[:, 0]
        return Scores(loss, own - outputs.scatter(1, targets[:, None], -torch.inf).logsumexp(1), correct)
    counted = (targets != IGNORED).flatten(1).sum(1).clamp(min=1)
    loss = loss.flatten(1).sum(1) / counted
    return Scores(loss, -loss, correct.flatten(1).sum(1) / counted)
