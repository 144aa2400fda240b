"""A model's margin on each target: a sample's label, a token, a pixel, or a sample's vector of values."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_amnesia.evaluation.terms import IGNORED, Kind, Term

_MOST_TARGETS = 1 << 13  # a term with more targets, such as pixels, is read on a fixed random subset
_SMALL_LOSS = 1e-3  # above this, the margin of a loss has a logarithmic part


@dataclass(frozen=True)
class Predictions:
    """A model's results on some batches, as arrays with one entry for each target."""

    loss: np.ndarray
    margin: np.ndarray  # the label's logit minus the log-sum-exp of the others, or minus the distance or the loss
    swapped: np.ndarray  # the margin for another target of the batch
    error: np.ndarray  # 1 for a wrong class, or the squared error; NaN where only a loss is known
    target: np.ndarray  # the class, or the mean value
    classes: np.ndarray  # the number of classes; 0 for a task without them

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, which: np.ndarray | slice) -> "Predictions":
        return Predictions(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Iterable["Predictions"]) -> "Predictions":
        parts = list(parts)
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    @torch.no_grad()
    def of(cls, term: Term) -> "Predictions":
        outputs, targets = _by_target(term)
        margin = _margins(term.kind, outputs, targets)
        swapped = _margins(term.kind, outputs, targets[_shuffle(len(targets))])
        zeros = torch.zeros_like(margin)
        columns = {"margin": margin, "swapped": swapped, "target": zeros, "classes": zeros}
        if term.kind is Kind.LOSSES:
            columns.update(loss=outputs[:, 0], error=zeros + torch.nan)
        elif term.kind is Kind.VALUES:
            columns.update(loss=margin.square(), error=margin.square(), target=targets.mean(1))
        else:
            wrong = outputs.argmax(1) != targets
            columns.update(loss=functional.softplus(-margin), error=wrong, target=targets)
            columns.update(classes=zeros + outputs.shape[1])
        return cls(**{name: column.cpu().double().numpy() for name, column in columns.items()})


class Measurement(NamedTuple):
    """A model's mean loss and its predictions on some batches."""

    loss: float
    predictions: Predictions | None  # None if the step gave no loss

    @property
    def margin(self) -> np.ndarray:
        return np.zeros(0) if self.predictions is None else self.predictions.margin

    @classmethod
    def joined(cls, parts: Iterable["Measurement"]) -> "Measurement":
        parts = list(parts)
        losses = [part.loss for part in parts if not math.isnan(part.loss)]
        predictions = [part.predictions for part in parts if part.predictions is not None]
        return cls(
            loss=statistics.fmean(losses) if losses else math.nan,
            predictions=Predictions.joined(predictions) if predictions else None,
        )


def margins_of(term: Term, most: int = _MOST_TARGETS) -> Tensor:
    """Return the margins that `Predictions.of` would hold, with their gradient."""
    return _margins(term.kind, *_by_target(term, most))


def class_logits(logits: Tensor) -> Tensor:
    """Return float32 logits of shape (rows, classes). A single logit becomes that of class 1, beside 0 for class 0."""
    logits = logits.float().reshape(len(logits), -1)
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _by_target(term: Term, most: int = _MOST_TARGETS) -> tuple[Tensor, Tensor]:
    """Return outputs and targets with a row for each target that is not ignored, and for at most `most` labels."""
    if term.kind in (Kind.LOSSES, Kind.VALUES):
        return term.outputs.float().reshape(len(term), -1), term.targets.reshape(len(term), -1)
    labels = term.labels().flatten()
    if term.kind is Kind.CLASSES:
        outputs = term.outputs.movedim(1, -1).flatten(0, -2)
    else:
        outputs = class_logits(term.logits().reshape(-1, 1))
    counted = (labels != IGNORED).nonzero()[:, 0]
    if len(counted) > most:
        counted = counted[torch.randint(len(counted), (most,), generator=torch.Generator().manual_seed(0))]
    if len(counted) < len(labels):
        outputs, labels = outputs[counted], labels[counted]
    return outputs.float(), labels


def _margins(kind: Kind, outputs: Tensor, targets: Tensor) -> Tensor:
    if kind is Kind.LOSSES:
        # Like a logit, this margin keeps growing as a loss nears zero, so well-learnt samples still have a gradient.
        return -outputs[:, 0] - (outputs[:, 0].relu() / _SMALL_LOSS).log1p()
    if kind is Kind.VALUES:
        return -torch.linalg.vector_norm(outputs - targets, dim=1) / math.sqrt(outputs.shape[1])
    others = outputs.scatter(1, targets[:, None], -torch.inf)
    return outputs.gather(1, targets[:, None])[:, 0] - others.logsumexp(1)


@lru_cache(64)
def _shuffle(count: int) -> Tensor:
    """Return a fixed permutation. It is cached, so it must not be an inference tensor."""
    with torch.inference_mode(False):
        return torch.randperm(count, generator=torch.Generator().manual_seed(0))
