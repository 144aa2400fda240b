"""Limiting what a layer loses in any one direction."""

import math

import torch
from torch import Tensor


def _gram(tensor: Tensor) -> tuple[Tensor, Tensor]:
    matrix = tensor.flatten(1)
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    return matrix, (matrix @ matrix.T).cpu().double()


def limit_for(weights: Tensor, update: Tensor, cap: float) -> float | None:
    """`cap` times the layer's largest singular value. None for vectors, and where `update` cannot reach it."""
    if weights.ndim < 2 or not weights.numel():
        return None
    matrix = weights.float().flatten(1)
    if float(update.norm()) <= cap * float(matrix.norm(dim=1).max()):  # spare the decomposition
        return None
    return cap * math.sqrt(float(torch.linalg.eigvalsh(_gram(matrix)[1])[-1]))


def capped(update: Tensor, strength: float, limit: float | None) -> Tensor:
    """`strength * update`, with no singular value above `limit`.

    A loss that is flat once a sample is fitted cannot undo an overshoot, so it must not happen.
    """
    scaled = (update * strength).contiguous()
    if not limit or float(scaled.norm()) <= limit:
        return scaled
    matrix, gram = _gram(scaled)
    squares, directions = torch.linalg.eigh(gram)
    over = squares > limit**2
    directions, excess = directions[:, over].to(matrix), (1 - limit / squares[over].sqrt()).to(matrix)
    matrix.sub_((directions * excess) @ (directions.T @ matrix))
    return scaled
