"""Digests of the plain attributes of a fit's module, DataModule and callbacks. No attribute's value is stored.

Each attribute has a path, such as "module.net.2.p" or "Ema#0.decay". A digest covers only numbers, and no text.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from numbers import Number
from types import MethodType, ModuleType

import numpy as np
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_amnesia.internals import copying, trainers
from lightning_amnesia.internals.frameworks import NAMESPACES
from lightning_amnesia.internals.tensors import LIGHTNINGS_OWN, is_compile_wrapper, own_attributes, plain_name
from lightning_amnesia.recording.callbacks import by_key
from lightning_amnesia.store.disk import checksum
from lightning_amnesia.weights import tensor_digest

DATA = Dataset, DataLoader, Trainer, *(space.LightningDataModule for space in NAMESPACES)  # never opened or copied
_DEPTH = 5  # of containers and helper objects within each other
_MOST_ITEMS = 1024  # of a container, besides its length
_MOST_VALUES = 1 << 20  # of an array
_LIBRARIES = {"numpy", "pandas", "datasets", "lightning", "pytorch_lightning", "lightning_amnesia", "wandb", "tqdm"}
_NOT_OPENED = {*sys.stdlib_module_names, *_LIBRARIES} - {"types", "argparse"}


def objects_of(trainer: Trainer) -> dict[str, object]:
    """Return the module, any DataModule and the callbacks that shape training, by the first part of their paths."""
    found: dict[str, object] = {"module": trainer.lightning_module, "data": trainers.datamodule_of(trainer)}
    return {key: each for key, each in (found | by_key(trainers.callbacks_of(trainer))).items() if each is not None}


def holders_of(key: str, owner: object) -> dict[str, MutableMapping[str, object]]:
    """Return the dicts that hold an object's attributes: for a module, one for each layer that is not a metric."""
    if not isinstance(owner, nn.Module):
        return {key: vars(owner)}
    return {plain_name(f"{path}.")[:-1]: vars(part) for path, part in _layers_of(key, owner)}


def _layers_of(key: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the module and its submodules by path, without metrics and the wrappers of `torch.compile`."""
    for path, part in module.named_modules(prefix=key):
        if not isinstance(part, Metric) and not is_compile_wrapper(part):
            yield path, part


def attributes_of(key: str, owner: object) -> dict[str, object]:
    """Return an object's attributes by path, and a module's hyperparameters, without torch's and Lightning's own."""
    if not isinstance(owner, nn.Module):
        return {f"{key}.{name}": value for name, value in vars(owner).items() if name not in LIGHTNINGS_OWN}
    found = {f"{key}.hparams.{name}": value for name, value in getattr(owner, "hparams", {}).items()}
    skipped = LIGHTNINGS_OWN.union(copying.COMPILED if copying.is_compiled(owner) else ())
    for path, part in _layers_of(key, owner):
        # Weight norm and pruning compute `weight` from `weight_v` or `weight_orig` in every forward pass.
        computed = {name.rpartition("_")[0] for name, _ in part.named_parameters(recurse=False)}
        is_from_torch = type(part).__module__.startswith("torch.")
        for name, value in own_attributes(part).items():
            is_fixed = is_from_torch and isinstance(value, (int, str, tuple, type(None)))  # such as `kernel_size`
            if name not in skipped and name not in computed and not is_fixed:
                found[plain_name(f"{path}.{name}")] = value
    return found


def digests_of(objects: Mapping[str, object]) -> dict[str, int]:
    """Return each attribute's digest by path. No digest covers a layer or tensor of the module that it refers to."""
    module = objects["module"]
    assert isinstance(module, nn.Module)
    own = set(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
    found = (each for key, owner in objects.items() for each in attributes_of(key, owner).items())
    return {path: digest(value, own) for path, value in found}


def digest(value: object, skipped: set[int] | frozenset[int] = frozenset()) -> int:
    """Return a checksum of a value's type and of the numbers in it, without the objects whose ids are `skipped`."""
    numbers: list[object] = []
    for each in numbers_in(value, set(skipped)):
        if isinstance(each, Tensor):
            numbers.append(tensor_digest(each))
        elif isinstance(each, np.ndarray):
            numbers.append(checksum(some_values(each).tobytes()))
        else:
            numbers.append(each)
    return checksum(f"{type(value).__name__}{numbers!r}".encode()) & 0xFFFFFFFF


def some_values(array: np.ndarray) -> np.ndarray:
    """Return the array, or evenly spaced values of it if it is so large that it may be the whole dataset."""
    return array if array.size <= _MOST_VALUES else array.flat[:: array.size // _MOST_VALUES | 1]


def numbers_in(value: object, seen: set[int], depth: int = _DEPTH) -> Iterator[object]:
    """Yield the numbers, tensors, arrays and containers' lengths in a value, skipping objects that were `seen`."""
    if type(value) is int:
        yield hash(value)  # Python refuses to print a very long int
    elif isinstance(value, Number):
        yield value.item() if isinstance(value, np.generic) else value
    elif id(value) not in seen and depth:
        seen.add(id(value))
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and is_numeric(value)):
            yield value
        elif (parts := _parts_of(value)) is not None:
            yield len(parts)
            for part in islice(parts, _MOST_ITEMS):
                yield from numbers_in(part, seen, depth - 1)


def is_numeric(array: np.ndarray) -> bool:
    """Return whether an array holds real numbers in memory. A memory-mapped one is data, and too large to read."""
    return array.dtype.kind in "biuf" and not isinstance(array, np.memmap)


def _parts_of(value: object) -> Collection[object] | None:
    """Return what a container or a helper object holds. Data and other libraries' objects are not opened."""
    value = value.__func__ if isinstance(value, MethodType) else value
    if isinstance(value, (dict, list, tuple, deque)):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, partial):
        return value.keywords.values()
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, (*DATA, RemovableHandle, type, ModuleType)) or not hasattr(value, "__dict__"):
        return None
    return None if type(value).__module__.partition(".")[0] in _NOT_OPENED else vars(value).values()


def _is_plain(value: object) -> bool:
    """Return whether this is a number, a text, a tensor or an array, or a container of only those."""
    if isinstance(value, (dict, list, tuple, deque, set)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (Number, str, Tensor, np.ndarray))


def copies_of(module: nn.Module, paths: Collection[str]) -> dict[str, object]:
    """Return copies of the module's plain attributes at these paths."""
    found = attributes_of("module", module)
    plain = {path: found[path] for path in paths if path in found and _is_plain(found[path])}
    cloned = apply_to_collection(plain, Tensor, lambda tensor: tensor.detach().clone())  # containers are copied too
    return apply_to_collection(cloned, np.ndarray, np.copy)


def hand_over(source: nn.Module, target: nn.Module, paths: Collection[str]) -> Callable[[], None]:
    """Give the target's attributes at these paths the source's plain values. Return a function that undoes that."""
    found = attributes_of("module", source)
    holders = holders_of("module", target)
    undo = ExitStack()
    for path in paths:
        owner, _, name = path.rpartition(".")
        if path in found and owner in holders and _is_plain(found[path]):
            holder = holders[owner]
            if name in holder:
                undo.callback(holder.update, {name: holder[name]})
            else:
                undo.callback(holder.pop, name)
            holder[name] = found[path]
    return undo.close
