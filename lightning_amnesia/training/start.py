"""Testing a run's first weights for earlier training, by their loss on retained samples."""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from lightning_amnesia.errors import DamagedStoreError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.recording.start import deviations, shuffled, trained_matrix
from lightning_amnesia.samples.batches import copy_tensors
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.loss import probe_loss
from lightning_amnesia.training.restoring import tensors_at
from lightning_amnesia.training.validation import measuring
from lightning_amnesia.weights import borrowing, load_tensors, parameters_of

_SAMPLES = 128
_MOST_BATCHES = 8
_SMALL_LOSS = 1e-6
_DEVIATIONS = 4.5  # fresh models reach 3.1


def check_start(fit: Fit, first: Mapping[str, Tensor] | None = None) -> None:
    """Once for a store. `first` are the tensors, if they are not the first restore point's."""
    job, run, point = fit.job, fit.run, fit.job.samples.first_point
    if run.start or run.trained_start or run.start_loss_tested or not (first or point):
        return
    if first is None:
        assert point
        with suppress(DamagedStoreError):  # the gauge says so
            first = tensors_at(job, point)
    run.trained_start = fit.ranks.gather(first and _evidence(fit, first))[0] or None


def _evidence(fit: Fit, first: Mapping[str, Tensor]) -> str | None:
    module, generator = fit.module, torch.Generator().manual_seed(0)
    parameters = {name: first.get(name, now) for name, now in parameters_of(module).items()}
    if (fit.job.manifest.head < 0 or not fit.job.manifest.fits[0].complete) and (found := trained_matrix(parameters)):
        return found  # otherwise recording has looked
    own = {name: first[name] for name in parameters if name in first}

    def gain(tensors: Mapping[str, Tensor]) -> float:
        load_tensors(module, tensors)
        prepared = (trainers.prepare_batch(fit.trainer, copy_tensors(batch)) for batch in batches)
        loss = sum(probe_loss(module, batch) for batch in prepared)
        return -math.asinh(loss / _SMALL_LOSS)  # its logarithm, for losses of either sign: some copies' are huge

    try:
        with isolate_rng(0):
            count = min(_MOST_BATCHES, -(-_SAMPLES // fit.job.batch_size))
            batches = list(fit.draw(count, 0, 1, seed=4, prepared=False))
        with measuring(fit.trainer, fit.job), borrowing(module, first):
            ahead = deviations(gain(own), lambda: gain({name: shuffled(t.cpu(), generator) for name, t in own.items()}))
    except Exception:  # not every module can run with such weights, and the receipt states the assumption
        return None
    fit.run.start_loss_tested = True
    return "their loss is far below that of their shuffled copies" if ahead > _DEVIATIONS else None
