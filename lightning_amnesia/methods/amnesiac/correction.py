"""Bringing the forgotten samples' margins to their goals while the retained samples' stay, by least squares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.evaluation.scorer import Gradients
from lightning_amnesia.methods.amnesiac.baseline import Baseline
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.training.passes import Group
from lightning_amnesia.weights import Weights

_TRIAL = 2e-3  # of the weights' length: the step whose effect gives the slope
_LONGEST = 0.05  # and the longest step for which that slope is trusted
_TINY = 1e-30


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

    def __init__(self, subtraction: Subtraction, baseline: Baseline, strength: float) -> None:
        self.subtraction, self.passes, self.strength = subtraction, subtraction.passes, strength
        self.weights = Weights(self.passes.trained)
        self.steps = 0  # taken so far
        self._direction: Gradients = {}
        self._own, self._retained = self._own_aims(baseline), _retained_aims(baseline)
        pairs = zip(baseline.on_own, self._own, strict=True)
        self._first_gaps = [found.margin.mean() - float(aim.margins.mean()) for found, aim in pairs]
        self._urgency = 1.0  # times the weight of the samples' errors

    def _own_aims(self, baseline: Baseline) -> list[Aim]:
        goals = torch.from_numpy(baseline.expected().mean).float().split([len(each) for each in baseline.on_own])
        weight = defaults.WEIGHT * len(self.passes.trained_samples)
        aims = []
        for group, margins in zip(baseline.own, goals, strict=True):
            if self.subtraction.own_rows or not baseline.validates:  # the probes lie too high, so only go down
                with self.weights.trying(self.subtraction.update, self.strength):
                    margins = margins.minimum(self.passes.margins(group))
            aims.append(Aim(group, margins, weight / max(len(margins), 1)))
        return aims

    def run(self, steps: int) -> None:
        """Take steps until there have been so many. The first run also subtracts the update, over its first third."""
        turns = 0 if self.steps else max(1, steps // 3)
        for step in range(self.steps, steps):
            if step < turns:
                self.weights.subtract(self.subtraction.update, self.strength / turns)
            self.passes.log_curves(step, steps)
            retained, following = (self._retained[place % len(self._retained)] for place in (step, step + 1))
            own = self._own[step % len(self._own)]
            margins = self._step(replace(own, weight=own.weight * self._urgency), retained, following)
            gap = float((margins - own.margins).mean())
            if step >= turns and gap > defaults.NEAR_ENOUGH * self._first_gaps[step % len(self._own)]:
                self._urgency *= defaults.URGENCY
            self.subtraction.tick()
        self.steps = steps

    def _step(self, own: Aim, retained: Aim, following: Aim) -> Tensor:
        """Take one step, and return the margins that the forgotten group had before it."""
        gradients: Gradients = {}
        self._add_gradients(retained, gradients)
        own_margins = self._add_gradients(own, gradients)
        for name, gradient in self.subtraction.spare(gradients).items():
            if name in self._direction:
                gradient.add_(self._direction[name], alpha=defaults.MOMENTUM)
            self._direction[name] = gradient
        if not (length := _length(self._direction)):
            return own_margins
        margins = self.passes.margins
        before = torch.cat([following.errors(margins(following.group)), own.errors(own_margins)])
        trial = _TRIAL * _length(self.weights.parameters) / length
        self.weights.subtract(self._direction, trial)
        after = torch.cat([aim.errors(margins(aim.group)) for aim in (following, own)])
        slope = (after - before).double() / trial
        best = -float(before.double() @ slope) / (float(slope @ slope) + _TINY)
        longest = _LONGEST / _TRIAL * trial
        self.weights.subtract(self._direction, defaults.CAUTION * min(max(0, best), longest) - trial)
        return own_margins

    def _add_gradients(self, aim: Aim, gradients: Gradients) -> Tensor:
        """Add the gradient of the aim's squared errors, and return its margins."""
        found: list[Tensor] = []
        for held in aim.group:
            start = sum(map(len, found))

            def slopes(margins: Tensor, start: int = start) -> Tensor:
                return (margins - aim.margins[start : start + len(margins)]) * aim.weight

            found.append(self.passes.scorer.add_margin_gradients(held, slopes, gradients))
        return torch.cat(found)


def _retained_aims(baseline: Baseline) -> list[Aim]:
    """Aim at the margins as they are, but raise the low ones, so that the losses of earlier requests can heal."""
    typical, aims = np.median(baseline.all_retained.margin), []
    for group, found in baseline.retained:
        goals = found.margin + defaults.HEALING * (typical - found.margin).clip(min=0)
        aims.append(Aim(group, torch.from_numpy(goals).float(), 1 / len(goals)))
    return aims


def _length(tensors: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(each.float())) for each in tensors.values()))
