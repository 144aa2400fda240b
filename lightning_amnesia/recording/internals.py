"""Every private attribute of Lightning and torch that the package touches.

Hooks do not say which samples a batch holds, so we tap each DataLoader iterator. Each assumption is checked as it
is used: if a later release changes one, training stops with a SetupError instead of recording wrong samples.
"""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import count
from typing import Any

import lightning
import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from lightning_amnesia.errors import SetupError

_ABSENT = object()
_MEETINGS = count()


def changed(what: str) -> SetupError:
    return SetupError(
        f"Cannot tell which samples each batch holds: {what}. Lightning {lightning.__version__} or torch "
        f"{torch.__version__} may work in a way that this release does not know. Upgrade lightning-amnesia, or pass "
        "ids_from_batch=... to AmnesiacCallback, which needs no private hook."
    )


def _private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise changed(f"{type(owner).__name__} has no {name}")
    return getattr(owner, name)


class MethodPatch:
    """An instance attribute that hides a method until `undo`. Later shadows must be undone first."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self.owner, self.name, self.hidden = owner, name, vars(owner).get(name, _ABSENT)
        vars(owner)[name] = partial(replacement, _private(owner, name))

    def undo(self) -> None:
        if self.hidden is _ABSENT:
            vars(self.owner).pop(self.name, None)
        else:
            vars(self.owner)[self.name] = self.hidden


def why_opaque(loader: Any) -> str | None:
    """Why a loader cannot be tapped, if it cannot."""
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
        self._patches = [MethodPatch(trainer.strategy, "save_checkpoint", self._save_checkpoint)]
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
        vars(trainer)["_amnesia_data"] = given_training_data(trainer)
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

    def _process_dataloader(self, original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader)
        if why_opaque(loader) is None and loader not in self._loaders:
            self._loaders.add(loader)
            _private(DataLoader, "_get_iterator")
            loader._get_iterator = partial(_hooked_iterator, self, loader)
            persistent = _private(loader, "_iterator")
            if persistent is not None:  # its workers are running already; it draws anew at each iter()
                sampler = _private(persistent, "_index_sampler")
                persistent._index_sampler = sampler if isinstance(sampler, _Draws) else _Draws(sampler)
                self.attach(persistent)
        return loader

    def attach(self, iterator: Any) -> None:
        _private(iterator, "_next_data")
        # By weak reference: a cycle would keep the iterator, and so its workers, alive.
        iterator._next_data = partial(self._next_data, weakref.ref(iterator))

    def _next_data(self, reference: Callable[[], Any]) -> Any:
        iterator = reference()
        draws = iterator._index_sampler
        if _private(iterator, "_num_workers") == 0:
            data = type(iterator)._next_data(iterator)
            tasks = set(draws.waiting)
        else:
            before = set(_private(iterator, "_task_info"))
            data = type(iterator)._next_data(iterator)
            tasks = before - set(iterator._task_info) if draws.count == _private(iterator, "_send_idx") else set()
        if len(tasks) != 1 or not tasks <= draws.waiting.keys():
            raise changed("a batch does not match one draw of the sampler")
        index = draws.waiting.pop(tasks.pop())
        combined = self._live() if self.listeners else None
        for leaf, candidate in enumerate(_private(combined, "iterators") if combined is not None else ()):
            if candidate is iterator:
                at = _private(combined, "_idx")
                self._fetches[at, leaf] = Fetch(leaf, index, self.note and self.note(at, index, data))
        return data

    def _live(self) -> Any:
        """The iterator over the training loaders. When it is a new one, counting starts again."""
        loader = _private(self.trainer.fit_loop, "_combined_loader")
        combined = None if loader is None else _private(loader, "_iterator")
        if combined is not self._combined:
            self._combined, self._fetches, self._expected, self._current_at = combined, {}, 0, -1
        return combined

    def fetches(self) -> list[Fetch]:
        """What made the current batch. Must be called for every batch, so that a hidden buffer shows as a gap."""
        combined = self._live()
        ahead = _private(_private(self.trainer.fit_loop, "_data_fetcher"), "batches")
        at = _private(combined, "_idx") - 1 - len(ahead)
        if at != self._current_at:
            iterators = _private(combined, "iterators")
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
    if _private(iterator, "_index_sampler") is not draws:
        raise changed("the DataLoader's iterator does not draw from its sampler")
    loader_hook.attach(iterator)
    return iterator


class _Bystander:
    """What a LoaderHook becomes in a pickled or deep-copied loader or Trainer: it lets everything through."""

    def attach(self, iterator: Any) -> None:
        iterator._index_sampler = iterator._index_sampler.sampler

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    _process_dataloader = _save_checkpoint


def training_loaders(trainer: Any) -> list[Any]:
    """The loaders of the current epoch, flattened."""
    combined = _private(trainer.fit_loop, "_combined_loader")
    return [] if combined is None else combined.flattened


def attached_trainer(model: Any) -> Any:
    return getattr(model, "_trainer", None)


def given_training_data(trainer: Any) -> Any:
    """The loader or DataModule that a Trainer's last `fit` was given, or the module if it brings its own."""
    source = getattr(trainer.fit_loop, "_data_source", None)
    if source is not None and source.is_defined():
        return source.instance
    return vars(trainer).get("_amnesia_data")  # validate() and test() reset the source


def given_validation_loaders(trainer: Any) -> Any:
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return None if source.is_module() else source.instance


def all_ranks_arrive(seconds: float) -> bool:
    """A barrier that can time out on any backend, and leaves the process group usable if it does."""
    store, key = distributed.distributed_c10d._get_default_store(), f"amnesia-{next(_MEETINGS)}"
    deadline, arrived = time.monotonic() + seconds, store.add(key, 1)
    while arrived < distributed.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return arrived >= distributed.get_world_size()


def training_source(trainer: Any) -> Any:
    """The object whose `dataloader()` gives a fit its training loaders."""
    return _private(trainer.fit_loop, "_data_source")


def uncompiled(model: Any) -> Any:
    return model._orig_mod if type(model).__name__ == "OptimizedModule" else model


def continue_curves_from(trainer: Any, step: int) -> None:
    """Make a new Trainer log its first step under this number."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def hyperparameter_entries(owner: Any) -> dict[str, Any]:
    """What Lightning puts in a checkpoint so that `load_from_checkpoint` can rebuild a module."""
    if not owner.hparams:
        return {}
    name = {owner.CHECKPOINT_HYPER_PARAMS_NAME: owner._hparams_name} if hasattr(owner, "_hparams_name") else {}
    return name | {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}


def prepare_batch(trainer: Any, batch: Any) -> Any:
    """What the training loop does to a batch before `training_step` sees it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def takes_batch_idx(module: Any) -> bool:
    return len(signature(module.training_step).parameters) > 1


def wrapped_sampler(wrapper: Any) -> Any:
    """The user's sampler inside Lightning's DistributedSamplerWrapper."""
    return wrapper.dataset._sampler


def fields_of(batch: Any) -> list[Any]:
    """The leaves of a nested batch."""
    return tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)


def has_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and getattr(type(optimizer).step, "hooked", False)


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def plain_name(name: str) -> str:
    """A parameter's name without the marks of torch.compile and activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def step_was_skipped(optimizer: Any) -> bool:
    """A fused optimiser is called even when the gradient scaler found an overflow."""
    found = getattr(optimizer, "found_inf", None)
    return found is not None and bool(found)
