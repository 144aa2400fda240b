"""How much of the recorded sum to subtract. docs/method.md gives the reasons and the measurements.

Later training has undone part of every old update, so subtracting all of it overshoots. The rules here are the
same for every dataset, and look at no retrained model.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.unlearning.plan import Plan

_FIRST = {"steps": (0.68, 0.74), "snapshots": (0.75, 0.85)}  # without a fade, and with a full one
_LARGE = (0.15, 0.85)  # shares of the steps between which the first strength rises to 1
_UNOPPOSED = (0.6, 0.85)  # shares of the subtraction left standing, between which the strength rises to 1
_REPAIR = (0.08, 0.12)  # share of the training steps, for the smallest and for large requests
_SHORTEST_REPAIR = 30  # steps; momentum alone takes ten to build up
_FADE = 0.6
_FADE_STEPS = (30, 60)  # repair steps, between which there comes to be time to learn again
_GROWTH = (0.7, 1.0)  # for the smallest and for large requests
_SPREAD = (0.25, 0.15)  # share of the repair over which we subtract: without a fade, and with a full one
_CAP = {"steps": 0.45, "snapshots": 0.39}  # of a layer's largest singular value
_LARGE_CAP = 1.5  # out of the way: a large share of the steps is as large a share of the layer
# Of the strength, for stored snapshots. No repair heals them, so at full strength they mark the samples as deleted.
SNAPSHOT_PART = 0.3
PACE = 1.2  # of training's highest rate: the more the repair heals, the less the exact strength matters


def hit_share(plan: Plan, manifest: Manifest) -> float:
    """The share of the training's work that a request takes out. Rows take whole steps; snapshots take no mates."""
    return plan.share if manifest.keep == "steps" else 0.0


def default_repair(training_steps: int, share_of_steps: float) -> int:
    steps = math.ceil(np.interp(share_of_steps, _LARGE, _REPAIR) * training_steps)
    return max(steps, min(_SHORTEST_REPAIR, training_steps))


def first_strength(keep: str, share_of_steps: float, fade: float) -> float:
    """The more steps go, the more of what undid the samples' updates goes with them."""
    return float(np.interp(share_of_steps, _LARGE, (np.interp(fade, (0, _FADE), _FIRST[keep]), 1.0)))


def spread(fade: float) -> float:
    return float(np.interp(fade, (0, _FADE), _SPREAD))


def default_fade(share_of_steps: float, steps: int, default_steps: int) -> float:
    """Taking out most of the steps is fading enough, and a short repair can teach little again."""
    time = min(float(np.interp(steps, _FADE_STEPS, (0, 1))), steps / default_steps)
    return float(np.interp(share_of_steps, _LARGE, (_FADE, 0))) * time


def growth_power(share_of_steps: float) -> float:
    """A faded layer that the repair has turned does more with the same norm, so it gets only part of it back."""
    return float(np.interp(share_of_steps, _LARGE, _GROWTH))


def final_strength(first: float, standing: float) -> float:
    """If the repair barely pushes back against the subtraction, training barely pushed back against the updates."""
    return float(np.interp(standing, _UNOPPOSED, (first, 1.0)))


def _gram(tensor: Tensor) -> tuple[Tensor, Tensor]:
    matrix = tensor.flatten(1)
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    return matrix, (matrix @ matrix.T).double().cpu()


def limit_for(weights: Tensor, share: Tensor, keep: str, share_of_steps: float) -> float | None:
    """The most that may be subtracted from a layer in any one direction. Vectors, such as biases, have no limit."""
    if weights.ndim < 2 or not weights.numel():
        return None
    cap, matrix = float(np.interp(share_of_steps, _LARGE, (_CAP[keep], _LARGE_CAP))), weights.float().flatten(1)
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
