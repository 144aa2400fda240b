"""Whether weights show earlier training, by comparing them with copies whose values are shuffled within each tensor.

Either test can show weights to be trained. Neither can show them to be untrained.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_amnesia.internals.tensors import is_plain, plain_values
from lightning_amnesia.weights import whole

_COPIES = 20
_FIRST_COPIES = 5  # weights that are near to these need no more
_BLOCK = 256, 1024
_MOST_MATRICES = 24
_SINGULAR_DEVIATIONS = 8  # fresh matrices reach 3, and of many some reach 5; trained ones start near 15
_ROUNDING = 1e-3  # of a measure: a smaller spread is none


def deviations(own: float, of_copy: Callable[[], float], near: float = 1) -> float:
    """By how many standard deviations `own` exceeds the same measure of shuffled copies."""
    found, ahead = list[float](), 0.0
    for count in (_FIRST_COPIES, _COPIES - _FIRST_COPIES):
        found += filter(math.isfinite, (of_copy() for _ in range(count)))
        if len(found) < _FIRST_COPIES or not math.isfinite(own):
            return 0.0
        mean = statistics.fmean(found)
        ahead = (own - mean) / max(statistics.stdev(found), _ROUNDING * abs(mean), 1e-12)
        if ahead < near:
            break
    return ahead


def shuffled(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return tensor.reshape(-1)[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)


@torch.no_grad()
def trained_matrix(parameters: Mapping[str, Tensor]) -> str | None:
    """Says which matrix has a largest singular value that chance does not give. With shards, call it on every rank."""
    names = [name for name, p in parameters.items() if p.ndim > 1 and min(len(p), math.prod(p.shape[1:])) > 1]
    generator = torch.Generator().manual_seed(0)

    @lru_cache(4 * _COPIES)
    def order(size: int, number: int) -> Tensor:
        return torch.randperm(size, generator=generator, dtype=torch.int32)

    for name in names[:: math.ceil(len(names) / _MOST_MATRICES) or 1]:
        matrix = plain_values(whole(parameters[name])).flatten(1)
        if not is_plain(matrix) or not matrix.is_floating_point():
            continue
        block = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[: _BLOCK[0], : _BLOCK[1]]
        block = block.to("cpu", torch.float32).contiguous()
        copies = (
            block.view(-1).index_select(0, order(block.numel(), number)).view(block.shape) for number in range(_COPIES)
        )
        ahead = deviations(_largest(block), partial(next, map(_largest, copies)), _SINGULAR_DEVIATIONS / 3)
        if ahead > _SINGULAR_DEVIATIONS:
            return f"{name} has a structure that its shuffled copies lack"
    return None


def _largest(block: Tensor) -> float:
    if not block.isfinite().all():
        return math.nan
    return math.sqrt(max(float(torch.linalg.eigvalsh(block @ block.T)[-1]), 0))
