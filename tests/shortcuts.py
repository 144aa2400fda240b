"""Spares the tests repeated searches and waits that change no result. They outlast a small model's fit."""

import inspect
import os
from functools import cache

import torch
from lightning.fabric.utilities import registry
from lightning_fabric.utilities import registry as classic_registry


def remember_entry_points():
    """Every new Trainer reads the metadata of every installed package, to find callbacks."""
    for module in (registry, classic_registry):
        if hasattr(module, "entry_points"):
            module.entry_points = cache(module.entry_points)


def remember_frames_without_a_file():
    """`load_from_checkpoint` inspects the stack, and searches all modules for each frame such as '<string>'."""
    for frame in inspect.stack(0):
        if frame.filename.startswith("<"):
            inspect.modulesbyfile.setdefault(frame.filename, "")


def remember_the_gpus():
    """A CUDA build looks for its driver at every optimiser step, where there is none."""
    torch.cuda._device_count_nvml = cache(torch.cuda._device_count_nvml)


def skip_waiting_for_the_disk():
    """No test can cut the power, so none needs `fsync` to wait. A wrong descriptor still raises."""
    os.fsync = os.fstat
