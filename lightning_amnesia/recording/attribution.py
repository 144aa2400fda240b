"""What a batch's gradient put into an optimiser, read from the optimiser's own state. See docs/method.md.

Each parameter has a *level*: the optimiser's momentum, in units of weight per unit of learning rate. A step's stored
update is `level after - beta * level before`. For plain diffs the level is the weights themselves, and beta is 1.
"""

import math
from inspect import unwrap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam

from lightning_amnesia.internals.tensors import PLAIN_TYPES, local_part

Group = dict[str, Any]  # one of an optimiser's `param_groups`, whose options can be anything
_CHUNK = 1 << 17  # values


class Terms(NamedTuple):
    """One step of one parameter, as `Index.reaches` defines them."""

    beta: float
    lead: float
    carry: float
    intake: float  # stored update per unit of gradient (over Adam's denominator); only snapshots need it
    rate: float
    coupled: float = 0.0  # weight decay, as the fraction of the weights that enters the stored update, negated
    decoupled: float = 0.0  # weight decay, as the fraction of the weights that the step removes directly


class Level(NamedTuple):
    """`gain * top / (sqrt(bottom) + eps) + decay * weights`; without `bottom`, `gain * top`."""

    top: Tensor
    gain: float = 1.0
    bottom: Tensor | None = None
    eps: float = 0.0
    weights: Tensor | None = None
    decay: float = 0.0


def _local(tensor: Tensor) -> Tensor:
    if type(tensor) in PLAIN_TYPES and not tensor.is_sparse:
        return tensor
    return local_part(tensor.to_dense() if tensor.is_sparse else tensor)


def _root(squares: Tensor, correction: float, eps: float) -> Tensor:
    """Return `sqrt(squares / correction) + eps` in bfloat16, without a large temporary copy on the host."""
    if not (type(squares) in PLAIN_TYPES and squares.is_cpu and squares.is_contiguous()):
        return (squares.float() / correction).sqrt_().add_(eps).bfloat16()
    roots = torch.empty_like(squares, dtype=torch.bfloat16)
    for part, out in zip(squares.view(-1).split(_CHUNK), roots.view(-1).split(_CHUNK), strict=True):
        values = part.float() / correction
        np.sqrt(values.numpy(), out=values.numpy())  # ten times as fast as torch's on some processors
        out.copy_(values.add_(eps))
    return roots


def is_readable(optimizer: Optimizer) -> bool:
    return _rule_type(optimizer) is not PlainRule


