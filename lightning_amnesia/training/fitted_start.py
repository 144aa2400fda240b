"""Noticing that the record began with weights that had been trained on this data, for a loss that we cannot read."""

import math

import torch

from lightning_amnesia.internals.losses import FITTED
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.loss import keeping_tensors, probe_loss
from lightning_amnesia.weights import borrowing, parameters_of


def started_fitted(fit: Fit) -> bool | None:
    """Compares the run's first loss with that of a blank model: one with zero matrices, with or without its biases."""
    module, run = fit.module, fit.run
    if run.first_loss is None or run.first_loss < 0:
        return None
    names = run.trained()
    trained = {name: p for name, p in parameters_of(module).items() if name in names}
    losses = []
    try:
        batch = fit.retained_batches(1)[0]
        for fewest in (2, 0):
            zeros = {name: torch.zeros(()).expand(p.shape) for name, p in trained.items() if p.ndim >= fewest}
            with borrowing(module, zeros), keeping_tensors(module, run):
                losses.append(probe_loss(module, batch))
    except Exception:  # not every module can run with such weights
        return None
    finite = [loss for loss in losses if math.isfinite(loss)]
    return run.first_loss < FITTED * min(finite) if finite else None
