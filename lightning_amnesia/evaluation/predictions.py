"""What a model makes of each of its targets, read off the loss function that its own step calls.

That needs no `forward`, and holds for shifted tokens and in-batch negatives too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_amnesia.evaluation.batches import IGNORED

Pair = tuple[Tensor, Tensor]  # logits with the classes along dimension 1 and integer labels, or two of one shape
_CLASSES = functional.cross_entropy, functional.nll_loss
_BINARY = functional.binary_cross_entropy_with_logits, functional.binary_cross_entropy
_REGRESSION = functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss


@dataclass(frozen=True)
class Predictions:
    """One entry for each target: a sample's label, a token, or a sample's vector of values."""

    loss: np.ndarray
    margin: np.ndarray  # the label's logit minus the log-sum-exp of the others, or minus the distance from the target
    swapped: np.ndarray  # the margin for another sample's target
    error: np.ndarray  # 1 for a wrong class, or the squared error
    target: np.ndarray  # the class, or the mean value
    classes: np.ndarray  # how many it chose among; 0 in a regression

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
    def of(cls, outputs: Tensor, targets: Tensor) -> "Predictions":
        outputs = outputs.detach().float()
        if targets.is_floating_point():
            outputs, targets = outputs.reshape(len(targets), -1), targets.detach().reshape(len(targets), -1)
            loss, other = ((outputs - each).square().mean(1) for each in (targets, _swapped(targets)))
            columns = loss, -loss.sqrt(), -other.sqrt(), loss, targets.mean(1), torch.zeros_like(loss)
        else:
            if outputs.numel() == targets.numel():  # one logit for two classes
                outputs = functional.pad(outputs.reshape(-1, 1), (1, 0))
            outputs, targets = outputs.movedim(1, -1).flatten(0, -2), targets.flatten().long()
            outputs, targets = outputs[targets != IGNORED], targets[targets != IGNORED]
            margin, wrong = _margins(outputs, targets), outputs.argmax(1) != targets
            classes = torch.full_like(margin, outputs.shape[1])
            columns = (
                functional.softplus(-margin),
                margin,
                _margins(outputs, _swapped(targets)),
                wrong,
                targets,
                classes,
            )
        return cls(*(column.cpu().double().numpy() for column in columns))


def _margins(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)


def _swapped(targets: Tensor) -> Tensor:
    return targets[torch.randperm(len(targets), generator=torch.Generator().manual_seed(0)).to(targets.device)]


class LossReader(TorchFunctionMode):
    """Notes the outputs and targets that torch's loss functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs: list[Pair] = []

    @property
    def pairs(self) -> list[Pair]:
        """Beside a loss over classes, a regression is taken for a penalty."""
        return [pair for pair in self._pairs if not pair[1].is_floating_point()] or self._pairs

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in (*_CLASSES, *_BINARY, *_REGRESSION) and len(args) >= 2 and args[0].ndim:
            outputs, targets = args[:2]
            if func in _CLASSES and outputs.ndim == 1:  # a lone sample, with no batch dimension
                outputs, targets = outputs[None], targets[None]
            if func in _BINARY:
                outputs = outputs if func is _BINARY[0] else outputs.detach().float().logit(1e-7)
                targets = (targets > 0.5).long()
            elif func in _REGRESSION:
                outputs, targets = torch.broadcast_tensors(outputs, targets.float())
            elif targets.is_floating_point():  # probabilities of the classes
                targets = targets.argmax(1)
            else:
                targets = targets.long().masked_fill(targets == (kwargs or {}).get("ignore_index", IGNORED), IGNORED)
            self._pairs.append((outputs, targets))
        return func(*args, **(kwargs or {}))
