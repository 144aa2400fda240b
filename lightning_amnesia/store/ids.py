"""Turns users' sample ids and group labels, in whatever container they come, into plain ints and strings."""

from collections.abc import Iterable, Mapping
from numbers import Integral

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.keys import Id as Id

Ids = Id | Iterable[Id]  # arrays, tensors and pandas columns count as iterables


def as_ids(given: object, what: str = "samples") -> list[Id]:
    """Return a list of ids from one id, or any iterable, array or tensor of them. `what` names the argument."""
    if hasattr(given, "columns"):  # a DataFrame, which iterates over its columns' names
        if len(given.columns) != 1:
            raise RequestError(f"`{what}` is a table of {len(given.columns)} columns. Pass the one that holds the ids.")
        given = np.asarray(given)[:, 0]
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        values = [values]
    return [value if type(value) in (int, str) else _as_id(value, what) for value in values]


def _as_id(value: object, what: str) -> Id:
    if hasattr(value, "tolist"):  # a numpy scalar, or a tensor
        value = value.tolist()
    if isinstance(value, bool):
        raise RequestError(f"`{what}` is a boolean mask. Pass the ids, for instance numpy.flatnonzero(mask).")
    if isinstance(value, str):
        return value
    if isinstance(value, Integral):
        return int(value)
    raise RequestError(
        f"`{what}` holds {listed([value])}, a {type(value).__name__}. Pass a flat list of ints or strings."
    )


def as_selection(given: Ids | None, what: str) -> list[Id]:
    """Return `as_ids` for an argument that selects samples. Raise for an array of bytes that looks like a mask."""
    ids = as_ids(() if given is None else given, what)
    if str(getattr(given, "dtype", "")).lower().endswith("int8"):
        refuse_a_mask(ids, what)
    return ids


def refuse_a_mask(ids: list[Id], what: str) -> None:
    if len(ids) > 2 and set(ids) <= {0, 1}:
        raise RequestError(f"`{what}` is a mask of zeros and ones. Pass the ids, such as the positions of the ones.")


def as_labels(groups: Ids | Mapping[Id, Id], sample_ids: Ids | None) -> list[Id] | dict[Id, Id]:
    """Return a label for each sample: a list by position, or a dict by id for a mapping or a Series indexed by ids."""
    if isinstance(groups, Mapping):
        return dict(zip(as_ids(groups.keys(), "groups"), as_ids(groups.values(), "groups"), strict=True))
    labels = as_ids(groups, "groups")
    index = getattr(groups, "index", None)
    if index is None or callable(index):  # no pandas Series; a list's `index` is a method
        return labels
    if not index.is_unique or index.equals(getattr(sample_ids, "index", None)):
        return labels
    keys = index.tolist()
    if index.name is None and keys == list(range(len(keys))):  # pandas' own numbering
        return labels
    ids = list(range(len(keys))) if sample_ids is None else as_ids(sample_ids, "sample_ids")
    known = set(ids)
    if known.issuperset(keys):
        is_column = getattr(groups, "name", None) is not None
        if is_column and index.name is None and keys != ids and type(keys[0]) is int:
            raise RequestError(
                "`groups` is a column whose index is in another order than the samples. Pass groups.to_dict() if the "
                "index holds sample ids, or groups.to_numpy() if the table was shuffled and its rows are the dataset's."
            )
        return dict(zip(keys, labels, strict=True))
    if sample_ids is not None and not known.isdisjoint(keys):
        raise RequestError(
            "Only a part of the index of `groups` is in sample_ids. Pass groups.to_dict() if it holds ids, or "
            "groups.to_numpy() if the labels are in the order of the rows."
        )
    return labels


def listed(values: Iterable[object], most: int = 8, longest: int | None = 80) -> str:
    """Return the first few values as text for a message, each cut to `longest` characters. Pass None for paths."""
    values = list(values)
    shown = ", ".join(repr(value)[:longest] for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")
