"""A DataLoader over a dataset that can be indexed: we choose what it draws."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.loaders import show_sampler
from lightning_amnesia.internals.trainers import own_sampler
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.pipeline import as_indices
from lightning_amnesia.samples.reader import Reader
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.source import (
    NOTHING_LEFT,
    UNLABELLED,
    Epochs,
    Selection,
    Source,
    draws_lists,
    filled,
    loader_like,
)

_COPIES = 4
_MOST_OF_A_BATCH = 0.25
_Draw = int | list[int]  # the indices of one batch; a single one if the loader does not batch


def copies_for(samples: int, drawn: int, dataset: int) -> int:
    """How often each admitted sample is inserted: as often as any other is drawn, and a few times if there is room."""
    return max(1, round(drawn / dataset), min(_COPIES, int(_MOST_OF_A_BATCH * drawn / samples)))


class Indexed(Source):
    original: DataLoader

    def __init__(
        self, loader: DataLoader, samples: SampleMap, place: int, reader: Reader, selection: Selection
    ) -> None:
        super().__init__(loader, selection.fixed_batches)
        self.samples, self.place, self.reader = samples, place, reader
        self.numbers = numbers = samples.of_indices(place)  # by the loader's own index
        self._excluded, self._was_distributed = (
            selection.excluded,
            (selection.transaction.manifest.training.processes or 1) > 1,
        )
        reader.barred = samples.barred_rows(place, selection.excluded)
        self.allowed = ~np.isin(numbers, list(selection.excluded))
        if selection.known_safe is not None:
            unlabelled = self.allowed & ~np.isin(numbers, selection.known_safe.nonzero()[0]) & (numbers >= 0)
            self.allowed &= ~unlabelled
            if unlabelled.any():
                self.notices.append(UNLABELLED)
        trained = self.allowed & ~np.isin(numbers, selection.untrained)  # a split drawn anew holds validation samples
        self.allowed = trained if trained.any() else self.allowed
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None)
        self._index_of: dict[int, int] = {}
        self._admitted: list[int] = []
        self._copies: int | None = None

    def with_draws(self, draws: Iterable[object], **options: object) -> DataLoader:
        loader = loader_like(self.original, draws, self.reader, **options)
        if self._was_distributed and not hasattr(loader.sampler, "set_epoch"):  # Lightning had put one in
            show_sampler(loader, DistributedSampler(loader.dataset, 1, 0))
        return loader

    def allow_reading(self, numbers: np.ndarray) -> None:
        self.reader.barred = self.samples.barred_rows(self.place, self._excluded.difference(numbers.tolist()))

    def draws(self, count: int, seed: int) -> list[_Draw]:
        """The first `count` index batches of the user's own sampling, without the excluded samples."""
        passes = self._passes(np.random.default_rng(seed))
        if type(self.original.batch_sampler) is BatchSampler:  # refill the batches, so that none is tiny
            size = self.batch_size or 1
            size = size if self.fixed else min(size, max(1, int(self.allowed.sum())))
            return [list(islice(passes, size)) for _ in range(count)]
        return list(islice(passes, count))

    def _passes(self, generator: np.random.Generator) -> Iterator[Any]:
        """Yield the sampler's draws without the excluded samples, pass after pass. A pass may be endless."""
        batcher = self.original.batch_sampler
        sampler = self.original.sampler if batcher is None else batcher
        sampler = batcher.sampler if type(batcher) is BatchSampler else sampler
        sampler = own_sampler(sampler)  # we split the draws ourselves
        is_uniform = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
        while True:
            if is_uniform:  # a few batches in a fixed order would see only the start of the data
                kept: Iterator[Any] = map(int, generator.permutation(np.flatnonzero(self.allowed)))
            else:
                kept = (draw for draw in map(self._filter, sampler) if draw is not None)
            if not self.allowed.any() or (first := next(kept, None)) is None:
                raise RequestError(NOTHING_LEFT)
            yield first
            yield from kept

    def _filter(self, drawn: ArrayLike) -> _Draw | None:
        indices = as_indices(drawn)
        kept = indices[self.allowed[indices]].tolist()
        if np.ndim(drawn) == 0:
            return kept[0] if kept else None
        if self.fixed and kept:
            return filled(kept, self.allowed[indices])
        return kept if len(kept) >= min(2, len(indices)) and kept else None  # BatchNorm cannot train on one sample

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        if missing := len(self.gather(numbers)):
            raise RequestError(f"This method trains on the samples, but `data` lacks {missing} of them. Put them back.")
        self._admitted, self._copies = [self._index_of[number] for number in numbers.tolist()], copies

    def _with_admitted(self, draws: list[_Draw], seed: int) -> list[_Draw]:
        drawn = sum(np.size(draw) for draw in draws)
        copies = self._copies or copies_for(len(self._admitted), drawn, len(self.numbers))
        admitted = np.random.default_rng(seed).permutation(self._admitted * copies).tolist()
        for number, index in enumerate(admitted):
            place = number * len(draws) // len(admitted)
            if isinstance(draw := draws[place], list):
                draw.append(index)
                if self.fixed:
                    del draw[0]
            else:  # the loader does not batch, so replace a retained sample
                draws[place] = index
        return draws

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Iterable[Batch]:
        count = batches or max(1, math.ceil(self._epoch_length() / world))

        def epoch(number: int) -> list[_Draw]:
            draws = self.draws(count * world, seed + 1000 * number)
            return (self._with_admitted(draws, seed) if self._admitted else draws)[rank::world]

        return self.with_draws(Epochs(epoch, count))

    def _size(self) -> int:
        return self.batch_size or getattr(self.original.sampler, "batch_size", 1)

    def pass_length(self) -> int:
        return math.ceil(self.allowed.sum() / self._size())

    def whole_pass(self, batches: int) -> Iterable[Batch]:
        indices = np.resize(np.flatnonzero(self.allowed), (batches, self._size()))
        return self.with_draws((indices if draws_lists(self.original) else indices[:, 0]).tolist())

    def present(self) -> np.ndarray:
        return self.numbers if self.numbers.min(initial=0) >= 0 else self.samples.of_rows(self.place)

    def keys_of(self, numbers: np.ndarray) -> dict[int, int]:
        if self.numbers.max(initial=0) < 0:
            raise RequestError(
                "The dataset chooses all of an item's rows by chance, so no recorded batch can be made again. Let each "
                "item read the row of its index, or use an approximate method."
            )
        places = np.flatnonzero(np.isin(self.numbers, numbers))
        return dict(zip(self.samples.items_of(self.place, places).tolist(), places.tolist(), strict=True))

    def _epoch_length(self) -> float:
        return len(self.original) * getattr(self.original.sampler, "num_replicas", 1) * self.allowed.mean()

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(np.isin(self.numbers, numbers))[::-1]
        self._index_of |= zip(self.numbers[places].tolist(), places.tolist(), strict=True)
        return np.setdiff1d(numbers, list(self._index_of))

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        loader, reader, indices = self.original, self.reader, [self._index_of[number] for number in numbers]
        size = 0 if loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler) else self._size()
        for start in range(0, len(indices), size or 1):
            part, barred = indices[start : start + (size or 1)], reader.barred
            reader.barred = barred.difference(reader.pipeline.rows[part].tolist()) if barred else barred
            try:
                batch = reader.batch(part if size else part[0])
            finally:
                reader.barred = barred
            yield len(part), batch
