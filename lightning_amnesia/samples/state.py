"""Saving and restoring what datasets and their transforms hold besides rows: settings, caches and generators."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_amnesia.internals.attributes import SavedAttributes
from lightning_amnesia.internals.frameworks import NAMESPACES, isolate_rng
from lightning_amnesia.internals.generators import AnyGenerator, SavedGenerator, cpu_generators, is_generator, set_seed

_DEPTH = 12
_MOST_ENTRIES = 256  # of a container that is searched; a longer one holds rows
_NOT_OPENED = {"pandas", "pyarrow", "numpy", "datasets", "h5py", "logging", "threading", "multiprocessing", "PIL"}
_SKIPPED = (type, ModuleType, FunctionType, MethodType, Tensor, DataLoader, Trainer)
_SKIPPED += tuple(kind for space in NAMESPACES for kind in (space.LightningModule, space.LightningDataModule))


def objects_in(
    thing: object, depth: int = _DEPTH, seen: set[int] | None = None, ends: Callable[[object], bool] | None = None
) -> Iterator[object]:
    """Yield, once each, the generators and the objects with attributes that can be reached from `thing`.

    That includes `thing` itself. An object for which `ends` is true is yielded, but not searched.
    """
    seen = set() if seen is None else seen
    if id(thing) in seen or isinstance(thing, _SKIPPED) or not depth:
        return
    seen.add(id(thing))
    parts: Iterable[object] = ()
    if isinstance(thing, AnyGenerator) or (ends and ends(thing)):
        yield thing
    elif type(thing) in (list, tuple, dict) or isinstance(thing, (nn.Sequential, nn.ModuleList)):
        if len(thing) <= _MOST_ENTRIES:  # type: ignore[arg-type]
            parts = thing.values() if isinstance(thing, dict) else thing  # type: ignore[assignment]
    elif isinstance(getattr(thing, "__dict__", None), dict):
        yield thing
        if type(thing).__module__.partition(".")[0] not in _NOT_OPENED:
            parts = vars(thing).values()
    for part in list(parts):
        yield from objects_in(part, depth - 1, seen, ends)


def _is_generator_or_cache(value: object) -> bool:
    return is_generator(value) or (type(value) is dict and len(value) <= _MOST_ENTRIES)


class DataState:
    """The present attributes of some datasets, and of the objects that they hold. Rows are not copied."""

    def __init__(self, datasets: Iterable[object]) -> None:
        owners = [each for each in objects_in(list(datasets)) if not isinstance(each, AnyGenerator)]
        self._saved = [SavedAttributes(owner, _is_generator_or_cache) for owner in owners]

    def generators(self) -> Iterator[tuple[object, str, AnyGenerator]]:
        """Yield the owner, name and value of each attribute that was a generator."""
        for saved in self._saved:
            for name, value in saved.values.items():
                if is_generator(value):
                    yield saved.owner, name, value

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()


@contextmanager
def looking(dataset: object, seed: int = 0) -> Iterator[Callable[[], bool]]:
    """Seed the dataset's generators and the global ones, and afterwards undo what reading the dataset has changed.

    Yields a function that returns whether the reads so far have drawn random numbers.
    """
    state = DataState([dataset])
    own = list(state.generators())
    seeded: list[SavedGenerator] = []

    def drew_random_numbers() -> bool:
        was_replaced = any(vars(owner).get(name) is not generator for owner, name, generator in own)
        return was_replaced or any(each.was_drawn_from() for each in seeded)

    try:
        for _, _, generator in own:
            set_seed(generator, seed)
            seeded.append(SavedGenerator(generator))
        with isolate_rng(seed):
            seeded.extend(map(SavedGenerator, cpu_generators()))
            yield drew_random_numbers
    finally:
        state.restore()
