"""Estimates with confidence intervals that stay wide when the samples are few."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, isfinite, nan, sqrt
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats


@dataclass(frozen=True)
class Estimate:
    """A value and its confidence interval. All three are NaN when nothing could be measured."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} [{self.low:.3f}, {self.high:.3f}]" if isfinite(self.value) else "not measurable"

    def __float__(self) -> float:
        return self.value


UNKNOWN = Estimate(nan, nan, nan)


def normalised(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the values' weights, scaled to sum to 1. They are equal by default."""
    return np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()


def percentiles(values: np.ndarray, among: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the fraction of `among` that lies below each value, with ties counted as half."""
    order = np.argsort(among)
    below = np.concatenate([[0.0], np.cumsum(normalised(among, weights)[order])])
    left = np.searchsorted(among[order], values, "left")
    right = np.searchsorted(among[order], values, "right")
    return (below[left] + below[right]) / 2


def auc(
    members: np.ndarray,
    others: np.ndarray,
    alpha: float = 0.05,
    *,
    member_weights: np.ndarray | None = None,
    other_weights: np.ndarray | None = None,
) -> Estimate:
    """Return the chance that a member outscores another sample.

    The interval covers two score intervals. One has DeLong's variance, with Student's t for its few degrees of freedom:
    it follows the data's shape, but shrinks to a point on tied or separated samples. The other assumes sets of one
    shape, and never does.
    """
    if np.isnan(members).any() or np.isnan(others).any():
        return UNKNOWN
    p = normalised(members, member_weights)
    q = normalised(others, other_weights)
    above = percentiles(members, others, q)
    below = 1 - percentiles(others, members, p)
    value = round(float(np.clip(p @ above, 0, 1)), 10)
    m, n = 1 / (p @ p), 1 / (q @ q)  # the two sets' effective sizes
    z = stats.norm.isf(alpha / 2)
    freedom = np.maximum([m - 1, n - 1], 1)
    parts = np.array([p**2 @ (above - value) ** 2 * m, q**2 @ (below - value) ** 2 * n]) / freedom
    delong = 0.0  # the squared half-width, over theta (1 - theta)
    if parts.sum() > 0 and 0 < value < 1:
        t = stats.t.isf(alpha / 2, parts.sum() ** 2 / (parts**2 / freedom).sum())
        delong = t**2 * parts.sum() / (value * (1 - value))
    slack = 0.5 / (m * n)  # continuity correction

    def excess(theta: float) -> float:
        """Return how far `value` lies outside the range that a true AUC of `theta` would give."""
        spread = 1 + ((m + n) / 2 - 1) * ((1 - theta) / (2 - theta) + theta / (1 + theta))
        return abs(value - theta) - slack - sqrt(theta * (1 - theta) * max(z**2 * spread / (m * n), delong))

    low = 0.0 if excess(0.0) <= 0 else optimize.brentq(excess, value, 0.0)
    high = 1.0 if excess(1.0) <= 0 else optimize.brentq(excess, value, 1.0)
    return Estimate(value, low, high)


def spread_auc(members: np.ndarray, others: np.ndarray, alpha: float, weights: np.ndarray | None = None) -> Estimate:
    """Return the chance that a member lies further from the median. It sees extreme scores that cancel in the AUC."""
    pooled = np.concatenate([members, others])
    pooled_weights = np.concatenate([normalised(members, None), normalised(others, weights)])
    extremity = np.abs(percentiles(pooled, pooled, pooled_weights) - 0.5).round(12)
    return auc(extremity[: len(members)], extremity[len(members) :], alpha, other_weights=weights)


class Tail(NamedTuple):
    """The fractions of two sets that have the highest scores."""

    members: float
    others: float
    p_value: float  # of Fisher's one-sided test that the members' fraction is larger


def tail_excess(members: np.ndarray, others: np.ndarray, fraction: float, weights: np.ndarray | None = None) -> Tail:
    """Return how much of each set lies among the top `fraction` of all scores."""
    q = normalised(others, weights)
    m = len(members)
    n = round(1 / (q @ q))
    pooled = np.concatenate([members, others])
    top = percentiles(pooled, pooled, np.concatenate([np.ones(m), q * n])) >= 1 - fraction
    hits = int(top[:m].sum())
    rate = float(q @ top[m:])
    p_value = float(stats.hypergeom.sf(hits - 1, m + n, m, hits + ceil(rate * n - 1e-6)))
    return Tail(hits / m, rate, p_value)


def proportion(hits: int, total: int, alpha: float = 0.05) -> Estimate:
    """Return a fraction with its exact (Clopper-Pearson) interval."""
    low, high = stats.binomtest(hits, total).proportion_ci(1 - alpha)
    return Estimate(hits / total, float(low), float(high))


def tpr_at(members: np.ndarray, others: np.ndarray, fpr: float, alpha: float = 0.05) -> Estimate:
    """Return the fraction of members found while accusing at most `fpr` of the others.

    Half of `alpha` goes to not knowing the threshold, and half to counting the members above it.
    """
    if np.isnan(members).any() or np.isnan(others).any():
        return UNKNOWN
    n = len(others)
    descending = np.concatenate([[np.inf], np.sort(others)[::-1], [-np.inf]])
    fewest, most = (int(count) for count in stats.binom.interval(1 - alpha / 2, n, fpr))
    return Estimate(
        float((members > descending[int(fpr * n + 1e-9) + 1]).mean()),
        proportion(int((members > descending[fewest]).sum()), len(members), alpha / 2).low,
        proportion(int((members >= descending[most + 1]).sum()), len(members), alpha / 2).high,
    )


def ratio_of_means(top: np.ndarray, bottom: np.ndarray, alpha: float = 0.05) -> Estimate:
    """Return the ratio of paired means with Fieller's interval, which is unbounded when the bottom mean may be 0."""
    if not all_finite([top, bottom]) or bottom.mean() == 0:
        return UNKNOWN
    x, y = float(top.mean()), float(bottom.mean())
    n = len(top)
    if n > 1:
        (xx, xy), (_, yy) = np.cov(top, bottom) / n * stats.t.isf(alpha / 2, n - 1) ** 2
        a, b, c = y * y - yy, x * y - xy, x * x - xx  # the ends solve a r² − 2 b r + c = 0
        if a > 0:
            root = sqrt(max(b * b - a * c, 0.0))
            return Estimate(x / y, float((b - root) / a), float((b + root) / a))
    return Estimate(x / y, -np.inf, np.inf)


def all_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
