"""A snapshot's file: the weights and buffers in float32, and Adam's denominators in bfloat16."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.manifest import Manifest, Snapshot


@dataclass
class State:
    """Flat tensors."""

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    denominators: dict[int, Tensor]  # by slot


def write(path: Path, serial: int, state: State) -> Snapshot:
    def floats(tensors: Mapping[str, Tensor]) -> list[np.ndarray]:
        return [np.empty(0, "<f4"), *(tensor.detach().float().cpu().reshape(-1).numpy() for tensor in tensors.values())]

    halves = (tensor.bfloat16().cpu().reshape(-1).view(torch.int16).numpy() for tensor in state.denominators.values())
    parts, datasets = hdf5.pack(
        {
            "weights": floats(state.weights),
            "buffers": floats(state.buffers),
            "denominators": [np.empty(0, "<i2"), *halves],
        }
    )
    size, checksum = disk.write_file(path, parts)
    buffers = [(name, tensor.numel()) for name, tensor in state.buffers.items()]
    return Snapshot(path.name, size, checksum, datasets, serial, list(state.weights), buffers, list(state.denominators))


def read(folder: Path, manifest: Manifest, snapshot: Snapshot) -> State:
    data = snapshot.read(folder)

    def split(dataset: str, dtype: str, sizes: Mapping[Any, int]) -> dict[Any, Tensor]:
        flat = torch.from_numpy(hdf5.unpack(data, snapshot.datasets[dataset], dtype))
        flat = flat.view(torch.bfloat16) if dtype == "<i2" else flat
        return dict(zip(sizes, flat.split(list(sizes.values())), strict=True)) if sizes else {}

    size: dict[Hashable, int] = {name: math.prod(shape) for name, shape in manifest.parameters.items()}
    try:
        return State(
            split("weights", "<f4", {name: size[name] for name in snapshot.weights}),
            split("buffers", "<f4", dict(snapshot.buffers)),
            split("denominators", "<i2", {slot: size[manifest.slots[slot][1]] for slot in snapshot.denominators}),
        )
    except (ValueError, KeyError, IndexError, RuntimeError, OverflowError) as error:
        raise disk.damaged(folder / snapshot.name, "it does not hold its declared tensors") from error
