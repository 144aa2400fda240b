"""Testing a run's first weights for earlier training, by their loss on retained samples."""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from lightning_amnesia.errors import DamagedStoreError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.recording.start import deviations, shuffled, trained_matrix
from lightning_amnesia.training.open_data import OpenData
from lightning_amnesia.weights import borrowing, load_tensors, parameters_of

_SAMPLES = 128
_MOST_BATCHES = 4
_SMALL_LOSS = 1e-6
_DEVIATIONS = 4.5  # fresh models reach 3.1


def check_start(data: OpenData, first: Mapping[str, Tensor] | None = None) -> None:
    """Test the first weights, once for a store. `first` has them, if they are not the first restore point's."""
    run, point = data.run, data.record.samples.first_point
    if run.start or run.trained_start or run.start_loss_tested or not (first or point):
        return
    if first is None:
        assert point
        with suppress(DamagedStoreError):  # a request that needs the file says so
            first = data.record.tensors_at(point)
    run.trained_start = _evidence(data, first) if first else None


def _evidence(data: OpenData, first: Mapping[str, Tensor]) -> str | None:
    module, generator = data.module, torch.Generator().manual_seed(0)
    parameters = {name: first.get(name, now) for name, now in parameters_of(module).items()}
    if (data.record.manifest.head < 0 or not data.record.manifest.fits[0].complete) and (
        found := trained_matrix(parameters)
    ):
        return found  # otherwise recording has looked
    own = {name: first[name] for name in parameters if name in first}

    def gain(tensors: Mapping[str, Tensor]) -> float:
        load_tensors(module, tensors)
        loss = sum(map(scorer.loss, batches))
        return -math.asinh(loss / _SMALL_LOSS)  # its logarithm, for losses of either sign: some copies' are huge

    try:
        with isolate_rng(0):
            count = min(_MOST_BATCHES, -(-_SAMPLES // data.record.batch_size))
            batches = list(data.draw(count, seed=4))
        scorer = data.new_scorer()
        with borrowing(module, first):
            scorer.choose_source(batches[0])
            ahead = deviations(gain(own), lambda: gain({name: shuffled(t.cpu(), generator) for name, t in own.items()}))
    except Exception:  # not every module can run with such weights, and the receipt states the assumption
        return None
    data.run.start_loss_tested = True
    return "their loss is far below that of their shuffled copies" if ahead > _DEVIATIONS else None
