"""Reading what kind of loss a module uses off its autograd graph, which changes nothing."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

_DEPTH = 8  # operations between a loss function and the number that a step returns


def last_operations(tensor: Tensor) -> Iterator[tuple[str, Any]]:
    """(name, node) of the operations that made a tensor, last first, as "MseLoss" for MseLossBackward0.

    Each operation has a node class of its own, made at run time.
    """
    level = [tensor.grad_fn] if tensor.grad_fn else []
    for _ in range(_DEPTH):
        yield from ((type(node).__name__.partition("Backward")[0], node) for node in level)
        level = list(dict.fromkeys(below for node in level for below, _ in node.next_functions if below))
