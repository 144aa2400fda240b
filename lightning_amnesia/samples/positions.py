"""From the indices that a sampler draws to positions in the dataset beneath any Subset and ConcatDataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lightning_amnesia.errors import SetupError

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
        self._loaders = list(loaders)
        self._bases: dict[int, np.ndarray] = {}  # the positions of each base dataset, by its id
        self._subsets_in_concat = False
        self.maps = [self._resolve(loader.dataset, False) for loader in loaders]  # index to position, per loader
        # Where no one numbering is the obvious one, a guess could forget the wrong sample.
        self.ambiguous = len(self._bases) > 1 and (len(loaders) > 1 or self._subsets_in_concat)

    def _resolve(self, dataset: Any, in_concat: bool) -> np.ndarray:
        if isinstance(dataset, Subset):
            self._subsets_in_concat |= in_concat
            return self._resolve(dataset.dataset, in_concat)[as_indices(_listed(dataset.indices))]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self._resolve(part, True) for part in dataset.datasets])
        if not hasattr(type(dataset), "__len__"):
            raise SetupError(f"{type(dataset).__name__} has no length. Give it a __len__. Or: {_FROM_BATCH}")
        if id(dataset) in self._bases:
            self._subsets_in_concat |= in_concat
        else:
            self._bases[id(dataset)] = self.size + np.arange(len(dataset))
            self.size += len(dataset)
        return self._bases[id(dataset)]

    def of(self, leaf: int, drawn: Any) -> np.ndarray:
        """The positions of a draw. A Subset's indices may change during a run, so they are read as they are now."""
        loader, indices = self._loaders[leaf], as_indices(drawn)
        try:
            positions = self._now(loader.dataset, indices)
            if not loader.num_workers or np.array_equal(positions, self.maps[leaf][indices]):
                return positions
        except (IndexError, KeyError):
            pass
        raise SetupError(
            "The dataset's rows changed during the run, or the sampler drew an index past its end. Make a new loader "
            f"for each change, with reload_dataloaders_every_n_epochs. Or: {_FROM_BATCH}"
        )

    def _now(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        if isinstance(dataset, Subset):
            return self._now(dataset.dataset, np.array([int(dataset.indices[i]) for i in indices.tolist()], np.int64))
        if isinstance(dataset, ConcatDataset):
            indices, starts = np.where(indices < 0, indices + len(dataset), indices), [0, *dataset.cumulative_sizes]
            parts, positions = np.searchsorted(starts, indices, "right") - 1, np.empty_like(indices)
            for part in np.unique(parts).tolist():
                positions[parts == part] = self._now(dataset.datasets[part], indices[parts == part] - starts[part])
            return positions
        return self._bases[id(dataset)][indices]


def _listed(indices: Any) -> Any:
    return list(indices) if isinstance(indices, tuple) else indices


def fetch_batch(loader: Any, drawn: Any) -> Any:
    """The batch that a loader makes of one draw of its sampler."""
    dataset = loader.dataset
    if loader.batch_sampler is None:
        return loader.collate_fn(dataset[drawn])
    items = dataset.__getitems__(drawn) if getattr(dataset, "__getitems__", None) else [dataset[i] for i in drawn]
    return loader.collate_fn(items)
