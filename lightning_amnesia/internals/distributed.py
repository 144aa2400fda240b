"""The private parts of process groups, DDP and `fully_shard`."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from itertools import count
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from lightning_utilities import is_overridden
from torch import distributed, nn

from lightning_amnesia.internals.frameworks import namespace_of

_BARRIERS = count()
_GLOO: "WeakKeyDictionary[distributed.ProcessGroup, distributed.ProcessGroup]" = WeakKeyDictionary()


def all_ranks_arrive(seconds: float) -> bool:
    """A barrier that can time out on any backend, and leaves the process group usable if it does."""
    store, key = distributed.distributed_c10d._get_default_store(), f"amnesia-{next(_BARRIERS)}"
    deadline, arrived = time.monotonic() + seconds, store.add(key, 1)
    while arrived < distributed.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return arrived >= distributed.get_world_size()


def gloo_group() -> "distributed.ProcessGroup | None":
    """One beside the default group, with its timeout. Destroying that destroys this. None if that is gloo itself."""
    world = distributed.distributed_c10d._get_default_group()
    if distributed.get_backend() == "gloo":
        return None
    if world not in _GLOO:
        group = distributed.new_group(backend="gloo", timeout=_timeout_of(world))
        assert not isinstance(group, int)  # which is for ranks outside the group
        _GLOO[world] = group
    return _GLOO[world]


def _timeout_of(group: "distributed.ProcessGroup") -> timedelta | None:
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):  # not every backend shows it
            return group._get_backend(device).options._timeout
    return None


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    old, vars(owner)[name] = vars(owner)[name], value
    try:
        yield
    finally:
        vars(owner)[name] = old


@contextmanager
def alone() -> Iterator[None]:
    """Metrics, SyncBatchNorm and the user's steps ask `is_initialized` before they wait for the other ranks."""
    with _setting(distributed, "is_initialized", lambda: False):
        yield


def reshard(model: nn.Module) -> None:
    """`fully_shard` leaves the root's parameters gathered after a forward pass that has no backward pass."""
    for part in model.modules():
        if hasattr(type(part), "reshard") and hasattr(type(part), "_get_fsdp_state"):
            part.reshard()  # type: ignore[operator]


class _OneDevice:
    """A device mesh, as far as `configure_model` looks at one."""

    ndim = 1

    def __getitem__(self, _: object) -> "_OneDevice":
        return self

    def size(self, *_: object) -> int:
        return 1

    def get_local_rank(self, *_: object) -> int:
        return 0


def _left_whole(module: nn.Module, *_: object, **__: object) -> nn.Module:
    return module


@contextmanager
def unsharded(module: LightningModule) -> Iterator[None]:
    """Its `configure_model` does all but shard, without a strategy that gives it a mesh."""
    base = namespace_of(module).LightningModule
    with ExitStack() as stack:
        if isinstance(module, base) and is_overridden("configure_model", module, base) and distributed.is_available():
            import_module("torch.distributed." + ("fsdp" if torch.__version__ >= "2.6" else "_composable.fsdp"))
            for holder in list(sys.modules.values()):
                if callable(getattr(holder, "__dict__", {}).get("fully_shard")):
                    stack.enter_context(_setting(holder, "fully_shard", _left_whole))
            stack.enter_context(_setting(module, "_device_mesh", _OneDevice()))
        yield
