"""What a batch's gradient put into an optimiser, read from the optimiser's own state. See docs/method.md.

Each parameter has a *level*: the optimiser's momentum, in units of weight per unit of learning rate. A step's stored
update is `level after - beta * level before`. For plain diffs the level is the weights themselves, and beta is 1.
"""

import math
from dataclasses import dataclass
from functools import cache
from inspect import unwrap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam

from lightning_amnesia.internals.tensors import local_part


class Terms(NamedTuple):
    """One step of one parameter, in the words of `Index.reaches`."""

    beta: float
    lead: float
    carry: float
    intake: float  # stored update per unit of gradient (over Adam's denominator); only snapshots need it
    rate: float
    coupled: float = 0.0  # weight decay, as the fraction of the weights that enters the stored update, negated
    decoupled: float = 0.0  # weight decay, as the fraction of the weights that the step removes directly


@dataclass
class Level:
    """`gain * top / (sqrt(bottom) + eps) + decay * weights`, in flat tensors; without `bottom`, `gain * top`."""

    top: Tensor
    gain: float = 1.0
    bottom: Tensor | None = None
    eps: float = 0.0
    weights: Tensor | None = None
    decay: float = 0.0

    def write(self, span: slice, out: Tensor) -> None:
        """Put a span of the level into the float32 `out`."""
        if self.bottom is None:
            torch.mul(self.top[span].float(), self.gain, out=out)
            return
        bottom = self.bottom[span].float()
        if out.is_cpu:  # ten times as fast as torch's on some processors
            np.sqrt(bottom.numpy(), out=out.numpy())
        else:
            torch.sqrt(bottom, out=out)
        torch.addcdiv(_zero(out.device), self.top[span].float(), out.add_(self.eps), value=self.gain, out=out)
        if self.weights is not None:
            out.add_(self.weights[span], alpha=self.decay)


