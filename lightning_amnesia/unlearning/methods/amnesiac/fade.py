"""Fading the layers at the start of a repair, and growing them back near its end. docs/method.md gives the reasons.

What the remaining data supports is learnt again in between, and what only the forgotten samples held up is not. So
whatever the subtraction misses or overshoots counts for less.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.unlearning.context import Context
from lightning_amnesia.unlearning.training.repair import default_steps

FULL = 0.6  # the deepest default
SLIGHT = FULL / 4  # a fade below this wears down little of what a wrong strength leaves
# The default's depth runs from nothing to full between each of these pairs.
_MOVED = (0.2, 0.7)  # of a layer's norm, by training. Below that it is mostly pretrained, and no repair could renew it
_STEPS = (30, 60)  # of the repair
_PASSES = (0.3, 0.9)  # of the repair over the data: it can teach again only what it sees
_FITTED = (0.7, 0.88)  # shares of the first loss that training has removed
_TOUCHY = (0.05, 0.01)  # shares of that gain which are lost if the layers grow by a quarter
_FADING, _GROWING = (0.0, 0.15), (0.7, 0.95)  # in shares of the repair's steps
_TURNS = 16  # at most, in each of the two
_UNTURNED = (0.995, 1.0)  # cosines with the layer as it was, between which it comes to get all of its norm back
_HARM = (0.3, 0.1)  # shares of what training has gained in loss, between which growth that costs them is given up


def _ramp(value: float, ends: tuple[float, float]) -> float:
    """0 at the first end and for NaN, 1 at the second."""
    return float(np.nan_to_num(np.clip((value - ends[0]) / (ends[1] - ends[0]), 0, 1)))


def _turns(steps: int, span: tuple[float, float]) -> list[int]:
    first = int(span[0] * steps)
    count = max(1, round(span[1] * steps) - first)
    return list(range(first, first + count, math.ceil(count / _TURNS)))


class Fade:
    """Scales whole matrices and kernels. Every factor goes into the draft, as later requests must know them."""

    def __init__(self, context: Context, parameters: Mapping[str, Tensor], power: float, steps: int) -> None:
        self.steps = steps
        self.context, self.parameters, self.power = context, parameters, power
        training = context.transaction.manifest.training
        self._first_loss = math.nan if training.first_loss is None else training.first_loss
        moved = training.moved if math.isfinite(self._first_loss) else {}
        layers = [
            name for name in context.original if name in moved and name in parameters and parameters[name].ndim > 1
        ]
        self._learnt = {name: share for name in layers if (share := _ramp(moved[name], _MOVED))}
        self._fading, self._growing = _turns(steps, _FADING), _turns(steps, _GROWING)
        self._growth: dict[str, float] = {}
        self.set_depth(0.0)

    def set_depth(self, depth: float, regrow: bool = False) -> None:
        """`regrow` grows the layers back even at depth 0, since a large subtraction shrinks them too."""
        self.depths = {name: depth * share for name, share in self._learnt.items() if depth or regrow}
        self.depth = max(self.depths.values(), default=0.0)
        self.scale = dict.fromkeys(self.depths, 1.0)  # so far

    @property
    def from_scratch(self) -> bool:
        """Whether the model has several layers, and this run moved most of them further than a fine-tune does."""
        learnt = sum(self.parameters[name].numel() for name in self._learnt)
        return len(self._learnt) > 1 and 2 * learnt > sum(values.numel() for values in self.parameters.values())

    def room(self, loss: Callable[[], float]) -> tuple[float, str]:
        """The share of a full fade that the repair can make good, and what limits it."""
        if not self._learnt:
            return 0.0, "no layer is known to be learnt from scratch under automatic optimisation"
        context = self.context
        step_size = int(context.step_sizes["samples"].sum()) / max(len(context.step_sizes), 1)
        passes = self.steps * step_size / max(context.transaction.registry.size - len(context.untrained), 1)
        time = min(_ramp(self.steps, _STEPS), _ramp(passes, _PASSES), self.steps / max(default_steps(context), 1))
        limits = [(time, "the repair is short")]
        if time:
            plain = loss()
            gained = self._first_loss - plain
            fitted = _ramp(gained / self._first_loss, _FITTED) if self._first_loss > 0 and gained > 0 else 0.0
            limits.append((fitted, "the model has not fitted its data closely"))
            if fitted:
                harm = self._loss_if({name: 1 + share / 4 for name, share in self._learnt.items()}, loss) - plain
                limits.append((_ramp(harm / gained, _TOUCHY), "the loss depends on the layers' scale"))
        return min(limits)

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
        before = self.context.original[name].to(now).reshape(-1)
        along, size = float(torch.dot(now, before)), float(now.norm())
        if not along > size**2:
            return 1.0
        return (along / size**2) ** float(np.interp(along / size / float(before.norm()), _UNTURNED, (self.power, 1)))

    def _harmless_share(self, growth: dict[str, float], loss: Callable[[], float]) -> float:
        """A classifier's loss hardly pulls the scale back up, and does not mind growth. A regression's does both."""
        plain = loss()
        harm, gained = self._loss_if(growth, loss) - plain, self._first_loss - plain
        if harm <= 0:
            return 1.0
        return _ramp(harm / gained, _HARM) if gained > 0 else 0.0

    def _loss_if(self, factors: dict[str, float], loss: Callable[[], float]) -> float:
        saved = {name: self.parameters[name].clone() for name in factors}
        for name, factor in factors.items():
            self.parameters[name].mul_(factor)
        found = loss()
        for name, values in saved.items():
            self.parameters[name].copy_(values)
        return found

    def _apply(self, factors: dict[str, float]) -> None:
        factors = {name: factor for name, factor in factors.items() if factor != 1}
        for name, factor in factors.items():
            self.parameters[name].mul_(factor)
            self.scale[name] *= factor
        self.context.transaction.add_scaling(factors)
