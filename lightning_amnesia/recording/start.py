"""Testing whether weights have been trained, by comparing them with copies that are shuffled within each tensor.

The test here looks at singular values, and the one in training/start.py at the loss. Either can show that weights are
trained. Neither can show that they are untrained.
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
_MOST_ROWS = 256  # of the block of a matrix that is tested
_MOST_COLUMNS = 1024
_MOST_MATRICES = 24
_SINGULAR_DEVIATIONS = 8  # fresh matrices reach 3, and of many some reach 5; trained ones start near 15
_ROUNDING = 1e-3  # of a measure: the least that its standard deviation is taken to be


def deviations(own: float, of_copy: Callable[[], float], near: float = 1) -> float:
    """Return by how many standard deviations `own` exceeds the same measure of shuffled copies.

    Each call of `of_copy` measures a new copy. If the result is below `near` after a few, no more are made.
    """
    measures: list[float] = []
    excess = 0.0
    for count in (_FIRST_COPIES, _COPIES - _FIRST_COPIES):
        measures += filter(math.isfinite, (of_copy() for _ in range(count)))
        if len(measures) < _FIRST_COPIES or not math.isfinite(own):
            return 0.0
        mean = statistics.fmean(measures)
        excess = (own - mean) / max(statistics.stdev(measures), _ROUNDING * abs(mean), 1e-12)
        if excess < near:
            break
    return excess


def shuffled(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return tensor.reshape(-1)[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)


@torch.no_grad()
def trained_matrix(parameters: Mapping[str, Tensor]) -> str | None:
    """Return a phrase that names a matrix whose largest singular value is too large for chance, or None.

    With sharded parameters, every rank must call this.
    """
    names = [name for name, p in parameters.items() if p.ndim > 1 and min(len(p), math.prod(p.shape[1:])) > 1]
    generator = torch.Generator().manual_seed(0)

    @lru_cache(4 * _COPIES)  # blocks of one size share their permutations, which are slow to draw
    def permutation(size: int, number: int) -> Tensor:
        return torch.randperm(size, generator=generator, dtype=torch.int32)

    for name in names[:: math.ceil(len(names) / _MOST_MATRICES) or 1]:
        matrix = plain_values(whole(parameters[name])).flatten(1)
        if not is_plain(matrix) or not matrix.is_floating_point():
            continue
        wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
        block = wide[:_MOST_ROWS, :_MOST_COLUMNS].to("cpu", torch.float32).contiguous()
        orders = (permutation(block.numel(), number) for number in range(_COPIES))
        of_copies = (_spectral_norm(block.view(-1).index_select(0, order).view(block.shape)) for order in orders)
        excess = deviations(_spectral_norm(block), partial(next, of_copies), near=_SINGULAR_DEVIATIONS / 3)
        if excess > _SINGULAR_DEVIATIONS:
            return f"{name} has a structure that its shuffled copies lack"
    return None


def _spectral_norm(block: Tensor) -> float:
    """Return the largest singular value, or NaN if a value is not finite."""
    if not block.isfinite().all():
        return math.nan
    return math.sqrt(max(float(torch.linalg.eigvalsh(block @ block.T)[-1]), 0))
