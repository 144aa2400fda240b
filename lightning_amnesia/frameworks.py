"""What lets one callback serve both `lightning.pytorch` and `pytorch_lightning` without disturbing a run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import lightning.pytorch
import numpy as np
import torch
from lightning_utilities.core import rank_zero

_log = rank_zero.log
import pytorch_lightning  # noqa: E402

rank_zero.log = _log  # importing a namespace moves Lightning's messages to its logger, past the user's log levels

NAMESPACES = (lightning.pytorch, pytorch_lightning)


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback that the Trainers of both namespaces accept."""


def namespace_of(thing: Any) -> ModuleType:
    """The namespace that a LightningModule or Trainer belongs to."""
    classic = isinstance(thing, (pytorch_lightning.LightningModule, pytorch_lightning.Trainer))
    return pytorch_lightning if classic else lightning.pytorch


@contextmanager
def isolate_rng(seed: int | None = None) -> Iterator[None]:
    """Put the global random generators back afterwards; with `seed`, start from that seed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                for device in devices:
                    torch.cuda.default_generators[device].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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
