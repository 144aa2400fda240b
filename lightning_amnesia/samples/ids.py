"""The arguments by which the user gives samples their ids and groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_amnesia.errors import AmnesiaError, SetupError
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.ids import Id, Ids, as_ids, as_labels, listed

IdsFromBatch = str | int | Callable[[Batch], Ids]


@dataclass
class SampleIds:
    """The arguments of `AmnesiacCallback` and `Unlearner` that say which sample is which."""

    sample_ids: list[Id] | str | None = None  # a string is the name of a column
    ids_from_batch: IdsFromBatch | None = None
    groups: list[Id] | dict[Id, Id] | str | None = None
    watch: list[Id] | None = None
    check_data: bool = True

    @property
    def keyed(self) -> bool:
        """Whether these arguments name samples by id, and not by position."""
        return self.sample_ids is not None or self.ids_from_batch is not None


def ids_or_column(given: Ids | None) -> list[Id] | str | None:
    """Return the `sample_ids` argument as a list, unless it is None or a column's name."""
    return given if given is None or isinstance(given, str) else as_ids(given, "sample_ids")


def labels_or_column(given: Ids | Mapping[Id, Id] | None, ids: Ids | None) -> list[Id] | dict[Id, Id] | str | None:
    """Return the `groups` argument as a list or a dict, unless it is None or a column's name."""
    if given is None or isinstance(given, str):
        return given
    return as_labels(given, None if isinstance(ids, str) else ids)


def check_unique(sample_ids: list[Id], name: str = "sample_ids") -> None:
    """Raise if an id occurs twice. Only ids with equal hashes are compared, since a set of all takes much memory."""
    hashes = np.fromiter(map(hash, sample_ids), np.int64, len(sample_ids))
    hashes.sort()
    repeated_hashes = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    if not repeated_hashes:
        return
    seen: set[Id] = set()
    for key in sample_ids:
        if key in seen:
            raise SetupError(
                f"`{name}` holds {key!r} more than once. Give each row its own id; one person's rows share a group."
            )
        if hash(key) in repeated_hashes:
            seen.add(key)


def ids_in(batch: Batch, ids_from_batch: IdsFromBatch) -> list[Id]:
    """Return the ids that the user's key, index or function finds in a batch."""
    try:
        found = ids_from_batch(batch) if callable(ids_from_batch) else batch[ids_from_batch]
        return as_ids(found.reshape(-1) if hasattr(found, "reshape") else found, "ids_from_batch")
    except (KeyError, IndexError, TypeError, AmnesiaError) as error:
        has = f"the keys {listed(batch)}" if isinstance(batch, dict) else f"the type {type(batch).__name__}"
        raise SetupError(
            f"`ids_from_batch` is {ids_from_batch!r}, which found no ids in a batch with {has} ({error}). "
            "Make it the key, index or function that gives one int or string per sample."
        ) from error
