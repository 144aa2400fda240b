"""Finding a batch's outputs and labels through `forward`, and giving each of its samples one score."""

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
from lightning_amnesia.samples.rebatching import size_of

Prediction = tuple[Tensor, Tensor] | Tensor  # (outputs, targets), or one loss per sample
Predict = Callable[[Any, Batch], Prediction]  # predict(model, batch); Any lets users annotate their own class of model
_REMEDY = "Pass `predict`, a function of the model and a batch that returns (outputs, targets) or one loss per sample."


@dataclass(frozen=True)
class Scores:
    """A batch's loss, margin and accuracy, each with one value per sample."""

    loss: Tensor
    margin: Tensor  # the label's logit minus the log-sum-exp of the others; otherwise minus the loss
    correct: Tensor | None = None  # the share of its targets that are classified correctly; None without classes
    term: Term | None = None  # the outputs and targets, if each sample has one label or is a regression
    in_batch: bool = False  # the classes are the batch's own samples, as with in-batch negatives


def labels_of(batch: Batch) -> Tensor:
    """Return the labels of `(inputs, labels, ...)` or of a Hugging Face style dict."""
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
    """Return the model's outputs, with classes along dimension 1, and the labels of a tuple or dict batch."""
    labels = labels_of(batch)
    inputs = batch if isinstance(batch, Mapping) else batch[0]
    try:
        outputs = _call_with_dict(model, inputs) if isinstance(inputs, Mapping) else model(inputs)
    except NotImplementedError as error:
        raise AmnesiaError(f"{type(model).__name__} has no forward(). Add one. Or: {_REMEDY}") from error
    except (TypeError, AttributeError, KeyError) as error:
        raise AmnesiaError(f"{type(model).__name__}.forward() does not take this batch ({error}). {_REMEDY}") from error
    if isinstance(outputs, Mapping) and "logits" in outputs:
        outputs = outputs["logits"]
    outputs = getattr(outputs, "logits", outputs)
    if not isinstance(outputs, Tensor):
        raise AmnesiaError(f"The model returned a {type(outputs).__name__}, not logits. {_REMEDY}")
    if outputs.ndim == 3 and outputs.shape[:2] == labels.shape and not labels.is_floating_point():  # tokens
        if isinstance(batch, Mapping) and _is_causal(batch, labels):
            outputs = outputs[:, :-1]
            labels = labels[:, 1:]
        outputs = outputs.transpose(1, 2)
    return outputs, labels


def _call_with_dict(model: nn.Module, batch: Mapping[str, Batch]) -> object:
    """Pass the entries that `forward` takes as keyword arguments. If it takes none, pass the dict itself."""
    accepted = signature(model.forward).parameters
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in accepted.values()):
        return model(**batch)
    named = {key: value for key, value in batch.items() if key in accepted}
    return model(**named) if named else model(batch)


def _is_causal(batch: Mapping[str, Batch], labels: Tensor) -> bool:
    """Return whether the labels are the input tokens, as for a causal language model, which shifts them itself."""
    tokens = batch.get("input_ids")
    if tokens is None or tokens.shape != labels.shape:
        return False
    return bool((tokens == labels)[labels != IGNORED].all())


def possible_terms(predicted: Prediction) -> list[Term]:
    """Return a term for each `Kind` that the result of a `Predict` function could be.

    There are several only if outputs and targets have the same size, and the targets lie between 0 and 1.
    """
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
    outputs = outputs.reshape(targets.shape)
    terms = [Term(Kind.VALUES, outputs, targets.float())]
    if _is_within(targets, 0, 1):
        terms.append(Term(Kind.LOGITS, outputs, targets))
        if _is_within(outputs, 0, 1):
            terms.append(Term(Kind.PROBABILITIES, outputs, targets))
        if targets.is_floating_point() and targets.ndim > 1:
            terms.append(Term(Kind.CLASSES, outputs, targets))
    return terms


def guess_kind(outputs: Tensor, targets: Tensor, from_predict: bool) -> Kind:
    """Choose among several possible kinds by the values alone. `from_predict` says that they come from `predict`."""
    if not _is_binary(targets):
        return Kind.VALUES
    if not targets.is_floating_point() or not _is_within(outputs, -1, 2):  # only logits lie so far from 0 and 1
        return Kind.LOGITS
    if from_predict:
        return Kind.VALUES
    raise AmnesiaError(
        "The targets are zeros and ones as floats, and we cannot tell whether the outputs are logits, "
        "probabilities or a regression. Pass `predict`, a function of the model and a batch that returns logits "
        "and integer labels, or one loss per sample."
    )


def _is_within(values: Tensor, low: float, high: float) -> bool:
    return bool(((values >= low) & (values <= high)).all())


def _is_binary(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


@torch.no_grad()
def scores_of(terms: list[Term], batch: Batch) -> Scores:
    """Return each sample's scores, averaged over the terms. Each term must have a row for each sample."""
    parts = [_scores_of(term, batch) for term in terms]
    if len(parts) == 1:
        return parts[0]
    correct = [part.correct for part in parts if part.correct is not None]
    return Scores(
        loss=torch.stack([part.loss for part in parts]).mean(0),
        margin=torch.stack([part.margin for part in parts]).mean(0),
        correct=torch.stack(correct).mean(0) if correct else None,
        in_batch=any(part.in_batch for part in parts),
    )


def _scores_of(term: Term, batch: Batch) -> Scores:
    loss = term.losses()
    if term.kind is Kind.VALUES:
        return Scores(loss, -loss, term=term)
    if term.kind is Kind.LOSSES or (term.targets.is_floating_point() and not _is_binary(term.targets)):
        return Scores(loss, -loss)
    labels = term.labels().reshape(len(term), -1)
    chosen = term.outputs.argmax(1) if term.kind is Kind.CLASSES else (term.logits() > 0).long()
    correct = (chosen.reshape(labels.shape) == labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
    if labels.shape[1] > 1 or bool((labels == IGNORED).any()):
        return Scores(loss, -loss, correct)
    margin = margins_of(term, most=len(term))
    if _are_row_numbers(labels[:, 0], batch):
        return Scores(loss, margin, correct, in_batch=True)
    return Scores(loss, margin, correct, term)


def _are_row_numbers(targets: Tensor, batch: Batch) -> bool:
    """Return whether the targets are an `arange` that the step made, as for in-batch negatives, and not labels."""
    rows = list(range(len(targets)))
    if targets.tolist() != rows:
        return False
    columns = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.numel() == len(rows))
    return not any(column.flatten().tolist() == rows for column in columns)


def with_row_per_sample(term: Term, batch: Batch) -> Term | None:
    """Return the term with one row for each sample of the batch, or None if its rows cannot be assigned to samples.

    Flattened tokens are folded back if the folded targets match a tensor of the batch, as it is or shifted by one.
    """
    size = size_of(batch)
    if size is None or len(term) == size:
        return term
    if term.targets.ndim != 1 or term.outputs.ndim != 2 or len(term) % size:
        return None
    rows = term.targets.reshape(size, -1)
    for tokens in (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim > 1 and len(leaf) == size):
        for shift in (0, 1):
            shifted = tokens.flatten(1)[:, shift : shift + rows.shape[1]]
            targets = rows[:, : shifted.shape[1]]
            if targets.numel() and bool(((targets == shifted) | (targets == IGNORED)).all()):
                return Term(term.kind, term.outputs.reshape(size, rows.shape[1], -1).transpose(1, 2), rows)
    return None
