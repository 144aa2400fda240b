"""DataLoaders whose batches are made by a reader of ours, in any kind of worker, and arrive with its notes."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol, cast

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_amnesia.internals.patch import private


class Noted(NamedTuple):
    """`pin_memory` opens a named tuple, and leaves the notes alone."""

    batch: object
    notes: object


class BatchReader(Protocol):
    @property
    def dataset(self) -> object: ...
    def fetch(self, drawn: object, /) -> Noted: ...
    def arrived(self, notes: object, /) -> None: ...


class _Through:
    """The dataset, as far as the iterator and its workers know."""

    def __init__(self, reader: BatchReader, worker_init: Callable[[int], None] | None) -> None:
        self.reader, self.worker_init = reader, worker_init

    def __getitem__(self, drawn: object) -> Noted:
        return self.reader.fetch(drawn)

    __getitems__ = __getitem__

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.reader.dataset)  # the user's code must find its own
        if self.worker_init:
            self.worker_init(number)


def _as_is(noted: Noted) -> Noted:
    return noted


@contextmanager
def replacing(loader: DataLoader, **attributes: object) -> Iterator[None]:
    """Torch forbids assigning them."""
    own = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(own)


def reading_iterator(loader: DataLoader, reader: BatchReader) -> _BaseDataLoaderIter:
    """It yields the batches alone."""
    through = _Through(reader, loader.worker_init_fn)
    with replacing(loader, dataset=through, collate_fn=_as_is, worker_init_fn=through.start_worker):
        iterator = private(DataLoader, "_get_iterator")(loader)
    private(iterator, "_next_data")
    # By weak reference: a cycle would keep the iterator, and so its workers, alive.
    vars(iterator).update(_next_data=partial(_next_data, weakref.ref(iterator)), _amnesia_reader=reader)
    return iterator


def _next_data(reference: weakref.ref[_BaseDataLoaderIter]) -> object:
    iterator = reference()
    assert iterator is not None  # it is the caller
    batch, notes = cast(Noted, type(iterator)._next_data(iterator))
    vars(iterator)["_amnesia_reader"].arrived(notes)
    if listener := vars(iterator).get("_amnesia_listener"):
        listener(iterator, notes)
    return batch


def reader_of(iterator: object) -> BatchReader | None:
    return getattr(iterator, "_amnesia_reader", None)


def listen_to(iterator: _BaseDataLoaderIter, listener: Callable[[object, object], None] | None) -> None:
    """It gets the iterator and each batch's notes."""
    vars(iterator)["_amnesia_listener"] = listener


class RequestLoader(DataLoader):
    """It yields our `draws`, and shows hooks the samplers and attributes of the user's loader."""

    def __init__(
        self, original: DataLoader, draws: Iterable[object], reader: BatchReader | None, options: dict
    ) -> None:
        batches = original.batch_sampler is not None
        own: dict = {"batch_sampler": draws} if batches else {"sampler": draws, "batch_size": None}
        super().__init__(original.dataset, **options, **own)
        vars(self).update({name: vars(original)[name] for name in ("sampler", "batch_sampler", "drop_last")})
        vars(self).update(batch_size=original.batch_size, original=original, draws=draws, reader=reader)

    @property
    def _index_sampler(self) -> Iterable[object]:
        return vars(self)["draws"]

    def _get_iterator(self) -> _BaseDataLoaderIter:
        return reading_iterator(self, reader) if (reader := vars(self)["reader"]) else super()._get_iterator()

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["original"], name)


def show_sampler(loader: DataLoader, sampler: object) -> None:
    """For hooks. A RequestLoader does not draw from it."""
    vars(loader)["sampler"] = sampler


def draws_attribute(loader: DataLoader) -> str:
    """The name of what its iterator draws from."""
    if isinstance(loader, RequestLoader):
        return "draws"
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def why_opaque(loader: object) -> str | None:
    """Why we cannot make a loader's batches, if we cannot."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return f"{type(loader.dataset).__name__} is an IterableDataset"
    kind = DataLoader if isinstance(loader, RequestLoader) else type(loader)
    if any(getattr(kind, name, None) is not getattr(DataLoader, name, None) for name in ("__iter__", "_get_iterator")):
        return f"{kind.__name__} has its own __iter__"
    return None
