"""Saving, seeding and restoring random generators.

`SavedGenerator` keeps any one generator's state in memory. `capture` gives the global generators' states as tensors,
for files that load with `weights_only=True`.
"""

import io
import pickle
import random
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch

from lightning_amnesia.internals.patch import private
from lightning_amnesia.store.restore_points import Generators

AnyGenerator: TypeAlias = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
_MOST_SEEDS = 16  # that an epoch's training and validation loaders draw


def is_generator(value: object) -> TypeGuard[AnyGenerator]:
    """Return whether this is a generator of Python, NumPy or torch whose state can be saved."""
    return isinstance(value, AnyGenerator) and not isinstance(value, random.SystemRandom)


def cpu_generators() -> list[AnyGenerator]:
    """Return the generators behind the functions of `random`, `np.random` and `torch`."""
    return [private(random, "_inst"), private(np.random.mtrand, "_rand"), torch.default_generator]


def global_generators() -> list[AnyGenerator]:
    """Return the global generators of the CPU and, once CUDA is initialised, of every GPU."""
    if torch.cuda.is_initialized():
        return [*cpu_generators(), *torch.cuda.default_generators]
    return cpu_generators()


def set_seed(generator: AnyGenerator, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed % 2**32)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.manual_seed(seed)


class SavedGenerator:
    """A generator's state at the time when this object was made."""

    def __init__(self, generator: AnyGenerator) -> None:
        self._generator = generator
        self._state = self._read()

    def _read(self) -> Any:  # each library has a type of its own
        if isinstance(self._generator, random.Random):
            return self._generator.getstate()
        if isinstance(self._generator, np.random.Generator):
            return self._generator.bit_generator.state
        return self._generator.get_state()

    def restore(self) -> None:
        if isinstance(self._generator, random.Random):
            self._generator.setstate(self._state)
        elif isinstance(self._generator, np.random.Generator):
            self._generator.bit_generator.state = self._state
        else:
            self._generator.set_state(self._state)

    def was_drawn_from(self) -> bool:
        """Return whether the generator's state differs from the saved one."""
        state = self._read()
        if isinstance(state, torch.Tensor):
            return not torch.equal(state, self._state)
        return pickle.dumps(state) != pickle.dumps(self._state)  # NumPy's states hold arrays


def capture(device: torch.device) -> Generators:
    """Return the states of the global generators of the CPU and of `device`, as tensors."""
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
    """Set the global generators to states from `capture`. A generator that `states` lacks is left alone."""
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


def changed(now: Generators, before: Generators) -> Generators:
    """Return the states in `now`, without Python's or NumPy's if it is the same as in `before`."""
    libraries = before.keys() & {"python", "numpy"}
    same = {name for name in libraries if now[name].numpy().tobytes() == before[name].numpy().tobytes()}  # NaN too
    return {name: state for name, state in now.items() if name not in same}


def pack(content: Mapping[str, object]) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return zlib.compress(buffer.getvalue(), 1)


def unpack(data: bytes) -> dict:
    """Return what `pack` was given. Zeros may follow the packed bytes."""
    return torch.load(io.BytesIO(zlib.decompressobj().decompress(data)), weights_only=True)
