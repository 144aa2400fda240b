"""Scoring whole samples, and finding a batch's labels and outputs through `forward`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.predictions import margins_of
from lightning_amnesia.evaluation.terms import IGNORED, Kind, Term
from lightning_amnesia.samples.batches import Batch, leaves

Prediction = tuple[Tensor, Tensor] | Tensor  # (outputs, targets), or one loss per sample
Predict = Callable[[Any, Batch], Prediction]  # predict(model, batch), for the user's own class of model
_REMEDY = "Pass `predict`, a function of the model and a batch that returns (outputs, targets) or one loss per sample."


@dataclass(frozen=True)
class Scores:
    """One value per sample. `correct` is None unless the task has classes."""

    loss: Tensor
    margin: Tensor  # the label's logit minus the log-sum-exp of the others; otherwise minus the loss
    correct: Tensor | None = None
    term: Term | None = None  # the outputs and targets behind them, as far as those describe single samples
    in_batch: bool = False  # each sample had to be told from the others of its batch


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


def readings_of(predicted: Prediction) -> list[Term]:
    """Return each way to read what a `Predict` function returned. One output for each target may have several."""
    if isinstance(predicted, Tensor):
        if predicted.ndim != 1:
            raise AmnesiaError(f"`predict` returned a tensor of shape {tuple(predicted.shape)}. {_REMEDY}")
        return [Term.of_losses(predicted)]
    outputs, targets = predicted
    if outputs.numel() != targets.numel():
        if outputs.shape[:1] + outputs.shape[2:] != targets.shape or targets.is_floating_point():
            raise AmnesiaError(
                f"Outputs of shape {tuple(outputs.shape)} do not fit {targets.dtype} targets of shape "
                f"{tuple(targets.shape)}. {_REMEDY}"
            )
        return [Term(Kind.CLASSES, outputs, targets)]
    outputs, kinds = outputs.reshape(targets.shape), [Kind.VALUES]
    if _is_within(targets, 0, 1):
        kinds.append(Kind.LOGITS)
        if _is_within(outputs, 0, 1):
            kinds.append(Kind.PROBABILITIES)
        if targets.is_floating_point() and targets.ndim > 1:
            kinds.append(Kind.CLASSES)
    return [Term(kind, outputs, targets.float() if kind is Kind.VALUES else targets) for kind in kinds]


def guess_kind(predicted: tuple[Tensor, Tensor], is_given: bool) -> Kind:
    """Choose among several readings by the values alone. `is_given` says that `predict` is the user's own."""
    outputs, targets = predicted
    if not _is_hard(targets):
        return Kind.VALUES
    if not targets.is_floating_point() or not _is_within(outputs, -1, 2):  # only logits lie so far from 0 and 1
        return Kind.LOGITS
    if is_given:
        return Kind.VALUES
    raise AmnesiaError(
        "The targets are zeros and ones as floats, and we cannot tell whether the outputs are logits, "
        "probabilities or a regression. Pass `predict`, a function of the model and a batch that returns logits "
        "and integer labels, or one loss per sample."
    )


def _is_within(values: Tensor, low: float, high: float) -> bool:
    return bool(((values >= low) & (values <= high)).all())


def _is_hard(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


@torch.no_grad()
def scores_of(terms: list[Term], batch: Batch) -> Scores:
    """Return each sample's scores, averaged over the terms. Each term must have a row for each sample."""
    parts = [_scores_of(term, batch) for term in terms]
    if len(parts) == 1:
        return parts[0]
    correct = [part.correct for part in parts if part.correct is not None]
    return Scores(
        torch.stack([part.loss for part in parts]).mean(0),
        torch.stack([part.margin for part in parts]).mean(0),
        torch.stack(correct).mean(0) if correct else None,
        in_batch=any(part.in_batch for part in parts),
    )


def _scores_of(term: Term, batch: Batch) -> Scores:
    loss = term.losses()
    if term.kind is Kind.VALUES:
        return Scores(loss, -loss, None, term)
    if term.kind is Kind.LOSSES or (term.targets.is_floating_point() and not _is_hard(term.targets)):
        return Scores(loss, -loss)
    labels = term.labels().reshape(len(term), -1)
    chosen = term.outputs.argmax(1) if term.kind is Kind.CLASSES else (term.logits() > 0).long()
    correct = (chosen.reshape(labels.shape) == labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
    if labels.shape[1] > 1 or bool((labels == IGNORED).any()):
        return Scores(loss, -loss, correct)
    if _are_places(labels[:, 0], batch):
        return Scores(loss, margins_of(term, most=len(term)), correct, in_batch=True)
    return Scores(loss, margins_of(term, most=len(term)), correct, term)


def _are_places(targets: Tensor, batch: Batch) -> bool:
    """Return whether the targets name the batch's samples and not classes: they count up, and it did not bring them."""
    places = list(range(len(targets)))
    if targets.tolist() != places:
        return False
    columns = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.numel() == len(places))
    return not any(column.flatten().tolist() == places for column in columns)


def by_sample(term: Term, batch: Batch, size: int | None) -> Term | None:
    """Return the term with a row for each sample. Flattened tokens are folded back if the batch shows their rows."""
    if size is None or len(term) == size:
        return term
    if term.targets.ndim != 1 or term.outputs.ndim != 2 or len(term) % size:
        return None
    rows = term.targets.reshape(size, -1)
    for tokens in (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim > 1 and len(leaf) == size):
        for shift in (0, 1):
            theirs = tokens.flatten(1)[:, shift : shift + rows.shape[1]]
            ours = rows[:, : theirs.shape[1]]
            if ours.numel() and bool(((ours == theirs) | (ours == IGNORED)).all()):
                return Term(term.kind, term.outputs.reshape(size, rows.shape[1], -1).transpose(1, 2), rows)
    return None
