"""Walks, copies and slices batches made of nested tuples, lists, mappings and dataclasses."""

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
    """Return the values directly inside a container, or None if `batch` is not a container."""
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, (tuple, list, deque)):
        return list(batch)
    if is_dataclass(batch) and not isinstance(batch, type):
        return [getattr(batch, name) for name in _attribute_names(batch)]
    return None


def sorted_parts_of(batch: Batch) -> list[Batch] | None:
    """Return `parts_of(batch)`, with a mapping's values sorted by their keys."""
    return [batch[key] for key in sorted(batch, key=str)] if isinstance(batch, Mapping) else parts_of(batch)


def rebuild(batch: Batch, parts: list[Batch]) -> Batch:
    """Return a container like `batch` that holds `parts`, given in the order of `parts_of`."""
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
    """Return the names of a dataclass's fields and of its other attributes, which can hold samples too."""
    declared = [field.name for field in fields(batch) if hasattr(batch, field.name)]
    return list(dict.fromkeys([*declared, *getattr(batch, "__dict__", ())]))


def leaves(
    batch: Batch, open_level: Callable[[Batch], list[Batch] | None] = sorted_parts_of, depth: float = math.inf
) -> Iterator[Batch]:
    """Yield the values in a nested batch: those for which `open_level` returns None, or that are `depth` deep."""
    parts = open_level(batch) if depth else None
    if parts is None:
        yield batch
        return
    for part in parts:
        yield from leaves(part, open_level, depth - 1)


def form_of(batch: Batch) -> list[object]:
    """Return what batches of one kind have in common: their fields' types, and each tensor's number of dimensions."""
    return [(each.dtype, each.ndim) if isinstance(each, Tensor) else type(each) for each in leaves(batch, depth=1)]


def map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """Return the batch in new containers, with `change` applied to each tensor."""
    if isinstance(batch, Tensor):
        return change(batch)
    parts = parts_of(batch)
    return batch if parts is None else rebuild(batch, [map_tensors(part, change) for part in parts])


def copy_tensors(batch: Batch) -> Batch:
    """Return the batch with cloned tensors, which a step may change in place."""
    return map_tensors(batch, lambda tensor: tensor.detach().clone())


def is_list_of_scalars(batch: Batch) -> bool:
    """Return whether this is a field with one string or number for each sample, and not a container of fields."""
    return isinstance(batch, (list, tuple)) and all(isinstance(item, (str, bytes, int, float)) for item in batch)


def select_samples(batch: Batch, places: list[int], size: int) -> Batch | None:
    """Return the samples at `places` in a batch of `size`, or None unless each field has one entry per sample."""
    if isinstance(batch, (Tensor, np.ndarray)):
        index = torch.tensor(places) if isinstance(batch, Tensor) else places
        return batch[index] if batch.shape[:1] == (size,) else None
    if is_list_of_scalars(batch):
        return rebuild(batch, [batch[place] for place in places]) if len(batch) == size else None
    if (parts := parts_of(batch)) is None:
        return None
    selected = [select_samples(part, places, size) for part in parts]
    return None if any(part is None for part in selected) else rebuild(batch, selected)
