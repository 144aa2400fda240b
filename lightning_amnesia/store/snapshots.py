"""A snapshot's file: weights, buffers and the optimiser's denominators, as flat tensors end to end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store import disk, hdf5, packing
from lightning_amnesia.store.format import BLOCK, SMALLEST_PACKED, blocks
from lightning_amnesia.store.manifest import Manifest, Snapshot

_TYPES = {"weights": "<f4", "buffers": "<f4", "denominators": "<i2"}  # the last is bfloat16's bit pattern
_TYPES |= {"weights_codes": "<i2", "weights_scales": "<f4", "denominators_codes": "u1", "denominators_scales": "<f4"}
_Key = TypeVar("_Key")
_PACKERS = {"weights": packing.signed, "denominators": packing.positive}


@dataclass
class State:
    """Flat tensors."""

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    denominators: dict[int, Tensor]  # by slot


def write(path: Path, serial: int, state: State) -> Snapshot:
    pieces = {name: [np.empty(0, dtype)] for name, dtype in _TYPES.items()}
    for name, tensors in vars(state).items():
        for tensor in tensors.values():
            if name in _PACKERS and packing.is_large(tensor):
                codes, scales = _PACKERS[name](tensor)
                pieces[f"{name}_codes"].append(codes.numpy())
                pieces[f"{name}_scales"].append(scales.numpy())
            else:
                flat = tensor.detach().cpu().reshape(-1)
                pieces[name].append(
                    (flat.bfloat16().view(torch.int16) if name == "denominators" else flat.float()).numpy()
                )
    parts, datasets = hdf5.pack(pieces)
    buffers = [(name, tensor.numel()) for name, tensor in state.buffers.items()]
    about = serial, list(state.weights), buffers, list(state.denominators)
    size, checksum = disk.write_file(path, parts)
    return Snapshot(path.name, size, checksum, datasets, *about, packed=True)


def read(folder: Path, manifest: Manifest, snapshot: Snapshot) -> State:
    data = snapshot.read(folder)

    def split(dataset: str, sizes: list[int]) -> tuple[Tensor, ...]:
        if not sizes:
            return ()
        flat = torch.from_numpy(hdf5.unpack(data, snapshot.datasets[dataset], _TYPES[dataset]))
        return (flat.view(torch.bfloat16) if dataset == "denominators" else flat).split(sizes)

    def tensors(name: str, sizes: Mapping[_Key, int]) -> dict[_Key, Tensor]:
        packs = snapshot.packed and name in _PACKERS
        large = {key: blocks(size) for key, size in sizes.items() if packs and size >= SMALLEST_PACKED}
        small = {key: size for key, size in sizes.items() if key not in large}
        found = dict(zip(small, split(name, [*small.values()]), strict=True))
        codes = split(f"{name}_codes", [BLOCK * count for count in large.values()])
        scales = split(f"{name}_scales", [(1 + (name == "denominators")) * count for count in large.values()])
        for key, *packed in zip(large, codes, scales, strict=True):
            found[key] = packing.unpack(packing.Packed(*packed), sizes[key])
        return found

    size = {name: math.prod(shape) for name, shape in manifest.parameters.items()}
    try:
        return State(
            tensors("weights", {name: size[name] for name in snapshot.weights}),
            tensors("buffers", dict(snapshot.buffers)),
            tensors("denominators", {slot: size[manifest.slots[slot][1]] for slot in snapshot.denominators}),
        )
    except (ValueError, KeyError, IndexError, RuntimeError, OverflowError) as error:
        raise disk.damaged(folder / snapshot.name, "it does not hold its declared tensors") from error
