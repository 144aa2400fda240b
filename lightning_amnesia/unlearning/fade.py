"""Fading the layers at the start of a repair, and growing them back near its end. docs/method.md gives the reasons.

What the remaining data supports is learnt again in between, and what only the forgotten samples held up is not. So
whatever the subtraction misses or overshoots counts for less.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.unlearning.job import Job

_MOVED = (0.2, 0.7)  # of a layer's norm, by training. Below that it is mostly pretrained, and no repair could renew it
_FADING, _GROWING = (0.0, 0.15), (0.7, 0.95)  # in shares of the repair's steps
_TURNS = 16  # at most, in each of the two
_UNTURNED = (0.995, 1.0)  # cosines with the layer as it was, between which it comes to get all of its norm back
_HARM = (0.1, 0.3)  # shares of what training has gained in loss, between which growth that costs them is given up


def _turns(steps: int, span: tuple[float, float]) -> list[int]:
    first = int(span[0] * steps)
    count = max(1, round(span[1] * steps) - first)
    return list(range(first, first + count, math.ceil(count / _TURNS)))


class Fade:
    """Scales whole matrices and kernels. Every factor goes into the draft, as later requests must know them."""

    def __init__(self, job: Job, parameters: Mapping[str, Tensor], depth: float, power: float) -> None:
        self.job, self.parameters, self.power = job, parameters, power
        training = job.draft.manifest.training
        moved = training.get("moved", {}) if job.steps and "first_loss" in training else {}
        layers = [name for name in job.original if name in moved and name in parameters and parameters[name].ndim > 1]
        shares = {name: float(np.interp(moved[name], _MOVED, (0, 1))) for name in layers}
        self.depths = {name: depth * share for name, share in shares.items() if share}
        self.depth = max(self.depths.values(), default=0.0)
        self.scale = dict.fromkeys(self.depths, 1.0)  # so far
        self._fading, self._growing = _turns(job.steps, _FADING), _turns(job.steps, _GROWING)
        self._growth: dict[str, float] = {}

    @torch.no_grad()
    def before_step(self, step: int, loss: Callable[[], float]) -> None:
        """`loss()` is that of the coming batch, under the present weights."""
        if step in self._fading:
            done = (self._fading.index(step) + 1) / len(self._fading)
            self._apply({name: (1 - done * depth) / self.scale[name] for name, depth in self.depths.items()})
        if step == self._growing[0] and self.depths:
            growth = {name: self._best_fit(name) for name in self.depths}
            power = self._harmless_share(growth, loss) / len(self._growing)
            self._growth = {name: factor**power for name, factor in growth.items()}
        if step in self._growing:
            self._apply(self._growth)

    def _best_fit(self, name: str) -> float:
        """From the factor that brings a layer nearest to its weights before the request."""
        now = self.parameters[name].float().reshape(-1)
        before = self.job.original[name].to(now).reshape(-1)
        along, size = float(torch.dot(now, before)), float(now.norm())
        if not along > size**2:
            return 1.0
        return (along / size**2) ** float(np.interp(along / size / float(before.norm()), _UNTURNED, (self.power, 1)))

    def _harmless_share(self, growth: dict[str, float], loss: Callable[[], float]) -> float:
        """A classifier's loss hardly pulls the scale back up, and does not mind growth. A regression's does both."""
        plain, saved = loss(), {name: self.parameters[name].clone() for name in growth}
        for name, factor in growth.items():
            self.parameters[name].mul_(factor)
        harm, gained = loss() - plain, self.job.draft.manifest.training["first_loss"] - plain
        for name, values in saved.items():
            self.parameters[name].copy_(values)
        if harm <= 0:
            return 1.0
        return float(np.interp(harm / gained, _HARM, (1, 0))) if gained > 0 and math.isfinite(harm) else 0.0

    def _apply(self, factors: dict[str, float]) -> None:
        factors = {name: factor for name, factor in factors.items() if factor != 1}
        for name, factor in factors.items():
            self.parameters[name].mul_(factor)
            self.scale[name] *= factor
        self.job.draft.add_scaling(factors)
