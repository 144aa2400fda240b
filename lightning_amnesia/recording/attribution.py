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
    """The factors of one step of one parameter. The step is `lead * stored update + carry * level before`."""

    beta: float  # the fraction of the level that outlasts the step
    lead: float
    carry: float
    intake: float  # stored update per unit of gradient (over Adam's denominator); only snapshots need it
    rate: float  # the learning rate
    coupled: float = 0.0  # weight decay, as the fraction of the weights that enters the stored update, negated
    decoupled: float = 0.0  # weight decay, as the fraction of the weights that the step removes directly


class Level(NamedTuple):
    """The formula `gain * top / (sqrt(bottom) + eps) + decay * weights`. Without `bottom`: `gain * top`."""

    top: Tensor
    gain: float = 1.0
    bottom: Tensor | None = None
    eps: float = 0.0
    weights: Tensor | None = None
    decay: float = 0.0


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, as a dense one."""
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


def _sign(group: Group) -> int:
    """Return the direction in which a gradient moves the weights."""
    return 1 if group.get("maximize") else -1


def _diff_terms(intake: float, rate: float, coupled: float = 0.0) -> Terms:
    """Return the terms of a step whose stored update is its plain diff."""
    return Terms(beta=0.0, lead=1.0, carry=0.0, intake=intake, rate=rate, coupled=coupled)


def is_readable(optimizer: Optimizer) -> bool:
    """Return whether there is a rule that follows a gradient through this optimiser's state."""
    return _rule_type(optimizer) is not PlainRule


class PlainRule:
    """The paper's rule: a step's stored update is its diff."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def begin(self) -> None:
        """Forget cached values. This is called before a step's levels are read, and again before its terms are."""

    def follows_weights(self, group: Group) -> bool:
        """Return whether the level of this group's parameters is the weights themselves."""
        return True

    def level(self, parameter: Tensor, group: Group) -> Level | None:
        """Return the parameter's present level. None stands for zero."""
        return Level(_local(parameter))

    def momentum(self, parameter: Tensor) -> Tensor | None:
        """Return the tensor that the level is read from, if the optimiser has made it yet."""
        return None

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        """Return the last step's terms, or None if it skipped this parameter. Call this once after each step."""
        return _diff_terms(intake=0.0, rate=float(group.get("lr") or 0))

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        """Return what an adaptive optimiser divides this parameter's gradient by."""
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
        rate = float(group["lr"])
        decay = float(group["weight_decay"])
        if self.follows_weights(group):
            return _diff_terms(intake=_sign(group) * rate, rate=rate, coupled=decay * rate)
        beta = float(group["momentum"])
        kept = beta if had_momentum else 0.0
        if group["nesterov"]:
            return Terms(
                kept, lead=rate * (1 + beta), carry=rate * beta * kept, intake=_sign(group), rate=rate, coupled=decay
            )
        taken = 1 - group["dampening"] if had_momentum else 1
        return Terms(kept, lead=rate, carry=rate * kept, intake=_sign(group) * taken, rate=rate, coupled=decay * taken)


class _AdamStep(NamedTuple):
    """The numbers that the parameters of a group share, if they have taken the same number of steps."""

    terms: Terms
    first_terms: Terms  # for a parameter without earlier momentum
    number: int  # of steps taken
    beta2: float
    gain: float  # this and the rest are as in Level
    eps: float
    decay: float


