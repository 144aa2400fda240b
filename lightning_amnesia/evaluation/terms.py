"""Taking a step's loss apart, so that each sample or token has a margin of its own.

A *term* is what one loss function was given. Reading it there needs no `forward`, and holds for shifted tokens and
in-batch negatives too. A loss that is written by hand is read at its `mean` or `sum` over the batch instead.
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
    LOGITS = auto()  # one for each binary target
    PROBABILITIES = auto()  # likewise
    VALUES = auto()  # of a regression
    LOSSES = auto()  # one for each sample, with no targets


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


@dataclass(frozen=True)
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
        """Return the part that belongs to the first `count` samples of a batch of `size`, in each of their views."""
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
        outputs, targets = self.logits(), self.targets
        if self.kind is Kind.CLASSES and not targets.is_floating_point():
            each = functional.cross_entropy(outputs, targets.long(), reduction="none", ignore_index=IGNORED)
            counted = (targets != IGNORED).reshape(len(self), -1).sum(1).clamp(min=1)
            return each.reshape(len(self), -1).sum(1) / counted
        if self.kind is Kind.CLASSES:
            each = functional.cross_entropy(outputs, targets.float(), reduction="none")
        elif self.kind in (Kind.LOGITS, Kind.PROBABILITIES):
            each = functional.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none")
        else:
            each = outputs if self.kind is Kind.LOSSES else (outputs - targets).square()
        return each.reshape(len(self), -1).mean(1)


@dataclass(frozen=True)
class Reduction:
    """A `mean` or `sum` that a step took of some values."""

    values: Tensor
    is_mean: bool
    result: Tensor


class LossReader(TorchFunctionMode):
    """Notes what a step gives to torch's loss functions and, if asked, to `mean` and `sum`."""

    def __init__(self, with_reductions: bool = False) -> None:
        super().__init__()
        self.with_reductions = with_reductions
        self.reductions: list[Reduction] = []
        self._terms: list[Term] = []

    @property
    def terms(self) -> list[Term]:
        """Return the loss functions' terms. Beside a loss over classes, a regression is taken for a penalty."""
        return [term for term in self._terms if term.kind is not Kind.VALUES] or self._terms

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Tensor:
        result = func(*args, **(kwargs or {}))
        if func in _KINDS and len(args) >= 2 and args[0].ndim:
            self._terms.append(_term(_KINDS[func], args[0], args[1], (kwargs or {}).get("ignore_index", IGNORED)))
        elif self.with_reductions and (func in _MEANS or func in _SUMS) and args:
            self.reductions.append(Reduction(args[0], func in _MEANS, result))
        return result


def _term(kind: Kind, outputs: Tensor, targets: Tensor, ignored: int) -> Term:
    if kind is Kind.VALUES:
        return Term(kind, *torch.broadcast_tensors(outputs, targets.float()))
    if kind is Kind.CLASSES and outputs.ndim == 1:  # a lone sample, with no batch dimension
        outputs, targets = outputs[None], targets[None]
    if kind is Kind.CLASSES and not targets.is_floating_point():
        targets = targets.long().masked_fill(targets == ignored, IGNORED)
    return Term(kind, outputs, targets.detach())


def weights_in(loss: Tensor, reductions: list[Reduction], size: int) -> dict[int, float]:
    """Find the reductions over a batch of `size` of which the loss is a weighted sum. Return their weights by place.

    The first weight is 1 or -1, so that a sample's part does not depend on the size of its batch.
    """
    over_the_batch = {
        place: each
        for place, each in enumerate(reductions)
        if each.values.requires_grad and each.values.shape[:1] == (size,) and each.result.shape[:1] != (size,)
    }
    if not over_the_batch or not loss.requires_grad:
        return {}
    values = [each.values for each in over_the_batch.values()]
    with torch.enable_grad():
        slopes = torch.autograd.grad(loss.sum(), values, create_graph=True, allow_unused=True)
    weights = {}
    for (place, each), slope in zip(over_the_batch.items(), slopes, strict=True):
        if slope is not None and not slope.requires_grad and slope.any():  # a constant slope means a linear part
            weights[place] = float(slope.float().mean()) * (each.values[0].numel() if each.is_mean else 1)
    unit = abs(next(iter(weights.values()), 1))
    return {place: weight / unit for place, weight in weights.items()}


def parts_of_loss(reductions: list[Reduction], weights: dict[int, float]) -> Term:
    """Return each sample's part of a hand-written loss, by the weights that `weights_in` found."""
    parts = []
    for place, weight in weights.items():
        values = reductions[place].values.float()
        rows = values.reshape(len(values), -1)
        parts.append(weight * (rows.mean(1) if reductions[place].is_mean else rows.sum(1)))
    return Term.of_losses(torch.stack(parts).sum(0))
