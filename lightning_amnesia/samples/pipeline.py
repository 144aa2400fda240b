"""From the indices that a sampler draws to the rows of the base datasets, through whatever lies between."""

import inspect
import operator
import weakref
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.reads import Holder, Indexable, Listener, Listening, Read
from lightning_amnesia.samples.state import looking, objects_in
from lightning_amnesia.samples.tracked import Tracked, is_hugging_face

_FROM_BATCH = "Pass `ids_from_batch`."
_TRIED = 16  # items that are read in full, if their first read is random
_FOUND: dict[int, np.ndarray] = {}  # by the id of a living wrapper: its rows, which a cache of its own may hide later


def as_indices(drawn: object) -> np.ndarray:
    indices = np.asarray(drawn.cpu() if isinstance(drawn, Tensor) else drawn)
    if indices.size and (indices.dtype.kind not in "iu" or isinstance(drawn, tuple)):
        raise SetupError(f"The dataset is indexed by {drawn!r:.60}, not by integer positions. {_FROM_BATCH}")
    return indices.reshape(-1).astype(np.int64)


@dataclass
class Base:
    """A dataset whose rows are samples."""

    dataset: Indexable
    tracked: Tracked | None
    first: int  # the pipeline's number for its row 0
    size: int
    holders: list[Holder] = field(default_factory=list)

    def rows_of(self, key: object) -> list[int]:
        """By the pipeline's numbers. A column's name reads no row."""
        if type(key) is int:
            return [self.first + key % self.size] if -self.size <= key < self.size else []
        if isinstance(key, slice):
            return [self.first + row for row in range(self.size)[key]]
        index = key[0] if isinstance(key, tuple) and key else key
        rows = np.asarray(index.cpu() if isinstance(index, Tensor) else index).reshape(-1)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return (self.first + rows % self.size).tolist() if rows.dtype.kind in "iu" else []


class _Found(BaseException):
    """Ends a look at the read that it waits for. The user's `except Exception` must not catch it."""


class Pipeline:
    """One loader's dataset. Its base datasets lie end to end, and `rows` has each index's own row, or -1."""

    def __init__(self, dataset: Dataset) -> None:
        self.top: list[Indexable] = [dataset]  # type: ignore[list-item]
        self.bases: list[Base] = []
        self.wrapped = False  # it has a wrapper that we know only by what it reads
        self.tangled = False  # its base datasets do not simply follow one another
        self.problem: str | None = None  # why only the wrapper's own positions can name its samples
        self._is_tracked = is_tracked(dataset)
        self.rows = self._resolve(self.top[0], (self.top, 0), False)

    @property
    def size(self) -> int:
        return sum(base.size for base in self.bases)

    def listening(self, listeners: Sequence[Listener]) -> Listening:
        return Listening((base.dataset, base.holders, each) for base, each in zip(self.bases, listeners, strict=True))

    @cached_property
    def variants(self) -> np.ndarray | None:
        """By index, how many earlier ones have the same row, as a row's crops do. None if no two have."""
        own = self.rows[self.rows >= 0]
        taken = np.zeros(self.size, bool)
        taken[own] = True
        if taken.sum() == len(own):
            return None
        order, variants = np.argsort(self.rows, kind="stable"), np.empty(len(self.rows), np.int64)
        variants[order] = np.arange(len(order)) - np.searchsorted(self.rows[order], self.rows[order])
        return variants * (self.rows >= 0)

    def _resolve(self, dataset: Indexable, holder: Holder, in_concat: bool) -> np.ndarray:
        if _reads_as(dataset, Subset):
            assert isinstance(dataset, Subset)
            self.tangled |= in_concat
            return self._resolve(dataset.dataset, (dataset, "dataset"), in_concat)[_indices_of(dataset)]  # type: ignore[arg-type]
        if _reads_as(dataset, ConcatDataset):
            parts = vars(dataset)["datasets"]
            return np.concatenate([self._resolve(part, (parts, at), True) for at, part in enumerate(parts)])
        if not isinstance(dataset, Sized):
            raise SetupError(f"{type(dataset).__name__} has no length. Give it a __len__. Or: {_FROM_BATCH}")
        if not isinstance(dataset, Tracked):
            if self._is_tracked and not is_tracked(dataset):
                raise SetupError(
                    f"A {type(dataset).__name__} is used beside a tracked dataset. Wrap it in track() too."
                )
            if _holds_another(dataset) and (rows := self._follow(dataset)) is not None:
                self.tangled |= in_concat
                return rows
        self.tangled |= in_concat and any(base.dataset is _beneath(dataset) for base in self.bases)
        base = self._add(dataset, holder)
        return np.arange(base.first, base.first + base.size, dtype=np.int32)

    def _add(self, dataset: Indexable, holder: Holder | None) -> Base:
        tracked = dataset if isinstance(dataset, Tracked) else None
        base = next((base for base in self.bases if base.dataset is _beneath(dataset)), None)
        if base is None:
            self.bases.append(base := Base(_beneath(dataset), tracked, self.size, len(dataset)))
        if holder := (tracked, "tracked_dataset") if tracked is not None else holder:
            base.holders.append(holder)
        return base

    def _follow(self, wrapper: Indexable) -> np.ndarray | None:
        """None if the wrapper itself must be the base."""
        known, name = len(self.bases), type(wrapper).__name__
        held = {id(base): base for base in (self._add(*pair) for pair in self._bases_within(wrapper, {id(wrapper)}))}
        rows, remedy = _Look(self, wrapper).rows(), "Wrap the dataset whose rows are your samples: track(dataset)."
        if self._is_tracked and rows is None:
            raise SetupError(
                f"The items of {name} read no row of the tracked dataset. If it copies the rows beforehand, track it "
                f"instead: track({name}(...), ids=...)."
            )
        if rows is not None and (self._is_tracked or len(held) == 1):
            self.wrapped, self.tangled = True, self.tangled or len(held) > 1
            return rows
        in_step = rows is not None and all(base.size == len(wrapper) for base in held.values())  # images and masks
        if rows is None:
            self.problem = f"{name} holds another dataset, and we cannot see which of its rows it reads. {remedy}"
        elif not (in_step and np.array_equal(rows - rows[0], np.arange(len(rows))) and rows[0] >= 0):
            self.problem = f"{name} holds several datasets, so a position does not name one sample. {remedy}"
        del self.bases[known:]
        return None

    def _bases_within(self, dataset: object, seen: set[int]) -> Iterator[tuple[Indexable, Holder | None]]:
        for part, holder in _held_by(dataset):
            if id(part) not in seen:
                seen.add(id(part))
                if isinstance(part, Tracked) or not (_holds_another(part) or self._is_tracked):
                    yield part, holder
                else:
                    yield from self._bases_within(part, seen)


