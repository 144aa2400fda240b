"""Makes a loader's batches, in a worker or in the main process, and notes which rows each batch really read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.loaders import NotedBatch
from lightning_amnesia.internals.reads import Indexable, Read
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.fingerprints import ARRAYS, SCALARS, STORED, Storage, of_item
from lightning_amnesia.samples.pipeline import Base, Pipeline, as_indices

_TRIES = 32  # how often an item is made again, in the hope that it draws other partners
_RECHECKS = 4  # batches per epoch whose fingerprints are taken again, to learn which checksums vary


@dataclass
class Reads:
    """What one batch was made of. Rows go by the pipeline's numbers."""

    drawn: np.ndarray  # the indices that the sampler drew
    indices: np.ndarray  # the same, with a substitute for each item that cannot be made without a barred row
    rows: np.ndarray  # every row that was read, in order
    fingerprinted: np.ndarray  # the rows whose fingerprints were taken
    fingerprints: np.ndarray  # those fingerprints


class _Fetched(NamedTuple):
    items: Batch  # not yet collated
    rows: list[int]  # that were read for them


class _BarredRow(BaseException):
    """Raised in place of reading a barred row. The user's `except Exception` must not catch it."""


class Reader:
    """Fetches and collates items as a DataLoader does, while it watches the reads of the base datasets.

    A row in `barred` is never loaded. The item that asked for it is made again, or else replaced by another item.
    """

    def __init__(self, loader: DataLoader, pipeline: Pipeline | None = None, takes_fingerprints: bool = True) -> None:
        self.pipeline = pipeline or Pipeline(loader.dataset)
        self.barred: frozenset[int] = frozenset()
        self.listener: Callable[[Reads], None] | None = None  # called in the main process, for each batch
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._lacks_fingerprint = np.full(self.pipeline.size, True) if takes_fingerprints else None  # by row
        self._storages = [Storage(base.dataset) for base in self.pipeline.bases] if takes_fingerprints else []
        self._items_until_recheck = 0  # so each new worker rechecks its first batch

        # The state of the current fetch.
        self._is_recheck = False
        self._is_fingerprinting = False
        self._rows: list[int] = []
        self._rows_being_read: list[int] = []
        self._item_checksums: dict[int, tuple[int, int]] = {}  # by row

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"listener": None}

    @property
    def dataset(self) -> Indexable:
        return self.pipeline.dataset

    def fetch(self, drawn: object) -> NotedBatch:
        """Return the batch for one draw of the sampler, with its `Reads`."""
        indices = as_indices(drawn)
        self._plan_fingerprints(indices)
        with self.pipeline.listening([partial(self._on_read, base) for base in self.pipeline.bases]):
            try:
                fetched = self._read(drawn)
                used_indices = indices
            except _BarredRow:
                fetched, used_indices = self._read_without_barred(drawn, indices.tolist())
        fingerprinted = np.array(sorted(self._item_checksums), np.int64)
        reads = Reads(
            drawn=indices,
            indices=used_indices,
            rows=np.array(fetched.rows, np.int64),
            fingerprinted=fingerprinted,
            fingerprints=self._fingerprints(fingerprinted),
        )
        if get_worker_info():  # a worker has its own copy of this reader, and `arrived` is not called on it
            self.mark_fingerprinted(fingerprinted)
        return NotedBatch(self._collate(fetched.items), reads)

    def arrived(self, notes: object) -> None:
        """Pass a batch's `Reads` to the listener, once the batch has reached the main process."""
        assert isinstance(notes, Reads)
        if self.listener:
            self.listener(notes)
            self.mark_fingerprinted(notes.fingerprinted)

    def batch(self, drawn: object) -> Batch:
        """Return the batch for one draw of the sampler, made in this process."""
        batch, notes = self.fetch(drawn)
        self.arrived(notes)
        return batch

    def mark_fingerprinted(self, rows: np.ndarray) -> None:
        """Take no further fingerprints of these rows, except in a recheck."""
        if self._lacks_fingerprint is not None:
            self._lacks_fingerprint[rows] = False

    def _plan_fingerprints(self, indices: np.ndarray) -> None:
        """Decide whether the batch of these indices takes fingerprints."""
        self._item_checksums = {}
        if self._lacks_fingerprint is None:
            return
        self._is_recheck = self._items_until_recheck <= 0
        if self._is_recheck:
            self._items_until_recheck = len(self.pipeline.rows) // _RECHECKS
        self._items_until_recheck -= len(indices)
        self._is_fingerprinting = (
            self._is_recheck
            or self.pipeline.wrapped  # its items may read any row
            or bool(self._lacks_fingerprint[self.pipeline.rows.take(indices, mode="wrap")].any())
        )

    def _read(self, drawn: object) -> _Fetched:
        self._rows = []
        self._rows_being_read = []
        return _Fetched(_fetch_items(self.dataset, drawn, self._is_batched), self._rows)

    def _on_read(self, base: Base, read: Read, key: object, is_batch: bool) -> object:
        rows = base.rows_of(key)
        outer_rows = self._rows_being_read
        if outer_rows:  # `__getitems__` may call `__getitem__`, and a row must count once
            rows = [row for row in rows if row not in outer_rows]
        if self.barred and not self.barred.isdisjoint(rows):
            raise _BarredRow
        self._rows += rows
        self._rows_being_read = outer_rows + rows
        try:
            result = read(key)
        finally:
            self._rows_being_read = outer_rows
        if rows and self._is_fingerprinting:
            assert self._lacks_fingerprint is not None
            for row, item in zip(rows, _items_in(result, key, is_batch, len(rows)), strict=True):
                if row not in self._item_checksums and (self._is_recheck or self._lacks_fingerprint[row]):
                    self._item_checksums[row] = (0, 0) if item is None else of_item(item)
        return result

    def _fingerprints(self, rows: np.ndarray) -> np.ndarray:
        fingerprints = np.zeros((len(rows), 3), np.uint32)
        if len(rows):
            fingerprints[:, [ARRAYS, SCALARS]] = [self._item_checksums[row] for row in rows.tolist()]
            for base, storage in zip(self.pipeline.bases, self._storages, strict=True):
                if storage and (in_base := (rows >= base.first) & (rows < base.first + base.size)).any():
                    fingerprints[in_base, STORED] = storage.checksums((rows[in_base] - base.first).tolist())
        return fingerprints

    def _read_with_retries(self, drawn: object) -> _Fetched | None:
        """Return the items, or None if every try asks for a barred row."""
        for _ in range(_TRIES):
            try:
                return self._read(drawn)
            except _BarredRow:
                continue
        return None

    def _read_without_barred(self, drawn: object, indices: list[int]) -> tuple[_Fetched, np.ndarray]:
        """Make a batch item by item, and replace the items that need a barred row. Return it with its indices."""
        is_single = not self._is_batched and np.ndim(drawn) == 0  # type: ignore[arg-type]
        made: dict[int, _Fetched] = {}  # by place in the batch
        for place, index in enumerate(indices):
            if fetched := self._read_with_retries(index if is_single else [index]):
                made[place] = fetched
        if not made:
            indices[0], made[0] = self._next_readable(indices[0], is_single)

        substitutes = list(made)
        places = [place if place in made else substitutes[place % len(substitutes)] for place in range(len(indices))]
        used_indices = [indices[place] for place in places]
        if is_single:
            return made[0], np.array(used_indices)
        if self._is_batched and _reads_one_by_one(self.dataset):
            items = [made[place].items[0] for place in places]
            rows = [row for place in places for row in made[place].rows]
            return _Fetched(items, rows), np.array(used_indices)
        if whole_batch := self._read_with_retries(used_indices):
            return whole_batch, np.array(used_indices)
        raise RequestError("The dataset keeps mixing a forgotten row into its batches. Take those rows out of it.")

    def _next_readable(self, start: int, is_single: bool) -> tuple[int, _Fetched]:
        """Return the first index after `start` whose item needs no barred row, and that item."""
        for step in range(1, len(self.dataset)):
            index = (start + step) % len(self.dataset)
            if fetched := self._read_with_retries(index if is_single else [index]):
                return index, fetched
        raise RequestError("Every item of the dataset reads a forgotten row. Make its items without those rows.")


def _items_in(result: Batch, key: object, is_batch: bool, count: int) -> list[object]:
    """Split the result of one read into an item for each of its rows. They are None if it is already collated."""
    if is_batch:
        if type(result) is list and len(result) == count and not hasattr(result[0], "shape"):
            return result
    elif type(key) is int or (not isinstance(key, slice) and np.ndim(key) == 0):  # type: ignore[arg-type]
        return [result] * count
    return [None] * count


def _reads_one_by_one(dataset: object) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


def _fetch_items(dataset: Dataset | Indexable, drawn: object, is_batched: bool) -> Batch:
    """Read the items of one draw, as torch's map-style fetcher does."""
    if not is_batched:
        return dataset[drawn]  # type: ignore[index]
    get_items = getattr(dataset, "__getitems__", None)
    return get_items(drawn) if get_items else [dataset[index] for index in drawn]  # type: ignore[attr-defined]


def fetch_batch(loader: DataLoader, drawn: object) -> Batch:
    """Return the batch that a loader makes of one draw of its sampler, which can be any key that the dataset takes."""
    return loader.collate_fn(_fetch_items(loader.dataset, drawn, loader.batch_sampler is not None))
