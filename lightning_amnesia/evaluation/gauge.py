"""How much of the forgotten samples a model still knows, with no retrained model to compare with.

The early model, which has memorised little, says how hard each sample is. Each is then compared with the unseen probes
that it finds as hard. The gauge is a model's lead over those probes, as a share of the trained model's lead.
"""

import math

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import NO_LEAD, Check
from lightning_amnesia.evaluation.predictions import Predictions

_NEIGHBOURS = 40


def _probe_margins(probes: Predictions) -> np.ndarray:
    """Without the swapped targets, no probe would be as hard as a mislabelled sample."""
    return np.concatenate([probes.margin, probes.swapped])


class Gauge:
    """Each model is given as its predictions on the forgotten samples, and on the probes."""

    def __init__(
        self, early: tuple[Predictions, Predictions], trained: tuple[Predictions, Predictions], samples: int
    ) -> None:
        own, self._difficulty = early[0].margin, _probe_margins(early[1])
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

    def check(self, own: Predictions, probes: Predictions) -> Check:
        if self.obstacle:
            return Check.unknown(self.obstacle)
        lead, error = self._lead_of(own, probes)
        left, doubt, limit = lead / self._lead, defaults.SURE * error / self._lead, defaults.MOST_LEFT
        passed = True if left <= limit else None if left - doubt <= limit else False
        reason = f"{max(left, 0):.0%} of the model's lead on these samples is left (± {doubt:.0%})"
        return Check(1.0, left, limit, passed, reason)