class AdamRule(PlainRule):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._last: dict[int, tuple[Tensor, _AdamStep]] = {}  # by the id of the parameter, with its momentum
        self._shared: dict[tuple[int, int], _AdamStep] = {}  # by the id of the group, and the number of steps

    def begin(self) -> None:
        self._shared = {}

    def follows_weights(self, group: Group) -> bool:
        return False

    def momentum(self, parameter: Tensor) -> Tensor | None:
        state = self.optimizer.state.get(parameter)
        return state.get("exp_avg") if state else None

    def _last_step(self, parameter: Tensor, state: dict[str, Tensor], group: Group, stepped: bool) -> _AdamStep:
        """Return the numbers of this parameter's last step. `stepped` says that it has just taken another.

        Steps are counted here, since reading the optimiser's count would synchronise an accelerator.
        """
        momentum, last = self._last.get(id(parameter), (None, None))
        if momentum is not state["exp_avg"]:  # the optimiser's state is new, or was loaded
            last = None
        if last and not stepped:
            return last
        count = last.number + 1 if last and not state["step"].is_cpu else int(state["step"])
        step = self._shared.get((id(group), count))
        if step is None:
            step = self._shared[id(group), count] = self._compute_step(group, count)
        self._last[id(parameter)] = state["exp_avg"], step
        return step

    def _compute_step(self, group: Group, count: int) -> _AdamStep:
        """Return the numbers of a group's step.

        Only AdamW's decay is among them. Adam's own passes through the denominator, differently for each value.
        """
        rate = float(group["lr"])
        beta1, beta2 = map(float, group["betas"])
        is_decoupled = isinstance(self.optimizer, AdamW) or group.get("decoupled_weight_decay")
        decay = float(group["weight_decay"]) if is_decoupled else 0.0
        correction = 1 - beta1 ** max(count, 1)
        root = math.sqrt(1 - beta2 ** max(count, 1))
        lead = rate / correction
        intake = (1 - beta1) * _sign(group)
        shrink = 1 - rate * decay  # decay acted on the weights before the step; the level has those after it
        return _AdamStep(
            terms=Terms(beta1, lead, carry=lead * beta1, intake=intake, rate=rate, decoupled=rate * decay),
            first_terms=Terms(0.0, lead, carry=0.0, intake=intake, rate=rate, decoupled=rate * decay),
            number=count,
            beta2=beta2,
            gain=-root / shrink,
            eps=group["eps"] * root,
            decay=-decay * correction / shrink,
        )

    def level(self, parameter: Tensor, group: Group) -> Level | None:
        if not (state := self.optimizer.state.get(parameter)):
            return None
        step = self._last_step(parameter, state, group, stepped=False)
        if not step.number:
            return None
        second = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        weights = _local(parameter) if step.decay else None
        return Level(_local(state["exp_avg"]), step.gain, _local(second), step.eps, weights, step.decay)

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        step = self._last_step(parameter, self.optimizer.state[parameter], group, stepped=True)
        return step.terms if had_momentum else step.first_terms

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        if not (state := self.optimizer.state.get(parameter)):
            return None
        step = self._last_step(parameter, state, group, stepped=False)
        second = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        return _root(second, 1 - step.beta2 ** max(step.number, 1), group["eps"])


class AdagradRule(PlainRule):
    """Stores the diff: Adagrad has no momentum, so that is all that a step's gradient does."""

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        if parameter.grad is None:
            return None
        rate = float(group["lr"])
        step = int(self.optimizer.state[parameter]["step"])
        decayed = rate / (1 + (step - 1) * group["lr_decay"])
        return _diff_terms(intake=_sign(group) * decayed, rate=rate)

    def denominator(self, parameter: Tensor, group: Group) -> Tensor | None:
        squares = self.optimizer.state.get(parameter, {}).get("sum")
        return None if squares is None else _root(squares, 1, group["eps"])


class SparseAdamRule(PlainRule):
    """Stores the diff: a row moves only in the steps that look it up, so no one factor describes a step's momentum.

    A gradient still reaches the weights in full, over the row's later visits.
    """

    def terms(self, parameter: Tensor, group: Group, had_momentum: bool) -> Terms | None:
        rate = float(group["lr"])
        return None if parameter.grad is None else _diff_terms(intake=_sign(group) * rate, rate=rate)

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
    """Return the rule for an optimiser. A subclass with its own `step` may do anything, and so gets the plain one."""
    step = unwrap(type(optimizer).step)  # torch wraps it on every subclass, for profiling
    known = (rule for kind, rule in _RULES.items() if isinstance(optimizer, kind) and step is unwrap(kind.step))
    return next(known, PlainRule)


def moves_only_looked_up_rows(optimizer: Optimizer, group: Group) -> bool:
    """Return whether a step with a sparse gradient leaves the other rows of the table unchanged."""
    rule = _rule_type(optimizer)
    return rule in (AdagradRule, SparseAdamRule) or (rule is SGDRule and not group["momentum"])


def rule_for(optimizer: Optimizer, plain: bool) -> PlainRule:
    return PlainRule(optimizer) if plain else _rule_type(optimizer)(optimizer)
