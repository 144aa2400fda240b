"""Seeing each read of a dataset, whoever makes it, without changing what holds the dataset for longer than a fetch."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Protocol

from torch import Tensor

Read = Callable[[object], object]
Listener = Callable[[Read, object, bool], object]  # gets the real read, its key, and whether that is `__getitems__`
# A place that refers to a dataset: an object and its attribute, or a list and an index. It names the object and not
# its `__dict__`, which a pickle would copy apart from it on the way to a spawned worker.
Holder = tuple[object, str | int]
_LISTENERS: dict[int, Listener] = {}  # by the id of the dataset


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


@cache
def _listening(kind: type) -> type:
    def method(name: str, many: bool) -> Callable[[object, object], object]:
        read = getattr(kind, name)

        def listened(self: object, key: object) -> object:
            listener = _LISTENERS.get(id(self))
            return listener(partial(read, self), key, many) if listener else read(self, key)

        return listened

    names = [name for name in ("__getitem__", "__getitems__") if getattr(kind, name, None)]
    members = {name: method(name, name == "__getitems__") for name in names}
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__module__": kind.__module__, **members})  # type: ignore[misc]


class _StandIn:
    """For a list or a tensor, whose class cannot be changed."""

    def __init__(self, dataset: Indexable, listener: Listener) -> None:
        self._dataset, self._listener = dataset, listener

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: object) -> object:
        return self._listener(self._dataset.__getitem__, key, False)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> object:
        return getattr(self._dataset, name)


class Listening:
    """Inside it, each dataset's reads go through its listener, those that it makes of itself included."""

    def __init__(self, datasets: Iterable[tuple[Indexable, Sequence[Holder], Listener]]) -> None:
        self.datasets = [(dataset, type(dataset), holders, listener) for dataset, holders, listener in datasets]

    def __enter__(self) -> None:
        for dataset, kind, holders, listener in self.datasets:
            with suppress(TypeError):
                if not isinstance(dataset, Tensor):
                    object.__setattr__(dataset, "__class__", _listening(kind))
                    _LISTENERS[id(dataset)] = listener
                    continue
            for holder, key in holders:
                _put(holder, key, _StandIn(dataset, listener))

    def __exit__(self, *_: object) -> None:
        for dataset, kind, holders, _listener in self.datasets:
            if _LISTENERS.pop(id(dataset), None):
                object.__setattr__(dataset, "__class__", kind)
            else:
                for holder, key in holders:
                    _put(holder, key, dataset)


def _put(holder: object, key: str | int, dataset: object) -> None:
    if isinstance(holder, list):
        holder[int(key)] = dataset
    else:
        vars(holder)[str(key)] = dataset
