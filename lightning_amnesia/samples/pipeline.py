"""Maps the indices that a sampler draws to rows of the base datasets, through Subsets, ConcatDatasets and wrappers."""

import inspect
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_amnesia.errors import AmnesiaError, SetupError
from lightning_amnesia.internals.reads import Holder, Indexable, Listener, Listening
from lightning_amnesia.samples.probing import WrapperProbe
from lightning_amnesia.samples.state import objects_in
from lightning_amnesia.samples.tracked import Tracked, column_of, is_hugging_face
from lightning_amnesia.store.ids import Id

_SEARCH_DEPTH = 4  # how many levels of a wrapper's attributes are searched for datasets
_TRACK_THE_BASE = "Wrap the dataset whose rows are your samples: track(dataset)."


def as_indices(drawn: object) -> np.ndarray:
    """Return one draw of a sampler as a flat integer array. Raise if it holds other keys."""
    indices = np.asarray(drawn.cpu() if isinstance(drawn, Tensor) else drawn)
    if indices.size and (indices.dtype.kind not in "iu" or isinstance(drawn, tuple)):
        raise SetupError(f"The dataset is indexed by {drawn!r:.60}, not by integer positions. Pass `ids_from_batch`.")
    return indices.reshape(-1).astype(np.int64)


@dataclass
class Base:
    """A dataset at the bottom of a pipeline. Each of its rows is a sample."""

    dataset: Indexable
    tracked: Tracked | None  # the result of track(dataset), if the user called it
    first: int  # the pipeline's number for this dataset's row 0
    size: int
    holders: list[Holder] = field(default_factory=list)

    @property
    def span(self) -> slice:
        """This dataset's rows among the pipeline's."""
        return slice(self.first, self.first + self.size)

    @property
    def tracked_ids(self) -> list[Id] | None:
        return None if self.tracked is None else self.tracked.tracked_ids

    @property
    def tracked_groups(self) -> list[Id] | dict[Id, Id] | None:
        return None if self.tracked is None else self.tracked.tracked_groups

    def ids(self, column: str | None) -> list[Id] | None:
        """Return the rows' ids from `track`, or else from this column, if there are any."""
        return self.column(column) if self.tracked_ids is None else self.tracked_ids

    def column(self, name: str | None) -> list[Id] | None:
        """Return the values of a column, or None if the dataset lacks it."""
        try:
            return None if name is None else column_of(self.dataset, name)
        except AmnesiaError:
            return None

    def rows_of(self, key: object) -> list[int]:
        """Return the pipeline's rows that `dataset[key]` reads. A column's name reads none."""
        if type(key) is int:
            return [self.first + key % self.size] if -self.size <= key < self.size else []
        if isinstance(key, slice):
            return [self.first + row for row in range(self.size)[key]]
        index = key[0] if isinstance(key, tuple) and key else key
        rows = np.asarray(index.cpu() if isinstance(index, Tensor) else index).reshape(-1)
        if rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return (self.first + rows % self.size).tolist() if rows.dtype.kind in "iu" else []


