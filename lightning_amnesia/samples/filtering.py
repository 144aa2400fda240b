"""A user's dataset without the people who have been forgotten."""

from collections.abc import Callable, Sized
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

from lightning_amnesia.errors import SetupError
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, ids_in
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.state import looking
from lightning_amnesia.samples.stream import label_stream
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import DatasetRecord
from lightning_amnesia.store.registry import SampleRegistry

Item = TypeVar("Item")


def check_indexable(dataset: Dataset) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise SetupError(
            f"A {type(dataset).__name__} cannot be indexed. Pass a map-style Dataset, or filter it yourself by "
            "DeltaStore(path).forgotten and forgotten_groups."
        )
    return len(dataset)


def without(
    dataset: Dataset[Item],
    ids: SampleIds,
    registry: SampleRegistry,
    recorded: DatasetRecord,
    barred: Callable[[SampleRegistry], set[int]],
) -> Subset[Item]:
    """`barred(registry)` is asked once today's samples are in the registry, which is thrown away."""
    size = check_indexable(dataset)
    if ids.ids_from_batch is not None and ids.sample_ids is None:
        with looking(dataset):
            numbers = registry.enrol([_id_of(dataset[index], ids.ids_from_batch) for index in range(size)])
        label_stream(ids, registry)
    else:
        samples = SampleMap([Pipeline(dataset)], ids, registry, replace(recorded), SetupError)
        samples.label()
        numbers = samples.of_indices(0)
    return Subset(dataset, np.flatnonzero(~np.isin(numbers, list(barred(registry)))).tolist())


def _id_of(item: Batch, how: IdsFromBatch) -> Id:
    try:
        return ids_in(default_collate([item]) if callable(how) else item, how)[0]
    except TypeError as error:
        raise SetupError(f"Cannot read an id from one item ({error}). Give the callback sample_ids too.") from error
