"""Restores the run's split into training and held-out data, when a new process has drawn another random split."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
from torch.utils.data import DataLoader, Subset

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.state import objects_in

_LONGEST_LIST = 15  # a longer list holds rows, and not loaders
_MOST_ATTRIBUTES = 256


def subsets_in(owners: Iterable[object]) -> Iterator[Subset]:
    """Yield the Subsets that these loaders, modules or DataModules hold."""
    values: list[object] = []
    for owner in owners:
        values += [owner, *getattr(owner, "__dict__", {}).values()]
    for value in list(values):
        if (type(value) is list or type(value) is tuple) and len(value) <= _LONGEST_LIST:
            values += value
    return _subsets([value.dataset if isinstance(value, DataLoader) else value for value in values[:_MOST_ATTRIBUTES]])


def _subsets(roots: list[object]) -> Iterator[Subset]:
    return (found for found in objects_in(roots) if type(found) is Subset)


def put_back_split(samples: SampleMap, held_out: Iterable[Subset], seen: np.ndarray, undo: ExitStack) -> int:
    """Swap trained rows in the `held_out` Subsets with untrained rows in the training Subsets. Return how many.

    `seen` is a mask of the samples that were trained on. Closing `undo` gives the Subsets their indices back.
    """
    if len(samples.pipelines) > 1:
        return 0
    training = list(_subsets([samples.pipelines[0].dataset]))
    held_out = [subset for subset in held_out if subset not in training]
    count = 0
    for train in training:
        for other in held_out:
            if other.dataset is train.dataset:
                count += _swap_rows(train, other, samples, seen, undo)
    return count


def _swap_rows(train: Subset, held_out: Subset, samples: SampleMap, seen: np.ndarray, undo: ExitStack) -> int:
    train_rows = np.array([int(index) for index in train.indices], np.int64)
    held_out_rows = np.array([int(index) for index in held_out.indices], np.int64)
    untrained = np.flatnonzero(~_was_trained(train, samples, seen))
    strayed = np.flatnonzero(_was_trained(held_out, samples, seen) & ~np.isin(held_out_rows, train_rows))
    count = min(len(untrained), len(strayed))
    if count:
        untrained = untrained[:count]
        strayed = strayed[:count]
        train_rows[untrained], held_out_rows[strayed] = held_out_rows[strayed], train_rows[untrained]
        for subset, rows in ((train, train_rows), (held_out, held_out_rows)):
            undo.callback(setattr, subset, "indices", subset.indices)
            subset.indices = rows.tolist()
    return count


def _was_trained(subset: Subset, samples: SampleMap, seen: np.ndarray) -> np.ndarray:
    """Return a mask of the Subset's items that are known to have been trained on."""
    try:
        numbers = samples.of_other(Pipeline(subset))
    except AmnesiaError:
        return np.zeros(len(subset), bool)
    return np.append(seen, False)[numbers.clip(max=len(seen))]  # -1 and new samples get the appended False
