"""What a plan sees in the user's data: the rows that a request would forget, and whether it could be checked."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.requests.run_data import RunData
from lightning_amnesia.samples.batches import Batch, leaves
from lightning_amnesia.samples.loaders import rows_of
from lightning_amnesia.samples.rebatching import size_of
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.ids import Id
from lightning_amnesia.training import unmeasurable


def rows_to_forget(run_data: RunData, samples: Footprint) -> dict[Id, object]:
    """Return the samples' rows as the base dataset gives them, or as batches of one if the ids are in the batches.

    Samples that have left the data are left out.
    """
    if run_data.ids.ids_from_batch is None:
        found = rows_of(run_data.loaders.flattened, run_data.selection, run_data.requested)
    else:
        present = _present(run_data)
        batches = (batch for _, batch in run_data.sources[0].batches_of(present))
        found = dict(zip(present, batches, strict=True))
    pairs = zip(samples.ids, run_data.requested.tolist(), strict=False)
    return {key: found[number] for key, number in pairs if number in found}


def obstacles_to_checks(run_data: RunData, samples: Footprint) -> Iterator[str]:
    """Yield the reasons why a request with this training and validation data could not run all of its checks."""
    has_data = run_data.data is not None
    if has_data and not samples.combines and not _present(run_data):
        yield unmeasurable.SAMPLES_GONE
    if run_data.validation is None:
        if run_data.model or not run_data.store.manifest.training.validated:  # a model that is not given may have some
            yield unmeasurable.NO_VALIDATION
    elif has_data and _validation_was_trained(run_data, samples):
        yield unmeasurable.VALIDATION_WAS_TRAINED
    elif not _has_enough_targets(run_data.validation):
        yield unmeasurable.TOO_LITTLE_VALIDATION


def _present(run_data: RunData) -> list[int]:
    """Return those of the requested samples that the loader can still draw."""
    return np.setdiff1d(run_data.requested, run_data.sources[0].gather(run_data.requested)).tolist()


def _validation_was_trained(run_data: RunData, samples: Footprint) -> bool:
    """Return whether all of the validation data was also trained on."""
    store = run_data.store
    seen = store.index.seen(samples.lineage, store.registry.size)
    held_out = run_data.held_out()
    held_out.without(set(), ([], []), seen, [])  # this sets `was_trained`
    return held_out.was_trained


def _has_enough_targets(loader: Iterable[Batch]) -> bool:
    """Return whether the loader has enough targets for the checks.

    A batch has one for each sample, or for each entry of its largest integer tensor, such as tokens or pixels' labels.
    """
    count = 0
    with isolate_rng(0, loader):
        for batch in islice(loader, defaults.FEWEST_TARGETS):
            tensors = [each for each in leaves(batch) if isinstance(each, Tensor)]
            label_counts = [tensor.numel() for tensor in tensors if not tensor.is_floating_point()]
            count += max([size_of(batch) or 1, *label_counts])
            if count >= defaults.FEWEST_TARGETS:
                return True
    return False
