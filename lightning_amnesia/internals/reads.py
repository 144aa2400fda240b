"""Intercepts each read of a dataset, whoever makes it, for the length of one fetch."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Protocol

from torch import Tensor

Read = Callable[[object], object]
Listener = Callable[[Read, object, bool], object]  # gets the real read, its key, and whether it is `__getitems__`
# A place that refers to a dataset: an object and its attribute, or a list and an index. It names the object and not
# its `__dict__`, which a pickle would copy apart from it on the way to a spawned worker.
Holder = tuple[object, str | int]
_LISTENERS: dict[int, Listener] = {}  # by the id of the dataset; empty outside `Listening`


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


@cache
def _listening_subclass(kind: type) -> type:
    """Return a subclass of a dataset's class whose reads go through the instance's entry in `_LISTENERS`."""

    def intercept(name: str) -> Callable[[object, object], object]:
        read = getattr(kind, name)
        is_batch = name == "__getitems__"

        def listened(self: object, key: object) -> object:
            listener = _LISTENERS.get(id(self))
            return listener(partial(read, self), key, is_batch) if listener else read(self, key)

        return listened

    members = {name: intercept(name) for name in ("__getitem__", "__getitems__") if getattr(kind, name, None)}
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__module__": kind.__module__, **members})  # type: ignore[misc]


class _StandIn:
    """Takes the place of a dataset whose class cannot be changed, such as a list or a tensor."""

    def __init__(self, dataset: Indexable, listener: Listener) -> None:
        self._dataset = dataset
        self._listener = listener

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: object) -> object:
        return self._listener(self._dataset.__getitem__, key, False)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> object:
        return getattr(self._dataset, name)


class Listening:
    """A context in which each dataset's reads go through its listener. It can be entered again once it has ended.

    The dataset gets a subclass for that time, which also catches the reads that it makes of itself. If its class
    cannot be changed, its holders get a stand-in.
    """

    def __init__(self, datasets: Iterable[tuple[Indexable, Sequence[Holder], Listener]]) -> None:
        self.datasets = [(dataset, type(dataset), holders, listener) for dataset, holders, listener in datasets]

    def __enter__(self) -> None:
        for dataset, kind, holders, listener in self.datasets:
            if _swap_class(dataset, kind):
                _LISTENERS[id(dataset)] = listener
            else:
                _put(holders, _StandIn(dataset, listener))

    def __exit__(self, *_: object) -> None:
        for dataset, kind, holders, _listener in self.datasets:
            if _LISTENERS.pop(id(dataset), None):
                object.__setattr__(dataset, "__class__", kind)
            else:
                _put(holders, dataset)


def _swap_class(dataset: Indexable, kind: type) -> bool:
    """Give a dataset its listening subclass. Return whether that was possible."""
    if isinstance(dataset, Tensor):  # its items would be of the subclass too
        return False
    try:
        object.__setattr__(dataset, "__class__", _listening_subclass(kind))
    except TypeError:
        return False
    return True


def _put(holders: Sequence[Holder], dataset: object) -> None:
    for holder, key in holders:
        if isinstance(holder, list):
            holder[int(key)] = dataset
        else:
            vars(holder)[str(key)] = dataset
