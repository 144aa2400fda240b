"""Per-sample likelihood ratios (LiRA). Margins of shadow models come as (pairs of shadows, samples)."""

import numpy as np

PRIOR = 8  # the weight, in shadow models, of all samples' variance in each sample's own


def online_scores(margin: np.ndarray, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """The log-likelihood ratio of "trained on" to "not trained on", for two Gaussians of one variance.

    Training is taken never to lower a margin. With that, and one variance, the score rises with the margin, so an
    over-forgotten sample cannot pass for a member.
    """
    variance = _variance([inside, outside])
    gap = np.maximum(inside.mean(0) - outside.mean(0), 0.1 * np.sqrt(variance))
    return gap * (margin - outside.mean(0) - gap / 2) / variance


def offline_scores(margin: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """How many standard deviations the margin lies above that of models that never saw the sample.

    Their mean is itself uncertain, which counts for much when they are few.
    """
    return (margin - outside.mean(0)) / np.sqrt(_variance([outside]) * (1 + 1 / len(outside)))


def _variance(groups: list[np.ndarray]) -> np.ndarray:
    freedom = sum(len(group) - 1 for group in groups)
    squares = np.sum([group.var(0) * len(group) for group in groups], 0)
    return np.maximum((squares + PRIOR * squares.mean() / freedom) / (freedom + PRIOR), 1e-12)
