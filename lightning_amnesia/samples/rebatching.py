"""Regroups samples into full batches of another size, for scores that depend on a sample's batch-mates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_amnesia.internals.loaders import draws_attribute
from lightning_amnesia.samples.batches import Batch, is_list_of_scalars, leaves, parts_of, rebuild, select_samples
from lightning_amnesia.samples.reader import fetch_batch
from lightning_amnesia.samples.source import draws_lists

_MOST_KEYS = 10**6  # a sampler may be endless


@dataclass(frozen=True)
class Held:
    """A batch as its loader yields it, before any transfer hook."""

    batch: Batch
    own: int | None = None  # how many samples count, if those after them are only padding


@dataclass(frozen=True)
class Pool:
    """A fixed list of samples, from which batches of any size can be made."""

    count: int
    batch_of: Callable[[list[int]], Batch]  # makes a batch of the samples at these places in the list

    def batches(self, size: int, count: int | None = None) -> Iterator[Held]:
        """Yield the first `count` samples, or all, in full batches. The last is padded with the next samples."""
        count = self.count if count is None else min(count, self.count)
        for start in range(0, count, size):
            places = [place % self.count for place in range(start, start + size)]
            yield Held(self.batch_of(places), min(size, count - start))


def pool_of(batches: Iterable[Batch], most: int = _MOST_KEYS) -> Pool | None:
    """Return up to `most` samples in a fixed random order, or None if the batches cannot be split and joined."""
    rng = np.random.default_rng(0)
    if isinstance(batches, DataLoader) and not isinstance(batches.dataset, IterableDataset) and draws_lists(batches):
        sampler = getattr(batches, draws_attribute(batches))  # a RequestLoader does not draw from its `batch_sampler`
        draws = (draw.tolist() if hasattr(draw, "tolist") else draw for draw in sampler)
        keys = list(islice(chain.from_iterable(draws), _MOST_KEYS))
        keys = [keys[place] for place in rng.permutation(len(keys))[:most]]
        return Pool(len(keys), lambda places: fetch_batch(batches, [keys[place] for place in places])) if keys else None

    parts = []
    count = 0
    for batch in batches:
        if batch is None:
            continue
        parts.append(batch)
        count += size_of(batch) or 1
        if count >= most:
            break
    whole = concatenated(parts)
    if whole is None or select_samples(whole, [0], count) is None:
        return None
    order = rng.permutation(count)[:most]
    return Pool(len(order), lambda places: select_samples(whole, order[places].tolist(), count))


def size_of(batch: Batch) -> int | None:
    """Return the length of the batch's first tensor or array, if it has one."""
    arrays = (leaf for leaf in leaves(batch, parts_of) if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim)
    return next(map(len, arrays), None)


def concatenated(batches: Sequence[Batch]) -> Batch | None:
    """Join batches into one. Return None if their structures or shapes differ, as with different padding."""
    if len(batches) < 2:
        return batches[0] if batches else None
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, (Tensor, np.ndarray)):
        if any(not batch.ndim or batch.shape[1:] != first.shape[1:] for batch in batches):
            return None
        return torch.cat(list(batches)) if isinstance(first, Tensor) else np.concatenate(batches)
    if is_list_of_scalars(first):
        return rebuild(first, list(chain.from_iterable(batches)))
    fields = [parts_of(batch) or [] for batch in batches]
    if not fields[0] or any(len(parts) != len(fields[0]) for parts in fields):
        return None
    joined = [concatenated(column) for column in zip(*fields, strict=True)]
    return None if any(part is None for part in joined) else rebuild(first, joined)
