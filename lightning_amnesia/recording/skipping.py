"""The callback's option `skip_forgotten`: rebuilds a fit's loaders without the people who have been forgotten."""

import copy
from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_amnesia.errors import AmnesiaError, SetupError
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.internals.request_fit import changing_loaders, changing_validation
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.owners import named, names_in
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.retaining import Barred

_LOADER_OPTIONS = (
    "batch_size",
    "collate_fn",
    "drop_last",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
RetainedIndices = Callable[[Dataset], Sequence[int]]


def skip_forgotten(trainer: Trainer, ids: SampleIds, path: Path, deletions: Path | None) -> ExitStack:
    """Filter the Trainer's training and validation loaders, until the returned stack is closed."""
    for_training = partial(_training_indices, ids, path, deletions)
    for_validation = partial(_validation_indices, ids, path, deletions)
    stack = ExitStack()
    stack.enter_context(changing_loaders(trainer, partial(skipping, for_training)))
    stack.enter_context(changing_validation(trainer, partial(skipping, for_validation)))
    return stack


def _training_indices(ids: SampleIds, path: Path, deletions: Path | None, dataset: Dataset) -> Sequence[int]:
    try:
        return Barred(ids, path, deletions).retained(dataset).indices
    except AmnesiaError:  # Lightning cannot clean up from here, and the start of training will say why
        return range(len(cast(Sized, dataset)))


def _validation_indices(ids: SampleIds, path: Path, deletions: Path | None, dataset: Dataset) -> Sequence[int]:
    """Return the indices to keep. The store may not know these rows, so their own ids and labels are compared too."""
    kept = np.array(_training_indices(ids, path, deletions, dataset), np.int64)
    with suppress(AmnesiaError):
        id_column = ids.sample_ids if isinstance(ids.sample_ids, str) else None
        group_column = ids.groups if isinstance(ids.groups, str) else None
        item_ids, item_labels = names_in(Pipeline(dataset), id_column, group_column)
        barred_ids, barred_labels = Barred(ids, path, deletions).names()
        is_barred = named(item_ids, barred_ids) | named(item_labels, barred_labels)
        kept = kept[~is_barred[kept]]
    return kept.tolist()


def skipping(retained: RetainedIndices, loaders: Data) -> Data:
    """Return `loaders` with each DataLoader rebuilt on the indices that `retained(dataset)` returns.

    A loader that cannot be rebuilt stays as it is, and the fit stops if it draws a forgotten sample.
    """
    if hasattr(loaders, "flattened"):
        loaders = copy.copy(loaders)
        loaders.flattened = skipping(retained, loaders.flattened)  # type: ignore[union-attr]
        return loaders
    if isinstance(loaders, DataLoader):
        return _rebuilt(loaders, retained)
    if not isinstance(loaders, (dict, list, tuple)):
        return loaders
    parts = loaders.values() if isinstance(loaders, dict) else loaders
    if all(isinstance(part, (DataLoader, dict, list, tuple)) for part in parts):
        return apply_to_collection(loaders, DataLoader, _rebuilt, retained)
    return loaders


def _rebuilt(loader: DataLoader, retained: RetainedIndices) -> DataLoader:
    if why_opaque(loader) or not loader.batch_size:
        return loader
    if not isinstance(loader.dataset, Sized):
        raise SetupError(
            f"{type(loader.dataset).__name__} has no length, which skip_forgotten needs. Give it a __len__."
        )
    size = len(loader.dataset)
    rows = Subset(loader.dataset, list(retained(loader.dataset)))
    if len(rows) == size or (sampler := _sampler_for(loader.sampler, rows, size)) is None:
        return loader
    return DataLoader(rows, sampler=sampler, **{name: getattr(loader, name) for name in _LOADER_OPTIONS})


def _sampler_for(old: object, rows: Subset, size: int) -> data.Sampler | None:
    """Return a sampler like `old` over `rows`, a Subset of `size` rows. Return None for an unknown kind."""
    if type(old) is data.SequentialSampler:
        return data.SequentialSampler(rows)
    if type(old) is data.RandomSampler:
        count = None if old.num_samples == size else old.num_samples
        return data.RandomSampler(rows, old.replacement, count, old.generator)
    if type(old) is data.DistributedSampler:
        return data.DistributedSampler(rows, old.num_replicas, old.rank, old.shuffle, old.seed, old.drop_last)
    if type(old) is data.SubsetRandomSampler:
        return data.SubsetRandomSampler(np.flatnonzero(np.isin(rows.indices, old.indices)).tolist(), old.generator)
    if type(old) is data.WeightedRandomSampler and len(old.weights) == size:
        count = old.num_samples if old.replacement else min(old.num_samples, len(rows))
        return data.WeightedRandomSampler(old.weights[rows.indices].tolist(), count, old.replacement, old.generator)
    return None