class PlainRule:
    """The paper's rule: a step's stored update is its diff."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def begin(self) -> None:
        """Called before the levels of a step are read, and again before its terms are."""

    def follows_weights(self, group: Group) -> bool:
        return True

    def level(self, parameter: Tensor, group: Group) -> Level | None:
        """None stands for zero."""
        return Level(_local(parameter))

    def momentum(self, parameter: Tensor) -> Tensor | None:
        """The tensor that the level is read from, if the optimiser has made it yet."""
        return None

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        """Called once after each step. None if the optimiser skipped this parameter."""
        return Terms(0.0, 1.0, 0.0, 0.0, float(group.get("lr") or 0))

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        return None


class SGDRule(PlainRule):
    def follows_weights(self, group: Group) -> bool:
        return not group["momentum"]

    def momentum(self, parameter: Tensor) -> Tensor | None:
        return self.optimizer.state.get(parameter, {}).get("momentum_buffer")

    def level(self, parameter: Tensor, group: Group) -> Level | None:
        if self.follows_weights(group):
            return super().level(parameter, group)
        buffer = self.momentum(parameter)
        return None if buffer is None else Level(_local(buffer), -1.0)

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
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


class _AdamStep(NamedTuple):
    """All that the parameters of a group share, if they have taken the same number of steps."""

    terms: Terms
    first_terms: Terms  # for one without earlier momentum
    number: int
    beta2: float
    gain: float
    eps: float
    decay: float


class AdamRule(PlainRule):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._last: dict[int, tuple[Tensor, _AdamStep]] = {}  # by the id of the parameter, with its momentum
        self._shared: dict[tuple[int, int], _AdamStep] = {}  # by the id of the group, and the count

    def begin(self) -> None:
        self._shared = {}

    def follows_weights(self, group: Group) -> bool:
        return False

    def momentum(self, parameter: Tensor) -> Tensor | None:
        state = self.optimizer.state.get(parameter)
        return state.get("exp_avg") if state else None

    def _step(self, parameter: Tensor, state: dict[str, Tensor], group: Group, stepped: bool) -> _AdamStep:
        """This parameter's last step. Steps are counted here, since reading them would synchronise an accelerator."""
        momentum, last = self._last.get(id(parameter), (None, None))
        last = last if momentum is state["exp_avg"] else None
        if last and not stepped:
            return last
        count = last.number + 1 if last and not state["step"].is_cpu else int(state["step"])
        step = self._shared.get((id(group), count))
        if step is None:
            step = self._shared[id(group), count] = self._compute_step(group, count)
        self._last[id(parameter)] = state["exp_avg"], step
        return step

    def _compute_step(self, group: Group, count: int) -> _AdamStep:
        """Adam's own `weight_decay` passes through the denominator, differently for each value, and is left out."""
        rate, steps = float(group["lr"]), max(count, 1)
        beta1, beta2 = float(group["betas"][0]), float(group["betas"][1])
        decoupled = isinstance(self.optimizer, AdamW) or group.get("decoupled_weight_decay")
        decay, root = float(group["weight_decay"]) if decoupled else 0.0, math.sqrt(1 - beta2**steps)
        lead, intake = rate / (1 - beta1**steps), (1 - beta1) * (1 if group.get("maximize") else -1)
        terms = (Terms(kept, lead, lead * kept, intake, rate, 0.0, rate * decay) for kept in (beta1, 0.0))
        shrink = 1 - rate * decay  # decay acted on the weights before the step; the level has those after it
        level = -root / shrink, group["eps"] * root, -decay * (1 - beta1**steps) / shrink
        return _AdamStep(next(terms), next(terms), count, beta2, *level)

    def level(self, parameter: Tensor, group: Group) -> Level | None:
        state = self.optimizer.state.get(parameter)
        step = self._step(parameter, state, group, False) if state else None
        if not state or not step or not step.number:
            return None
        second, weights = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"], _local(parameter)
        return Level(
            _local(state["exp_avg"]), step.gain, _local(second), step.eps, weights if step.decay else None, step.decay
        )

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        step = self._step(parameter, self.optimizer.state[parameter], group, True)
        return step.terms if had_momentum else step.first_terms

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        if not (state := self.optimizer.state.get(parameter)):
            return None
        step = self._step(parameter, state, group, False)
        second = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        return _root(second, 1 - step.beta2 ** max(step.number, 1), group["eps"])


class AdagradRule(PlainRule):
    """Without momentum, a step's diff is all that its gradient does."""

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        rate, step = float(group["lr"]), int(self.optimizer.state[parameter]["step"])
        decayed = rate / (1 + (step - 1) * group["lr_decay"])
        return Terms(0.0, 1.0, 0.0, decayed if group.get("maximize") else -decayed, rate)

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        squares = self.optimizer.state.get(parameter, {}).get("sum")
        return None if squares is None else _root(squares, 1, group["eps"])


class SparseAdamRule(PlainRule):
    """A row moves only in the steps that look it up, so its momentum has no one factor by step, and the diff is stored.

    A gradient still reaches the weights in full, over the row's later visits.
    """

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        rate = float(group["lr"])
        return None if parameter.grad is None else Terms(0.0, 1.0, 0.0, rate if group.get("maximize") else -rate, rate)

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        state = self.optimizer.state.get(parameter, {})
        if not state:
            return None
        correction = 1 - group["betas"][1] ** max(int(state["step"]), 1)
        return _root(state["exp_avg_sq"], correction, group["eps"])


_RULES: dict[type[Optimizer], type[PlainRule]] = {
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


def moves_only_looked_up_rows(optimizer: Optimizer, group: Group) -> bool:
    """Whether a step with a sparse gradient leaves the other rows of the table unchanged."""
    rule = _rule_type(optimizer)
    return rule in (AdagradRule, SparseAdamRule) or (rule is SGDRule and not group["momentum"])


def rule_for(optimizer: Optimizer, plain: bool) -> PlainRule:
    return PlainRule(optimizer) if plain else _rule_type(optimizer)(optimizer)
