"""Whether the order of a loader's samples is known to be blind to what they hold."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from lightning_amnesia.internals.trainers import own_sampler
from lightning_amnesia.samples.batches import Batch, leaves
from lightning_amnesia.samples.source import draws_of, loader_like
from lightning_amnesia.store.fits import LoaderSettings, Order

_POWERS = 1.0, 0.5  # of a class's size, by which people divide its samples' weights
_AT_ONCE = 64


class Scripted:
    """A sampler of ours, which stands in for one of the user's."""

    settings: LoaderSettings


def sampler_of(loader: DataLoader) -> object:
    """The one that chooses the samples, beneath those that only batch them or split them among ranks."""
    if isinstance(draws := vars(loader).get("draws"), Scripted):
        return draws
    sampler: object = draws_of(loader)
    while (below := sampler.sampler if type(sampler) is data.BatchSampler else own_sampler(sampler)) is not sampler:
        sampler = below
    return sampler


def describe_loader(loader: Iterable[Batch]) -> LoaderSettings:
    """Classes are compared exactly: a subclass may go by anything."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return LoaderSettings(Order.STREAM)
    sampler, batcher = sampler_of(loader), draws_of(loader)
    if isinstance(sampler, Scripted):
        return sampler.settings
    kind, order = type(sampler), Order.CUSTOM
    rows = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    if kind in (data.SequentialSampler, range) or (kind is data.DistributedSampler and not vars(sampler)["shuffle"]):
        order = Order.SEQUENTIAL
    elif (
        kind in (data.RandomSampler, data.DistributedSampler, data.SubsetRandomSampler)
        or kind.__module__ == "opacus.utils.uniform_sampler"
    ):
        order = Order.RANDOM
    elif kind is data.WeightedRandomSampler:
        order = Order.WEIGHTED
    if isinstance(sampler, (data.SubsetRandomSampler, range)):
        rows = len(sampler)
    size = getattr(batcher, "batch_size", None)
    return LoaderSettings(
        order,
        kind.__name__ if order == Order.CUSTOM else "",
        rows,
        size if isinstance(size, int) else None,
        bool(getattr(batcher, "drop_last", False)),
        loader.num_workers,
        loader.persistent_workers,
    )


def drawn_rows(loader: DataLoader) -> np.ndarray:
    """The indices that its sampler chooses from."""
    sampler = sampler_of(loader)
    if isinstance(sampler, (data.SubsetRandomSampler, range)):
        return np.asarray(sampler if isinstance(sampler, range) else sampler.indices, np.int64)
    return np.arange(len(loader.dataset))  # type: ignore[arg-type]


def surely_drawn(loader: DataLoader) -> np.ndarray:
    """Those of its indices that we know its sampler can draw. One of the user's own may leave any out."""
    sampler, order = sampler_of(loader), describe_loader(loader).order
    if isinstance(sampler, data.WeightedRandomSampler) and order == Order.WEIGHTED:
        return np.flatnonzero(sampler.weights.numpy()[: len(drawn_rows(loader))])
    return drawn_rows(loader) if order in (Order.SEQUENTIAL, Order.RANDOM) else np.arange(0)


def class_weights_without(loader: DataLoader, kept: np.ndarray) -> np.ndarray | None:
    """By index, the weights that the loader's sampler would have with only the `kept` rows.

    None unless its weights fall with the size of a class, for some whole-number field of the samples.
    """
    sampler = sampler_of(loader)
    if type(sampler) is not data.WeightedRandomSampler or len(sampler.weights) != len(kept) or not loader.batch_size:
        return None
    given = sampler.weights.numpy()
    for labels in sorted(_whole_number_fields(loader, len(kept)), key=lambda field: len(np.unique(field))):
        classes = np.unique(labels, return_inverse=True)[1]
        for power in _POWERS:
            product = given * np.bincount(classes)[classes] ** power
            if classes.any() and np.allclose(product, product[0], rtol=1e-4, atol=0):
                return kept / np.bincount(classes, kept)[classes].clip(min=1) ** power
    return None


def _whole_number_fields(loader: DataLoader, rows: int) -> list[np.ndarray]:
    """The dataset's `targets`, or else each such field that one pass over it gives."""
    if (targets := np.asarray(getattr(loader.dataset, "targets", ()))).shape == (rows,):
        return [targets]
    fields: dict[int, list[Tensor]] = {}
    for start, batch in enumerate(loader_like(loader, [part.tolist() for part in torch.arange(rows).split(_AT_ONCE)])):
        size = min(_AT_ONCE, rows - start * _AT_ONCE)
        for place, leaf in enumerate(leaves(batch)):
            if (
                isinstance(leaf, Tensor)
                and leaf.ndim
                and len(leaf) == leaf.numel() == size
                and (leaf == leaf.long()).all()
            ):
                fields.setdefault(place, []).append(leaf.reshape(-1).long())
    return [field for field in (torch.cat(parts).numpy() for parts in fields.values()) if len(field) == rows]
