"""Fingerprints of rows, which show when an id no longer refers to the row that was trained on.

A fingerprint is three 32-bit checksums: of the item's arrays, of its scalars and strings, and of the row's raw storage
in the dataset's attributes, which augmentation does not touch. A checksum of 0 means that there is none.
"""

import os
from collections.abc import Collection, Mapping, Sized
from contextlib import suppress
from pathlib import PurePath

import numpy as np
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_amnesia.internals.reads import Indexable
from lightning_amnesia.internals.tensors import PLAIN_TYPES, is_plain
from lightning_amnesia.samples.batches import leaves, sorted_parts_of
from lightning_amnesia.samples.tracked import is_hugging_face

ARRAYS, SCALARS, STORED = range(3)  # the columns of a table of fingerprints
_MOST_VALUES = 1 << 13  # hashed from one array, evenly spaced; also the bytes hashed from one file
_DEPTH = 6  # how many levels of an item's nested objects are searched
_LONGEST_PATH = 1023
_MOST_COLUMNS = 64  # in a dict or list of columns; a longer one holds rows
_SCALAR_TYPES = str, bytes, int, float, np.generic, PurePath


def of_item(item: object) -> tuple[int, int]:
    """Return the checksums ARRAYS and SCALARS of one item of a dataset."""
    arrays, scalars = _arrays_and_scalars(item)
    scalar_bytes = repr(scalars).encode() if scalars else b""
    return _checksum(b"\0".join(arrays)), _checksum(scalar_bytes)


def _checksum(data: bytes | np.ndarray) -> int:
    return xxh3_64_intdigest(data) % 0xFFFFFFFF + 1 if len(data) else 0  # type: ignore[arg-type]


def _arrays_and_scalars(item: object) -> tuple[list[bytes], list[object]]:
    """Return the bytes of an item's arrays, and its scalars and strings."""
    arrays: list[bytes] = []
    scalars: list[object] = []
    fields = item if type(item) is tuple else (item,)
    depth = _DEPTH - 1 if type(item) is tuple else _DEPTH
    for field in fields:
        if type(field) is int:  # labels and plain arrays are the usual fields, and need no search
            scalars.append(field)
        elif type(field) in PLAIN_TYPES or (type(field) is np.ndarray and field.dtype.kind != "O"):
            _add_array(field, arrays, scalars)
        else:
            for leaf in leaves(field, _contents, depth):
                if isinstance(leaf, _SCALAR_TYPES):
                    scalars.append(leaf.item() if isinstance(leaf, np.generic) else leaf)
                elif isinstance(leaf, Tensor) or hasattr(leaf, "__array_interface__"):
                    _add_array(leaf, arrays, scalars)
    return arrays, scalars


def _contents(thing: object) -> list[object] | None:
    """Return a container's values, or the attributes of an object such as a graph. Return None for a leaf."""
    if isinstance(thing, np.ndarray) and thing.dtype == object:
        return list(thing.flat)
    if isinstance(thing, (Tensor, *_SCALAR_TYPES)) or hasattr(thing, "__array_interface__"):
        return None
    if callable(thing):  # classes, functions and networks hold no samples
        return None
    if (parts := sorted_parts_of(thing)) is not None:
        return parts
    slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ())]
    return [getattr(thing, name, None) for name in sorted([*getattr(thing, "__dict__", ()), *slots])]


def _add_array(array: object, arrays: list[bytes], scalars: list[object]) -> None:
    values = _as_numpy(array) if isinstance(array, Tensor) else np.asarray(array)
    if values.size == 1:
        scalars.append(values.item())
    else:
        step = values.size // _MOST_VALUES | 1  # odd, so that it does not keep to one column of an image
        arrays.append((values if step == 1 else values.reshape(-1)[::step]).tobytes())