class _Look:
    """Finds the row that each of a wrapper's items reads. The read is cut short, so nothing is loaded."""

    def __init__(self, pipeline: Pipeline, wrapper: Indexable) -> None:
        self.wrapper, self._reads, self._place = wrapper, list[int](), 0
        self._listening = pipeline.listening([partial(self._heard, base) for base in pipeline.bases])

    def _heard(self, base: Base, read: Read, key: object, _: bool) -> object:
        self._reads += base.rows_of(key)
        if len(self._reads) > self._place:
            raise _Found
        return read(key)

    def _reads_of(self, index: int) -> list[int]:
        self._reads = []
        with suppress(_Found, Exception):  # if it is broken, training will say so
            self._read(index)
        return self._reads

    def _pass(self, indices: Sequence[int], seed: int) -> tuple[np.ndarray, bool]:
        """Their rows, and whether chance had a part."""
        with looking(self.wrapper, seed) as is_random, self._listening:
            reads = map(self._reads_of, indices)
            rows = (found[self._place] if len(found) > self._place else -1 for found in reads)
            return np.fromiter(rows, np.int32, len(indices)), is_random()

    def _agreed(self, indices: Sequence[int]) -> np.ndarray:
        """Those that two of three passes give."""
        first, is_random = self._pass(indices, 0)
        if not is_random:
            return first
        second, third = self._pass(indices, 1)[0], first.copy()
        third[first != second] = self._pass([indices[at] for at in np.flatnonzero(first != second).tolist()], 2)[0]
        return np.where(first == third, first, np.where(second == third, second, -1))

    def rows(self) -> np.ndarray | None:
        """None if it reads nothing. All are -1 if an item's rows are all a matter of chance."""
        wrapper = self.wrapper
        some = np.unique(np.linspace(0, len(wrapper) - 1, _TRIED).astype(int)).tolist() if len(wrapper) else []
        ways = partial(operator.getitem, wrapper), partial(_as_a_batch, wrapper)
        for self._read in ways:
            if not some or self._pass(some, 0)[0].max() >= 0:
                break
        else:
            return _FOUND.get(id(wrapper))
        for self._place in range(4):  # its own row may come after those of its partners
            if (self._agreed(some) >= 0).sum() >= 0.75 * len(some):
                return self._remembered(self._agreed(range(len(wrapper))))
        return np.full(len(wrapper), -1, np.int32)

    def _remembered(self, rows: np.ndarray) -> np.ndarray:
        key = id(self.wrapper)
        with suppress(TypeError):  # it takes no weak reference
            if key not in _FOUND:
                weakref.finalize(self.wrapper, _FOUND.pop, key, None)
            elif len(_FOUND[key]) == len(rows):
                rows = np.where(rows < 0, _FOUND[key], rows)
            _FOUND[key] = rows
        return rows


