"""Taking a step's loss apart, so that each sample or token has a margin of its own.

A *term* is the outputs and targets that the step passed to one of torch's loss functions. Catching them at that call
needs no `forward`, and also works for shifted tokens and in-batch negatives. A loss that is written by hand is caught
at its `mean` or `sum` over the batch instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

IGNORED = -100  # the label that torch and Hugging Face leave out of a loss


class Kind(Enum):
    """What a term's outputs are."""

    CLASSES = auto()  # logits along dimension 1; the targets are integers, or each class's probability
    LOGITS = auto()  # one logit for each binary target
    PROBABILITIES = auto()  # one probability for each binary target
    VALUES = auto()  # a regression's predictions
    LOSSES = auto()  # one loss for each sample, with no targets


_KINDS: dict[Callable[..., Tensor], Kind] = {
    functional.cross_entropy: Kind.CLASSES,
    functional.nll_loss: Kind.CLASSES,
    functional.binary_cross_entropy_with_logits: Kind.LOGITS,
    functional.binary_cross_entropy: Kind.PROBABILITIES,
    functional.mse_loss: Kind.VALUES,
    functional.l1_loss: Kind.VALUES,
    functional.smooth_l1_loss: Kind.VALUES,
    functional.huber_loss: Kind.VALUES,
}
_MEANS = torch.mean, Tensor.mean
_SUMS = torch.sum, Tensor.sum


@dataclass(frozen=True, eq=False)  # inside a compiled step, torch 2.3 hashes it before its fields are set
class Term:
    """Outputs and their targets. Both have the same length, which is not the batch's if tokens were flattened."""

    kind: Kind
    outputs: Tensor
    targets: Tensor

    @classmethod
    def of_losses(cls, losses: Tensor) -> "Term":
        return cls(Kind.LOSSES, losses, torch.zeros_like(losses))

    def __len__(self) -> int:
        return len(self.outputs)

    def first_rows(self, count: int, size: int) -> "Term":
        """Return the rows of the first `count` samples of a batch of `size`.

        A longer term is taken for several views of the batch, one after the other.
        """
        own = (torch.arange(len(self)) % size < count).nonzero()[:, 0]
        return Term(self.kind, self.outputs[own], self.targets[own])

    def logits(self) -> Tensor:
        """Return the outputs in float32, as logits if they are probabilities."""
        outputs = self.outputs.float()
        return outputs.logit(1e-7) if self.kind is Kind.PROBABILITIES else outputs

    def labels(self) -> Tensor:
        """Return integer targets. Soft ones become their likeliest class."""
        if self.kind is not Kind.CLASSES:
            return (self.targets > 0.5).long()
        return self.targets.argmax(1) if self.targets.is_floating_point() else self.targets.long()

    def losses(self) -> Tensor:
        """Return each row's mean loss: the cross-entropy, or the squared error."""
        outputs = self.logits()
        targets = self.targets
        if self.kind is Kind.CLASSES and not targets.is_floating_point():
            each = functional.cross_entropy(outputs, targets.long(), reduction="none", ignore_index=IGNORED)
            counted = (targets != IGNORED).reshape(len(self), -1).sum(1).clamp(min=1)
            return each.reshape(len(self), -1).sum(1) / counted
        if self.kind is Kind.CLASSES:
            each = functional.cross_entropy(outputs, targets.float(), reduction="none")
        elif self.kind in (Kind.LOGITS, Kind.PROBABILITIES):
            each = functional.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none")
        elif self.kind is Kind.VALUES:
            each = (outputs - targets).square()
        else:
            each = outputs
        return each.reshape(len(self), -1).mean(1)


@dataclass(frozen=True)
class Reduction:
    """One call of `mean` or `sum` in a step."""

    values: Tensor
    is_mean: bool
    result: Tensor


class LossReader(TorchFunctionMode):
    """Records what a step passes to torch's loss functions and, if asked, to `mean` and `sum`."""

    def __init__(self, with_reductions: bool = False) -> None:
        super().__init__()
        self.with_reductions = with_reductions
        self.reductions: list[Reduction] = []
        self._terms: list[Term] = []

    @property
    def terms(self) -> list[Term]:
        """Return the loss functions' terms. A regression beside a classification is left out as a penalty."""
        return [term for term in self._terms if term.kind is not Kind.VALUES] or self._terms

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Tensor:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _KINDS and len(args) >= 2 and args[0].ndim:
            self._terms.append(_term(_KINDS[func], args[0], args[1], kwargs.get("ignore_index", IGNORED)))
        elif self.with_reductions and (func in _MEANS or func in _SUMS) and args:
            self.reductions.append(Reduction(args[0], func in _MEANS, result))
        return result


def _term(kind: Kind, outputs: Tensor, targets: Tensor, ignore_index: int) -> Term:
    """Return a loss function's arguments as a term: broadcast, batched, and with IGNORED as the ignored label."""
    if kind is Kind.VALUES:
        return Term(kind, *torch.broadcast_tensors(outputs, targets.float()))
    if kind is Kind.CLASSES and outputs.ndim == 1:  # a lone sample, with no batch dimension
        outputs, targets = outputs[None], targets[None]
    if kind is Kind.CLASSES and not targets.is_floating_point():
        targets = targets.long().masked_fill(targets == ignore_index, IGNORED)
    return Term(kind, outputs, targets.detach())


def reduction_weights(loss: Tensor, reductions: list[Reduction], size: int) -> dict[int, float]:
    """Return the weight in `loss` of each reduction over the batch, by its index in `reductions`.

    Only reductions in which the loss is linear count. The first weight is scaled to 1 or -1, so that a sample's part
    does not depend on `size`, the size of its batch.
    """
    over_the_batch = {
        index: each
        for index, each in enumerate(reductions)
        if each.values.requires_grad and each.values.shape[:1] == (size,) and each.result.shape[:1] != (size,)
    }
    if not over_the_batch or not loss.requires_grad:
        return {}
    values = [each.values for each in over_the_batch.values()]
    with torch.enable_grad():
        slopes = torch.autograd.grad(loss.sum(), values, create_graph=True, allow_unused=True)
    weights = {}
    for (index, each), slope in zip(over_the_batch.items(), slopes, strict=True):
        if slope is not None and not slope.requires_grad and slope.any():  # a constant slope means a linear part
            weights[index] = float(slope.float().mean())
            if each.is_mean:
                weights[index] *= each.values[0].numel()
    unit = abs(next(iter(weights.values()), 1))
    return {index: weight / unit for index, weight in weights.items()}


def per_sample_losses(reductions: list[Reduction], weights: dict[int, float]) -> Term:
    """Return each sample's part of a hand-written loss, by the weights that `reduction_weights` found."""
    parts = []
    for index, weight in weights.items():
        values = reductions[index].values.float()
        rows = values.reshape(len(values), -1)
        parts.append(weight * (rows.mean(1) if reductions[index].is_mean else rows.sum(1)))
    return Term.of_losses(torch.stack(parts).sum(0))
