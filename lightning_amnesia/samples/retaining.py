"""`retained()`: a dataset without the people on a list of deletions, or in a store's ledger."""

import os
from collections.abc import Mapping
from pathlib import Path

from torch.utils.data import Dataset, Subset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.samples.filtering import Item, check_indexable, without
from lightning_amnesia.samples.ids import SampleIds, ids_or_column, labels_or_column
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.sample_map import SampleMap, has_ids
from lightning_amnesia.store import manifest, people
from lightning_amnesia.store.deletions import Deletions
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id, Ids
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.registry import SampleRegistry


def retained(
    dataset: Dataset[Item],
    deletions: str | os.PathLike[str],
    ids: Ids | None = None,
    groups: Ids | Mapping[Id, Id] | None = None,
) -> Subset[Item]:
    """The dataset without everybody who has been forgotten. A folder that is missing is an error.

    Args:
        dataset: any that can be indexed. If it mixes rows, filter the dataset beneath it.
        deletions: a list of deletions, as given to AmnesiacCallback, or a store.
        ids: as for `track`, unless the dataset is tracked.
        groups: likewise.
    """
    folder, names = local_path(deletions), SampleIds(ids_or_column(ids), None, labels_or_column(groups, ids))
    if (folder / manifest.NAME).exists():
        return of_store(dataset, names, folder, None)
    return of_list(dataset, names, Deletions(folder))


def of_either(dataset: Dataset[Item], ids: SampleIds, path: Path, deletions: Path | None) -> Subset[Item]:
    """By a store, if there is one yet, and by its list."""
    shared = Deletions(deletions) if deletions else None
    if (path / manifest.NAME).exists():
        return of_store(dataset, ids, path, shared)
    return of_list(dataset, ids, shared) if shared else Subset(dataset, range(check_indexable(dataset)))


def of_list(dataset: Dataset[Item], ids: SampleIds, shared: Deletions) -> Subset[Item]:
    check_indexable(dataset)
    registry = SampleRegistry("key" if ids.keyed or has_ids([Pipeline(dataset)]) else "position")
    return without(dataset, ids, registry, manifest.DatasetRecord(), lambda known: _listed(shared, known))


def of_store(dataset: Dataset[Item], ids: SampleIds, path: Path, shared: Deletions | None) -> Subset[Item]:
    store = DeltaStore(path)
    content, shared = store.manifest, shared or Deletions.of(store.manifest)

    def barred(registry: SampleRegistry) -> set[int]:
        return people.barred_samples(content, registry) | (_listed(shared, registry) if shared else set())

    return without(dataset, ids, store.registry, content.dataset, barred)


def barred_rows(pipeline: Pipeline, ids: SampleIds, path: Path, deletions: Path | None) -> frozenset[int]:
    """By a store, if there is one yet, and by its list."""
    store = DeltaStore(path) if (path / manifest.NAME).exists() else None
    shared = Deletions(deletions) if deletions else None if store is None else Deletions.of(store.manifest)
    if not (shared or (store and (store.manifest.requests or store.manifest.entries))):
        return frozenset()
    registry = store.registry if store else SampleRegistry("key" if ids.keyed or has_ids([pipeline]) else "position")
    samples = SampleMap(
        [pipeline], ids, registry, store.manifest.dataset if store else manifest.DatasetRecord(), SetupError
    )
    samples.label()
    own = people.barred_samples(store.manifest, registry) if store else set()
    return samples.barred_rows(0, own | (shared.standing.barred(registry) if shared else set()))


def _listed(shared: Deletions, registry: SampleRegistry) -> set[int]:
    shared.standing.check(registry)
    return shared.standing.barred(registry)