class Pipeline:
    """One loader's dataset, resolved into its base datasets, whose rows are numbered end to end.

    `rows[index]` is the row that `dataset[index]` is made from, or -1 if the item has no row of its own.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._top = [cast(Indexable, dataset)]  # a list, so that `Listening` can put a stand-in there
        self.bases: list[Base] = []
        self.wrapped = False  # some wrapper's rows are known only from watching its reads
        self.interleaved = False  # the base datasets do not simply follow one another
        self.problem: str | None = None  # why a wrapper could not be followed, and so counts as a base itself
        self._is_tracked = is_tracked(dataset)
        self.rows = self._resolve(self.dataset, (self._top, 0), in_concat=False)

    @property
    def dataset(self) -> Indexable:
        return self._top[0]

    @property
    def size(self) -> int:
        """The number of rows in all base datasets."""
        return sum(base.size for base in self.bases)

    def listening(self, listeners: Sequence[Listener]) -> Listening:
        """Return a context in which each base dataset's reads go through its listener."""
        pairs = zip(self.bases, listeners, strict=True)
        return Listening((base.dataset, base.holders, listener) for base, listener in pairs)

    @cached_property
    def variants(self) -> np.ndarray | None:
        """For each index, how many earlier indices have the same row, as crops do. None if no row is shared."""
        own_rows = self.rows[self.rows >= 0]
        is_used = np.zeros(self.size, bool)
        is_used[own_rows] = True
        if is_used.sum() == len(own_rows):
            return None
        order = np.argsort(self.rows, kind="stable")
        sorted_rows = self.rows[order]
        variants = np.empty(len(self.rows), np.int64)
        variants[order] = np.arange(len(order)) - np.searchsorted(sorted_rows, sorted_rows)
        variants[self.rows < 0] = 0
        return variants

    def _resolve(self, dataset: Indexable, holder: Holder, in_concat: bool) -> np.ndarray:
        """Return the row of each index of `dataset`, and add the base datasets beneath it."""
        if _reads_like(dataset, Subset):
            subset = cast(Subset, dataset)
            self.interleaved |= in_concat
            rows = self._resolve(cast(Indexable, subset.dataset), (subset, "dataset"), in_concat)
            return rows[_indices_of(subset)]
        if _reads_like(dataset, ConcatDataset):
            parts = vars(dataset)["datasets"]
            return np.concatenate([self._resolve(part, (parts, at), in_concat=True) for at, part in enumerate(parts)])
        name = type(dataset).__name__
        if not isinstance(dataset, Sized):
            raise SetupError(f"{name} has no length. Give it a __len__, or pass `ids_from_batch`.")
        if not isinstance(dataset, Tracked):
            if self._is_tracked and not is_tracked(dataset):
                raise SetupError(f"A {name} is used beside a tracked dataset. Wrap it in track() too.")
            if _is_wrapper(dataset) and (wrapped_rows := self._resolve_wrapper(dataset)) is not None:
                self.interleaved |= in_concat
                return wrapped_rows
        self.interleaved |= in_concat and self._find_base(dataset) is not None
        base = self._add_base(dataset, holder)
        return np.arange(base.first, base.first + base.size, dtype=np.int32)

    def _find_base(self, dataset: Indexable) -> Base | None:
        return next((base for base in self.bases if base.dataset is _untracked(dataset)), None)

    def _add_base(self, dataset: Indexable, holder: Holder | None) -> Base:
        tracked = dataset if isinstance(dataset, Tracked) else None
        base = self._find_base(dataset)
        if base is None:
            base = Base(_untracked(dataset), tracked, first=self.size, size=len(dataset))
            self.bases.append(base)
        if tracked is not None:
            holder = tracked, "tracked_dataset"
        if holder:
            base.holders.append(holder)
        return base

    def _resolve_wrapper(self, wrapper: Indexable) -> np.ndarray | None:
        """Return the row that each of a wrapper's items reads, or None if the wrapper itself must be the base."""
        earlier_bases = len(self.bases)
        inner: dict[int, Base] = {}
        for dataset, holder in _datasets_beneath(wrapper, {id(wrapper)}):
            if isinstance(dataset, Tracked) or not (self._is_tracked or _is_wrapper(dataset)):
                base = self._add_base(dataset, holder)
                inner[id(base)] = base

        rows = WrapperProbe(wrapper, self.bases).find_rows()
        if rows is not None and (self._is_tracked or len(inner) == 1):
            self.wrapped = True
            self.interleaved |= len(inner) > 1
            return rows

        name = type(wrapper).__name__
        if self._is_tracked:
            raise SetupError(
                f"Cannot see which rows of the tracked dataset the items of {name} hold. If it copies or caches rows, "
                f"track it instead: track({name}(...), ids=...)."
            )
        if rows is None:
            self.problem = (
                f"{name} holds another dataset, and we cannot see which of its rows each item holds. {_TRACK_THE_BASE} "
                f"If {name} copies or caches rows, track it instead: track({name}(...), ids=...)."
            )
        else:
            # A wrapper that pairs row i of several datasets, such as images and masks, is a sound base itself.
            same_sizes = all(base.size == len(wrapper) for base in inner.values())
            if not (same_sizes and np.array_equal(rows - rows[0], np.arange(len(rows))) and rows[0] >= 0):
                self.problem = (
                    f"{name} holds several datasets, so a position does not name one sample. {_TRACK_THE_BASE}"
                )
        del self.bases[earlier_bases:]
        return None


