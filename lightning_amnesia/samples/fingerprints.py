"""Noticing that an id no longer means the row that was trained on.

A fingerprint has three checksums: of the item's arrays, of its scalars and texts, and of what the dataset stores for
the row. The last lies below any augmentation. 0 stands for none.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sized
from contextlib import suppress
from pathlib import PurePath

import numpy as np
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_amnesia.internals.reads import Indexable
from lightning_amnesia.internals.tensors import PLAIN_TYPES, is_plain
from lightning_amnesia.samples.batches import leaves, sorted_parts_of
from lightning_amnesia.samples.tracked import is_hugging_face

ARRAYS, SCALARS, STORED = range(3)
_MOST_VALUES = 1 << 13  # of one array, evenly spaced; and bytes of a file
_DEPTH = 6  # of objects within objects
_SCALARS = str, bytes, int, float, np.generic, PurePath


def _opened(thing: object) -> list[object] | None:
    """Objects such as graphs open by their attributes. Classes and networks hold no samples."""
    if isinstance(thing, (Tensor, type, *_SCALARS)) or hasattr(thing, "__array_interface__") or callable(thing):
        return list(thing.flat) if isinstance(thing, np.ndarray) and thing.dtype == object else None
    if (parts := sorted_parts_of(thing)) is not None:
        return parts
    slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ())]
    return [getattr(thing, name, None) for name in sorted([*getattr(thing, "__dict__", ()), *slots])]


def _values(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # bfloat16, sparse, on another device or with a gradient
        return np.zeros(0) if tensor.is_nested or tensor.is_meta else tensor.detach().cpu().to_dense().float().numpy()


def _digest(parts: Iterable[bytes]) -> int:
    data = b"\0".join(parts)
    return xxh3_64_intdigest(data) % 0xFFFFFFFF + 1 if data else 0


def _digests(tables: list[np.ndarray]) -> list[int]:
    """Return the `_digest` of each row of these tables."""
    zeros = np.zeros((len(tables[0]), 1), np.uint8)
    columns = [part for table in tables for part in (zeros, np.ascontiguousarray(table).view(np.uint8))]
    rows = np.concatenate(columns[1:], 1)
    return [xxh3_64_intdigest(row) % 0xFFFFFFFF + 1 for row in rows] if rows.size else [0] * len(rows)


def _split(item: object) -> tuple[list[bytes], list[object]]:
    """Return the bytes of an item's arrays, and its scalars and texts."""
    arrays: list[bytes] = []
    scalars: list[object] = []
    for part in item if type(item) is tuple else (item,):
        if type(part) is int:  # this and the next are the usual parts, and need no search
            scalars.append(part)
        elif type(part) in PLAIN_TYPES or (type(part) is np.ndarray and part.dtype.kind != "O"):
            _add_array(part, arrays, scalars)
        else:
            for leaf in leaves(part, _opened, _DEPTH - (type(item) is tuple)):
                if isinstance(leaf, _SCALARS):
                    scalars.append(leaf.item() if isinstance(leaf, np.generic) else leaf)
                elif isinstance(leaf, Tensor) or hasattr(leaf, "__array_interface__"):
                    _add_array(leaf, arrays, scalars)
    return arrays, scalars


def _add_array(array: object, arrays: list[bytes], scalars: list[object]) -> None:
    values = _values(array) if isinstance(array, Tensor) else np.asarray(array)
    if values.size == 1:
        scalars.append(values.item())
    else:
        step = values.size // _MOST_VALUES | 1
        arrays.append((values if step == 1 else values.reshape(-1)[::step]).tobytes())


def of_item(item: object) -> tuple[int, int]:
    arrays, scalars = _split(item)
    return _digest(arrays), _digest([repr(scalars).encode()] if scalars else ())


def _content(value: object) -> object:
    """A file counts by its content, wherever it lies today."""
    if isinstance(value, (str, PurePath)) and os.sep in (name := str(value)) and len(name) < 1024:
        with suppress(OSError, ValueError):
            if os.path.isfile(name):
                with open(name, "rb") as file:
                    return os.fstat(file.fileno()).st_size, xxh3_64_intdigest(file.read(_MOST_VALUES))
    return value


