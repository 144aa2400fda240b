"""A restore point's file: named tensors of any type, end to end."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store import disk, hdf5, packing
from lightning_amnesia.store.manifest import File

_ALIGNMENT = 16  # bytes; a complex128's
StateValue = Tensor | int | float | None  # of an optimiser's state


@dataclass
class State:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # parameters and buffers
    optimizers: list[dict[str, dict[str, StateValue]]] = field(default_factory=list)  # by parameter name


def write(path: Path, state: State, packs_weights: Collection[str] = ()) -> File:
    """Large moments are always stored in fewer bits, and large weights if they are among `packs_weights`."""
    pieces, position = [np.empty(0, "u1")], 0

    def add(value: StateValue) -> object:
        nonlocal position
        if not isinstance(value, Tensor):
            return value
        data = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        entry = {"type": str(value.dtype).removeprefix("torch."), "shape": list(value.shape), "start": position}
        pieces.extend([data, np.zeros(-len(data) % _ALIGNMENT, "u1")])
        position += len(data) + len(pieces[-1])
        return entry

    def add_small(value: StateValue, moment: bool) -> object:
        if not isinstance(value, Tensor) or value.dtype != torch.float32 or not packing.is_large(value):
            return add(value)
        value = value.to_dense()
        if moment and value.min() < 0:
            return add(value.bfloat16())
        codes, scales = packing.positive(value) if moment else packing.signed(value)
        return {"shape": list(value.shape), "codes": add(codes), "scales": add(scales)}

    tensors = {name: add_small(t, False) if name in packs_weights else add(t) for name, t in state.tensors.items()}
    optimizers = [
        {name: {key: add_small(value, True) for key, value in entries.items()} for name, entries in each.items()}
        for each in state.optimizers
    ]
    contents = json.dumps({"tensors": tensors, "optimizers": optimizers}).encode()
    parts, datasets = hdf5.pack({"values": pieces, "contents": [np.frombuffer(contents, "u1")]})
    return File(path.name, *disk.write_file(path, parts), datasets)


def read(folder: Path, file: File) -> State:
    data = file.read(folder)

    def take(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        if "codes" in entry:
            packed = packing.Packed(take(entry["codes"]), take(entry["scales"]))
            return packing.unpack(packed, math.prod(entry["shape"])).view(entry["shape"])
        kind, shape = getattr(torch, entry["type"]), torch.Size(entry["shape"])
        return values[entry["start"] :][: shape.numel() * kind.itemsize].view(kind).view(shape)

    def take_all(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: take(entry) for key, entry in entries.items()}

    try:
        values = torch.from_numpy(hdf5.unpack(data, file.datasets["values"], "u1"))
        contents = json.loads(hdf5.unpack(data, file.datasets["contents"], "u1").tobytes())
        optimizers = [{name: take_all(entries) for name, entries in each.items()} for each in contents["optimizers"]]
        return State(take_all(contents["tensors"]), optimizers)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise disk.damaged(folder / file.name, "it does not hold its declared tensors") from error
