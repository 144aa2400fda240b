"""Bringing the forgotten samples' margins to their goals while the retained samples' stay, by least squares."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.evaluation.scorer import Gradients
from lightning_amnesia.training.passes import Group, Passes

_TRIAL = 2e-3  # of the weights' length: the step whose effect gives the slope
_TINY = 1e-30


class Weights:
    """Moves the trained parameters. Half precision would round small moves away, so they add up in float32."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = {name: parameter.detach() for name, parameter in parameters.items()}
        self._wide = {name: each.float() for name, each in self.parameters.items() if each.element_size() < 4}

    def subtract(self, update: Mapping[str, Tensor], amount: float) -> None:
        for name, each in update.items():
            parameter = self.parameters[name]
            wide = self._wide.get(name, parameter)
            wide.sub_(each.to(wide.device, wide.dtype), alpha=amount)
            if wide is not parameter:
                parameter.copy_(wide)

    @contextmanager
    def trying(self, update: Mapping[str, Tensor], amount: float) -> Iterator[None]:
        """Subtract the update for a while."""
        self.subtract(update, amount)
        try:
            yield
        finally:
            self.subtract(update, -amount)


@dataclass(frozen=True)
class Aim:
    """A group of samples, the margins that they should have, and how much each one's squared error counts."""

    group: Group
    margins: Tensor
    weight: float

    def errors(self, found: Tensor) -> Tensor:
        return (found - self.margins) * math.sqrt(self.weight)


class Correction:
    """Each step descends one retained and one forgotten group's errors, in the spared directions.

    Its length comes from its effect on the next retained group, so there is no rate to tune.
    """

    def __init__(self, passes: Passes, weights: Weights, spare: Callable[[Gradients], Gradients]) -> None:
        self.passes, self.weights, self.spare = passes, weights, spare
        self.steps = 0
        self._direction: Gradients = {}

    def step(self, own: Aim, retained: Aim, following: Aim) -> None:
        gradients: Gradients = {}
        self._add_gradients(retained, gradients)
        own_margins = self._add_gradients(own, gradients)
        for name, gradient in self.spare(gradients).items():
            if name in self._direction:
                gradient.add_(self._direction[name], alpha=defaults.MOMENTUM)
            self._direction[name] = gradient
        self.steps += 1
        if not (length := _length(self._direction)):
            return
        margins = self.passes.margins
        before = torch.cat([following.errors(margins(following.group)), own.errors(own_margins)])
        trial = _TRIAL * _length(self.weights.parameters) / length
        self.weights.subtract(self._direction, trial)
        after = torch.cat([aim.errors(margins(aim.group)) for aim in (following, own)])
        slope = (after - before).double() / trial
        best = -float(before.double() @ slope) / (float(slope @ slope) + _TINY)
        self.weights.subtract(self._direction, defaults.CAUTION * max(0, best) - trial)

    def _add_gradients(self, aim: Aim, gradients: Gradients) -> Tensor:
        """Add the gradient of the aim's squared errors, and return its margins."""
        found: list[Tensor] = []
        for held in aim.group:
            start = sum(map(len, found))

            def slopes(margins: Tensor, start: int = start) -> Tensor:
                return (margins - aim.margins[start : start + len(margins)]) * aim.weight

            found.append(self.passes.scorer.add_margin_gradients(held, slopes, gradients))
        return torch.cat(found)


def _length(tensors: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(each.float())) for each in tensors.values()))
