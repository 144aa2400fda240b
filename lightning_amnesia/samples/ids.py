"""How the user names samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_amnesia.errors import AmnesiaError, SetupError
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.ids import Id, Ids, as_ids, as_labels, listed

IdsFromBatch = str | int | Callable[[Batch], Ids]
NOT_CHECKED = (
    "If the rows are right and only their contents differ, for instance by preprocessing, pass "
    "check_data=False (--no-check-data)."
)


@dataclass
class SampleIds:
    """How the user names samples."""

    sample_ids: list[Id] | str | None = None  # a string is the name of a column
    ids_from_batch: IdsFromBatch | None = None
    groups: list[Id] | dict[Id, Id] | str | None = None
    watch: list[Id] | None = None
    check_data: bool = True

    @property
    def keyed(self) -> bool:
        return self.sample_ids is not None or self.ids_from_batch is not None


def ids_or_column(given: Ids | None) -> list[Id] | str | None:
    return given if given is None or isinstance(given, str) else as_ids(given, "sample_ids")


def labels_or_column(given: Ids | Mapping[Id, Id] | None, ids: Ids | None) -> list[Id] | dict[Id, Id] | str | None:
    return given if given is None or isinstance(given, str) else as_labels(given, None if isinstance(ids, str) else ids)


def check_unique(sample_ids: list[Id], name: str = "sample_ids") -> None:
    """Only ids that share a hash are compared: a set of them all would take more memory than they do."""
    hashes = np.fromiter(map(hash, sample_ids), np.int64, len(sample_ids))
    hashes.sort()
    shared, seen = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()), set[Id]()
    for key in (key for key in sample_ids if hash(key) in shared) if shared else ():
        if key in seen:
            raise SetupError(
                f"`{name}` holds {key!r} more than once. Give each row its own id; one person's rows share a group."
            )
        seen.add(key)


def ids_in(batch: Batch, how: IdsFromBatch) -> list[Id]:
    try:
        found = how(batch) if callable(how) else batch[how]
        return as_ids(found.reshape(-1) if hasattr(found, "reshape") else found, "ids_from_batch")
    except (KeyError, IndexError, TypeError, AmnesiaError) as error:
        has = f"the keys {listed(batch)}" if isinstance(batch, dict) else f"the type {type(batch).__name__}"
        raise SetupError(
            f"`ids_from_batch` is {how!r}, which found no ids in a batch with {has} ({error}). "
            "Make it the key, index or function that gives one int or string per sample."
        ) from error
