"""How near a model is to models retrained without the forget set. All arguments are margins on the forget set."""

from itertools import combinations

import numpy as np

from lightning_amnesia.evaluation.intervals import Estimate, ratio_of_means


def standardised(forget: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """One model's margins, in deviations of its own on unseen samples. Raw ones mostly show how confident it is."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return (forget - unseen.mean()) / unseen.std()


def residual(model: np.ndarray, original: np.ndarray, references: np.ndarray, alpha: float) -> Estimate:
    """1 is nothing forgotten, 0 is the references, and below 0 is over-forgetting."""
    centre = references.mean(0)
    return ratio_of_means(model - centre, original - centre, alpha)


def distance(model: np.ndarray, references: np.ndarray, alpha: float) -> Estimate:
    """1 is as close to a reference as another reference is. It takes two or more, a row each."""
    between = np.mean([np.abs(first - second) for first, second in combinations(references, 2)], 0)
    return ratio_of_means(np.abs(model - references).mean(0), between, alpha)
