"""The Source for a DataLoader over a map-style dataset. Forgotten samples are left out by never drawing them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import cast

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
    draws_of,
    filled,
    loader_like,
)

_COPIES = 4  # how often an admitted sample is inserted, if there is room
_MOST_ADMITTED_SHARE = 0.25  # of all that is drawn
_Draw = int | list[int]  # the indices of one batch; a single one if the loader does not batch


class Indexed(Source):
    """Draws from the user's DataLoader by index. `place` is the loader's number in the SampleMap."""

    original: DataLoader

    def __init__(
        self, loader: DataLoader, samples: SampleMap, place: int, reader: Reader, selection: Selection
    ) -> None:
        super().__init__(loader, selection.fixed_batches)
        self.samples = samples
        self.place = place
        self.reader = reader
        reader.barred = samples.barred_rows(place, selection.excluded)
        self.numbers = samples.of_indices(place)  # each index's sample
        self.allowed = self._allowed_indices(selection)
        self._excluded = selection.excluded
        self._was_distributed = (selection.transaction.manifest.training.processes or 1) > 1
        self._index_of: dict[int, int] = {}  # of the samples that `gather` has found
        self._admitted: list[int] = []  # indices
        self._copies: int | None = None

    def _allowed_indices(self, selection: Selection) -> np.ndarray:
        """Return a mask of the indices that may be drawn."""
        allowed = ~np.isin(self.numbers, list(selection.excluded))
        if selection.known_safe is not None:
            unlabelled = allowed & ~np.isin(self.numbers, selection.known_safe.nonzero()[0]) & (self.numbers >= 0)
            allowed &= ~unlabelled
            if unlabelled.any():
                self.notices.append(UNLABELLED)
        trained = allowed & ~np.isin(self.numbers, selection.untrained)  # a split drawn anew holds validation samples
        return trained if trained.any() else allowed

    def with_draws(self, draws: Iterable[object], **options: object) -> DataLoader:
        loader = loader_like(self.original, draws, self.reader, **options)
        # In the recorded run Lightning added a DistributedSampler, on which the user's hooks may call `set_epoch`.
        if self._was_distributed and not hasattr(loader.sampler, "set_epoch"):
            show_sampler(loader, DistributedSampler(loader.dataset, num_replicas=1, rank=0))
        return loader

    def allow_reading(self, numbers: np.ndarray) -> None:
        self.reader.barred = self.samples.barred_rows(self.place, self._excluded.difference(numbers.tolist()))

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Iterable[Batch]:
        count = batches or max(1, math.ceil(self._epoch_length() / world))

        def draw_epoch(epoch: int) -> list[_Draw]:
            draws = self._draws(count * world, seed + 1000 * epoch)
            if self._admitted:
                self._insert_admitted(draws, seed)
            return draws[rank::world]

        return self.with_draws(Epochs(draw_epoch, count))

    def _epoch_length(self) -> float:
        """Return the number of batches in an epoch over the allowed samples, on all ranks together."""
        return len(self.original) * getattr(self.original.sampler, "num_replicas", 1) * self.allowed.mean()

    def _draws(self, count: int, seed: int) -> list[_Draw]:
        """Return the indices of the first `count` batches of the user's own sampling, without the excluded samples."""
        rng = np.random.default_rng(seed)
        batch_sampler = self.original.batch_sampler
        if type(batch_sampler) is not BatchSampler:
            return list(islice(self._endless_draws(draws_of(self.original), rng), count))
        # We batch the indices ourselves, so that leaving samples out makes no batch smaller.
        indices = cast(Iterator[int], self._endless_draws(batch_sampler.sampler, rng))
        size = batch_sampler.batch_size or 1
        if not self.fixed_batches:
            size = min(size, max(1, int(self.allowed.sum())))
        return [list(islice(indices, size)) for _ in range(count)]

    def _endless_draws(self, sampler: Iterable, rng: np.random.Generator) -> Iterator[_Draw]:
        """Yield the sampler's draws without the excluded samples, pass after pass. A pass may be endless."""
        sampler = own_sampler(sampler)  # we split the draws among the ranks ourselves
        is_uniform = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
        while True:
            if is_uniform:  # a few batches in a fixed order would see only the start of the data
                kept: Iterator[_Draw] = map(int, rng.permutation(np.flatnonzero(self.allowed)))
            else:
                kept = (draw for draw in map(self._without_excluded, sampler) if draw is not None)
            if not self.allowed.any() or (first := next(kept, None)) is None:
                raise RequestError(NOTHING_LEFT)
            yield first
            yield from kept

    def _without_excluded(self, drawn: ArrayLike) -> _Draw | None:
        """Return one draw without the excluded samples, or None if too little of it is left."""
        indices = as_indices(drawn)
        kept = indices[self.allowed[indices]].tolist()
        if not kept:
            return None
        if np.ndim(drawn) == 0:
            return kept[0]
        if self.fixed_batches:
            return filled(kept, self.allowed[indices])
        return kept if len(kept) >= min(2, len(indices)) else None  # BatchNorm cannot train on one sample

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        if missing := len(self.gather(numbers)):
            raise RequestError(f"This method trains on the samples, but `data` lacks {missing} of them. Put them back.")
        self._admitted = [self._index_of[number] for number in numbers.tolist()]
        self._copies = copies

    def _insert_admitted(self, draws: list[_Draw], seed: int) -> None:
        """Spread copies of the admitted samples evenly over `draws`."""
        copies = self._copies or self._default_copies(sum(np.size(draw) for draw in draws))
        admitted = np.random.default_rng(seed).permutation(self._admitted * copies).tolist()
        for number, index in enumerate(admitted):
            place = number * len(draws) // len(admitted)
            if isinstance(draw := draws[place], list):
                draw.append(index)
                if self.fixed_batches:
                    del draw[0]
            else:  # the loader does not batch, so replace a retained sample
                draws[place] = index

    def _default_copies(self, drawn: int) -> int:
        """Return how often to insert each admitted sample: at least as often as any other is drawn."""
        room = int(_MOST_ADMITTED_SHARE * drawn / len(self._admitted))
        return max(1, round(drawn / len(self.numbers)), min(_COPIES, room))

    def _batch_size(self) -> int:
        loader = self.original
        return getattr(loader.batch_sampler, "batch_size", None) or getattr(loader.sampler, "batch_size", 1)

    def pass_length(self) -> int:
        return math.ceil(self.allowed.sum() / self._batch_size())

    def whole_pass(self, batches: int) -> Iterable[Batch]:
        indices = np.resize(np.flatnonzero(self.allowed), (batches, self._batch_size()))
        return self.with_draws((indices if draws_lists(self.original) else indices[:, 0]).tolist())

    def present(self) -> np.ndarray:
        return self.numbers if self.numbers.min(initial=0) >= 0 else self.samples.of_rows(self.place)

    def keys_of(self, numbers: np.ndarray) -> dict[int, int]:
        if self.numbers.max(initial=0) < 0:
            raise RequestError(
                "The dataset chooses all of an item's rows at random, so no recorded batch can be made again. Let each "
                "item read the row of its index, or use an approximate method."
            )
        indices = np.flatnonzero(np.isin(self.numbers, numbers))
        return dict(zip(self.samples.items_of(self.place, indices).tolist(), indices.tolist(), strict=True))

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        indices = np.flatnonzero(np.isin(self.numbers, numbers))[::-1]  # reversed, so that a sample's first item wins
        self._index_of |= zip(self.numbers[indices].tolist(), indices.tolist(), strict=True)
        return np.setdiff1d(numbers, list(self._index_of))

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        indices = [self._index_of[number] for number in numbers]
        is_batched = self.original.batch_sampler is not None or isinstance(self.original.sampler, BatchSampler)
        size = self._batch_size() if is_batched else 1
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            barred = self.reader.barred
            if barred:  # these items may read their own rows, but no other barred one
                self.reader.barred = barred.difference(self.reader.pipeline.rows[part].tolist())
            try:
                batch = self.reader.batch(part if is_batched else part[0])
            finally:
                self.reader.barred = barred
            yield len(part), batch
