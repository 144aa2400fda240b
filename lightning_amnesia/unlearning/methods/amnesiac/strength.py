"""The defaults of a subtraction and its repair. docs/method.md gives the reasons and the measurements.

Later training has undone part of every old update, so subtracting all of it overshoots. The rules here are the
same for every dataset, and look at no retrained model.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.unlearning.plan import Plan


class Recipe(NamedTuple):
    strength: float
    cap: float  # of a layer's largest singular value
    spread: float  # the share of the repair over which we subtract
    pace: float  # of training's highest rate: the more the repair heals, the less the exact strength matters


_FULL_FADE = 0.6
_UNFADED = {"steps": Recipe(0.68, 0.45, 0.25, 1.2), "snapshots": Recipe(0.75, 0.39, 0.25, 1.2)}
_FADED = {"steps": Recipe(0.78, 0.40, 0.15, 1.2), "snapshots": Recipe(0.9, 0.39, 0.15, 1.2)}
_FADED_ADAM = {"steps": Recipe(0.95, 0.47, 0.15, 1.2), "snapshots": Recipe(1.1, 0.46, 0.15, 1.2)}
# The more steps go, the more of what undid the samples' updates goes with them. The cap is out of the way.
_MOST_STEPS = Recipe(1.0, 1.5, 0.35, 1.5)
_LARGE = (0.15, 0.85)  # shares of the steps, between which a request comes to count as large
_UNOPPOSED = (0.6, 0.85)  # shares of the subtraction left standing, between which the strength rises to 1
_REPAIR = (0.08, 0.105)  # share of the training steps, for small and for large requests
_SHORTEST_REPAIR = 30  # steps; momentum alone takes ten to build up
_GROWTH = (0.7, 1.25)  # for small and for large requests
# Of the strength, for stored snapshots. No repair heals them, so at full strength they mark the samples as deleted.
SNAPSHOT_PART = 0.3


def hit_fraction(plan: Plan, manifest: Manifest) -> float:
    """The share of the training's work that a request takes out. Rows take whole steps; snapshots take no mates."""
    return plan.share if manifest.keep == "steps" else 0.0


def default_repair(training_steps: int, share_of_steps: float) -> int:
    steps = math.ceil(np.interp(share_of_steps, _LARGE, _REPAIR) * training_steps)
    return max(steps, min(_SHORTEST_REPAIR, training_steps))


def recipe_for(keep: str, share_of_steps: float, fade: float, adam: bool) -> Recipe:
    """Between the measured cases above, each figure runs in a straight line."""
    ends = zip(_UNFADED[keep], (_FADED_ADAM if adam else _FADED)[keep], _MOST_STEPS, strict=True)
    return Recipe(
        *(
            float(np.interp(share_of_steps, _LARGE, (np.interp(fade, (0, _FULL_FADE), small), large)))
            for *small, large in ends
        )
    )


def deepest_fade(share_of_steps: float) -> float:
    """Taking out most of the steps is fading enough."""
    return float(np.interp(share_of_steps, _LARGE, (_FULL_FADE, 0)))


def is_exposed(share_of_steps: float, fade: float) -> bool:
    """Whether neither a fade nor the request's own size wears down what a wrong strength leaves."""
    return fade < _FULL_FADE / 4 and share_of_steps < float(np.mean(_LARGE))


def growth_power(share_of_steps: float) -> float:
    """A faded layer that the repair has turned does more with the same norm, so it gets only part of it back."""
    return float(np.interp(share_of_steps, _LARGE, _GROWTH))


def final_strength(first: float, standing: float) -> float:
    """If the repair barely pushes back against the subtraction, training barely pushed back against the updates."""
    return float(np.interp(standing, _UNOPPOSED, (first, max(first, 1.0))))


def _gram(tensor: Tensor) -> tuple[Tensor, Tensor]:
    matrix = tensor.flatten(1)
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    return matrix, (matrix @ matrix.T).double().cpu()


def limit_for(weights: Tensor, share: Tensor, cap: float) -> float | None:
    """The most that may be subtracted from a layer in any one direction. Vectors, such as biases, have no limit."""
    if weights.ndim < 2 or not weights.numel():
        return None
    matrix = weights.float().flatten(1)
    if float(share.norm()) <= cap * float(matrix.norm(dim=1).max()):  # out of reach: spare the decomposition
        return None
    return cap * math.sqrt(float(torch.linalg.eigvalsh(_gram(matrix)[1])[-1]))


def capped(share: Tensor, strength: float, limit: float | None) -> Tensor:
    """`strength * share`, with no singular value above `limit`.

    Many samples' gradients pile up in a few common directions, which the other samples cancelled during training.
    A loss that is flat once a sample is fitted cannot undo an overshoot there, so it must not happen.
    """
    scaled = (share * strength).contiguous()
    if not limit or float(scaled.norm()) <= limit:
        return scaled
    matrix, gram = _gram(scaled)
    squares, directions = torch.linalg.eigh(gram)
    over = squares > limit**2
    directions, excess = directions[:, over].to(matrix), (1 - limit / squares[over].sqrt()).to(matrix)
    matrix.sub_((directions * excess) @ (directions.T @ matrix))
    return scaled
