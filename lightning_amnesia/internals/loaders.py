"""DataLoader iterators whose batches are made by a `BatchReader`, which sends notes on each out of the workers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_amnesia.internals.patch import private

if TYPE_CHECKING:
    from torch.utils.data.dataloader import _BaseDataLoaderIter


class NotedBatch(NamedTuple):
    """A batch and its reader's notes. It is a named tuple, so that `pin_memory` still reaches the batch."""

    batch: object
    notes: object


class BatchReader(Protocol):
    """`fetch` makes a batch, in a worker if there are any. `arrived` gets its notes in the main process."""

    @property
    def dataset(self) -> object: ...
    def fetch(self, drawn: object, /) -> NotedBatch: ...
    def arrived(self, notes: object, /) -> None: ...


class _Through:
    """Stands in for the dataset in an iterator and its workers, and passes each draw to the reader."""

    def __init__(self, reader: BatchReader, worker_init: Callable[[int], None] | None) -> None:
        self.reader = reader
        self.worker_init = worker_init

    def __getitem__(self, drawn: object) -> NotedBatch:
        return self.reader.fetch(drawn)

    __getitems__ = __getitem__

    def start_worker(self, number: int) -> None:
        """Put the user's dataset into `get_worker_info()`, and call the user's `worker_init_fn`."""
        object.__setattr__(get_worker_info(), "dataset", self.reader.dataset)
        if self.worker_init:
            self.worker_init(number)


def _already_collated(noted: NotedBatch) -> NotedBatch:
    return noted


@contextmanager
def replacing(loader: DataLoader, **attributes: object) -> Iterator[None]:
    """Replace attributes of a DataLoader inside this context, also those that torch forbids assigning."""
    originals = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(originals)


def reading_iterator(loader: DataLoader, reader: BatchReader) -> _BaseDataLoaderIter:
    """Return an iterator over `loader` whose batches `reader` makes. It yields them without their notes."""
    through = _Through(reader, loader.worker_init_fn)
    with replacing(loader, dataset=through, collate_fn=_already_collated, worker_init_fn=through.start_worker):
        iterator = private(DataLoader, "_get_iterator")(loader)
    private(iterator, "_next_data")  # raises if torch no longer has it
    # By weak reference: a cycle would keep the iterator, and so its workers, alive.
    vars(iterator).update(_next_data=partial(_next_data, weakref.ref(iterator)), _amnesia_reader=reader)
    return iterator


def _next_data(reference: weakref.ref[_BaseDataLoaderIter]) -> object:
    iterator = reference()
    assert iterator is not None  # it is the caller
    batch, notes = cast(NotedBatch, private(type(iterator), "_next_data")(iterator))
    vars(iterator)["_amnesia_reader"].arrived(notes)
    if listener := vars(iterator).get("_amnesia_listener"):
        listener(iterator, notes)
    return batch


def reader_of(iterator: object) -> BatchReader | None:
    """Return the reader of an iterator that `reading_iterator` made, or None for any other."""
    return getattr(iterator, "_amnesia_reader", None)


def listen_to(iterator: _BaseDataLoaderIter, listener: Callable[[object, object], None] | None) -> None:
    """Call `listener(iterator, notes)` for each batch that the iterator yields."""
    vars(iterator)["_amnesia_listener"] = listener


class RequestLoader(DataLoader):
    """A DataLoader that makes a batch from each of `draws`. Hooks see the samplers and attributes of `original`."""

    def __init__(
        self, original: DataLoader, draws: Iterable[object], reader: BatchReader | None, options: dict
    ) -> None:
        private(DataLoader, "_index_sampler")  # if torch had renamed it, the original sampler would be drawn from
        if original.batch_sampler is None:
            super().__init__(original.dataset, sampler=draws, batch_size=None, **options)
        else:
            super().__init__(original.dataset, batch_sampler=cast(Iterable[list], draws), **options)
        vars(self).update({name: vars(original)[name] for name in ("sampler", "batch_sampler", "drop_last")})
        vars(self).update(batch_size=original.batch_size, original=original, draws=draws, reader=reader)

    @property
    def _index_sampler(self) -> Iterable[object]:
        return vars(self)["draws"]

    def _get_iterator(self) -> _BaseDataLoaderIter:
        reader = vars(self)["reader"]
        return reading_iterator(self, reader) if reader else super()._get_iterator()

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["original"], name)


def show_sampler(loader: DataLoader, sampler: object) -> None:
    """Set the `sampler` that hooks see on a RequestLoader, which does not draw from it."""
    vars(loader)["sampler"] = sampler


def draws_attribute(loader: DataLoader) -> str:
    """Return the name of the attribute that the loader's iterator draws from."""
    if isinstance(loader, RequestLoader):
        return "draws"
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def why_opaque(loader: object) -> str | None:
    """Return why a BatchReader cannot make this loader's batches, or None if it can."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return f"{type(loader.dataset).__name__} is an IterableDataset"
    kind = DataLoader if isinstance(loader, RequestLoader) else type(loader)
    if any(getattr(kind, name, None) is not getattr(DataLoader, name, None) for name in ("__iter__", "_get_iterator")):
        return f"{kind.__name__} has its own __iter__"
    return None
