"""What a dataset and its transforms hold besides their rows: settings that hooks change, caches and generators."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_amnesia.internals import generators
from lightning_amnesia.internals.frameworks import NAMESPACES, isolate_rng

_DEPTH = 12
_WIDEST = 256  # entries of a container that is opened; a longer one holds rows
_NOT_OPENED = {"pandas", "pyarrow", "numpy", "datasets", "h5py", "logging", "threading", "multiprocessing", "PIL"}
_FOREIGN = (type, ModuleType, FunctionType, MethodType, Tensor, DataLoader, Trainer)
_FOREIGN += tuple(kind for space in NAMESPACES for kind in (space.LightningModule, space.LightningDataModule))
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_MISSING = object()
Changes = dict[str, object]  # of one object: by attribute, the value that it had


def objects_in(
    thing: object, depth: int = _DEPTH, seen: set[int] | None = None, ends: Callable[[object], bool] | None = None
) -> Iterator[object]:
    """It, and what it holds: each with attributes, or a generator, once. What `ends` is not opened."""
    seen = set() if seen is None else seen
    if id(thing) in seen or isinstance(thing, _FOREIGN) or not depth:
        return
    seen.add(id(thing))
    parts: Iterable[object] = ()
    if isinstance(thing, _GENERATORS) or (ends and ends(thing)):
        yield thing
    elif type(thing) in (list, tuple, dict) or isinstance(thing, (nn.Sequential, nn.ModuleList)):
        if len(thing) <= _WIDEST:  # type: ignore[arg-type]
            parts = thing.values() if isinstance(thing, dict) else thing  # type: ignore[assignment]
    elif isinstance(getattr(thing, "__dict__", None), dict):
        yield thing
        parts = () if type(thing).__module__.partition(".")[0] in _NOT_OPENED else vars(thing).values()
    for part in list(parts):
        yield from objects_in(part, depth - 1, seen, ends)


class _Kept:
    """What a generator or a small container held, since those change in place."""

    def __init__(self, thing: object) -> None:
        self.thing, self.content = thing, _content_of(thing)

    def differs(self) -> bool:
        return self.content[0] != _content_of(self.thing)[0]

    def restore(self) -> None:
        if self.differs():
            self.content[1]()


def _content_of(thing: object) -> tuple[object, Callable[[], object]]:
    """Something to compare, and what puts it back."""
    if isinstance(thing, torch.Generator):
        return (state := thing.get_state()).numpy().tobytes(), partial(thing.set_state, state)
    if isinstance(thing, random.Random):
        return thing.getstate(), partial(thing.setstate, thing.getstate())
    if isinstance(thing, np.random.RandomState):
        return pickle.dumps(thing.get_state()), partial(thing.set_state, thing.get_state())
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return repr(bits.state), partial(setattr, bits, "state", bits.state)
    assert isinstance(thing, dict)
    return [(id(key), id(value)) for key, value in thing.items()], partial(_refill, thing, dict(thing))


def _refill(thing: dict, content: dict) -> None:
    thing.clear()
    thing.update(content)


def _is_mutable(value: object) -> bool:
    if isinstance(value, _GENERATORS):
        return not isinstance(value, random.SystemRandom)
    return type(value) is dict and len(value) <= _WIDEST


class DataState:
    """Some datasets' attributes as they stand now. Their rows are not copied."""

    def __init__(self, datasets: Iterable[object]) -> None:
        self._owners = [each for each in objects_in(list(datasets)) if not isinstance(each, _GENERATORS)]
        self._values = [
            {name: _Kept(value) if _is_mutable(value) else value for name, value in vars(owner).items()}
            for owner in self._owners
        ]

    def changes(self) -> Iterator[tuple[object, Changes]]:
        for owner, values in zip(self._owners, self._values, strict=True):
            now = vars(owner)
            found = {name: old for name, old in values.items() if _differs(old, now.get(name, _MISSING))}
            if found := found | dict.fromkeys(now.keys() - values.keys(), _MISSING):
                yield owner, found

    def generators(self) -> list[object]:
        kept = (old for values in self._values for old in values.values() if isinstance(old, _Kept))
        return [old.thing for old in kept if isinstance(old.thing, _GENERATORS)]

    def drew_random_numbers(self) -> bool:
        kept = (old for _, found in self.changes() for old in found.values())
        return any(isinstance(old, _Kept) and isinstance(old.thing, _GENERATORS) for old in kept)

    def restore(self) -> None:
        for owner, found in list(self.changes()):
            _put_back(owner, found)


def _differs(old: object, now: object) -> bool:
    if isinstance(old, _Kept):
        return old.thing is not now or old.differs()
    return old is not now and not (type(old) is type(now) and type(old) in (int, float, str, bool) and old == now)


def _put_back(owner: object, changes: Changes) -> None:
    for name, old in changes.items():
        if old is _MISSING:
            vars(owner).pop(name, None)
        elif isinstance(old, _Kept):
            vars(owner)[name] = old.thing
            old.restore()
        else:
            vars(owner)[name] = old


def _seed(generator: object, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        generator.seed(seed)


@contextmanager
def looking(dataset: object, seed: int = 0) -> Iterator[Callable[[], bool]]:
    """Reads in here leave no trace. It gives a function that says whether they have drawn random numbers."""
    state, cpu = DataState([dataset]), torch.device("cpu")
    try:
        for generator in state.generators():
            _seed(generator, seed)
        seeded = DataState([dataset])
        with isolate_rng(seed):
            first = generators.capture(cpu)
            yield lambda: seeded.drew_random_numbers() or not generators.are_same(generators.capture(cpu), first)
    finally:
        state.restore()
