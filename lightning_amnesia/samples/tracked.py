"""`track()`, which gives the rows of a base dataset their ids and groups."""

from collections.abc import Mapping, Sized
from typing import Generic, TypeVar, cast

from torch.utils.data import Dataset, IterableDataset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.reads import Indexable
from lightning_amnesia.samples.ids import check_unique
from lightning_amnesia.store.ids import Id, Ids, as_ids, as_labels, listed

Item = TypeVar("Item")

# Methods of a Hugging Face dataset that return a new dataset.
_KEEP_THE_ROWS = {"with_format", "with_transform", "remove_columns", "select_columns", "rename_column", "cast_column"}
_MAKE_OTHER_ROWS = {"map", "filter", "select", "shuffle", "sort", "shard", "train_test_split", "take", "skip"}


def track(dataset: Dataset[Item], ids: Ids | None = None, groups: Ids | Mapping[Id, Id] | None = None) -> Dataset[Item]:
    """Wrap the base dataset, so that its rows are followed through every split, transform and mixing above it.

    Args:
        dataset: anything with a length and integer indices. The result has its items and attributes.
        ids: a stable int or str for each row, or the name of the column that holds them; by default its position.
        groups: a label for each row (person, tenant), a column's name, or a dict from id to label.
    """
    if not is_indexable(dataset):
        raise SetupError(
            f"A {type(dataset).__name__} cannot be indexed, and so cannot be tracked. For a stream, put an id in each "
            "sample and pass `ids_from_batch` to the callback."
        )
    if isinstance(dataset, Tracked):
        raise SetupError("This dataset is tracked already. Give one call of track() both `ids` and `groups`.")
    rows = cast(Indexable, dataset)

    keys: list[Id] | None = None
    if isinstance(ids, str):
        ids = keys = column_of(rows, ids)
    elif ids is not None:
        keys = as_ids(ids, "ids")
    labels: list[Id] | dict[Id, Id] | None = None
    if isinstance(groups, str):
        labels = column_of(rows, groups)
    elif groups is not None:
        labels = as_labels(groups, ids)

    for name, values in (("ids", keys), ("groups", labels)):
        if isinstance(values, list) and len(values) != len(rows):
            raise SetupError(f"`{name}` has {len(values):,} entries for {len(rows):,} rows. Give one for each row.")
    check_unique(keys or [], "ids")
    return Tracked(dataset, keys, labels)


class Tracked(Dataset[Item], Generic[Item]):
    """The result of `track`. It forwards every attribute to the dataset, apart from the three `tracked_` ones."""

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
    """A tracked dataset that has `__getitems__`. A DataLoader calls that method wherever it finds one."""

    def __getitems__(self, indices: list[int]) -> object:
        return self.tracked_dataset.__getitems__(indices)  # type: ignore[attr-defined]


def is_indexable(dataset: object) -> bool:
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)


def is_hugging_face(dataset: object) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset") for kind in type(dataset).__mro__
    )


def column_of(dataset: Indexable, name: str) -> list[Id]:
    """Return a column of a Hugging Face dataset, of a table or list in an attribute, or else of the dict items."""
    if is_hugging_face(dataset):
        table = dataset.with_format(None)  # type: ignore[attr-defined]
        if name not in table.column_names:
            raise SetupError(f"The dataset has no column {name!r}. Its columns are {listed(table.column_names, 30)}.")
        return as_ids(table.select_columns(name)[:][name], name)

    per_row = {key: value for key, value in getattr(dataset, "__dict__", {}).items() if _has_rows(value, len(dataset))}
    for table in per_row.values():
        if name in getattr(table, "columns", ()):
            return as_ids(table[name], name)
    if name in per_row:
        return as_ids(per_row[name], name)

    with isolate_rng():
        if len(dataset):
            first_item = dataset[0]
            fields = list(first_item) if isinstance(first_item, Mapping) else []
            if name not in fields:
                columns = [column for table in per_row.values() for column in getattr(table, "columns", ())]
                known = listed([*fields, *per_row, *columns], 30)
                raise SetupError(f"The dataset has no column {name!r}. Pass one of {known}, or a list.")
        return as_ids([cast(Mapping, dataset[row])[name] for row in range(len(dataset))], name)


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == rows
