"""Learning which samples each batch holds. Lightning's hooks do not say, so we hook each DataLoader iterator.

Each assumption is checked as it is used: if a later release changes one, training stops with a SetupError instead of
recording wrong samples.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.patch import MethodPatch, private
from lightning_amnesia.internals.trainers import remember_data


def changed(what: str) -> SetupError:
    return SetupError(
        f"Cannot tell which samples each batch holds: {what}. Lightning {lightning.__version__} or torch "
        f"{torch.__version__} may work in a way that this release does not know. Upgrade lightning-amnesia, or pass "
        "ids_from_batch=... to AmnesiacCallback, which needs no private hook."
    )


def why_opaque(loader: Any) -> str | None:
    """Why a loader cannot be hooked, if it cannot."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return f"{type(loader.dataset).__name__} is an IterableDataset"
    kind = type(loader)
    if any(getattr(kind, name, None) is not getattr(DataLoader, name, None) for name in ("__iter__", "_get_iterator")):
        return f"{kind.__name__} has its own __iter__"
    return None


class _Draws:
    """Stands in for the sampler of one iterator, and numbers what it hands out."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.count = sampler, 0
        self.waiting: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.count, self.waiting = 0, {}
        return map(self._note, iter(self.sampler))  # not a generator: a deferred iter() would change the shuffle

    def _note(self, index: Any) -> Any:
        self.waiting[self.count] = index.copy() if isinstance(index, list) else index  # samplers may reuse a list
        self.count += 1
        return index


@dataclass
class Fetch:
    """What one loader was asked for, to make one batch."""

    leaf: int
    index: Any
    noted: Any = None


class LoaderHook:
    """Watches a Trainer's loaders and checkpoints. The callbacks of one Trainer share it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.listeners: list[Any] = []
        self.note: Callable[[int, Any, Any], Any] | None = None  # sees (number, draw, batch) before any hook does
        self._patches = [
            MethodPatch(trainer.strategy, "save_checkpoint", self._save_checkpoint),
            MethodPatch(trainer.strategy, "remove_checkpoint", self._remove_checkpoint),
        ]
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()  # reloading must not keep old ones alive
        self._following = False
        self._fetches: dict[tuple[int, int], Fetch] = {}
        self._combined: Any = None
        self._expected = 0
        self._current: list[Fetch] = []
        self._current_at = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bystander, ()

    @classmethod
    def join(cls, trainer: Any, listener: Any, follow_loaders: bool) -> "LoaderHook":
        loader_hook = vars(trainer).get("_amnesia_hook")
        if not isinstance(loader_hook, cls):
            loader_hook = vars(trainer)["_amnesia_hook"] = cls(trainer)
        loader_hook.listeners.append(listener)
        remember_data(trainer)
        if follow_loaders and not loader_hook._following:
            loader_hook._patches.append(
                MethodPatch(trainer.strategy, "process_dataloader", loader_hook._process_dataloader)
            )
            loader_hook._following = True
        return loader_hook

    def leave(self, listener: Any) -> None:
        self.listeners.remove(listener)
        if not self.listeners:
            for patch in self._patches:
                patch.undo()
            for loader in self._loaders:
                vars(loader).pop("_get_iterator", None)
            self._combined, self._fetches = None, {}
            del vars(self.trainer)["_amnesia_hook"]

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for listener in self.listeners:  # first, so that no checkpoint is ever ahead of its store
            listener.before_checkpoint(args[1] if len(args) > 1 else kwargs["filepath"])
        return original(*args, **kwargs)

    def _remove_checkpoint(self, original: Callable[[Any], None], filepath: Any) -> None:
        original(filepath)
        for listener in self.listeners:
            listener.checkpoint_removed(filepath)

    def _process_dataloader(self, original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader)
        if why_opaque(loader) is None and loader not in self._loaders:
            self._loaders.add(loader)
            private(DataLoader, "_get_iterator")
            loader._get_iterator = partial(_hooked_iterator, self, loader)
            persistent = private(loader, "_iterator")
            if persistent is not None:  # its workers are running already; it draws anew at each iter()
                sampler = private(persistent, "_index_sampler")
                persistent._index_sampler = sampler if isinstance(sampler, _Draws) else _Draws(sampler)
                self.attach(persistent)
        return loader

    def attach(self, iterator: Any) -> None:
        private(iterator, "_next_data")
        # By weak reference: a cycle would keep the iterator, and so its workers, alive.
        iterator._next_data = partial(self._next_data, weakref.ref(iterator))

    def _next_data(self, reference: Callable[[], Any]) -> Any:
        iterator = reference()
        draws = iterator._index_sampler
        if private(iterator, "_num_workers") == 0:
            data = type(iterator)._next_data(iterator)
            tasks = set(draws.waiting)
        else:
            before = set(private(iterator, "_task_info"))
            data = type(iterator)._next_data(iterator)
            tasks = before - set(iterator._task_info) if draws.count == private(iterator, "_send_idx") else set()
        if len(tasks) != 1 or not tasks <= draws.waiting.keys():
            raise changed("a batch does not match one draw of the sampler")
        index = draws.waiting.pop(tasks.pop())
        combined = self._live() if self.listeners else None
        for leaf, candidate in enumerate(private(combined, "iterators") if combined is not None else ()):
            if candidate is iterator:
                at = private(combined, "_idx")
                self._fetches[at, leaf] = Fetch(leaf, index, self.note and self.note(at, index, data))
        return data

    def _live(self) -> Any:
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
            found = [self._fetches.pop((at, leaf), None) for leaf in range(len(iterators))]
            self._current = [fetch for fetch in found if fetch]
            if at != self._expected or not self._current or not all("_next_data" in vars(it) for it in iterators):
                raise changed("a batch came from an iterator that we did not follow")
            self._current_at, self._expected = at, at + 1
        return self._current


def _hooked_iterator(loader_hook: Any, loader: Any) -> Any:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name]
    draws = vars(loader)[name] = _Draws(sampler)
    try:
        iterator = DataLoader._get_iterator(loader)
    finally:
        vars(loader)[name] = sampler
    if private(iterator, "_index_sampler") is not draws:
        raise changed("the DataLoader's iterator does not draw from its sampler")
    loader_hook.attach(iterator)
    return iterator


class _Bystander:
    """What a LoaderHook becomes in a pickled or deep-copied loader or Trainer: it lets everything through."""

    def attach(self, iterator: Any) -> None:
        iterator._index_sampler = iterator._index_sampler.sampler

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    _process_dataloader = _remove_checkpoint = _save_checkpoint
