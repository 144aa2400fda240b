"""Naming the rows of a base dataset."""

from collections.abc import Mapping, Sized
from typing import Generic, TypeVar, cast

from torch.utils.data import Dataset, IterableDataset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.reads import Indexable
from lightning_amnesia.samples.ids import check_unique
from lightning_amnesia.store.ids import Id, Ids, as_ids, as_labels, listed

Item = TypeVar("Item")


def track(dataset: Dataset[Item], ids: Ids | None = None, groups: Ids | Mapping[Id, Id] | None = None) -> Dataset[Item]:
    """Wrap the base dataset, beneath every split, transform and mixing. Its rows are then followed through those.

    Args:
        dataset: anything with a length and integer indices. The result has its items and attributes.
        ids: a stable int or str for each row, or the name of the column that holds them; by default its position.
        groups: a label for each row (person, tenant), a column's name, or a dict from id to label.
    """
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise SetupError(
            f"A {type(dataset).__name__} cannot be indexed, and so cannot be tracked. For a stream, put an id in each "
            "sample and pass `ids_from_batch` to the callback."
        )
    if isinstance(dataset, Tracked):
        raise SetupError("This dataset is tracked already. Give one call of track() both `ids` and `groups`.")
    keys = None if ids is None else column_of(dataset, ids) if isinstance(ids, str) else as_ids(ids, "ids")
    labels: list[Id] | dict[Id, Id] | None = None
    if groups is not None:
        given = keys if isinstance(ids, str) else ids
        labels = column_of(dataset, groups) if isinstance(groups, str) else as_labels(groups, given)
    for name, values in (("ids", keys), ("groups", labels)):
        if isinstance(values, list) and len(values) != len(dataset):
            raise SetupError(f"`{name}` has {len(values):,} entries for {len(dataset):,} rows. Give one for each row.")
    check_unique(keys or [], "ids")
    return Tracked(dataset, keys, labels)


class Tracked(Dataset[Item], Generic[Item]):
    """Its own attributes have long names, since all others are the dataset's."""

    tracked_dataset: Dataset[Item]
    tracked_ids: list[Id] | None
    tracked_groups: list[Id] | dict[Id, Id] | None

    def __init__(self, dataset: Dataset[Item], ids: list[Id] | None, groups: list[Id] | dict[Id, Id] | None) -> None:
        vars(self).update(tracked_dataset=dataset, tracked_ids=ids, tracked_groups=groups)
        if callable(getattr(dataset, "__getitems__", None)):
            self.__class__ = _TrackedInBatches

    def __len__(self) -> int:
        return len(cast(Sized, self.tracked_dataset))

    def __getitem__(self, index: int) -> Item:
        return self.tracked_dataset[index]

    def __getattr__(self, name: str) -> object:
        if name.startswith(("__", "tracked_")):
            raise AttributeError(name)
        found = getattr(self.tracked_dataset, name)
        if name in _KEEP_THE_ROWS and callable(found):
            return lambda *args, **kwargs: Tracked(found(*args, **kwargs), self.tracked_ids, self.tracked_groups)
        if name in _MAKE_OTHER_ROWS and callable(found):
            raise SetupError(f"{name}() would give a dataset that is not tracked. Call it first, and then track().")
        return found

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__class__":
            object.__setattr__(self, name, value)
        else:
            setattr(self.tracked_dataset, name, value)


class _TrackedInBatches(Tracked[Item]):
    def __getitems__(self, indices: list[int]) -> object:
        return self.tracked_dataset.__getitems__(indices)  # type: ignore[attr-defined]


# Hugging Face's methods that return a new dataset.
_KEEP_THE_ROWS = {"with_format", "with_transform", "remove_columns", "select_columns", "rename_column", "cast_column"}
_MAKE_OTHER_ROWS = {"map", "filter", "select", "shuffle", "sort", "shard", "train_test_split", "take", "skip"}


def is_hugging_face(dataset: object) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset") for kind in type(dataset).__mro__
    )


def column_of(dataset: Indexable, name: str) -> list[Id]:
    """From a Hugging Face dataset, a table or list that the dataset holds, or else its items."""
    if is_hugging_face(dataset):
        table = dataset.with_format(None)  # type: ignore[attr-defined]
        if name not in table.column_names:
            raise SetupError(f"The dataset has no column {name!r}. Its columns are {listed(table.column_names, 30)}.")
        return as_ids(table.select_columns(name)[:][name], name)
    held = {key: value for key, value in getattr(dataset, "__dict__", {}).items() if _has_rows(value, len(dataset))}
    tables = [value for value in held.values() if name in getattr(value, "columns", ())]
    if tables or name in held:
        return as_ids(tables[0][name] if tables else held[name], name)
    with isolate_rng():
        if len(dataset) and not (isinstance(first := dataset[0], Mapping) and name in first):
            known = [*(first if isinstance(first, Mapping) else ()), *held]
            known += [column for value in held.values() for column in getattr(value, "columns", ())]
            raise SetupError(f"The dataset has no column {name!r}. Pass one of {listed(known, 30)}, or a list.")
        return as_ids([cast(Mapping, dataset[row])[name] for row in range(len(dataset))], name)


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == rows
