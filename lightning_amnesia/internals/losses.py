"""Reading what kind of loss a module uses off its autograd graph, which changes nothing."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

FITTED = 0.15  # of the loss of guessing; a pretrained language model starts at about a third
_DEPTH = 8  # operations between a loss function and the number that a step returns


def last_operations(tensor: Tensor) -> Iterator[tuple[str, Any]]:
    """(name, node) of the operations that made a tensor, last first, as "MseLoss" for MseLossBackward0.

    Each operation has a node class of its own, made at run time.
    """
    level = [tensor.grad_fn] if tensor.grad_fn else []
    for _ in range(_DEPTH):
        yield from ((type(node).__name__.partition("Backward")[0], node) for node in level)
        level = list(dict.fromkeys(below for node in level for below, _ in node.next_functions if below))


@torch.no_grad()
def share_of_guessing(loss: Tensor) -> float | None:
    """A cross-entropy or squared error, divided by that of a model that ignores its inputs. None for any other loss."""
    for name, node in last_operations(loss):
        if name in ("NllLoss", "NllLoss2D"):
            scores, targets = node._saved_self.float(), node._saved_target
            counted = (targets >= 0) & (targets < scores.shape[1 if scores.ndim > 1 else 0])
            if scores.ndim < 2 or not counted.any():
                return None
            own = scores.gather(1, (targets * counted).unsqueeze(1).long()).squeeze(1)[counted]
            return float(-own.mean()) / math.log(max(scores.shape[1], 2))
        if name == "BinaryCrossEntropyWithLogits":
            logits, targets = node._saved_self.float(), node._saved_target.float()
            if not 0 < (rate := float(targets.mean())) < 1:
                return None
            entropy = -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)
            return float(torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)) / entropy
        if name == "MseLoss":
            outputs, targets = node._saved_self.float(), node._saved_target.float()
            spread = float((targets - targets.mean(0)).square().mean()) if targets.ndim else 0
            return float((outputs - targets).square().mean()) / spread if spread > 0 else None
    return None
