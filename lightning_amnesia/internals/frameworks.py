"""What lets one callback serve both `lightning.pytorch` and `pytorch_lightning` without disturbing a run."""

import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

import lightning.pytorch
import numpy as np
import torch
from lightning_utilities import is_overridden
from lightning_utilities.core import rank_zero

_log = rank_zero.log
import pytorch_lightning  # noqa: E402

rank_zero.log = _log  # importing a namespace moves Lightning's messages to its logger, past the user's log levels

NAMESPACES = (lightning.pytorch, pytorch_lightning)


if TYPE_CHECKING:  # the two namespaces are copies of each other, so one stands for both in annotations
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both namespaces accept."""


def callback_types(*names: str) -> tuple[type, ...]:
    """Lightning's callbacks of these names, from both namespaces, as far as this version has them."""
    return tuple(
        getattr(space.callbacks, name) for space in NAMESPACES for name in names if hasattr(space.callbacks, name)
    )


def is_lightning_module(thing: object) -> TypeGuard[lightning.pytorch.LightningModule]:
    return isinstance(thing, tuple(space.LightningModule for space in NAMESPACES))


def namespace_of(thing: object) -> ModuleType:
    """The namespace that a LightningModule or Trainer belongs to."""
    classic = isinstance(thing, (pytorch_lightning.LightningModule, pytorch_lightning.Trainer))
    return pytorch_lightning if classic else lightning.pytorch


def overrides(owner: object, hook: str) -> bool:
    """Return whether this is a LightningModule or a LightningDataModule with a `hook` of its own."""
    bases = (base for space in NAMESPACES for base in (space.LightningModule, space.LightningDataModule))
    return any(isinstance(owner, base) and is_overridden(hook, owner, base) for base in bases)


def seed_generators(seed: int) -> None:
    """Seed the global generators that `isolate_rng` puts back."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for generator in torch.cuda.default_generators if torch.cuda.is_initialized() else ():
        generator.manual_seed(seed)


def seed_device(device: torch.device, seed: int) -> None:
    """Call this once a Trainer has started. Before that, a new process has no generator for the accelerator."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def isolate_rng(seed: int | None = None, loader: object = None) -> Iterator[None]:
    """Put the global random generators back afterwards, and a `loader`'s own. With `seed`, start from that seed."""
    samplers = getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    generators = (getattr(owner, "generator", None) for owner in (loader, *samplers))
    states = [(generator, generator.get_state()) for generator in generators if isinstance(generator, torch.Generator)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            if seed is not None:
                seed_generators(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners, tips and warnings for our own Trainers. The user has seen them already."""
    packages = "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"
    levels = {log: log.level for log in (logging.getLogger(f"{name}.utilities.rank_zero") for name in packages)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\.")
        try:
            for log in levels:
                log.setLevel(logging.WARNING)
            yield
        finally:
            for log, level in levels.items():
                log.setLevel(level)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode for a while; every submodule gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
