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
    """The dataset without everybody who has been forgotten. A folder that is missing is an error.

    Args:
        dataset: any that can be indexed. If it mixes rows, filter the dataset beneath it.
        deletions: a list of deletions, as given to AmnesiacCallback, or a store.
        ids: as for `track`, unless the dataset is tracked.
        groups: likewise.
    """
    folder, names = local_path(deletions), SampleIds(ids_or_column(ids), None, labels_or_column(groups, ids))
    is_store = (folder / manifest.NAME).exists()
    return Barred(names, folder, None if is_store else folder).retained(dataset)


class Barred:
    """Who must stay out of today's data: by the store at `path`, if there is one yet, and by its list."""

    def __init__(self, ids: SampleIds, path: Path, deletions: Path | None) -> None:
        self.ids, self.store = ids, DeltaStore(path) if (path / manifest.NAME).exists() else None
        self.content = self.store.manifest if self.store else None
        self.standing = standing_of(self.content, deletions)

    def names(self) -> tuple[list[Id], list[Id]]:
        return barred_names(self.content, self.standing)

    def retained(self, dataset: Dataset[Item]) -> Subset[Item]:
        size = check_indexable(dataset)
        if not self.store and not self.standing:
            return Subset(dataset, range(size))
        return without(dataset, self.ids, *self._numbering(None if self.store else Pipeline(dataset)), self._samples)

    def rows(self, pipeline: Pipeline) -> frozenset[int]:
        """Return the barred rows of the datasets beneath a loader."""
        if not self.standing and not (self.content and (self.content.requests or self.content.entries)):
            return frozenset()
        samples = SampleMap([pipeline], self.ids, *self._numbering(pipeline), SetupError)
        samples.label()
        return samples.barred_rows(0, self._samples(samples.registry))

    def _numbering(self, pipeline: Pipeline | None) -> tuple[SampleRegistry, manifest.DatasetRecord]:
        if self.store:
            return self.store.registry, self.store.manifest.dataset
        keyed = self.ids.keyed or has_ids([pipeline] if pipeline else [])
        return SampleRegistry("key" if keyed else "position"), manifest.DatasetRecord()

    def _samples(self, registry: SampleRegistry) -> set[int]:
        if self.standing:
            self.standing.check(registry, self.content)
        return barred_samples(self.content, registry, self.standing)
