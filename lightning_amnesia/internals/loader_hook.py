"""Learning which samples each batch holds. Lightning's hooks do not say, so we hook each DataLoader iterator.

Each assumption is checked as it is used: if a later release changes one, training stops with a SetupError instead of
recording wrong samples.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import lightning
import torch
from lightning.pytorch import Trainer
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals import generators
from lightning_amnesia.internals.patch import MethodPatch, private
from lightning_amnesia.internals.trainers import remember_data
from lightning_amnesia.store.restore_points import Generators


def changed(what: str) -> SetupError:
    return SetupError(
        f"Cannot tell which samples each batch holds: {what}. Lightning {lightning.__version__} or torch "
        f"{torch.__version__} may work in a way that this release does not know. Upgrade lightning-amnesia, or pass "
        "`ids_from_batch`, which needs no private hook."
    )


def why_opaque(loader: object) -> str | None:
    """Why a loader cannot be hooked, if it cannot."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return f"{type(loader.dataset).__name__} is an IterableDataset"
    kind = type(loader)
    if any(getattr(kind, name, None) is not getattr(DataLoader, name, None) for name in ("__iter__", "_get_iterator")):
        return f"{kind.__name__} has its own __iter__"
    return None


class _Sampler(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[ArrayLike]: ...


class CheckpointListener(Protocol):
    def before_checkpoint(self, path: str | Path, /) -> None: ...
    def checkpoint_removed(self, path: str | Path, /) -> None: ...


class _Draws:
    """Wraps the sampler of one iterator, and keeps each draw until its batch arrives."""

    def __init__(self, sampler: _Sampler, keeps: bool, shuffled: Callable[[], None] | None = None) -> None:
        """`shuffled` is called after the first draw of each pass, which is when samplers use the global generators."""
        self.sampler, self.keeps, self.shuffled, self.count = sampler, keeps, shuffled, 0
        self.waiting: dict[int, ArrayLike] = {}

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[ArrayLike]:
        self.count, self.waiting = 0, {}
        return map(self._keep, iter(self.sampler))  # not a generator: a deferred iter() would change the shuffle

    def _keep(self, index: ArrayLike) -> ArrayLike:
        if self.shuffled and not self.count:
            self.shuffled()
        if self.keeps:
            self.waiting[self.count] = index.copy() if isinstance(index, list) else index  # samplers may reuse a list
        self.count += 1
        return index


@dataclass
class Fetch:
    """What one loader was asked for, to make one batch."""

    loader: int
    index: ArrayLike
    checksums: Mapping[str, object] | None = None  # what `LoaderHook.probe` returned


class LoaderHook:
    """Watches a Trainer's loaders and checkpoints. The callbacks of one Trainer share it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.listeners: list[CheckpointListener] = []
        # Called with a batch's number, its draw and the batch itself, before any hook can change it.
        self.probe: Callable[[int, ArrayLike, object], Mapping[str, object] | None] | None = None
        self._patches = [
            MethodPatch(trainer.strategy, "save_checkpoint", self._save_checkpoint),
            MethodPatch(trainer.strategy, "remove_checkpoint", self._remove_checkpoint),
            MethodPatch(trainer.strategy, "process_dataloader", self._process_dataloader),
        ]
        # By loader, the random state that its latest pass loads with. Recording takes them out.
        self.passes: weakref.WeakKeyDictionary[DataLoader, Generators] = weakref.WeakKeyDictionary()
        self._loaders: weakref.WeakSet[DataLoader] = weakref.WeakSet()  # reloading must not keep old ones alive
        self._following = False
        self._fetches: dict[tuple[int, int], Fetch] = {}
        self._combined: object = None
        self._expected = 0
        self._current: list[Fetch] = []
        self._current_at = -1

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _InactiveHook, ()

    @classmethod
    def join(cls, trainer: Trainer, listener: CheckpointListener, follow_loaders: bool) -> "LoaderHook":
        loader_hook = vars(trainer).get("_amnesia_hook")
        if not isinstance(loader_hook, cls):
            loader_hook = vars(trainer)["_amnesia_hook"] = cls(trainer)
        loader_hook.listeners.append(listener)
        remember_data(trainer)
        loader_hook._following |= follow_loaders
        return loader_hook

    def leave(self, listener: CheckpointListener) -> None:
        self.listeners.remove(listener)
        if not self.listeners:
            for patch in self._patches:
                patch.undo()
            for loader in self._loaders:
                vars(loader).pop("_get_iterator", None)
            self._combined, self._fetches = None, {}
            del vars(self.trainer)["_amnesia_hook"]

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for listener in self.listeners:  # first, so that no checkpoint is ever ahead of its store
            listener.before_checkpoint(args[1] if len(args) > 1 else kwargs["filepath"])
        original(*args, **kwargs)

    def _remove_checkpoint(self, original: Callable[[str | Path], None], filepath: str | Path) -> None:
        original(filepath)
        for listener in self.listeners:
            listener.checkpoint_removed(filepath)

    def _process_dataloader(self, original: Callable[[object], object], loader: object) -> object:
        loader = original(loader)
        if isinstance(loader, DataLoader) and why_opaque(loader) is None and loader not in self._loaders:
            self._loaders.add(loader)
            if self._following:
                private(DataLoader, "_get_iterator")
            vars(loader)["_get_iterator"] = partial(_hooked_iterator, self, loader)
            persistent = private(loader, "_iterator") if self._following else None
            if persistent is not None:  # its workers are running already; it draws anew at each iter()
                sampler = private(persistent, "_index_sampler")
                persistent._index_sampler = sampler if isinstance(sampler, _Draws) else _Draws(sampler, True)
                self.attach(persistent)
        return loader

    def draws_of(self, loader: DataLoader, sampler: _Sampler) -> _Draws:
        """Workers take their seeds from the loader's generator. Without any, samples load with the global ones."""
        if loader.num_workers:
            self.passes[loader] = {"workers": (loader.generator or torch.default_generator).get_state()}
            return _Draws(sampler, self._following)

        def shuffled() -> None:
            if self.trainer.training:
                self.passes[loader] = generators.capture(self.trainer.strategy.root_device)

        return _Draws(sampler, self._following, shuffled)

    def attach(self, iterator: _BaseDataLoaderIter) -> None:
        if not self._following:
            return
        private(iterator, "_next_data")
        # By weak reference: a cycle would keep the iterator, and so its workers, alive.
        vars(iterator)["_next_data"] = partial(self._next_data, weakref.ref(iterator))

    def _next_data(self, reference: weakref.ref[_BaseDataLoaderIter]) -> object:
        iterator = reference()
        assert iterator is not None  # it is the caller
        draws: _Draws = private(iterator, "_index_sampler")
        data: object
        if private(iterator, "_num_workers") == 0:
            data = type(iterator)._next_data(iterator)
            tasks = set(draws.waiting)
        else:
            before = set(private(iterator, "_task_info"))
            data = type(iterator)._next_data(iterator)
            after = set(private(iterator, "_task_info"))
            tasks = before - after if draws.count == private(iterator, "_send_idx") else set()
        if len(tasks) != 1 or not tasks <= draws.waiting.keys():
            raise changed("a batch does not match one draw of the sampler")
        index = draws.waiting.pop(tasks.pop())
        combined = self._live() if self.listeners else None
        for number, candidate in enumerate(private(combined, "iterators") if combined is not None else ()):
            if candidate is iterator:
                at = private(combined, "_idx")
                self._fetches[at, number] = Fetch(number, index, self.probe(at, index, data) if self.probe else None)
        return data

    def _live(self) -> object:
        """The iterator over the training loaders. When it is a new one, counting starts again."""
        loader = private(self.trainer.fit_loop, "_combined_loader")
        combined = None if loader is None else private(loader, "_iterator")
        if combined is not self._combined:
            self._combined, self._fetches, self._expected, self._current_at = combined, {}, 0, -1
        return combined

    def fetches(self) -> list[Fetch]:
        """What made the current batch. Must be called for every batch, so that a hidden buffer shows as a gap."""
        combined = self._live()
        ahead = private(private(self.trainer.fit_loop, "_data_fetcher"), "batches")
        at = private(combined, "_idx") - 1 - len(ahead)
        if at != self._current_at:
            iterators = private(combined, "iterators")
            found = [self._fetches.pop((at, number), None) for number in range(len(iterators))]
            self._current = [fetch for fetch in found if fetch]
            if at != self._expected or not self._current or not all("_next_data" in vars(it) for it in iterators):
                raise changed("a batch came from an iterator that we did not follow")
            self._current_at, self._expected = at, at + 1
        return self._current


def _hooked_iterator(loader_hook: "LoaderHook | _InactiveHook", loader: DataLoader) -> _BaseDataLoaderIter:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name]
    draws = vars(loader)[name] = loader_hook.draws_of(loader, sampler)
    try:
        iterator = DataLoader._get_iterator(loader)
    finally:
        vars(loader)[name] = sampler
    if draws.keeps and private(iterator, "_index_sampler") is not draws:
        raise changed("the DataLoader's iterator does not draw from its sampler")
    loader_hook.attach(iterator)
    return iterator


class _InactiveHook:
    """What a LoaderHook becomes in a pickled or deep-copied loader or Trainer: it records nothing."""

    def draws_of(self, loader: DataLoader, sampler: _Sampler) -> _Draws:
        return _Draws(sampler, False)

    def attach(self, iterator: _BaseDataLoaderIter) -> None:
        iterator._index_sampler = private(iterator, "_index_sampler").sampler

    def _save_checkpoint(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return original(*args, **kwargs)

    _process_dataloader = _remove_checkpoint = _save_checkpoint