def _as_numpy(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # bfloat16, sparse, on another device or with a gradient
        if tensor.is_nested or tensor.is_meta:
            return np.zeros(0)
        return tensor.detach().cpu().to_dense().float().numpy()


class Storage:
    """A base dataset's raw rows: its Arrow table, or those attributes that have one entry for each row."""

    def __init__(self, dataset: Indexable) -> None:
        self._table = dataset.with_format("arrow") if is_hugging_face(dataset) else None  # type: ignore[attr-defined]
        self._columns: list = []
        if self._table is None and len(dataset):
            self._columns = _columns_of(dataset)
            arrays, scalars = _arrays_and_scalars(self._entries(0))
            if not arrays and all(isinstance(value, int) for value in scalars):  # labels alone cannot tell rows apart
                self._columns = []

    def __bool__(self) -> bool:
        return bool(self._columns) or self._table is not None

    def checksums(self, rows: list[int]) -> list[int]:
        """Return the checksum STORED of each of these rows."""
        if not self:
            return [0] * len(rows)
        if self._columns and all(map(is_plain, self._columns)):
            return self._tensor_checksums(rows)
        return [self._row_checksum(row) for row in rows]

    def _row_checksum(self, row: int) -> int:
        arrays, scalars = _arrays_and_scalars(self._entries(row))
        contents = [_file_digest(value) or value for value in scalars]
        return _checksum(b"\0".join([*arrays, repr(contents).encode()]))

    def _tensor_checksums(self, rows: list[int]) -> list[int]:
        """Hash rows whose columns are all tensors. Their bytes are joined for all rows at once, which is faster."""
        separator = np.zeros((len(rows), 1), np.uint8)
        blocks = []
        for column in self._columns:
            values = _as_numpy(column[rows]).reshape(len(rows), -1)
            blocks += [separator, np.ascontiguousarray(values).view(np.uint8)]
        return [_checksum(row) for row in np.concatenate(blocks[1:], axis=1)]

    def _entries(self, row: int) -> tuple[object, ...]:
        if self._table is not None:
            return tuple(self._table[row].to_pylist())
        entries = (column[row] for column in self._columns)
        return tuple(entry.tolist() if hasattr(entry, "iloc") else entry for entry in entries)


def _columns_of(dataset: Indexable) -> list:
    """Return the attributes that have an entry for each row, also from inside short dicts and lists."""
    values = list(getattr(dataset, "__dict__", {}).values())
    for value in list(values):
        if isinstance(value, (Mapping, tuple, list)) and len(value) <= _MOST_COLUMNS and not _is_column(value, dataset):
            values += value.values() if isinstance(value, Mapping) else value
    columns = {id(value): value for value in values if _is_column(value, dataset) and not _holds_row_numbers(value)}
    return [getattr(column, "iloc", column) for column in columns.values()]


def _is_column(value: object, dataset: Sized) -> bool:
    is_table = isinstance(value, (list, Tensor, np.ndarray)) or hasattr(value, "iloc")
    return is_table and getattr(value, "ndim", 1) > 0 and len(value) == len(dataset)  # type: ignore[arg-type]


def _holds_row_numbers(column: Indexable) -> bool:
    """Return whether a column seems to count the rows. Such values change when another row is deleted."""
    places = [0, len(column) // 2, len(column) - 1]
    values: list = [getattr(column, "iloc", column)[place] for place in places]
    try:
        return [int(value) - int(values[0]) for value in values] == places
    except (TypeError, ValueError, OverflowError, RuntimeError):  # they are not single finite numbers
        return False


def _file_digest(value: object) -> tuple[int, int] | None:
    """If `value` is a file's path, return its size and a hash of its start, which stay the same when it is moved."""
    if not isinstance(value, (str, PurePath)):
        return None
    path = str(value)
    if os.sep in path and len(path) <= _LONGEST_PATH:
        with suppress(OSError, ValueError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    return os.fstat(file.fileno()).st_size, xxh3_64_intdigest(file.read(_MOST_VALUES))
    return None


def mismatches(recorded: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return a mask of the checksums that both tables have, and that differ."""
    return (recorded != current) & (recorded != 0) & (current != 0)


def changed_rows(recorded: np.ndarray, current: np.ndarray, varying: Collection[int]) -> np.ndarray:
    """Return a mask of the rows that have changed. The `varying` checksums differ between reads, and prove no change.

    A row is unchanged if its item or its raw storage matches the recorded checksum.
    """
    in_both = (recorded != 0) & (current != 0)
    differs = mismatches(recorded, current)
    reliable = in_both & ~np.isin(range(3), list(varying))
    covers_item = in_both[:, ARRAYS] | (in_both[:, SCALARS] & (recorded[:, ARRAYS] == 0))
    item_matches = covers_item & ~differs[:, [ARRAYS, SCALARS]].any(1)
    item_changed = (reliable & differs)[:, [ARRAYS, SCALARS]].any(1)
    return np.where(reliable[:, STORED], differs[:, STORED] & ~item_matches, item_changed)


class FingerprintIndex:
    """Looks samples up by their recorded fingerprints. Row n of `table` is the fingerprint of sample n."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table.copy()
        self._sorted: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by column: sorted checksums, and their samples

    def find(self, fingerprints: np.ndarray, column: int) -> np.ndarray:
        """Return the only sample that matches each fingerprint in `column`, or -1. With ARRAYS, scalars match too."""
        if column not in self._sorted:
            order = np.argsort(self.table[:, column]).astype(np.int32)
            self._sorted[column] = self.table[order, column], order
        checksums, order = self._sorted[column]
        wanted = fingerprints[:, column]
        first = np.searchsorted(checksums, wanted, "left")
        count = np.searchsorted(checksums, wanted, "right") - first
        samples = order[first.clip(max=len(order) - 1)]
        matches = (count == 1) & (wanted != 0)
        if column != STORED:
            scalars = fingerprints[:, SCALARS]
            matches &= (self.table[samples, SCALARS] == scalars) | (scalars == 0)
        return np.where(matches, samples, -1)
