"""Moving the forgotten samples' margins to their goals by least squares, while retained samples keep theirs."""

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

_TRIAL = 2e-3  # the length of the trial step that measures the slope, relative to the weights' norm
_LONGEST = 0.05  # the longest step for which that slope is trusted, in the same unit
_TINY = 1e-30


@dataclass(frozen=True)
class Aim:
    """A group of samples, the margins that they should have, and how much each one's squared error counts."""

    group: Group
    margins: Tensor
    weight: float

    def errors(self, margins: Tensor) -> Tensor:
        return (margins - self.margins) * math.sqrt(self.weight)


class Correction:
    """Gradient descent on squared margin errors, in the spared directions.

    Each step uses one retained and one forgotten group. A line search on the next retained group sets the step's
    length, so there is no learning rate to tune.
    """

    def __init__(self, subtraction: Subtraction, baseline: Baseline, strength: float) -> None:
        self.subtraction = subtraction
        self.passes = subtraction.passes
        self.strength = strength
        self.weights = Weights(self.passes.trained)
        self.steps = 0  # taken so far
        self._direction: Gradients = {}  # the gradient, with momentum
        self._forgotten = self._forgotten_aims(baseline)
        self._retained = _retained_aims(baseline)
        pairs = zip(baseline.on_forgotten, self._forgotten, strict=True)
        self._first_gaps = [predictions.margin.mean() - float(aim.margins.mean()) for predictions, aim in pairs]
        self._urgency = 1.0  # multiplies the forgotten samples' weight, and grows while they stay far from their goals

    def _forgotten_aims(self, baseline: Baseline) -> list[Aim]:
        sizes = [len(predictions) for predictions in baseline.on_forgotten]
        goals = torch.from_numpy(baseline.expected().mean).float().split(sizes)
        weight = defaults.FORGOTTEN_WEIGHT * len(self.passes.trained_samples)
        aims = []
        for group, margins in zip(baseline.forgotten, goals, strict=True):
            if self.subtraction.own_rows or not baseline.has_unseen_probes:
                # These goals are too high, so aim no higher than where the subtraction alone would end.
                with self.weights.trying(self.subtraction.update, self.strength):
                    margins = margins.minimum(self.passes.margins(group))
            aims.append(Aim(group, margins, weight / max(len(margins), 1)))
        return aims

    def run(self, steps: int) -> None:
        """Continue until `steps` have been taken in all. The first call also subtracts the update, bit by bit."""
        subtracting_steps = 0 if self.steps else max(1, steps // 3)
        for step in range(self.steps, steps):
            if step < subtracting_steps:
                self.weights.subtract(self.subtraction.update, self.strength / subtracting_steps)
            self.passes.log_curves(step, steps)
            retained = self._retained[step % len(self._retained)]
            next_retained = self._retained[(step + 1) % len(self._retained)]
            position = step % len(self._forgotten)
            forgotten = self._forgotten[position]
            margins = self._step(replace(forgotten, weight=forgotten.weight * self._urgency), retained, next_retained)
            gap = float((margins - forgotten.margins).mean())
            if step >= subtracting_steps and gap > defaults.NEAR_ENOUGH * self._first_gaps[position]:
                self._urgency *= defaults.WEIGHT_GROWTH
            self.subtraction.tick()
        self.steps = steps

    def _step(self, forgotten: Aim, retained: Aim, next_retained: Aim) -> Tensor:
        """Take one step, and return the margins that the forgotten group had before it."""
        gradients: Gradients = {}
        self._add_gradients(retained, gradients)
        forgotten_margins = self._add_gradients(forgotten, gradients)
        for name, gradient in self.subtraction.spare(gradients).items():
            if name in self._direction:
                gradient.add_(self._direction[name], alpha=defaults.MOMENTUM)
            self._direction[name] = gradient
        if not (norm := _norm(self._direction)):
            return forgotten_margins

        # Take a short trial step, and go to where the errors would be least if they changed linearly.
        margins = self.passes.margins
        before = torch.cat([next_retained.errors(margins(next_retained.group)), forgotten.errors(forgotten_margins)])
        trial = _TRIAL * _norm(self.weights.parameters) / norm
        self.weights.subtract(self._direction, trial)
        after = torch.cat([aim.errors(margins(aim.group)) for aim in (next_retained, forgotten)])
        slope = (after - before).double() / trial
        best = -float(before.double() @ slope) / (float(slope @ slope) + _TINY)
        longest = _LONGEST / _TRIAL * trial
        self.weights.subtract(self._direction, defaults.STEP_SHARE * min(max(0, best), longest) - trial)
        return forgotten_margins

    def _add_gradients(self, aim: Aim, gradients: Gradients) -> Tensor:
        """Add the gradient of the aim's squared errors to `gradients`, and return the group's present margins."""
        found: list[Tensor] = []
        for held in aim.group:
            start = sum(map(len, found))

            def slopes(margins: Tensor, start: int = start) -> Tensor:
                return (margins - aim.margins[start : start + len(margins)]) * aim.weight

            found.append(self.passes.scorer.add_margin_gradients(held, slopes, gradients))
        return torch.cat(found)


def _retained_aims(baseline: Baseline) -> list[Aim]:
    """Return aims that keep the retained margins, but raise low ones, to undo harm from earlier requests."""
    typical = np.median(baseline.all_retained.margin)
    aims = []
    for group, predictions in baseline.retained:
        goals = predictions.margin + defaults.RETAINED_LIFT * (typical - predictions.margin).clip(min=0)
        aims.append(Aim(group, torch.from_numpy(goals).float(), 1 / len(goals)))
    return aims


def _norm(tensors: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(each.float())) for each in tensors.values()))
