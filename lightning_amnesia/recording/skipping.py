"""`skip_forgotten`: a fit's loaders without the people who have been forgotten."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.internals.request_fit import changing_loaders, changing_validation
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.samples.filtering import check_indexable
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.owners import named, names_in
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.retaining import Barred

_OPTIONS = (
    *("batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)
Retained = Callable[[Dataset], Sequence[int]]


def skip_forgotten(trainer: Trainer, ids: SampleIds, path: Path, deletions: Path | None) -> ExitStack:
    """Until the stack is closed."""
    stack = ExitStack()
    for change, find in ((changing_loaders, _for_training), (changing_validation, _for_validation)):
        stack.enter_context(change(trainer, partial(skipping, partial(find, ids, path, deletions))))
    return stack


def _for_training(ids: SampleIds, path: Path, deletions: Path | None, dataset: Dataset) -> Sequence[int]:
    try:
        return Barred(ids, path, deletions).retained(dataset).indices
    except AmnesiaError:  # Lightning cannot clean up from here, and the start of training will say why
        return range(check_indexable(dataset))


def _for_validation(ids: SampleIds, path: Path, deletions: Path | None, dataset: Dataset) -> Sequence[int]:
    """The store may never have met its rows, so their own ids and labels count too."""
    kept = np.array(_for_training(ids, path, deletions, dataset), np.int64)
    with suppress(AmnesiaError):
        columns = (name if isinstance(name, str) else None for name in (ids.sample_ids, ids.groups))
        texts, (samples, groups) = names_in(Pipeline(dataset), *columns), Barred(ids, path, deletions).names()
        kept = kept[~(named(texts[0], samples) | named(texts[1], groups))[kept]]
    return kept.tolist()


def skipping(retained: Retained, loaders: Data) -> Data:
    """A loader that we cannot build anew stays as it is, and the fit stops if it draws somebody who is forgotten."""
    if hasattr(loaders, "flattened"):
        loaders = copy.copy(loaders)
        loaders.flattened = skipping(retained, loaders.flattened)  # type: ignore[union-attr]
        return loaders
    if isinstance(loaders, DataLoader):
        return _without(loaders, retained)
    parts = loaders.values() if isinstance(loaders, dict) else loaders if isinstance(loaders, (list, tuple)) else [None]
    if all(isinstance(part, (DataLoader, dict, list, tuple)) for part in parts):
        return apply_to_collection(loaders, DataLoader, _without, retained)
    return loaders


def _without(loader: DataLoader, retained: Retained) -> DataLoader:
    if why_opaque(loader) or not loader.batch_size:
        return loader
    kept, size = list(retained(loader.dataset)), len(loader.dataset)  # type: ignore[arg-type]
    rows = Subset(loader.dataset, kept)
    if len(kept) == size or (sampler := _sampler_for(loader.sampler, rows, size)) is None:
        return loader
    return DataLoader(rows, sampler=sampler, **{name: getattr(loader, name) for name in _OPTIONS})


def _sampler_for(old: object, rows: Subset, size: int) -> data.Sampler | None:
    """The same kind, for the rows that are left of so many."""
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
