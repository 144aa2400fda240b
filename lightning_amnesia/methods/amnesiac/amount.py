"""Choosing how much of an estimated update to subtract. Its direction is good, and its length only a guess."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.weights import borrowing

_TRIAL = 0.02  # of the weights' length
_MOST = 0.5  # of it


def strength_by_gauge(fit: Fit, sums: Mapping[str, Tensor], repair_steps: int) -> float | None:
    """From what a small trial does to the gauge. None if that cannot tell."""
    weights = {name: fit.original[name].float() for name in sums}
    lengths = [math.hypot(*(float(tensor.norm()) for tensor in each.values())) for each in (weights, sums)]
    if not all(lengths) or fit.gauge() is None:
        return None
    for trial in np.array([1, 1 / 4, 1 / 16]) * _TRIAL * lengths[0] / lengths[1]:  # until it can tell the slope
        with borrowing(fit.module, {name: weights[name] - trial * sums[name].cpu() for name in sums}):
            left = fit.gauge()
        if left is None:
            return None
        if left.value > 0:
            break
    assert left is not None
    more = np.interp(repair_steps, (defaults.SHORTEST_REPAIR, defaults.LONG_REPAIR), (1, defaults.ESTIMATED))
    return min(float(trial * more) / max(1 - left.value, 1e-3), _MOST * lengths[0] / lengths[1])
