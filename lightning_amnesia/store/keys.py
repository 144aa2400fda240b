"""Numbers ids in their order of arrival. Millions of them are kept in arrays, and not as Python objects."""

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

Id = str | int  # in this order, or LightningCLI would read the id "007" as 7
BULK = 1 << 15  # from this many on, ids go into a table
# The arrays of a table: the encoded ids end to end, where each one ends, their sorted hashes, and each hash's id.
TABLE = {"text": "u1", "ends": "<u4", "hashes": "<u8", "places": "<u4"}
Table = Mapping[str, np.ndarray]
_MOST_INDEXES = 16  # `join_indexes` merges them if there are more


def forms_of(key: Id) -> list[Id]:
    """Return an id, followed by the other usual Unicode forms of the same text."""
    if not isinstance(key, str) or key.isascii():
        return [key]
    return list(dict.fromkeys([key, unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key)]))


def encode(key: Id) -> bytes:
    """Return an id as a table holds it: "s" and UTF-8, or "i" and digits."""
    return b"s" + key.encode("utf-8", "surrogatepass") if isinstance(key, str) else b"i%d" % key


def _decode(data: bytes) -> Id:
    return data[1:].decode("utf-8", "surrogatepass") if data[:1] == b"s" else int(data[1:])


def _hashes(encoded: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(encoded))


def table_of(keys: Sequence[Id]) -> dict[str, np.ndarray]:
    encoded = list(map(encode, keys))
    hashes = _hashes(encoded)
    places = np.argsort(hashes)
    arrays = {
        "text": np.frombuffer(b"".join(encoded), "u1"),
        "ends": np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded))),
        "hashes": hashes[places],
        "places": places,
    }
    return {name: array.astype(TABLE[name], copy=False) for name, array in arrays.items()}


def starts_of(table: Table) -> np.ndarray:
    """Return where each id starts in a table's `text`."""
    return np.concatenate([[0], table["ends"][:-1]]).astype(np.int64)


class _HashIndex(NamedTuple):
    hashes: np.ndarray  # sorted
    places: np.ndarray  # by hash; plus `first`, it is the id's number
    first: int


class Keys:
    """A list of distinct ids that can also find an id's number. It consists of parts: Python lists, and tables."""

    def __init__(self) -> None:
        self._size = 0
        self._parts: list[list[Id] | Table] = []
        self._firsts: list[int] = []  # by part, the number of its first id
        self._numbers: dict[Id, int] = {}  # finds the ids in lists
        self._indexes: list[_HashIndex] = []  # find those in tables

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Id]:
        return map(self.__getitem__, range(self._size))

    def __getitem__(self, number: int) -> Id:
        at = bisect_right(self._firsts, number) - 1
        part = self._parts[at]
        place = number - self._firsts[at]
        if isinstance(part, list):
            return part[place]
        start = part["ends"][place - 1] if place else 0
        return _decode(part["text"][start : part["ends"][place]].tobytes())

    def __contains__(self, key: object) -> bool:
        if key in self._numbers:
            return True
        if not isinstance(key, (int, str)):
            return False
        may_be_elsewhere = bool(self._indexes) or len(forms_of(key)) > 1
        return may_be_elsewhere and self.find([key])[0] >= 0

    def parts(self) -> Iterator[tuple[int, list[Id] | Table]]:
        """Yield the number of each part's first id, and the part."""
        return zip(self._firsts, self._parts, strict=True)

    def kinds(self) -> set[type]:
        """Return the ids' types: int, str or both."""
        found: set[type] = set(map(type, self._numbers))
        for part in self._parts:
            if not isinstance(part, list):
                found |= {str if tag == ord("s") else int for tag in np.unique(part["text"][starts_of(part)])}
        return found

    def find(self, keys: Sequence[Id], as_written: bool = False) -> np.ndarray:
        """Return each id's number, or -1. Unless `as_written`, an id is also found in its other Unicode forms."""
        numbers = self._find_as_written(keys)
        if as_written or not self._size:
            return numbers
        missing = [at for at in np.flatnonzero(numbers < 0).tolist() if not str(keys[at]).isascii()]
        other_forms = [(at, form) for at in missing for form in forms_of(keys[at])[1:]]
        found = self._find_as_written([form for _, form in other_forms])
        for (at, _), number in zip(other_forms, found.tolist(), strict=True):
            numbers[at] = max(numbers[at], number)
        return numbers

    def _find_as_written(self, keys: Sequence[Id]) -> np.ndarray:
        numbers = np.array([self._numbers.get(key, -1) for key in keys], np.int64)
        if not self._indexes or not len(missing := np.flatnonzero(numbers < 0)):
            return numbers
        hashes = _hashes([encode(keys[place]) for place in missing.tolist()])
        order = np.argsort(hashes)  # a search in order stays in the processor's cache
        hashes = hashes[order]
        missing = missing[order]
        for index in self._indexes:
            starts = np.searchsorted(index.hashes, hashes)
            is_hit = index.hashes[starts.clip(max=len(index.hashes) - 1)] == hashes
            for hit in np.flatnonzero(is_hit).tolist():
                at = starts[hit]
                while at < len(index.hashes) and index.hashes[at] == hashes[hit]:  # two ids may share a hash
                    number = index.first + int(index.places[at])
                    if self[number] == keys[missing[hit]]:
                        numbers[missing[hit]] = number
                    at += 1
        return numbers

    def append(self, key: Id) -> int:
        """Add an id that is new, and return its number."""
        if self._parts and isinstance(last := self._parts[-1], list):
            last.append(key)
        else:
            self._firsts.append(self._size)
            self._parts.append([key])
        self._numbers[key] = self._size
        self._size += 1
        return self._size - 1

    def append_table(self, table: Table) -> None:
        """Add a table of ids that are new."""
        self._firsts.append(self._size)
        self._parts.append(table)
        self._indexes.append(_HashIndex(table["hashes"], table["places"], self._size))
        self._size += len(table["ends"])

    def pack_last(self, count: int) -> dict[str, np.ndarray]:
        """Move the last ids, which were appended one by one, into a table, and return it."""
        last = self._parts[-1]
        assert isinstance(last, list)
        table = table_of(last[-count:])
        for key in last[-count:]:
            del self._numbers[key]
        del last[-count:]
        self._size -= count
        self.append_table(table)
        return table

    def join_indexes(self) -> None:
        """Merge the tables' indexes if they are many, so that looking up a few ids at every step stays fast."""
        if len(self._indexes) > _MOST_INDEXES:
            hashes = np.concatenate([index.hashes for index in self._indexes])
            numbers = np.concatenate([index.places + np.uint32(index.first) for index in self._indexes])
            order = np.argsort(hashes, kind="stable")
            self._indexes = [_HashIndex(hashes[order], numbers[order], 0)]
