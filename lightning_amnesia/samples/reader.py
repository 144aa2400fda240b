"""Making a loader's batches, in whichever process, and noting the rows that each one really read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, Subset, get_worker_info

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.loaders import Noted
from lightning_amnesia.internals.reads import Indexable, Read
from lightning_amnesia.samples import fingerprints
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.pipeline import Base, Pipeline, as_indices

_TRIES = 32  # to make an item from other partners
_REVISITS = 4  # batches an epoch whose fingerprints are taken again, which shows what varies


@dataclass
class Reads:
    """What one batch was made of. Rows go by the pipeline's numbers."""

    drawn: np.ndarray  # the sampler's indices
    indices: np.ndarray  # those, but for any item that cannot be made without a barred row
    rows: np.ndarray  # every one that was read, in order
    printed: np.ndarray  # the rows that have a line in `prints`
    prints: np.ndarray


class _Barred(BaseException):
    """Raised in place of the read. The user's `except Exception` must not catch it."""


class Reader:
    """A barred row is never loaded: its item is made again, or else gives way to another."""

    def __init__(self, loader: DataLoader, pipeline: Pipeline | None = None, takes_prints: bool = True) -> None:
        self.pipeline = pipeline or Pipeline(loader.dataset)
        self.collate, self.batches = loader.collate_fn, loader.batch_sampler is not None
        self.barred: frozenset[int] = frozenset()
        self.listener: Callable[[Reads], None] | None = None  # in the main process
        self._unprinted = np.full(self.pipeline.size, True) if takes_prints else None
        self._storages = [fingerprints.Storage(base.dataset) for base in self.pipeline.bases] * takes_prints
        self._until_revisit, self._revisits, self._takes_prints = 0, False, takes_prints
        self._rows: list[int] = []
        self._items: dict[int, tuple[int, int]] = {}
        self._open: list[int] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"listener": None}

    @property
    def dataset(self) -> Indexable:
        return self.pipeline.top[0]

    def fetch(self, drawn: object) -> Noted:
        indices, self._items = as_indices(drawn), {}
        items: Batch
        self._revisits = self._until_revisit <= 0  # so does each new worker's first batch
        self._until_revisit = len(self.pipeline.rows) // _REVISITS if self._revisits else self._until_revisit
        self._until_revisit -= len(indices)
        self._takes_prints = self._unprinted is not None and (self._revisits or self._may_lack_prints(indices))
        with self.pipeline.listening([partial(self._heard, base) for base in self.pipeline.bases]):
            try:
                items, final = self._read(drawn), indices
            except _Barred:
                items, final = self._read_around(drawn, indices.tolist())
        printed = np.array(sorted(self._items), np.int64)
        reads = Reads(indices, final, np.array(self._rows, np.int64), printed, self._prints(printed))
        if get_worker_info():
            self.has_prints(printed)
        return Noted(self.collate(items), reads)

    def _may_lack_prints(self, indices: np.ndarray) -> bool:
        """Return whether these items may read a row that has no fingerprint yet."""
        assert self._unprinted is not None
        return self.pipeline.wrapped or bool(self._unprinted[self.pipeline.rows.take(indices, mode="wrap")].any())

    def arrived(self, notes: object) -> None:
        assert isinstance(notes, Reads)
        if self.listener:
            self.listener(notes)
            self.has_prints(notes.printed)

    def has_prints(self, rows: np.ndarray) -> None:
        if self._unprinted is not None:
            self._unprinted[rows] = False

    def batch(self, drawn: object) -> Batch:
        """In this process."""
        batch, notes = self.fetch(drawn)
        self.arrived(notes)
        return batch

    def _read(self, drawn: object) -> object:
        """As torch does."""
        self._rows, self._open, dataset = [], [], self.dataset
        if not self.batches:
            return dataset[drawn]  # type: ignore[index]
        many = getattr(dataset, "__getitems__", None)
        return many(drawn) if many else [dataset[index] for index in drawn]  # type: ignore[attr-defined]

    def _heard(self, base: Base, read: Read, key: object, many: bool) -> object:
        rows, outer = base.rows_of(key), self._open
        if outer:  # `__getitems__` may call `__getitem__`
            rows = [row for row in rows if row not in outer]
        if self.barred and not self.barred.isdisjoint(rows):
            raise _Barred
        self._rows += rows
        self._open = outer + rows
        try:
            item = read(key)
        finally:
            self._open = outer
        if rows and self._takes_prints:
            assert self._unprinted is not None
            single = not many and (type(key) is int or (not isinstance(key, slice) and np.ndim(key) == 0))  # type: ignore[arg-type]
            apart = many and type(item) is list and len(item) == len(rows) and not hasattr(item[0], "shape")
            for place, row in enumerate(rows):
                if row not in self._items and (self._revisits or self._unprinted[row]):
                    own = item if single else item[place] if apart else None  # type: ignore[index]
                    self._items[row] = (0, 0) if own is None else fingerprints.of_item(own)
        return item

    def _prints(self, rows: np.ndarray) -> np.ndarray:
        prints = np.zeros((len(rows), 3), np.uint32)
        if len(rows):
            prints[:, :2] = [self._items[row] for row in rows.tolist()]
            for base, storage in zip(self.pipeline.bases, self._storages, strict=True):
                if storage and (own := (rows >= base.first) & (rows < base.first + base.size)).any():
                    prints[own, fingerprints.STORED] = storage.of_rows((rows[own] - base.first).tolist())
        return prints

    def _tried(self, drawn: object) -> tuple[object, list[int]] | None:
        for _ in range(_TRIES):
            try:
                return self._read(drawn), self._rows
            except _Barred:
                continue
        return None

    def _read_around(self, drawn: object, indices: list[int]) -> tuple[object, np.ndarray]:
        alone = not self.batches and np.ndim(drawn) == 0  # type: ignore[arg-type]
        made = {
            place: found for place, index in enumerate(indices) if (found := self._tried(index if alone else [index]))
        }
        following = ((indices[0] + step) % len(self.dataset) for step in range(1, len(self.dataset)))
        while not made:
            if (index := next(following, None)) is None:
                raise RequestError(
                    "Every item of the dataset reads a forgotten row. Make its items without those rows."
                )
            if found := self._tried(index if alone else [index]):
                indices[0], made[0] = index, found
        spare = list(made)
        places = [place if place in made else spare[place % len(spare)] for place in range(len(indices))]
        final = [indices[place] for place in places]
        if alone or (self.batches and _reads_one_by_one(self.dataset)):
            self._rows = [row for place in places for row in made[place][1]]
            return made[0][0] if alone else [made[place][0][0] for place in places], np.array(final)  # type: ignore[index]
        if not (whole := self._tried(final)):
            raise RequestError("The dataset keeps mixing a forgotten row into its batches. Take those rows out of it.")
        return whole[0], np.array(final)


def _reads_one_by_one(dataset: object) -> bool:
    return _reads_one_by_one(dataset.dataset) if type(dataset) is Subset else not getattr(dataset, "__getitems__", None)


def fetch_batch(loader: DataLoader, drawn: object) -> Batch:
    """The batch that a loader makes of one draw of its sampler, which can be any key that the dataset takes."""
    dataset = loader.dataset
    if loader.batch_sampler is None:
        return loader.collate_fn(dataset[drawn])
    get_items = getattr(dataset, "__getitems__", None)
    return loader.collate_fn(get_items(drawn) if get_items else [dataset[i] for i in drawn])  # type: ignore[attr-defined]
