"""Walking a batch: nested tuples, lists, mappings and dataclasses."""

import copy
import math
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = Any  # whatever a loader yields, or any part of that


def parts_of(batch: Batch) -> list[Batch] | None:
    """What a container holds, one level down. None if it is not a container."""
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, (tuple, list, deque)):
        return list(batch)
    if is_dataclass(batch) and not isinstance(batch, type):
        return [getattr(batch, name) for name in _attribute_names(batch)]
    return None


def sorted_parts_of(batch: Batch) -> list[Batch] | None:
    """As `parts_of`, but independent of the order of a mapping's keys."""
    return [batch[key] for key in sorted(batch, key=str)] if isinstance(batch, Mapping) else parts_of(batch)


def rebuild(batch: Batch, parts: list[Batch]) -> Batch:
    """A container like `batch` that holds `parts`, given in the order of `parts_of`."""
    if isinstance(batch, (tuple, list, deque)):
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, (UserDict, defaultdict)):  # a copy keeps their other attributes
        mapping = copy.copy(batch)
        mapping.update(zip(batch, parts, strict=True))
        return mapping
    if isinstance(batch, Mapping):
        kind: type = type(batch)
        return kind(dict(zip(batch, parts, strict=True)))
    instance = copy.copy(batch)
    for name, part in zip(_attribute_names(batch), parts, strict=True):
        object.__setattr__(instance, name, part)  # the dataclass may be frozen
    return instance


def _attribute_names(batch: Batch) -> list[str]:
    """A dataclass's fields, and attributes that it set itself, since those can hold samples too."""
    declared = [field.name for field in fields(batch) if hasattr(batch, field.name)]
    return list(dict.fromkeys([*declared, *getattr(batch, "__dict__", ())]))


def leaves(
    batch: Batch, open_level: Callable[[Batch], list[Batch] | None] = sorted_parts_of, depth: float = math.inf
) -> Iterator[Batch]:
    """Everything in a batch that `open_level` does not open, or that lies `depth` levels down."""
    parts = open_level(batch) if depth else None
    if parts is None:
        yield batch
    for part in parts or ():
        yield from leaves(part, open_level, depth - 1)


def form_of(batch: Batch) -> list[object]:
    """Return what batches of one kind have in common: their fields' types, and each tensor's number of dimensions."""
    return [(each.dtype, each.ndim) if isinstance(each, Tensor) else type(each) for each in leaves(batch, depth=1)]


def map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """The batch in new containers, with `change` applied to each tensor."""
    if isinstance(batch, Tensor):
        return change(batch)
    parts = parts_of(batch)
    return batch if parts is None else rebuild(batch, [map_tensors(part, change) for part in parts])


def copy_tensors(batch: Batch) -> Batch:
    """A copy that a step can change in place."""
    return map_tensors(batch, lambda tensor: tensor.detach().clone())


def select_samples(batch: Batch, places: list[int], size: int) -> Batch | None:
    """The samples at these places of a batch of `size`. None unless every field has one entry per sample."""
    if isinstance(batch, (Tensor, np.ndarray)):
        index = torch.tensor(places) if isinstance(batch, Tensor) else places
        return batch[index] if batch.shape[:1] == (size,) else None
    if isinstance(batch, (list, tuple)) and all(isinstance(item, (str, bytes, int, float)) for item in batch):
        return rebuild(batch, [batch[place] for place in places]) if len(batch) == size else None
    if (parts := parts_of(batch)) is None:
        return None
    selected = [select_samples(part, places, size) for part in parts]
    return None if any(part is None for part in selected) else rebuild(batch, selected)
