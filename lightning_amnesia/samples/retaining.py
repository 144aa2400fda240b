"""`retained()`: leaves out of a dataset the people whom a store has forgotten, or a list of deletions names."""

import os
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from torch.utils.data import Dataset, Subset, default_collate

from lightning_amnesia.errors import SetupError
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, ids_in, ids_or_column, labels_or_column
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.sample_map import SampleMap, has_ids
from lightning_amnesia.samples.state import looking
from lightning_amnesia.samples.stream import label_stream
from lightning_amnesia.samples.tracked import Item, is_indexable
from lightning_amnesia.store import manifest
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id, Ids
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.standing import barred_names, barred_samples


def retained(
    dataset: Dataset[Item],
    deletions: str | os.PathLike[str],
    ids: Ids | None = None,
    groups: Ids | Mapping[Id, Id] | None = None,
) -> Subset[Item]:
    """Return a Subset of the dataset without everybody who has been forgotten.

    Args:
        dataset: any map-style dataset. If it mixes rows, pass the dataset beneath it.
        deletions: the folder of a list of deletions, as given to AmnesiacCallback, or of a store. It must exist.
        ids: as for `track`, unless the dataset is tracked.
        groups: as for `track`, unless the dataset is tracked.
    """
    folder = local_path(deletions)
    names = SampleIds(sample_ids=ids_or_column(ids), groups=labels_or_column(groups, ids))
    is_store = (folder / manifest.NAME).exists()
    return Barred(names, folder, None if is_store else folder).retained(dataset)


class Barred:
    """Finds the rows that training must leave out, by the store at `path`, if it exists yet, and by its list.

    New samples are entered in a registry in memory, which is never saved.
    """

    def __init__(self, ids: SampleIds, path: Path, deletions: Path | None) -> None:
        self.ids = ids
        self.store = DeltaStore(path) if (path / manifest.NAME).exists() else None
        self.manifest = self.store.manifest if self.store else None
        self.standing = standing_of(self.manifest, deletions)

    def names(self) -> tuple[list[Id], list[Id]]:
        """Return the barred ids and the barred group labels."""
        return barred_names(self.manifest, self.standing)

    def retained(self, dataset: Dataset[Item]) -> Subset[Item]:
        """Return `dataset` without the items whose own sample is barred."""
        if not is_indexable(dataset):
            raise SetupError(
                f"A {type(dataset).__name__} cannot be indexed. Pass a map-style Dataset, or filter it yourself by "
                "DeltaStore(path).forgotten and forgotten_groups."
            )
        indices = range(len(cast(Sized, dataset)))
        if not self.store and not self.standing:
            return Subset(dataset, indices)
        if self.ids.ids_from_batch is not None and self.ids.sample_ids is None:
            registry = self.store.registry if self.store else SampleRegistry("key")
            with looking(dataset):
                numbers = registry.enrol([_id_of(dataset[index], self.ids.ids_from_batch) for index in indices])
            label_stream(self.ids, registry)
        else:
            samples = self._map(Pipeline(dataset))
            registry = samples.registry
            numbers = samples.of_indices(0)
        is_barred = np.isin(numbers, list(self._barred_samples(registry)))
        return Subset(dataset, np.flatnonzero(~is_barred).tolist())

    def rows(self, pipeline: Pipeline) -> frozenset[int]:
        """Return the barred rows of the datasets beneath a loader."""
        has_forgotten = self.manifest and (self.manifest.requests or self.manifest.entries)
        if not self.standing and not has_forgotten:
            return frozenset()
        samples = self._map(pipeline)
        return samples.barred_rows(0, self._barred_samples(samples.registry))

    def _map(self, pipeline: Pipeline) -> SampleMap:
        """Number the pipeline's samples, and enter their groups."""
        if self.store:
            registry = self.store.registry
            recorded = replace(self.store.manifest.dataset)
        else:
            registry = SampleRegistry("key" if self.ids.keyed or has_ids([pipeline]) else "position")
            recorded = manifest.DatasetRecord()
        samples = SampleMap([pipeline], self.ids, registry, recorded, SetupError)
        samples.label()
        return samples

    def _barred_samples(self, registry: SampleRegistry) -> set[int]:
        if self.standing:
            self.standing.check(registry, self.manifest)
        return barred_samples(self.manifest, registry, self.standing)


def _id_of(item: Batch, ids_from_batch: IdsFromBatch) -> Id:
    """Return the id in one item. A function expects a batch, so it gets a batch of one."""
    try:
        return ids_in(default_collate([item]) if callable(ids_from_batch) else item, ids_from_batch)[0]
    except TypeError as error:
        raise SetupError(f"Cannot read an id from one item ({error}). Give the callback sample_ids too.") from error
