"""Which margins the forgotten samples would have if the model had never seen them. It is plain NumPy."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from lightning_amnesia.evaluation.predictions import Predictions

_WIDTH = 0.15  # of the probes' deviation in hardness: how near a probe must be to stand for a sample
_MOST_PLACES = 256  # levels of hardness at which probes are averaged; other samples are interpolated
_MOST_PROBES = 4096
_MIXTURE_ROUNDS = 30
_TINY = 1e-12


@dataclass(frozen=True)
class Expectation:
    """The margins that unseen samples like the forgotten ones have."""

    mean: np.ndarray  # for each of the samples' targets
    deviation: float  # of a single target around its mean
    error: float  # the standard error of the samples' mean margin

    @property
    def lowest(self) -> float:
        """The lowest mean margin that chance explains."""
        return float(self.mean.mean()) - 2 * self.error


def expectation(hardness: np.ndarray, early: Predictions, trained: Predictions, samples: int) -> Expectation:
    """Match each target, by its early margin `hardness`, with the probes that the early model finds as hard.

    `early` and `trained` are the two models' predictions on the probes. Probes with swapped targets stand in for
    outliers, and get only the weight that the samples' own early margins call for.
    """
    chosen = np.random.default_rng(0).permutation(len(early))[:_MOST_PROBES]
    early, trained, count = early[chosen], trained[chosen], len(chosen)
    probe_hardness = np.concatenate([early.margin, early.swapped])
    found = np.concatenate([trained.margin, trained.swapped])
    slope = np.cov(probe_hardness, found, ddof=0)[0, 1] / max(probe_hardness.var(), _TINY)
    rest = found - slope * probe_hardness

    places = np.quantile(hardness, np.linspace(0, 1, min(len(hardness), _MOST_PLACES)))
    distances = (places[:, None] - probe_hardness) / max(_WIDTH * probe_hardness.std(), _TINY)
    near = softmax(-(distances**2) / 2, axis=1)
    outliers = _share_of_outliers(near[:, :count].sum(1), near[:, count:].sum(1))
    near *= np.repeat([1 - outliers, outliers], count) + _TINY
    near /= near.sum(1, keepdims=True)
    means = near @ rest
    deviation = max(float(np.mean(near @ rest**2 - means**2)), _TINY) ** 0.5
    independent = (len(hardness) * samples) ** 0.5  # a sample's tokens are partly alike
    return Expectation(np.interp(hardness, places, means) + slope * hardness, deviation, deviation / independent**0.5)


def _share_of_outliers(plain: np.ndarray, swapped: np.ndarray) -> float:
    """Fit a mixture by expectation-maximisation, from each sample's likelihood under either kind of probe."""
    share = 0.5
    for _ in range(_MIXTURE_ROUNDS):
        is_outlier = share * swapped / (share * swapped + (1 - share) * plain + _TINY)
        share = float(is_outlier.sum()) / (len(plain) + 1)  # one further ordinary sample is the prior
    return share


def goals_for(now: np.ndarray, expected: Expectation) -> np.ndarray:
    """Leave the margins where the subtraction put them, as far as unseen samples could lie there too.

    Only the excess is corrected, since a single sample's expected margin is noisy.
    """
    offsets = now - expected.mean
    bias = float(offsets.mean())
    by_chance = bias * min(1, 2 * expected.error**2 / max(bias**2, _TINY))
    plausible = min(1, expected.deviation**2 / max(float(offsets.var(ddof=len(offsets) > 1)), _TINY))
    trust = plausible / (1 + ((bias - by_chance) / expected.deviation) ** 2)
    return expected.mean + by_chance + trust * (offsets - bias)


def of_lost_classes(own: Predictions, retained: Predictions, share_read: float) -> np.ndarray:
    """Return which of the samples belong to a class that leaves with them.

    `retained` is the share `share_read` of the other samples. A class counts as lost if those lack it, although they
    would have shown it several times if they held as many of it as the request does.
    """
    classes, places, counts = np.unique(own.target, return_inverse=True, return_counts=True)
    is_lost = ~np.isin(classes, retained.target) & (counts * share_read >= 3)
    return is_lost[places] & (own.classes > 0)
