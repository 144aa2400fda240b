"""Which margins the forgotten samples would have if the model had never seen them, with no retrained model to ask.

A model that has memorised little says how hard each sample is. Each is then compared with the unseen *probes* that it
finds as hard. The default method aims at some probes' margins, and the check `forgetting` compares with others.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from lightning_amnesia.evaluation.predictions import Predictions

_WIDTH = 0.15  # of the probes' deviation in hardness: how near a probe must be to stand for a sample
_FEWEST_NEAR = 10  # probes; where they are sparser, that width grows
_SLOPE_ERROR = 0.5  # of the slope
_MOST_PLACES = 256  # levels of hardness at which probes are averaged; other samples are interpolated
_MOST_PROBES = 4096
_MIXTURE_ROUNDS = 30
_TINY = 1e-12


@dataclass(frozen=True)
class Expectation:
    """The margins that unseen samples like the forgotten ones have."""

    mean: np.ndarray  # for each of the samples' targets
    deviation: float  # of one such target's margin
    error: float  # the standard error of the samples' mean margin


class Hardness(NamedTuple):
    """The margins that an old model gives."""

    own: np.ndarray
    probes: np.ndarray  # their `both_margins`


def both_margins(probes: Predictions) -> np.ndarray:
    """Return the probes' margins, and then those for swapped targets, which stand in for outliers."""
    chosen = np.random.default_rng(0).permutation(len(probes))[:_MOST_PROBES]
    return np.concatenate([probes.margin[chosen], probes.swapped[chosen]])


class Matching:
    """Weighs the probes for each of the samples' targets. Swapped ones count only as the samples call for."""

    def __init__(self, hardness: np.ndarray, probes: np.ndarray, samples: int) -> None:
        """`hardness` has the targets' early margins, and `probes` the early `both_margins`."""
        self.hardness, self.probes, count = hardness, probes, len(probes) // 2
        self._places = np.quantile(hardness, np.linspace(0, 1, min(len(hardness), _MOST_PLACES)))
        distances = np.abs(self._places[:, None] - probes)
        enough = np.quantile(distances, min(_FEWEST_NEAR / len(probes), 1), axis=1, keepdims=True)
        near = softmax(-((distances / enough.clip(min=max(_WIDTH * probes.std(), _TINY))) ** 2) / 2, axis=1)
        outliers = _share_of_outliers(near[:, :count].sum(1), near[:, count:].sum(1))
        near *= np.repeat([1 - outliers, outliers], count) + _TINY
        self._near = near / near.sum(1, keepdims=True)
        self._independent = math.sqrt(len(hardness) * min(samples, len(hardness)))  # a sample's tokens are partly alike

    def expected(self, probes: Predictions) -> Expectation:
        """Return what a model with these predictions on the probes would give the samples, if it had not seen them."""
        found = both_margins(probes)
        slope = np.cov(self.probes, found, ddof=0)[0, 1] / max(self.probes.var(), _TINY)
        rest = found - slope * self.probes
        means = self._near @ rest
        variance = max(float(np.mean(self._near @ rest**2 - means**2)), _TINY)
        by_chance = math.sqrt(variance * (1 / self._independent + float(np.square(self._near.mean(0)).sum())))
        # A sample that is harder or easier than all probes is extrapolated to, along a slope that may not hold there.
        extrapolated = slope * float(np.mean(self._places - self._near @ self.probes))
        error = math.hypot(by_chance, _SLOPE_ERROR * extrapolated)
        mean = np.interp(self.hardness, self._places, means) + slope * self.hardness
        return Expectation(mean, math.sqrt(variance), error)


def _share_of_outliers(plain: np.ndarray, swapped: np.ndarray) -> float:
    """Fit a mixture by expectation-maximisation, from each sample's likelihood under either kind of probe."""
    share = 0.5
    for _ in range(_MIXTURE_ROUNDS):
        is_outlier = share * swapped / (share * swapped + (1 - share) * plain + _TINY)
        share = float(is_outlier.sum()) / (len(plain) + 1)  # one further ordinary sample is the prior
    return share


def of_lost_classes(own: Predictions, retained: Predictions, share_read: float) -> np.ndarray:
    """Return which of the samples belong to a class that leaves with them.

    `retained` is the share `share_read` of the other samples. A class counts as lost if those lack it, although they
    would have shown it several times if they held as many of it as the request does.
    """
    classes, places, counts = np.unique(own.target, return_inverse=True, return_counts=True)
    is_lost = ~np.isin(classes, retained.target) & (counts * share_read >= 3)
    return is_lost[places] & (own.classes > 0)


def with_wrong_labels(expected: np.ndarray, lost: np.ndarray, probes: Predictions) -> np.ndarray:
    """Give the `lost` samples the margin of a wrong label, since a model knows their class's probes too."""
    wrong = probes.swapped[probes.swapped != probes.margin]
    return np.where(lost, wrong.mean(), expected) if len(wrong) else expected
