"""How much of the forgotten samples a model still knows, with no retrained model to compare with.

A reference that never saw the samples says how hard each one is. Each is then compared with the unseen probes that the
reference finds as hard. The gauge is a model's lead over those probes, as a share of the trained model's lead.
"""

import math
from dataclasses import dataclass

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import NO_LEAD, Check
from lightning_amnesia.evaluation.predictions import Predictions

_NEIGHBOURS = 40


@dataclass(frozen=True)
class Reading:
    value: float  # 1 for the trained model, and about 0 for a retrained one
    error: float  # its standard error


def _probe_margins(probes: Predictions) -> np.ndarray:
    """Without the swapped targets, no probe would be as hard as a mislabelled sample."""
    return np.concatenate([probes.margin, probes.swapped])


class Gauge:
    """Each model is given as its predictions on the forgotten samples, and on the probes."""

    def __init__(
        self, reference: tuple[Predictions, Predictions], trained: tuple[Predictions, Predictions], samples: int
    ) -> None:
        own, self._difficulty = reference[0].margin, _probe_margins(reference[1])
        order, count = np.argsort(self._difficulty), min(_NEIGHBOURS, len(self._difficulty) // 2)
        first = (np.searchsorted(self._difficulty[order], own) - count // 2).clip(0, len(order) - count)
        self._near = order[first[:, None] + np.arange(count)]
        self._offset = own - self._difficulty[self._near].mean(1)
        self._independent = math.sqrt(len(own) * min(samples, len(own)))  # a sample's tokens are partly alike
        self._lead, error = self._lead_of(*trained)
        self.obstacle = None
        if np.abs(self._offset).mean() > self._difficulty.std():
            self.obstacle = "no validation sample is as hard or as easy as these samples"
        elif not self._lead > defaults.SURE * error:
            self.obstacle = NO_LEAD

    def _lead_of(self, own: Predictions, probes: Predictions) -> tuple[float, float]:
        found = _probe_margins(probes)
        slope = np.cov(self._difficulty, found)[0, 1] / max(self._difficulty.var(ddof=1), 1e-30)
        lead = own.margin - found[self._near].mean(1) - slope * self._offset
        spread = (found - slope * self._difficulty)[self._near].var(1).mean()
        return float(lead.mean()), math.sqrt(spread * (1 / self._independent + 1 / len(np.unique(self._near))))

    def read(self, own: Predictions, probes: Predictions) -> Reading:
        lead, error = self._lead_of(own, probes)
        return Reading(lead / self._lead, error / self._lead)

    def check(self, own: Predictions, probes: Predictions) -> Check:
        if self.obstacle:
            return Check.unknown(self.obstacle)
        left, limit = self.read(own, probes), defaults.MOST_LEFT
        doubt = defaults.SURE * left.error
        passed = True if left.value <= limit else None if left.value - doubt <= limit else False
        reason = f"{max(left.value, 0):.0%} of the model's lead on these samples is left (± {doubt:.0%})"
        return Check(1.0, left.value, limit, passed, reason)