@cache
def _zero(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


def _flat(tensor: Tensor) -> Tensor:
    return local_part(tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1)


def is_readable(optimizer: Optimizer) -> bool:
    return _rule_type(optimizer) is not PlainRule


class PlainRule:
    """The paper's: a step's stored update is its diff."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def follows_weights(self, group: dict[str, Any]) -> bool:
        return True

    def level(self, parameter: Tensor, group: dict[str, Any]) -> Level | None:
        """None stands for zero."""
        return Level(_flat(parameter))

    def momentum(self, parameter: Tensor) -> Tensor | None:
        """The tensor that the level is read from, if the optimiser has made it yet."""
        return None

    def terms(self, parameter: Tensor, group: dict[str, Any], had_momentum: bool) -> Terms | None:
        """Called once after each step. None if the optimiser passed this parameter over."""
        return Terms(0.0, 1.0, 0.0, 0.0, float(group.get("lr") or 0))

    def denominator(self, parameter: Tensor, group: dict[str, Any]) -> Tensor | None:
        return None


class SGDRule(PlainRule):
    def follows_weights(self, group: dict[str, Any]) -> bool:
        return not group["momentum"]

    def momentum(self, parameter: Tensor) -> Tensor | None:
        return self.optimizer.state.get(parameter, {}).get("momentum_buffer")

    def level(self, parameter: Tensor, group: dict[str, Any]) -> Level | None:
        if self.follows_weights(group):
            return super().level(parameter, group)
        buffer = self.momentum(parameter)
        return None if buffer is None else Level(_flat(buffer), -1.0)

    def terms(self, parameter: Tensor, group: dict[str, Any], had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        rate, beta, sign = float(group["lr"]), float(group["momentum"]), 1 if group.get("maximize") else -1
        decay = float(group["weight_decay"])
        if self.follows_weights(group):
            return Terms(0.0, 1.0, 0.0, sign * rate, rate, decay * rate)
        kept = beta if had_momentum else 0.0
        if group["nesterov"]:
            return Terms(kept, rate * (1 + beta), rate * beta * kept, sign, rate, decay)
        taken = 1 - group["dampening"] if had_momentum else 1
        return Terms(kept, rate, rate * kept, sign * taken, rate, decay * taken)


class AdamRule(PlainRule):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._last: dict[Tensor, tuple[Tensor, int, float, float, float]] = {}  # momentum, step, rate, beta1, beta2

    def follows_weights(self, group: dict[str, Any]) -> bool:
        return False

    def momentum(self, parameter: Tensor) -> Tensor | None:
        return self.optimizer.state.get(parameter, {}).get("exp_avg")

    def _settings(self, parameter: Tensor, group: dict[str, Any], stepped: int = 0) -> tuple[int, float, float, float]:
        """(step, rate, beta1, beta2) of this parameter's last step. Counting here spares a GPU a wait per tensor."""
        state, last = self.optimizer.state[parameter], self._last.get(parameter)
        known = last is not None and last[0] is state["exp_avg"]
        if last is not None and known and not stepped:
            return last[1:]
        step = last[1] + 1 if last is not None and known and state["step"].is_cuda else int(state["step"])
        settings = step, float(group["lr"]), float(group["betas"][0]), float(group["betas"][1])
        self._last[parameter] = state["exp_avg"], *settings
        return settings

    def _second_moment(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        return self.optimizer.state[parameter]["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]

    def _decoupled_decay(self, group: dict[str, Any]) -> float:
        """Adam's own `weight_decay` passes through the denominator, differently for each value, and is left out."""
        decoupled = isinstance(self.optimizer, AdamW) or group.get("decoupled_weight_decay")
        return float(group["weight_decay"]) if decoupled else 0.0

    def level(self, parameter: Tensor, group: dict[str, Any]) -> Level | None:
        momentum = self.momentum(parameter)
        if momentum is None:
            return None
        step, rate, beta1, beta2 = self._settings(parameter, group)
        if step == 0:
            return None
        root = math.sqrt(1 - beta2**step)
        level = Level(_flat(momentum), -root, _flat(self._second_moment(parameter, group)), group["eps"] * root)
        if self._decoupled_decay(group):
            # Decay acted on the weights before the step; this is the same amount in terms of those after it.
            shrink = 1 - rate * group["weight_decay"]
            level.gain /= shrink
            level.weights, level.decay = _flat(parameter), -group["weight_decay"] * (1 - beta1**step) / shrink
        return level

    def terms(self, parameter: Tensor, group: dict[str, Any], had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        step, rate, beta1, _ = self._settings(parameter, group, stepped=1)
        lead, kept = rate / (1 - beta1**step), beta1 if had_momentum else 0.0
        intake = (1 - beta1) * (1 if group.get("maximize") else -1)
        return Terms(kept, lead, lead * kept, intake, rate, 0.0, rate * self._decoupled_decay(group))

    def denominator(self, parameter: Tensor, group: dict[str, Any]) -> Tensor | None:
        if self.momentum(parameter) is None:
            return None
        step, _, _, beta2 = self._settings(parameter, group)
        return (self._second_moment(parameter, group).float() / (1 - beta2 ** max(step, 1))).sqrt_().add_(group["eps"])


class AdagradRule(PlainRule):
    """Without momentum, a step's diff is all that its gradient does."""

    def terms(self, parameter: Tensor, group: dict[str, Any], had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        rate, step = float(group["lr"]), int(self.optimizer.state[parameter]["step"])
        decayed = rate / (1 + (step - 1) * group["lr_decay"])
        return Terms(0.0, 1.0, 0.0, decayed if group.get("maximize") else -decayed, rate)

    def denominator(self, parameter: Tensor, group: dict[str, Any]) -> Tensor | None:
        squares = self.optimizer.state.get(parameter, {}).get("sum")
        return None if squares is None else squares.float().sqrt().add_(group["eps"])


class SparseAdamRule(PlainRule):
    """A row moves only in the steps that look it up, so its momentum has no one factor by step, and the diff is stored.

    A gradient still reaches the weights in full, over the row's later visits.
    """

    def terms(self, parameter: Tensor, group: dict[str, Any], had_momentum: bool) -> Terms | None:
        rate = float(group["lr"])
        return None if parameter.grad is None else Terms(0.0, 1.0, 0.0, rate if group.get("maximize") else -rate, rate)

    def denominator(self, parameter: Tensor, group: dict[str, Any]) -> Tensor | None:
        state = self.optimizer.state.get(parameter, {})
        if not state:
            return None
        return (
            (state["exp_avg_sq"].float() / (1 - group["betas"][1] ** max(int(state["step"]), 1)))
            .sqrt_()
            .add_(group["eps"])
        )


_RULES: dict[Any, type[PlainRule]] = {
    SGD: SGDRule,
    Adam: AdamRule,
    AdamW: AdamRule,
    Adagrad: AdagradRule,
    SparseAdam: SparseAdamRule,
}


def _rule_type(optimizer: Optimizer) -> type[PlainRule]:
    """A subclass with its own `step` may do anything."""
    step = unwrap(type(optimizer).step)  # torch wraps it on every subclass, for profiling
    known = (rule for kind, rule in _RULES.items() if isinstance(optimizer, kind) and step is unwrap(kind.step))
    return next(known, PlainRule)


def rule_for(optimizer: Optimizer, plain: bool) -> PlainRule:
    return PlainRule(optimizer) if plain else _rule_type(optimizer)(optimizer)
