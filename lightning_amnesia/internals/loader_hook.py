"""Hooks each training DataLoader's iterator to learn which samples a batch holds, which Lightning does not say.

Each assumption is checked as it is used: if a later release changes one, training stops with a SetupError instead of
recording wrong samples.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import lightning
import torch
from lightning.pytorch import Trainer
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals import generators
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.loaders import (
    BatchReader,
    RequestLoader,
    draws_attribute,
    listen_to,
    reader_of,
    reading_iterator,
    replacing,
    why_opaque,
)
from lightning_amnesia.internals.patch import MethodPatch, private, set_private
from lightning_amnesia.internals.trainers import remember_data
from lightning_amnesia.store.restore_points import Generators

if TYPE_CHECKING:
    from torch.utils.data.dataloader import _BaseDataLoaderIter


def _unknown_internals(what: str) -> SetupError:
    return SetupError(
        f"Cannot tell which samples each batch holds: {what}. Lightning {lightning.__version__} or torch "
        f"{torch.__version__} may work in a way that this release does not know. Upgrade lightning-amnesia, or pass "
        "`ids_from_batch`, which needs no private hook."
    )


class _Sampler(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[ArrayLike]: ...


class CheckpointListener(Protocol):
    def before_checkpoint(self, path: str | Path, /) -> None: ...
    def checkpoint_removed(self, path: str | Path, /) -> None: ...


class _WatchedSampler:
    """Wraps the sampler of one iterator, to call `on_shuffle` after each draw that may have used a global generator."""

    def __init__(self, sampler: _Sampler, on_shuffle: Callable[[], None]) -> None:
        self.sampler = sampler
        self.on_shuffle = on_shuffle

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[ArrayLike]:
        return self._watch(iter(self.sampler))  # a deferred iter() would change the shuffle

    def _watch(self, draws: Iterator[ArrayLike]) -> Iterator[ArrayLike]:
        """Yield the draws. Most samplers use random numbers once a pass, but Opacus's does for every batch."""
        before = None
        for index in draws:
            if before is None or not torch.equal(before, torch.default_generator.get_state()):
                self.on_shuffle()
            yield index
            before = torch.default_generator.get_state()


ReaderMaker = Callable[[DataLoader], BatchReader]
Fetch = tuple[int, object]  # a loader's number, and its reader's notes on one batch


