"""Numbering ids in their order of arrival. Millions of them are kept in arrays, and not as Python objects."""

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

Id = str | int  # in this order, or LightningCLI would read the id "007" as 7
BULK = 1 << 15  # from this many on, ids go into a table
TABLE = {"text": "u1", "ends": "<u4", "hashes": "<u8", "places": "<u4"}
_MOST_INDEXES = 16  # that a lookup of a few ids searches


def forms_of(key: Id) -> list[Id]:
    """It, and the usual Unicode forms of the same text."""
    if not isinstance(key, str) or key.isascii():
        return [key]
    return list(dict.fromkeys([key, unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key)]))


def _encode(key: Id) -> bytes:
    return b"s" + key.encode("utf-8", "surrogatepass") if isinstance(key, str) else b"i%d" % key


def _hashes(encoded: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(encoded))


def table_of(keys: Sequence[Id]) -> dict[str, np.ndarray]:
    """The ids end to end, where each one ends, their hashes in order, and the place of each of those."""
    encoded = list(map(_encode, keys))
    hashes = _hashes(encoded)
    places, ends = np.argsort(hashes), np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    arrays = np.frombuffer(b"".join(encoded), "u1"), ends, hashes[places], places
    return {name: array.astype(dtype, copy=False) for (name, dtype), array in zip(TABLE.items(), arrays, strict=True)}


class _Index(NamedTuple):
    hashes: np.ndarray
    places: np.ndarray
    first: int  # the number of place 0


class Keys:
    def __init__(self) -> None:
        self._size = 0
        self._firsts: list[int] = []
        self._parts: list[list[Id] | Mapping[str, np.ndarray]] = []
        self._numbers: dict[Id, int] = {}  # of the ids that are in no table
        self._indexes: list[_Index] = []

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Id]:
        return map(self.__getitem__, range(self._size))

    def __getitem__(self, number: int) -> Id:
        at = bisect_right(self._firsts, number) - 1
        part, place = self._parts[at], number - self._firsts[at]
        if isinstance(part, list):
            return part[place]
        data = part["text"][part["ends"][place - 1] if place else 0 : part["ends"][place]].tobytes()
        return data[1:].decode("utf-8", "surrogatepass") if data[:1] == b"s" else int(data[1:])

    def __contains__(self, key: object) -> bool:
        if key in self._numbers or not isinstance(key, (int, str)):
            return key in self._numbers
        return (bool(self._indexes) or len(forms_of(key)) > 1) and self.find([key])[0] >= 0

    def parts(self) -> Iterator[tuple[int, list[Id] | Mapping[str, np.ndarray]]]:
        """Each list or table, with the number of its first id."""
        return zip(self._firsts, self._parts, strict=True)

    def kinds(self) -> set[type]:
        found: set[type] = set(map(type, self._numbers))
        for part in (part for part in self._parts if not isinstance(part, list)):
            tags = part["text"][np.concatenate([[0], part["ends"][:-1]])]
            found |= {str if tag == ord("s") else int for tag in np.unique(tags)}
        return found

    def find(self, keys: Sequence[Id], as_written: bool = False) -> np.ndarray:
        """Each id's number, in whichever Unicode form it came first, or -1."""
        numbers = self._find(keys)
        lacking = np.flatnonzero(numbers < 0).tolist() if self._size and not as_written else []
        others = [(at, form) for at in lacking if not str(keys[at]).isascii() for form in forms_of(keys[at])[1:]]
        for (at, _), number in zip(others, self._find([form for _, form in others]).tolist(), strict=True):
            numbers[at] = max(numbers[at], number)
        return numbers

    def _find(self, keys: Sequence[Id]) -> np.ndarray:
        numbers = np.array([self._numbers.get(key, -1) for key in keys], np.int64)
        if self._indexes and len(lacking := np.flatnonzero(numbers < 0)):
            hashes = _hashes([_encode(keys[place]) for place in lacking.tolist()])
            order = np.argsort(hashes)  # a search in order stays in the cache
            hashes, lacking = hashes[order], lacking[order]
            for index in self._indexes:
                starts = np.searchsorted(index.hashes, hashes)
                for hit in np.flatnonzero(index.hashes[starts.clip(max=len(index.hashes) - 1)] == hashes).tolist():
                    at = starts[hit]
                    while at < len(index.hashes) and index.hashes[at] == hashes[hit]:  # two ids may share a hash
                        if self[number := index.first + int(index.places[at])] == keys[lacking[hit]]:
                            numbers[lacking[hit]] = number
                        at += 1
        return numbers

    def append(self, key: Id) -> int:
        """Add an id that is new, and return its number."""
        if self._parts and isinstance(last := self._parts[-1], list):
            last.append(key)
        else:
            self._firsts.append(self._size)
            self._parts.append([key])
        self._numbers[key], self._size = self._size, self._size + 1
        return self._size - 1

    def append_table(self, table: Mapping[str, np.ndarray]) -> None:
        self._firsts.append(self._size)
        self._parts.append(table)
        self._indexes.append(_Index(table["hashes"], table["places"], self._size))
        self._size += len(table["ends"])

    def pack_last(self, count: int) -> dict[str, np.ndarray]:
        """Move the last ids, which were appended one by one, into a table."""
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
            self._indexes = [_Index(hashes[order], numbers[order], 0)]
