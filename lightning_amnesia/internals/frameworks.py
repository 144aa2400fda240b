"""Serving both `lightning.pytorch` and `pytorch_lightning`, and running code without disturbing the user's run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

import lightning.pytorch
import torch
from lightning_utilities import is_overridden
from lightning_utilities.core import rank_zero

from lightning_amnesia.internals.generators import SavedGenerator, global_generators, set_seed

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
    """Return Lightning's callback classes of these names from both namespaces, as far as this version has them."""
    return tuple(
        getattr(space.callbacks, name) for space in NAMESPACES for name in names if hasattr(space.callbacks, name)
    )


def is_lightning_module(thing: object) -> TypeGuard[lightning.pytorch.LightningModule]:
    return isinstance(thing, tuple(space.LightningModule for space in NAMESPACES))


def namespace_of(thing: object) -> ModuleType:
    """Return the package, `lightning.pytorch` or `pytorch_lightning`, of a LightningModule or Trainer."""
    if isinstance(thing, (pytorch_lightning.LightningModule, pytorch_lightning.Trainer)):
        return pytorch_lightning
    return lightning.pytorch


def overrides(owner: object, hook: str) -> bool:
    """Return whether `owner` is a LightningModule or a LightningDataModule that overrides `hook`."""
    bases = (base for space in NAMESPACES for base in (space.LightningModule, space.LightningDataModule))
    return any(isinstance(owner, base) and is_overridden(hook, owner, base) for base in bases)


def seed_generators(seed: int) -> None:
    """Seed the global generators that `isolate_rng` restores."""
    for generator in global_generators():
        set_seed(generator, seed)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed an accelerator's generator. Call this once a Trainer has started: a new process has none before that."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def isolate_rng(seed: int | None = None, loader: object = None) -> Iterator[None]:
    """Restore the global random generators afterwards, and a `loader`'s own. With `seed`, seed the global ones."""
    saved = [SavedGenerator(generator) for generator in (*global_generators(), *_generators_of(loader))]
    try:
        if seed is not None:
            seed_generators(seed)
        yield
    finally:
        for each in saved:
            each.restore()


def _generators_of(loader: object) -> list[torch.Generator]:
    """Return the generators that a loader and its samplers were given."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)
    generators = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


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
    """Put the model in eval mode, and afterwards give every submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
