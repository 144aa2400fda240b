"""Testing a run's first weights for earlier training, by their loss on retained samples."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_amnesia.errors import DamagedStoreError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.recording.start import deviations, shuffled, trained_matrix
from lightning_amnesia.training.open_data import OpenData
from lightning_amnesia.weights import borrowing, load_tensors, parameters_of

_SAMPLES = 128
_MAX_BATCHES = 4
_SMALL_LOSS = 1e-6
_DEVIATIONS = 4.5  # fresh models reach 3.1


def check_start(data: OpenData, first: Mapping[str, Tensor] | None = None) -> None:
    """Test the run's first weights, once for a store, and note any sign of earlier training in `run.trained_start`.

    Those weights are the first restore point's, unless `first` is given.
    """
    run = data.run
    if run.start or run.trained_start or run.start_loss_tested:
        return
    if first is None and (point := data.record.samples.first_point):
        try:
            first = data.record.tensors_at(point)
        except DamagedStoreError:  # a request that needs the file says so
            return
    if first:
        run.trained_start = _sign_in_matrices(data, first) or _sign_in_loss(data, first)


def _sign_in_matrices(data: OpenData, first: Mapping[str, Tensor]) -> str | None:
    manifest = data.record.manifest
    if manifest.head >= 0 and manifest.fits[0].complete:  # the callback has run this test while recording
        return None
    return trained_matrix({name: first.get(name, now) for name, now in parameters_of(data.module).items()})


def _sign_in_loss(data: OpenData, first: Mapping[str, Tensor]) -> str | None:
    """Compare the loss of the first weights with that of copies whose values are shuffled within each tensor."""
    module = data.module
    weights = {name: first[name] for name in parameters_of(module) if name in first}
    generator = torch.Generator().manual_seed(0)

    def score(tensors: Mapping[str, Tensor]) -> float:
        load_tensors(module, tensors)
        loss = sum(map(scorer.loss, batches))
        return -math.asinh(loss / _SMALL_LOSS)  # a logarithm that allows either sign, since some copies' loss is huge

    def score_of_a_copy() -> float:
        return score({name: shuffled(tensor.cpu(), generator) for name, tensor in weights.items()})

    try:
        with isolate_rng(0):
            count = min(_MAX_BATCHES, math.ceil(_SAMPLES / data.record.batch_size))
            batches = list(data.draw(count, seed=4))
        scorer = data.new_scorer()
        with borrowing(module, first):
            scorer.choose_source(batches[0])
            lead = deviations(score(weights), score_of_a_copy)
    except Exception:  # not every module can run with such weights, and the receipt states the assumption
        return None
    data.run.start_loss_tested = True
    return "their loss is far below that of their shuffled copies" if lead > _DEVIATIONS else None
