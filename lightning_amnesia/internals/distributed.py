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
from torch import distributed, nn

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.internals.patch import private

_BARRIERS = count()
_GLOO: "WeakKeyDictionary[distributed.ProcessGroup, distributed.ProcessGroup]" = WeakKeyDictionary()


def all_ranks_arrive(seconds: float) -> bool:
    """Wait for the other ranks, and return whether all have called this in time.

    Unlike torch's barrier, it can time out on any backend, and leaves the process group usable if it does.
    """
    store = private(distributed.distributed_c10d, "_get_default_store")()
    key = f"amnesia-{next(_BARRIERS)}"
    deadline = time.monotonic() + seconds
    arrived = store.add(key, 1)
    while arrived < distributed.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return arrived >= distributed.get_world_size()


def gloo_group() -> "distributed.ProcessGroup | None":
    """Return a gloo group of all ranks, or None if the default group uses gloo itself.

    It has the default group's timeout, and is destroyed with that group.
    """
    world = distributed.group.WORLD
    if world is None or distributed.get_backend() == "gloo":
        return None
    if world not in _GLOO:
        group = distributed.new_group(backend="gloo", timeout=_timeout_of(world))
        assert not isinstance(group, int)  # torch returns an int to ranks outside the group
        _GLOO[world] = group
    return _GLOO[world]


def _timeout_of(group: "distributed.ProcessGroup") -> timedelta | None:
    for device in private(group, "_device_types"):
        with suppress(AttributeError, RuntimeError, SetupError):  # not every backend shows it
            return private(private(group, "_get_backend")(device).options, "_timeout")
    return None


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    old = vars(owner)[name]
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner)[name] = old


@contextmanager
def alone() -> Iterator[None]:
    """Hide the process group, so that this rank can run the model by itself.

    Metrics, SyncBatchNorm and the user's steps ask `is_initialized` before they wait for the other ranks.
    """
    with _setting(distributed, "is_initialized", lambda: False):
        yield


def reshard(model: nn.Module) -> None:
    """Shard the parameters again. `fully_shard` leaves the root's gathered after a forward pass with no backward."""
    for part in model.modules():
        if hasattr(type(part), "reshard") and hasattr(type(part), "_get_fsdp_state"):
            part.reshard()  # type: ignore[operator]


class _OneDevice:
    """Stands in for a device mesh of one device, as far as `configure_model` usually reads one."""

    ndim = 1

    def __getitem__(self, _: object) -> "_OneDevice":
        return self

    def size(self, *_: object) -> int:
        return 1

    def get_local_rank(self, *_: object) -> int:
        return 0


def _leave_unsharded(module: nn.Module, *_: object, **__: object) -> nn.Module:
    return module


@contextmanager
def unsharded(module: LightningModule) -> Iterator[None]:
    """Turn `fully_shard` off, so that the module's `configure_model` can run without a parallel strategy."""
    with ExitStack() as stack:
        if overrides(module, "configure_model") and distributed.is_available():
            import_module("torch.distributed." + ("fsdp" if torch.__version__ >= "2.6" else "_composable.fsdp"))
            for holder in list(sys.modules.values()):  # the user's files may have imported it by name
                if callable(getattr(holder, "__dict__", {}).get("fully_shard")):
                    stack.enter_context(_setting(holder, "fully_shard", _leave_unsharded))
            stack.enter_context(_setting(module, "_device_mesh", _OneDevice()))
        yield
