"""Describes how a loader samples, which tells whether its order can depend on what the samples hold."""

from collections import defaultdict
from collections.abc import Iterable, Sized

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from lightning_amnesia.internals.trainers import own_sampler
from lightning_amnesia.samples.batches import Batch, leaves
from lightning_amnesia.samples.source import draws_of, loader_like
from lightning_amnesia.store.fits import LoaderSettings, Order

_CLASS_SIZE_POWERS = 1.0, 0.5  # the usual sampling weights are 1 / class size, and 1 / sqrt(class size)
_SCAN_BATCH_SIZE = 64  # of the pass that looks for labels


class ReplaySampler:
    """Base class of a replay's samplers. `settings` describes the user's sampler that it replaces."""

    settings: LoaderSettings


def _index_sampler(loader: DataLoader) -> object:
    """Return the sampler that chooses the indices, beneath those that only batch them or split them among ranks."""
    if isinstance(draws := vars(loader).get("draws"), ReplaySampler):
        return draws
    sampler: object = draws_of(loader)
    while True:
        inner = sampler.sampler if type(sampler) is data.BatchSampler else own_sampler(sampler)
        if inner is sampler:
            return sampler
        sampler = inner


def _order_of(sampler: object) -> Order:
    """Return how a sampler orders the rows. A subclass counts as custom, since it may look at anything."""
    kind = type(sampler)
    if kind is data.DistributedSampler:
        return Order.RANDOM if vars(sampler)["shuffle"] else Order.SEQUENTIAL
    if kind in (data.SequentialSampler, range):
        return Order.SEQUENTIAL
    if kind in (data.RandomSampler, data.SubsetRandomSampler) or kind.__module__ == "opacus.utils.uniform_sampler":
        return Order.RANDOM
    return Order.WEIGHTED if kind is data.WeightedRandomSampler else Order.CUSTOM


def describe_loader(loader: Iterable[Batch]) -> LoaderSettings:
    """Return the loader's settings that a store records."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return LoaderSettings(Order.STREAM)
    sampler = _index_sampler(loader)
    if isinstance(sampler, ReplaySampler):
        return sampler.settings
    rows = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    if isinstance(sampler, (data.SubsetRandomSampler, range)):
        rows = len(sampler)
    order = _order_of(sampler)
    batch_sampler = draws_of(loader)
    batch_size = getattr(batch_sampler, "batch_size", None)
    return LoaderSettings(
        order=order,
        sampler=type(sampler).__name__ if order == Order.CUSTOM else "",
        rows=rows,
        batch_size=batch_size if isinstance(batch_size, int) else None,
        drop_last=bool(getattr(batch_sampler, "drop_last", False)),
        workers=loader.num_workers,
        persistent=loader.persistent_workers,
    )


def drawn_rows(loader: DataLoader) -> np.ndarray:
    """Return the dataset indices that the loader's sampler chooses from."""
    sampler = _index_sampler(loader)
    if isinstance(sampler, range):
        return np.asarray(sampler, np.int64)
    if isinstance(sampler, data.SubsetRandomSampler):
        return np.asarray(sampler.indices, np.int64)
    return np.arange(len(loader.dataset))  # type: ignore[arg-type]


def surely_drawn(loader: DataLoader) -> np.ndarray:
    """Return the indices that the sampler is known to draw from: none for a custom one, which may skip any."""
    sampler = _index_sampler(loader)
    order = describe_loader(loader).order
    if isinstance(sampler, data.WeightedRandomSampler) and order == Order.WEIGHTED:
        return np.flatnonzero(sampler.weights.numpy()[: len(drawn_rows(loader))])
    return drawn_rows(loader) if order in (Order.SEQUENTIAL, Order.RANDOM) else np.arange(0)


def class_weights_without(loader: DataLoader, kept: np.ndarray) -> np.ndarray | None:
    """Return the weights that a class-balancing WeightedRandomSampler would have if only the `kept` rows existed.

    `kept` is a mask over the dataset. Return None unless the sampler's weights follow from the class sizes, for some
    integer field of the samples.
    """
    sampler = _index_sampler(loader)
    if type(sampler) is not data.WeightedRandomSampler or len(sampler.weights) != len(kept) or not loader.batch_size:
        return None
    given = sampler.weights.numpy()
    for labels in sorted(_possible_labels(loader, len(kept)), key=lambda field: len(np.unique(field))):
        classes = np.unique(labels, return_inverse=True)[1]
        for power in _CLASS_SIZE_POWERS:
            product = given * np.bincount(classes)[classes] ** power
            if classes.any() and np.allclose(product, product[0], rtol=1e-4, atol=0):
                return kept / np.bincount(classes, kept)[classes].clip(min=1) ** power
    return None


def _possible_labels(loader: DataLoader, rows: int) -> list[np.ndarray]:
    """Return the dataset's `targets`, or else read the dataset and return each field with one integer per sample."""
    targets = np.asarray(getattr(loader.dataset, "targets", ()))
    if targets.shape == (rows,):
        return [targets]
    draws = [indices.tolist() for indices in torch.arange(rows).split(_SCAN_BATCH_SIZE)]
    fields: dict[int, list[Tensor]] = defaultdict(list)
    for indices, batch in zip(draws, loader_like(loader, draws), strict=True):
        for place, leaf in enumerate(leaves(batch)):
            is_per_sample = isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == leaf.numel() == len(indices)
            if is_per_sample and (leaf == leaf.long()).all():
                fields[place].append(leaf.reshape(-1).long())
    joined = [torch.cat(parts).numpy() for parts in fields.values()]
    return [field for field in joined if len(field) == rows]
