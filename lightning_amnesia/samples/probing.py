"""Finds the row that each item of a user's wrapper reads, by indexing the wrapper and watching its base datasets."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Protocol

import numpy as np

from lightning_amnesia.internals.reads import Holder, Indexable, Listening, Read
from lightning_amnesia.samples.state import looking, objects_in

_TRIAL_ITEMS = 16  # items on which a way of probing is tried, before it is used on all
_MOST_READS = 4  # an item's own row may be read after those of the partners that it is mixed with
_LEAST_AGREEMENT = 0.75  # share of the trial items whose row must not depend on the seed


class _Base(Protocol):
    dataset: Indexable
    holders: list[Holder]

    def rows_of(self, key: object) -> list[int]: ...


class _StopReading(BaseException):
    """Ends an item at the read that the probe waits for. The user's `except Exception` must not catch it."""


class WrapperProbe:
    """Indexes a wrapper, and stops each item at its read of a base dataset, so that the row is not loaded."""

    def __init__(self, wrapper: Indexable, bases: Sequence[_Base]) -> None:
        self.wrapper = wrapper
        self.bases = bases
        self._listening = Listening((base.dataset, base.holders, partial(self._on_read, base)) for base in bases)
        spaced = np.linspace(0, len(wrapper) - 1, _TRIAL_ITEMS).astype(int)
        self._trial: list[int] = np.unique(spaced).tolist() if len(wrapper) else []
        self._as_batches = False  # whether the wrapper must be indexed with lists
        self._nth = 0  # which of an item's reads the probe waits for
        self._rows_read: list[int] = []  # by the current item
        self._made_without_reads: set[int] = set()  # indices whose item came back, though no row was read

    def find_rows(self) -> np.ndarray | None:
        """Return each item's own row, or -1 where it has none. Return None if the wrapper's reads cannot be seen.

        A cache hides the reads of the items that it holds. Those are probed with the cache set aside, so that the
        result does not depend on what this process has read before.
        """
        rows = self._own_rows()
        hidden = sorted(self._made_without_reads)[:_TRIAL_ITEMS]
        if not hidden:
            return rows
        for without_cache in _possible_caches(self.wrapper, [base.dataset for base in self.bases]):
            with without_cache:
                if self._choose_indexing(hidden) and self._probe(hidden)[0].min() >= 0:
                    rows = self._own_rows()
                    # If items mix rows, we cannot know which partners a cached one holds.
                    return None if self._made_without_reads or self._mixes_rows() else rows
        # Items that the wrapper makes up by itself have no row. Items in a cache that we cannot empty have one.
        return None if rows is None or self._has_cache() else rows

    def _own_rows(self) -> np.ndarray | None:
        """Return each item's own row. All are -1 if every read is random. Return None if nothing is read."""
        if not self._choose_indexing(self._trial):
            return None
        self._made_without_reads.clear()
        for nth in range(_MOST_READS):
            if (self._stable_rows(self._trial, nth) >= 0).sum() >= _LEAST_AGREEMENT * len(self._trial):
                return self._stable_rows(range(len(self.wrapper)), nth)
        return np.full(len(self.wrapper), -1, np.int32)

    def _choose_indexing(self, indices: list[int]) -> bool:
        """Find out whether the wrapper reads rows for an index, or for a list of them. Return False if for neither."""
        for as_batches in (False, True):
            self._as_batches = as_batches
            if not indices or self._probe(indices)[0].max() >= 0:
                return True
        return False

    def _stable_rows(self, indices: Sequence[int], nth: int) -> np.ndarray:
        """Return each item's `nth` row if two of three seeds give the same, and otherwise -1."""
        first, is_random = self._probe(indices, nth)
        if not is_random:
            return first
        second, _ = self._probe(indices, nth, seed=1)
        disputed = np.flatnonzero(first != second)
        third = first.copy()
        third[disputed], _ = self._probe([indices[at] for at in disputed.tolist()], nth, seed=2)
        return np.where((third == first) | (third == second), third, -1)

    def _probe(self, indices: Sequence[int], nth: int = 0, seed: int = 0) -> tuple[np.ndarray, bool]:
        """Return the `nth` row that each item reads, or -1, and whether the wrapper drew random numbers."""
        self._nth = nth
        with looking(self.wrapper, seed) as drew_random_numbers, self._listening:
            rows = np.fromiter(map(self._nth_row, indices), np.int32, len(indices))
            return rows, drew_random_numbers()

    def _nth_row(self, index: int) -> int:
        self._rows_read = []
        with suppress(_StopReading, Exception):  # the user's code may raise anything, and training will show it
            if self._as_batches:
                getattr(self.wrapper, "__getitems__", self.wrapper.__getitem__)([index])  # type: ignore[index]
            else:
                self.wrapper[index]
            if not self._rows_read:
                self._made_without_reads.add(index)
        return self._rows_read[self._nth] if len(self._rows_read) > self._nth else -1

    def _on_read(self, base: _Base, read: Read, key: object, _is_batch: bool) -> object:
        self._rows_read += base.rows_of(key)
        if len(self._rows_read) > self._nth:
            raise _StopReading
        return read(key)

    def _mixes_rows(self) -> bool:
        first, _ = self._probe(self._trial, nth=0)
        second, _ = self._probe(self._trial, nth=1)
        return bool(((second >= 0) & (second != first)).any())

    def _has_cache(self) -> bool:
        """Return whether an item that reads a row stops reading it once it has been made in full."""
        self._choose_indexing(self._trial)
        index = self._trial[int(self._probe(self._trial)[0].argmax())]
        self._probe([index, index], nth=sys.maxsize)
        return index in self._made_without_reads


def _possible_caches(wrapper: Indexable, bases: list[Indexable]) -> Iterator[AbstractContextManager[None]]:
    """Yield a context for each dict, list and `lru_cache` above the base datasets, in which that one is empty."""
    for owner in list(objects_in(wrapper, seen={id(base) for base in bases})):
        attributes = getattr(owner, "__dict__", {})
        for name, value in list(attributes.items()):
            if isinstance(value, (dict, list)):
                entries = value.values() if isinstance(value, dict) else value
                if not all(isinstance(entry, (int, np.integer)) for entry in entries):  # those would be indices
                    yield _set_aside(attributes, name)
        members = [member for kind in type(owner).__mro__ for member in vars(kind).values()]
        for member in (*attributes.values(), *members):
            if hasattr(type(member), "cache_clear"):
                yield _cleared(member.cache_clear)


@contextmanager
def _set_aside(attributes: dict[str, dict | list], name: str) -> Iterator[None]:
    cache = attributes[name]
    if isinstance(cache, list):
        attributes[name] = [None] * len(cache)
    else:
        attributes[name] = copy.copy(cache)  # of the same class
        attributes[name].clear()
    try:
        yield
    finally:
        attributes[name] = cache


@contextmanager
def _cleared(cache_clear: Callable[[], None]) -> Iterator[None]:
    """Empty an `lru_cache`. Its entries cannot be put back, so it fills again as the data is read."""
    cache_clear()
    try:
        yield
    finally:
        cache_clear()
