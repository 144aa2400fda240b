"""The states of the global random generators, as tensors that load with `weights_only=True`."""

import io
import random
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from lightning_amnesia.store.restore_points import Generators

_MOST_SEEDS = 16  # that an epoch's training and validation loaders draw


def capture(device: torch.device) -> Generators:
    _, words, python_gauss = random.getstate()
    _, keys, position, has_gauss, gauss = np.random.get_state()
    states = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor([*words, np.nan if python_gauss is None else python_gauss], dtype=torch.float64),
        "numpy": torch.from_numpy(np.concatenate([keys, np.array([position, has_gauss, gauss], np.float64)])),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    elif device.type == "mps":
        states["mps"] = torch.mps.get_rng_state()
    return states


def restore(states: Generators, device: torch.device) -> None:
    """Those that `states` lacks stay as they are."""
    if "torch" in states:
        torch.set_rng_state(states["torch"].clone())
    if "python" in states:
        *words, gauss = states["python"].tolist()
        random.setstate((3, tuple(map(int, words)), None if np.isnan(gauss) else gauss))
    if "numpy" in states:
        *keys, position, has_gauss, gauss = states["numpy"].tolist()
        np.random.set_state(("MT19937", np.array(keys, np.uint32), int(position), int(has_gauss), gauss))
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
    elif device.type == "mps" and "mps" in states:
        torch.mps.set_rng_state(states["mps"])


def only_seeds_were_drawn(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Return whether torch's generator went from one state to the other by the few seeds that loaders take."""
    generator = torch.Generator()
    generator.set_state(before)
    for _ in range(_MOST_SEEDS):
        if torch.equal(generator.get_state(), after):
            return True
        torch.empty((), dtype=torch.int64).random_(generator=generator)
    return False


def are_same(one: Generators, other: Generators) -> bool:
    return all(one[name].numpy().tobytes() == other[name].numpy().tobytes() for name in one)


def changed(now: Generators, before: Generators) -> Generators:
    """Torch's own, and those that have been drawn from."""
    same = {name for name in before if now[name].numpy().tobytes() == before[name].numpy().tobytes()}
    return {name: state for name, state in now.items() if name not in same or name not in ("python", "numpy")}


def pack(content: Mapping[str, object]) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return zlib.compress(buffer.getvalue(), 1)


def unpack(data: bytes) -> dict:
    """Zeros may follow the packed bytes."""
    return torch.load(io.BytesIO(zlib.decompressobj().decompress(data)), weights_only=True)
