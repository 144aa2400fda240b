"""From the indices that a sampler draws to positions in the dataset beneath any Subset and ConcatDataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.frameworks import own_randomness
from lightning_amnesia.recording.internals import fields_of
from lightning_amnesia.store.disk import checksum

_FROM_BATCH = "Pass ids_from_batch=... to AmnesiacCallback."


def as_indices(drawn: Any) -> np.ndarray:
    indices = np.asarray(drawn.cpu() if isinstance(drawn, Tensor) else drawn)
    if indices.size and (indices.dtype.kind not in "iu" or isinstance(drawn, tuple)):
        raise SetupError(f"The dataset is indexed by {drawn!r:.60}, not by integer positions. {_FROM_BATCH}")
    return indices.reshape(-1).astype(np.int64)


class Positions:
    """Lays the distinct base datasets of some loaders end to end, in order of first appearance."""

    def __init__(self, loaders: Sequence[Any]) -> None:
        self.size = 0
        self._starts: dict[int, int] = {}
        self._subsets_in_concat = False
        self.maps = [self._resolve(loader.dataset, False) for loader in loaders]  # index to position, per loader
        # Where no one numbering is the obvious one, a guess could forget the wrong sample.
        self.ambiguous = len(self._starts) > 1 and (len(loaders) > 1 or self._subsets_in_concat)

    def _resolve(self, dataset: Any, in_concat: bool) -> np.ndarray:
        if isinstance(dataset, Subset):
            self._subsets_in_concat |= in_concat
            return self._resolve(dataset.dataset, in_concat)[as_indices(_listed(dataset.indices))]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self._resolve(part, True) for part in dataset.datasets])
        if not hasattr(type(dataset), "__len__"):
            raise SetupError(f"{type(dataset).__name__} has no length. Give it a __len__. Or: {_FROM_BATCH}")
        if id(dataset) in self._starts:
            self._subsets_in_concat |= in_concat
        else:
            self._starts[id(dataset)] = self.size
            self.size += len(dataset)
        return self._starts[id(dataset)] + np.arange(len(dataset))

    def of(self, leaf: int, drawn: Any) -> np.ndarray:
        indices, known = as_indices(drawn), self.maps[leaf]
        try:
            return known[indices]
        except IndexError:
            raise SetupError(
                f"The sampler drew index {indices.max()}, but the dataset has {len(known)} rows. {_FROM_BATCH}"
            ) from None


def _listed(indices: Any) -> Any:
    return list(indices) if isinstance(indices, tuple) else indices


def fingerprint(batch: Any) -> list[int | None]:
    """A checksum for each field of a batch; None for fields that are not dense tensors."""
    return [
        checksum(leaf.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy())
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel()
        else None
        for leaf in fields_of(batch)
    ]


def fetch_batch(loader: Any, indices: list[int]) -> Any:
    """The batch that a loader makes of these indices."""
    dataset = loader.dataset
    items = dataset.__getitems__(indices) if getattr(dataset, "__getitems__", None) else [dataset[i] for i in indices]
    return loader.collate_fn(items)


def why_shifted(recorded: dict[str, Any], loaders: Sequence[Any], positions: Positions, skip: set[int]) -> str | None:
    """Evidence that positions no longer mean the samples that they meant when they were recorded.

    A few training batches are made again. A field that varies from one attempt to the next is augmented and says
    nothing; any other must be as it was. Batches with a position in `skip` are passed over.
    """
    if "size" not in recorded:
        return "the store has only seen it through sample_ids"
    if positions.size != recorded["size"]:
        return f"it had {recorded['size']:,} rows when it was recorded and has {positions.size:,} now"
    if len(loaders) != 1 or loaders[0].batch_sampler is None:
        return None
    index_of = np.full(positions.size, -1)
    index_of[positions.maps[0]] = np.arange(len(positions.maps[0]))
    for probe in recorded.get("probes", []):
        indices = index_of[probe["positions"]]
        if indices.min() < 0 or skip.intersection(probe["positions"]):
            continue
        with own_randomness():
            differing = _differing(fingerprint(fetch_batch(loaders[0], indices.tolist())), probe["fields"])
            for _ in range(8):
                if differing:
                    again = fingerprint(fetch_batch(loaders[0], indices.tolist()))
                    differing = {field: value for field, value in differing.items() if again[field] == value}
        if differing:
            return f"the rows at positions {probe['positions'][:4]}... are not those that were trained on"
    return None


def _differing(now: list[int | None], then: list[int | None]) -> dict[int, int | None]:
    pairs = enumerate(zip(now, then, strict=False))
    return {field: value for field, (value, old) in pairs if value != old and None not in (value, old)}