class LoaderHook:
    """Watches a Trainer's loaders and checkpoints. The callbacks of one Trainer share it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.listeners: list[CheckpointListener] = []
        self._patches = [
            MethodPatch(trainer.strategy, "save_checkpoint", self._save_checkpoint),
            MethodPatch(trainer.strategy, "remove_checkpoint", self._remove_checkpoint),
            MethodPatch(trainer.strategy, "process_dataloader", self._process_dataloader),
        ]
        # By loader, the random state that its latest pass loads with. The recording removes those that it has saved.
        self.passes: weakref.WeakKeyDictionary[DataLoader, Generators] = weakref.WeakKeyDictionary()
        self._loaders: weakref.WeakSet[DataLoader] = weakref.WeakSet()  # reloading must not keep old ones alive
        self.make_reader: ReaderMaker | None = None
        self._readers: weakref.WeakKeyDictionary[DataLoader, BatchReader] = weakref.WeakKeyDictionary()
        self._combined_iterator: object = None  # Lightning's, over all training loaders
        self._pending: dict[tuple[int, int], Fetch] = {}  # by the batch's number in that iterator, and the loader's
        self._current: list[Fetch] = []
        self._current_batch = -1

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _InactiveHook, ()

    @classmethod
    def join(cls, trainer: Trainer, listener: CheckpointListener, make_reader: ReaderMaker | None) -> LoaderHook:
        """Return the Trainer's hook, installing it if there is none, and add a listener.

        Without `make_reader`, the user's loaders make their batches themselves.
        """
        loader_hook = vars(trainer).get("_amnesia_hook")
        if not isinstance(loader_hook, cls):
            loader_hook = vars(trainer)["_amnesia_hook"] = cls(trainer)
        loader_hook.listeners.append(listener)
        remember_data(trainer)
        loader_hook.make_reader = loader_hook.make_reader or make_reader
        return loader_hook

    def leave(self, listener: CheckpointListener) -> None:
        """Remove a listener. After the last one, undo all patches."""
        self.listeners.remove(listener)
        if not self.listeners:
            for patch in self._patches:
                patch.undo()
            for loader in self._loaders:
                vars(loader).pop("_get_iterator", None)
                if persistent := getattr(loader, "_iterator", None):
                    listen_to(persistent, None)
            self._combined_iterator = None
            self._pending = {}
            del vars(self.trainer)["_amnesia_hook"]

    def _save_checkpoint(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        path = cast(str | Path, args[1] if len(args) > 1 else kwargs["filepath"])
        for listener in self.listeners:  # first, so that no checkpoint is ever ahead of its store
            listener.before_checkpoint(path)
        original(*args, **kwargs)

    def _remove_checkpoint(self, original: Callable[[str | Path], None], filepath: str | Path) -> None:
        original(filepath)
        for listener in self.listeners:
            listener.checkpoint_removed(filepath)

    def _process_dataloader(self, original: Callable[[object], object], loader: object) -> object:
        loader = original(loader)
        if not isinstance(loader, DataLoader) or why_opaque(loader):
            return loader
        if self.trainer.training and loader not in self._loaders:
            self._loaders.add(loader)
            vars(loader)["_get_iterator"] = partial(_hooked_iterator, self, loader)
            if self.make_reader and (running := private(loader, "_iterator")) is not None:
                self._hook_persistent_workers(loader, running)
        return loader

    def _hook_persistent_workers(self, loader: DataLoader, running: _BaseDataLoaderIter) -> None:
        """Restart running workers with a reader. Those of an earlier recorded fit go on, with their random states."""
        if reader := reader_of(running):
            self._readers[loader] = reader
            listen_to(running, self.arrived)
        else:
            with isolate_rng(None, loader):
                set_private(loader, "_iterator", _hooked_iterator(self, loader))

    def reader_of(self, loader: DataLoader) -> BatchReader | None:
        """Return the reader that makes this loader's batches, if it is to have one."""
        if isinstance(loader, RequestLoader):
            return vars(loader)["reader"]
        if self.make_reader and loader not in self._readers:
            self._readers[loader] = self.make_reader(loader)
        return self._readers.get(loader)

    def watched_sampler(self, loader: DataLoader, sampler: _Sampler) -> _Sampler:
        """Return the sampler for a new iterator, and see that `passes` gets the random state that the pass loads with.

        Workers take their seeds from the loader's generator. Without workers, samples load with the global ones.
        """
        if loader.num_workers:
            self.passes[loader] = {"workers": (loader.generator or torch.default_generator).get_state()}
            return sampler

        def save_random_state() -> None:
            if self.trainer.training:
                self.passes[loader] = generators.capture(self.trainer.strategy.root_device)

        return _WatchedSampler(sampler, save_random_state)

    def arrived(self, iterator: object, notes: object) -> None:
        """Keep a batch's notes for `fetches`, if `iterator` is one that the fit trains on."""
        combined = self._live_iterator() if self.listeners else None
        if combined is None:
            return
        for number, candidate in enumerate(private(combined, "iterators")):
            if candidate is iterator:
                self._pending[private(combined, "_idx"), number] = number, notes

    def _live_iterator(self) -> object:
        """Return Lightning's iterator over the training loaders. For a new one, start counting batches again."""
        loader = private(self.trainer.fit_loop, "_combined_loader")
        combined = None if loader is None else private(loader, "_iterator")
        if combined is not self._combined_iterator:
            self._combined_iterator = combined
            self._pending = {}
            self._current_batch = -1
        return combined

    def fetches(self) -> list[Fetch]:
        """Return each loader's notes on the current batch. Call it for every batch: a gap means a hidden buffer."""
        combined = self._live_iterator()
        prefetched = private(private(self.trainer.fit_loop, "_data_fetcher"), "batches")
        batch = private(combined, "_idx") - 1 - len(prefetched)
        if batch != self._current_batch:
            iterators = private(combined, "iterators")
            found = [self._pending.pop((batch, number), None) for number in range(len(iterators))]
            self._current = [fetch for fetch in found if fetch]
            if batch != self._current_batch + 1 or not self._current or not all(map(reader_of, iterators)):
                raise _unknown_internals("a batch came from an iterator that we did not follow")
            self._current_batch = batch
        return self._current


def _hooked_iterator(loader_hook: LoaderHook | _InactiveHook, loader: DataLoader) -> _BaseDataLoaderIter:
    """Replaces `DataLoader._get_iterator`."""
    name = draws_attribute(loader)
    reader = None
    with suppress(SetupError):  # Lightning cannot clean up from here, and the first batch will ask again
        reader = loader_hook.reader_of(loader)
    with replacing(loader, **{name: loader_hook.watched_sampler(loader, vars(loader)[name])}):
        if reader is None:
            return private(type(loader), "_get_iterator")(loader)
        iterator = reading_iterator(loader, reader)
    listen_to(iterator, loader_hook.arrived)
    return iterator


class _InactiveHook:
    """Replaces a LoaderHook in a pickled or deep-copied loader or Trainer, and records nothing."""

    def watched_sampler(self, loader: DataLoader, sampler: _Sampler) -> _Sampler:
        return sampler

    def reader_of(self, loader: DataLoader) -> None:
        return None

    def arrived(self, iterator: object, notes: object) -> None:
        pass

    def _save_checkpoint(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return original(*args, **kwargs)

    _process_dataloader = _remove_checkpoint = _save_checkpoint
