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
    """Yield what the samples' rows, and the validation data that a request would find, lack for its checks."""
    has_data = run_data.data is not None
    if has_data and not samples.combines and not _present(run_data):
        yield unmeasurable.SAMPLES_GONE
    if run_data.validation is None:
        if run_data.model or not run_data.store.manifest.training.validated:  # or else the model may bring its own
            yield unmeasurable.NO_VALIDATION
    elif has_data and _validation_was_trained(run_data, samples):
        yield unmeasurable.VALIDATION_WAS_TRAINED
    elif not _has_enough_targets(run_data.validation):
        yield unmeasurable.TOO_LITTLE_VALIDATION


def _present(run_data: RunData) -> list[int]:
    """Return those of the requested samples that the loader can still draw."""
    return np.setdiff1d(run_data.requested, run_data.sources[0].gather(run_data.requested)).tolist()


def _validation_was_trained(run_data: RunData, samples: Footprint) -> bool:
    held_out, store = run_data.held_out(), run_data.store
    held_out.without(set(), ([], []), store.index.seen(samples.lineage, store.registry.size), [])
    return held_out.was_trained


def _has_enough_targets(loader: Iterable[Batch]) -> bool:
    """Count a batch's samples, or the entries of its largest integer tensor, which may be tokens or pixels' labels."""
    count = 0
    with isolate_rng(0, loader):
        for batch in islice(loader, defaults.FEWEST_TARGETS):
            labels = (
                each.numel() for each in leaves(batch) if isinstance(each, Tensor) and not each.is_floating_point()
            )
            count += max(size_of(batch) or 1, max(labels, default=0))
            if count >= defaults.FEWEST_TARGETS:
                return True
    return False