def is_tracked(dataset: object) -> bool:
    """Return whether `dataset`, or any dataset beneath it, came from `track`."""
    if isinstance(dataset, Tracked):
        return True
    return any(isinstance(inner, Tracked) for inner, _ in _datasets_beneath(dataset, {id(dataset)}))


def wrapper_positions(datasets: Sequence[object]) -> tuple[int, list[np.ndarray]]:
    """Number the samples by the outermost wrappers' items, and not by the rows beneath them.

    Returns the number of positions, and for each dataset the position of each index.
    """
    firsts: dict[int, int] = {}  # by the id of a wrapper
    size = 0

    def resolve(dataset: object) -> np.ndarray:
        nonlocal size
        if isinstance(dataset, Subset):
            return resolve(dataset.dataset)[_indices_of(dataset)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([resolve(part) for part in dataset.datasets])
        assert isinstance(dataset, Sized)
        if id(dataset) not in firsts:
            firsts[id(dataset)] = size
            size += len(dataset)
        return firsts[id(dataset)] + np.arange(len(dataset))

    positions = [resolve(dataset) for dataset in datasets]
    return size, positions


def _untracked(dataset: Indexable) -> Indexable:
    return cast(Indexable, dataset.tracked_dataset) if isinstance(dataset, Tracked) else dataset


def _reads_like(dataset: object, kind: type) -> bool:
    """Return whether `dataset` is a `kind` that does not override how items are read."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) for name in ("__getitem__", "__getitems__")
    )


def _indices_of(subset: Subset) -> np.ndarray:
    return as_indices(list(subset.indices) if isinstance(subset.indices, tuple) else subset.indices)


def _is_dataset(thing: object) -> bool:
    """Return whether `thing` is a map-style dataset, and not a container that also has a length and items."""
    if isinstance(thing, Dataset) or is_hugging_face(thing):
        return isinstance(thing, Sized)
    kind = type(thing)
    is_container = any(hasattr(kind, name) for name in ("__iter__", "keys", "shape", "__call__", "append"))
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_container


def _is_wrapper(dataset: object) -> bool:
    return next(_children(dataset), None) is not None


def _datasets_beneath(dataset: object, seen: set[int]) -> Iterator[tuple[Indexable, Holder | None]]:
    """Yield each dataset beneath `dataset` once, depth first, with the place that refers to it if that is known."""
    for child, holder in _children(dataset):
        if id(child) not in seen:
            seen.add(id(child))
            yield child, holder
            yield from _datasets_beneath(child, seen)


def _children(dataset: object) -> Iterator[tuple[Indexable, Holder | None]]:
    """Yield the datasets directly beneath `dataset`, with the place that refers to each if that is known."""
    if isinstance(dataset, Subset):
        yield cast(Indexable, dataset.dataset), (dataset, "dataset")
    elif isinstance(dataset, ConcatDataset):
        for at, part in enumerate(dataset.datasets):
            yield cast(Indexable, part), (dataset.datasets, at)
    elif not is_hugging_face(dataset) and not isinstance(dataset, (Tracked, Tensor)):
        seen = {id(dataset)}
        for value in _referenced_values(dataset):
            owner = value.__self__ if inspect.ismethod(value) else value
            for found in objects_in(owner, _SEARCH_DEPTH, seen, _is_dataset):
                if _is_dataset(found):
                    yield cast(Indexable, found), None


def _referenced_values(dataset: object) -> list[object]:
    """Return a dataset's attributes, and the globals and closure variables that its methods use."""
    values = [*getattr(dataset, "__dict__", {}).values(), *vars(type(dataset)).values()]
    values += [getattr(dataset, name, None) for name in getattr(type(dataset), "__slots__", ())]
    functions = [value for value in values if inspect.isfunction(value) and value.__name__ != "__init__"]
    for function in functions:
        with suppress(ValueError):  # a closure's cell is empty
            variables = inspect.getclosurevars(function)
            values += [*variables.nonlocals.values(), *variables.globals.values()]
    return values