def _as_a_batch(dataset: Indexable, index: int) -> object:
    return getattr(dataset, "__getitems__", dataset.__getitem__)([index])  # type: ignore[index]


def _beneath(dataset: Indexable) -> Indexable:
    return dataset.tracked_dataset if isinstance(dataset, Tracked) else dataset  # type: ignore[return-value]


def _reads_as(dataset: object, kind: type) -> bool:
    names = "__getitem__", "__getitems__"
    return isinstance(dataset, kind) and all(getattr(type(dataset), n, None) is getattr(kind, n, None) for n in names)


def _indices_of(subset: Subset) -> np.ndarray:
    return as_indices(list(subset.indices) if isinstance(subset.indices, tuple) else subset.indices)


def _is_dataset(thing: object) -> bool:
    """Torch's loaders take any class with these two methods, but containers have them too."""
    if isinstance(thing, Dataset) or is_hugging_face(thing):
        return isinstance(thing, Sized)
    kind = type(thing)
    is_container = any(hasattr(kind, name) for name in ("__iter__", "keys", "shape", "__call__"))
    return (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_container and not hasattr(kind, "append")
    )


def _held_by(dataset: object) -> Iterator[tuple[Indexable, Holder | None]]:
    """The datasets in its attributes, or that its `__getitem__` names."""
    if isinstance(dataset, Subset):
        yield dataset.dataset, (dataset, "dataset")  # type: ignore[misc]
    elif isinstance(dataset, ConcatDataset):
        yield from ((part, (dataset.datasets, at)) for at, part in enumerate(dataset.datasets))  # type: ignore[misc]
    elif not is_hugging_face(dataset) and not isinstance(dataset, (Tracked, Tensor)):
        named = [*getattr(dataset, "__dict__", {}).values(), *vars(type(dataset)).values()]
        named += [getattr(dataset, name, None) for name in getattr(type(dataset), "__slots__", ())]
        for function in [each for each in named if inspect.isfunction(each) and each.__name__ != "__init__"]:
            with suppress(ValueError):  # a cell is empty
                named += [each for names in inspect.getclosurevars(function)[:2] for each in names.values()]
        yield from ((part, None) for part in _nearest_datasets(named, {id(dataset)}))


def _holds_another(dataset: object) -> bool:
    return next(_held_by(dataset), None) is not None


def _nearest_datasets(things: list[object], seen: set[int]) -> Iterator[Indexable]:
    for thing in things:
        for part in objects_in(thing.__self__ if inspect.ismethod(thing) else thing, 4, seen, _is_dataset):
            if _is_dataset(part):
                yield part  # type: ignore[misc]


def _datasets_within(dataset: object, seen: set[int] | None = None) -> Iterator[object]:
    seen = set() if seen is None else seen
    if id(dataset) not in seen:
        seen.add(id(dataset))
        yield dataset
        for part, _ in _held_by(dataset):
            yield from _datasets_within(part, seen)


def is_tracked(dataset: object) -> bool:
    return any(isinstance(each, Tracked) for each in _datasets_within(dataset))


def outer_positions(datasets: Sequence[object]) -> tuple[int, list[np.ndarray]]:
    """How many there are if a wrapper's own positions count, and each dataset's by index."""
    firsts: dict[int, int] = {}
    size = 0

    def resolve(dataset: object) -> np.ndarray:
        nonlocal size
        if isinstance(dataset, Subset):
            return resolve(dataset.dataset)[_indices_of(dataset)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate(list(map(resolve, dataset.datasets)))
        assert isinstance(dataset, Sized)
        if id(dataset) not in firsts:
            firsts[id(dataset)], size = size, size + len(dataset)
        return firsts[id(dataset)] + np.arange(len(dataset))

    positions = list(map(resolve, datasets))
    return size, positions
