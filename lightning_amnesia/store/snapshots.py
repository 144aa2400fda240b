"""Writes and reads a snapshot's file: the weights, buffers and optimiser's denominators after some step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store import codecs, disk, hdf5
from lightning_amnesia.store.format import BLOCK, SMALLEST_PACKED, blocks
from lightning_amnesia.store.manifest import Manifest, Snapshot

_Key = TypeVar("_Key")
_DATASETS = {
    "weights": "<f4",
    "buffers": "<f4",
    "denominators": "<i2",  # the bit pattern of bfloat16
    "weights_codes": "<i2",
    "weights_scales": "<f4",
    "denominators_codes": "u1",
    "denominators_scales": "<f4",
}
_PACKERS = {"weights": codecs.pack_signed, "denominators": codecs.pack_positive}


@dataclass
class State:
    """The tensors of a snapshot. `read` returns them flattened."""

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    denominators: dict[int, Tensor]  # by slot: what an optimiser such as Adam divides the gradient by


def write(path: Path, serial: int, state: State) -> Snapshot:
    pieces = {name: [np.empty(0, dtype)] for name, dtype in _DATASETS.items()}
    for name, tensors in vars(state).items():
        for tensor in tensors.values():
            flat = tensor.detach().cpu().reshape(-1)
            if name in _PACKERS and len(flat) >= SMALLEST_PACKED:
                codes, scales = _PACKERS[name](flat)
                pieces[f"{name}_codes"].append(codes.numpy())
                pieces[f"{name}_scales"].append(scales.numpy())
            elif name == "denominators":
                pieces[name].append(flat.bfloat16().view(torch.int16).numpy())
            else:
                pieces[name].append(flat.float().numpy())
    return Snapshot(
        **vars(hdf5.write(path, pieces)),
        serial=serial,
        weights=list(state.weights),
        buffers=[(name, tensor.numel()) for name, tensor in state.buffers.items()],
        denominators=list(state.denominators),
    )


def read(folder: Path, manifest: Manifest, snapshot: Snapshot) -> State:
    data = snapshot.read(folder)

    def split(dataset: str, sizes: list[int]) -> tuple[Tensor, ...]:
        if not sizes:
            return ()
        flat = torch.from_numpy(hdf5.unpack(data, snapshot.datasets[dataset], _DATASETS[dataset]))
        if dataset == "denominators":
            flat = flat.view(torch.bfloat16)
        return flat.split(sizes)

    def tensors(name: str, sizes: Mapping[_Key, int]) -> dict[_Key, Tensor]:
        is_packed = snapshot.packed and name in _PACKERS
        large = [key for key, size in sizes.items() if is_packed and size >= SMALLEST_PACKED]
        small = [key for key in sizes if key not in large]
        found = dict(zip(small, split(name, [sizes[key] for key in small]), strict=True))
        scales_per_block = 2 if name == "denominators" else 1
        all_codes = split(f"{name}_codes", [BLOCK * blocks(sizes[key]) for key in large])
        all_scales = split(f"{name}_scales", [scales_per_block * blocks(sizes[key]) for key in large])
        for key, codes, scales in zip(large, all_codes, all_scales, strict=True):
            found[key] = codecs.unpack(codecs.Packed(codes, scales), sizes[key])
        return found

    numel = {name: math.prod(shape) for name, shape in manifest.parameters.items()}
    try:
        return State(
            tensors("weights", {name: numel[name] for name in snapshot.weights}),
            tensors("buffers", dict(snapshot.buffers)),
            tensors("denominators", {slot: numel[manifest.parameter_of(slot)] for slot in snapshot.denominators}),
        )
    except (ValueError, KeyError, IndexError, RuntimeError, OverflowError) as error:
        raise disk.damaged(folder / snapshot.name, "it does not hold its declared tensors") from error
