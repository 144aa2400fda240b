"""A user's dataset without the people who have been forgotten."""

from collections.abc import Sized
from pathlib import Path
from typing import TypeVar

from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, ids_in
from lightning_amnesia.samples.positions import Positions
from lightning_amnesia.store import manifest
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.reader import DeltaStore

Item = TypeVar("Item")


def retained(dataset: Dataset[Item], path: Path, ids: SampleIds) -> Subset[Item]:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise SetupError(
            f"A {type(dataset).__name__} cannot be indexed. Pass a map-style Dataset, or filter it yourself by "
            "DeltaStore(path).forgotten and forgotten_groups."
        )
    if not (path / manifest.NAME).exists():
        return Subset(dataset, range(len(dataset)))
    store = DeltaStore(path)
    keys, labels = _names(dataset, store, ids)
    samples, groups = set(store.forgotten), set(store.forgotten_groups)
    pairs = enumerate(zip(keys, labels, strict=True))
    return Subset(dataset, [index for index, (key, label) in pairs if key not in samples and label not in groups])


def _names(dataset: Dataset, store: DeltaStore, ids: SampleIds) -> tuple[list[Id], list[Id | None]]:
    """The id and the label of each of the dataset's rows."""
    groups, positions = ids.groups, Positions([DataLoader(dataset)])
    places: list[int] = positions.maps[0].tolist()
    for name, given in (("sample_ids", ids.sample_ids), ("groups", groups)):
        if isinstance(given, list) and len(given) != positions.size:
            raise SetupError(
                f"{name} has {len(given):,} entries, but the dataset beneath any Subset has {positions.size:,} rows. "
                "Give one per row."
            )
    keys: list[Id]
    if ids.sample_ids is not None:
        keys = [ids.sample_ids[place] for place in places]
    elif ids.ids_from_batch is not None:
        with isolate_rng():
            keys = [_id_of(dataset[index], ids.ids_from_batch) for index in range(len(places))]
    elif store.registry.keyed or store.manifest.dataset.get("size", positions.size) != positions.size:
        raise SetupError("This is not the dataset that the store numbered. Give the callback today's sample_ids.")
    else:
        keys = list(places)
    if isinstance(groups, list):
        return keys, [groups[place] for place in places]
    return keys, [(groups or {}).get(key) for key in keys]


def _id_of(item: Batch, how: IdsFromBatch) -> Id:
    try:
        return ids_in(default_collate([item]) if callable(how) else item, how)[0]
    except TypeError as error:
        raise SetupError(f"Cannot read an id from one item ({error}). Give the callback sample_ids too.") from error
