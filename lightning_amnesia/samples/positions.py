"""From the indices that a sampler draws to positions in the dataset beneath any Subset and ConcatDataset."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lightning_amnesia.errors import SetupError
from lightning_amnesia.samples.batches import Batch

_FROM_BATCH = "Pass `ids_from_batch`."


def as_indices(drawn: ArrayLike) -> np.ndarray:
    indices = np.asarray(drawn.cpu() if isinstance(drawn, Tensor) else drawn)
    if indices.size and (indices.dtype.kind not in "iu" or isinstance(drawn, tuple)):
        raise SetupError(f"The dataset is indexed by {drawn!r:.60}, not by integer positions. {_FROM_BATCH}")
    return indices.reshape(-1).astype(np.int64)


class Positions:
    """Lays the distinct base datasets of some loaders end to end, in order of first appearance."""

    def __init__(self, loaders: Sequence[DataLoader]) -> None:
        self.size = 0
        self.moved = False  # a draw has shown that a Subset's indices were changed
        self._loaders = list(loaders)
        self._bases: dict[int, np.ndarray] = {}  # the positions of each base dataset, by its id
        self._subsets_in_concat = False
        self.maps = [self._resolve(loader.dataset, False) for loader in loaders]  # index to position, per loader
        # Where no one numbering is the obvious one, a guess could forget the wrong sample.
        self.ambiguous = len(self._bases) > 1 and (len(loaders) > 1 or self._subsets_in_concat)

    def _resolve(self, dataset: Dataset, in_concat: bool) -> np.ndarray:
        if isinstance(dataset, Subset):
            self._subsets_in_concat |= in_concat
            indices = list(dataset.indices) if isinstance(dataset.indices, tuple) else dataset.indices
            return self._resolve(dataset.dataset, in_concat)[as_indices(indices)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self._resolve(part, True) for part in dataset.datasets])
        if not isinstance(dataset, Sized):
            raise SetupError(f"{type(dataset).__name__} has no length. Give it a __len__. Or: {_FROM_BATCH}")
        if id(dataset) in self._bases:
            self._subsets_in_concat |= in_concat
        else:
            self._bases[id(dataset)] = self.size + np.arange(len(dataset))
            self.size += len(dataset)
        return self._bases[id(dataset)]

    def of(self, number: int, drawn: ArrayLike) -> np.ndarray:
        """The positions of a draw of loader `number`. A Subset's indices may change during a run, so are read anew."""
        loader, indices = self._loaders[number], as_indices(drawn)
        try:
            positions = self._now(loader.dataset, indices)
            known = self.maps[number]
            self.moved |= indices.max(initial=0) >= len(known) or not np.array_equal(positions, known[indices])
            if not loader.num_workers or not self.moved:
                return positions
        except (IndexError, KeyError):
            pass
        raise SetupError(
            "The dataset's rows changed during the run, or the sampler drew an index past its end. Make a new loader "
            f"for each change, with reload_dataloaders_every_n_epochs. Or: {_FROM_BATCH}"
        )

    def _now(self, dataset: Dataset, indices: np.ndarray) -> np.ndarray:
        if isinstance(dataset, Subset):
            return self._now(dataset.dataset, np.array([int(dataset.indices[i]) for i in indices.tolist()], np.int64))
        if isinstance(dataset, ConcatDataset):
            indices, starts = np.where(indices < 0, indices + len(dataset), indices), [0, *dataset.cumulative_sizes]
            parts, positions = np.searchsorted(starts, indices, "right") - 1, np.empty_like(indices)
            for part in np.unique(parts).tolist():
                positions[parts == part] = self._now(dataset.datasets[part], indices[parts == part] - starts[part])
            return positions
        return self._bases[id(dataset)][indices]


def fetch_batch(loader: DataLoader, drawn: Any) -> Batch:
    """The batch that a loader makes of one draw of its sampler, which can be any key that the dataset takes."""
    dataset = loader.dataset
    if loader.batch_sampler is None:
        return loader.collate_fn(dataset[drawn])
    get_items = getattr(dataset, "__getitems__", None)
    return loader.collate_fn(get_items(drawn) if get_items else [dataset[i] for i in drawn])
