"""Choosing how much of an estimated update to subtract. Its direction is good, and its length only a guess."""

import math
from collections.abc import Mapping

from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.weights import borrowing

_TRIAL = 0.02  # of the weights' length
_MOST = 0.5  # of it


def strength_by_gauge(fit: Fit, sums: Mapping[str, Tensor]) -> float | None:
    """From what a small trial does to the gauge. None if that cannot tell."""
    weights = {name: fit.original[name].float() for name in sums}
    lengths = [math.hypot(*(float(tensor.norm()) for tensor in each.values())) for each in (weights, sums)]
    if not all(lengths) or fit.gauge() is None:
        return None
    trial = _TRIAL * lengths[0] / lengths[1]
    for _ in range(3):
        with borrowing(fit.module, {name: weights[name] - trial * sums[name].cpu() for name in sums}):
            left = fit.gauge()
        if left is None:
            return None
        if left.value > 0:
            break
        trial /= 4  # it has gone too far to tell the slope
    return (
        min(trial * defaults.ESTIMATED / max(1 - left.value, 1e-3), _MOST * lengths[0] / lengths[1]) if left else None
    )