class Storage:
    """The attributes of a base dataset that have an entry for each row. Labels alone would not tell rows apart."""

    def __init__(self, dataset: Indexable) -> None:
        self.columns: list = []
        self._table = dataset.with_format("arrow") if is_hugging_face(dataset) else None  # type: ignore[attr-defined]
        if self._table is None and len(dataset):
            held = list(getattr(dataset, "__dict__", {}).values())
            held += [part for value in held if not _is_column(value, dataset) for part in _few_parts(value)]
            columns = {id(value): value for value in held if _is_column(value, dataset) and not _counts(value)}
            self.columns = [getattr(value, "iloc", value) for value in columns.values()]
            arrays, scalars = _split(self._entries(0))
            self.columns *= bool(arrays) or not all(isinstance(value, int) for value in scalars)

    def __bool__(self) -> bool:
        return bool(self.columns) or self._table is not None

    def _entries(self, row: int) -> tuple[object, ...]:
        if self._table is not None:
            return tuple(self._table[row].to_pylist())
        entries = (column[row] for column in self.columns)
        return tuple(entry.tolist() if hasattr(entry, "iloc") else entry for entry in entries)

    def of_rows(self, rows: list[int]) -> list[int]:
        if not self:
            return [0] * len(rows)
        if self.columns and all(map(is_plain, self.columns)):
            return _digests([_values(each[rows]).reshape(len(rows), -1) for each in self.columns])
        parts = map(_split, map(self._entries, rows))
        return [_digest([*arrays, repr(list(map(_content, scalars))).encode()]) for arrays, scalars in parts]


def _few_parts(value: object) -> Collection[object]:
    if isinstance(value, (Mapping, tuple, list)) and len(value) <= 64:
        return value.values() if isinstance(value, Mapping) else value
    return ()


def _is_column(value: object, dataset: Sized) -> bool:
    is_table = isinstance(value, (list, Tensor, np.ndarray)) or hasattr(value, "iloc")
    return is_table and getattr(value, "ndim", 1) > 0 and len(value) == len(dataset)  # type: ignore[arg-type]


def _counts(column: Indexable) -> bool:
    """Row numbers change when another row is deleted."""
    ends: list = [getattr(column, "iloc", column)[at] for at in (0, len(column) // 2, -1)]
    with suppress(Exception):
        return [int(end) - int(ends[0]) for end in ends] == [0, len(column) // 2, len(column) - 1]
    return False


def differing(recorded: np.ndarray, today: np.ndarray, varies: Collection[int]) -> np.ndarray:
    """By sample. An item that is as it was proves the row, and storage that is as it was explains another item."""
    both = (recorded != 0) & (today != 0)
    usable, other = both & ~np.isin(range(3), list(varies)), both & (recorded != today)
    whole_item = both[:, ARRAYS] | (both[:, SCALARS] & (recorded[:, ARRAYS] == 0))
    item_is_same = whole_item & ~other[:, :STORED].any(1)
    return np.where(usable[:, STORED], other[:, STORED] & ~item_is_same, (usable & other)[:, :STORED].any(1))


class Owners:
    """Finds the one sample that had a fingerprint."""

    def __init__(self, table: np.ndarray) -> None:
        self.table, self._sorted = table.copy(), dict[int, tuple[np.ndarray, np.ndarray]]()

    def of(self, today: np.ndarray, part: int) -> np.ndarray:
        """By fingerprint, the sample whose storage was so, or whose whole item was; or -1."""
        if part not in self._sorted:
            order = np.argsort(self.table[:, part]).astype(np.int32)
            self._sorted[part] = self.table[order, part], order
        values, order = self._sorted[part]
        first, last = (np.searchsorted(values, today[:, part], side) for side in ("left", "right"))
        found = order[first.clip(max=len(order) - 1)]
        scalars = (self.table[found, SCALARS] == today[:, SCALARS]) | (today[:, SCALARS] == 0) | (part == STORED)
        return np.where((last - first == 1) & (today[:, part] != 0) & scalars, found, -1)
