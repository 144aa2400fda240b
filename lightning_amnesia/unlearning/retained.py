"""The user's training data, seen by sample number: without the forgotten samples, or only them."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_amnesia.errors import RequestError
from lightning_amnesia.recording import datasets, internals, probes
from lightning_amnesia.recording.samples import NOT_CHECKED, SampleIds, check_unique, ids_in
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.unlearning.relabel import copies_for

_UNCHECKED = "No row of the data could be compared with training, so we trusted that positions have not shifted."
_NOTHING_LEFT = "No training sample is left once the forgotten ones are out. Pass data with others, or repair=0."


def open_sources(
    loaders: list[Any], ids: SampleIds, transaction: Transaction, excluded: set[int], untrained: np.ndarray
) -> list["Source"]:
    """One source per loader. Refuses data whose samples we cannot name with certainty."""
    if ids.ids_from_batch is not None:
        if len(loaders) > 1:
            raise RequestError("With ids_from_batch, repair needs a single loader. Pass one that gives whole batches.")
        return [Stream(loaders[0], ids, transaction, excluded)]
    if opaque := [reason for reason in map(internals.why_opaque, loaders) if reason]:
        raise RequestError(f"Cannot see into `data`: {opaque[0]}. Pass the training DataLoader, or ids_from_batch=...")
    positions = datasets.Positions(loaders)
    if ids.sample_ids is not None:
        check_unique(ids.sample_ids)
        if len(ids.sample_ids) != positions.size:
            raise RequestError(
                f"sample_ids has {len(ids.sample_ids):,} ids, but the dataset beneath any Subset has "
                f"{positions.size:,} rows. Give one id per row of the data as it is today."
            )
        if not any(key in transaction.registry for key in ids.sample_ids):
            raise RequestError("The store knows none of sample_ids. Give ids of the type and form used at training.")
        numbers = transaction.registry.enrol(ids.sample_ids)
    elif transaction.registry.keyed:
        raise RequestError("This store knows its samples by id. Pass sample_ids=..., the ids of `data` as it is today.")
    elif positions.ambiguous:
        raise RequestError("`data` draws from several base datasets. Pass sample_ids=..., one per row, end to end.")
    else:
        numbers = np.arange(positions.size)
    by_loader = [numbers[known] for known in positions.maps]
    checked = _check_samples(loaders, by_loader, positions.size, ids, transaction, excluded)
    sources: list[Source] = [Indexed(*pair, excluded, untrained) for pair in zip(loaders, by_loader, strict=True)]
    sources[0].doubt = None if checked else _UNCHECKED
    return sources


def _check_samples(
    loaders: list[Any],
    numbers: list[np.ndarray],
    size: int,
    ids: SampleIds,
    transaction: Transaction,
    excluded: set[int],
) -> bool:
    """Raises if the rows are not what their ids or positions say. Returns whether anything vouches for them."""
    recorded, by_id, compared = transaction.manifest.dataset, ids.sample_ids is not None, 0
    reason = None if by_id else probes.why_resized(recorded, size)
    if not reason and ids.check_data:
        compared, differing = probes.compare(recorded.get("probes", []), loaders, numbers, excluded)
        reason = probes.why_changed(compared, differing, by_id)
    if reason:
        remedy = (
            "Pass sample_ids=... in the order of the rows as they are today."
            if by_id
            else "If rows were deleted or moved, positions have shifted. Pass sample_ids=... with each row's original "
            "position, or the dataset as it was."
        )
        raise RequestError(
            f"`data` is not the dataset that the store numbered: {reason}. Repair could train on the samples to "
            f"forget. {remedy} {NOT_CHECKED}"
        )
    return by_id or compared > 0


class Source:
    """One training loader."""

    doubt: str | None = None  # for the receipt

    def confirm(self) -> None:
        """After training: raises if it has become clear that the samples were not named as in the store."""

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Any:
        """This rank's loader of retained samples: `batches` batches of them, or with None an epoch."""
        raise NotImplementedError

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        """Let these excluded samples into the loader after all, to be relabelled."""
        raise NotImplementedError

    def once_and_twice(self, number: int) -> tuple[Any, Any]:
        """A batch of this sample, and one with the very same values twice if such a batch can be made."""
        batch = next(self.batches_of([number]))[1]
        doubled = select_samples(batch, [0, 0], 1)
        return batch, next(self.batches_of([number, number]))[1] if doubled is None else doubled

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        """Get these samples ready for `batches_of`. Returns those that the data no longer has."""
        raise NotImplementedError

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """(size, batch) pairs that hold just these samples, in order."""
        raise NotImplementedError


class Indexed(Source):
    def __init__(self, loader: Any, numbers: np.ndarray, excluded: set[int], untrained: np.ndarray) -> None:
        self.original, self.numbers = loader, numbers  # by the loader's own index
        self.allowed = ~np.isin(numbers, list(excluded))
        trained = self.allowed & ~np.isin(numbers, untrained)  # a split that is drawn anew holds validation samples
        self.allowed = trained if trained.any() else self.allowed
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None)
        self._index_of: dict[int, int] = {}
        self._guests: list[int] = []
        self._copies: int | None = None

    def draws(self, count: int, seed: int) -> list[Any]:
        """The first `count` index batches of the user's own sampling, without the excluded samples."""
        passes = chain.from_iterable(self._passes(np.random.default_rng(seed)))
        if type(self.original.batch_sampler) is BatchSampler:  # refill the batches, so that none is tiny
            size = min(self.batch_size or 1, max(1, int(self.allowed.sum())))
            return [list(islice(passes, size)) for _ in range(count)]
        return list(islice(passes, count))

    def _passes(self, generator: np.random.Generator) -> Iterator[list[Any]]:
        batcher = self.original.batch_sampler
        sampler = self.original.sampler if batcher is None else batcher
        sampler = sampler.sampler if type(batcher) is BatchSampler else sampler
        sampler = _undistributed(sampler)
        while True:
            if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
                # A short repair in a fixed order would see only the start of the data.
                kept: list[Any] = generator.permutation(np.flatnonzero(self.allowed)).tolist()
            else:
                kept = [draw for draw in map(self._filter, sampler) if draw is not None]
            if not kept:
                raise RequestError(_NOTHING_LEFT)
            yield kept

    def _filter(self, drawn: Any) -> Any:
        indices = datasets.as_indices(drawn)
        kept = indices[self.allowed[indices]].tolist()
        if np.ndim(drawn) == 0:
            return kept[0] if kept else None
        return kept if len(kept) >= min(2, len(indices)) and kept else None  # BatchNorm cannot train on one sample

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        if missing := len(self.gather(numbers)):
            raise RequestError(
                f"method='relabel' trains on the samples, but `data` lacks {missing} of them. Put them back."
            )
        self._guests, self._copies = [self._index_of[number] for number in numbers.tolist()], copies

    def _with_guests(self, draws: list[Any], seed: int) -> list[Any]:
        drawn = sum(np.size(draw) for draw in draws)
        copies = self._copies or copies_for(len(self._guests), drawn, len(self.numbers))
        guests = np.random.default_rng(seed).permutation(self._guests * copies).tolist()
        if np.ndim(draws[0]) == 0:  # no batches: a guest takes a retained sample's turn
            for turn, guest in enumerate(guests):
                draws[turn * len(draws) // len(guests)] = guest
        else:
            for turn, guest in enumerate(guests):
                draws[turn * len(draws) // len(guests)].append(guest)
        return draws

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Any:
        count = batches or max(1, math.ceil(self._epoch_length() / world))

        def epoch(number: int) -> list[Any]:
            draws = self.draws(count * world, seed + 1000 * number)
            return (self._with_guests(draws, seed) if self._guests else draws)[rank::world]

        draws = _Epochs(epoch, count)
        original = self.original
        shared = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(original, name) for name in shared}
        options |= (
            {"sampler": draws, "batch_size": None} if original.batch_sampler is None else {"batch_sampler": draws}
        )
        return DataLoader(original.dataset, **options)

    def _epoch_length(self) -> float:
        return len(self.original) * getattr(self.original.sampler, "num_replicas", 1) * self.allowed.mean()

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(np.isin(self.numbers, numbers))
        self._index_of = dict(zip(self.numbers[places].tolist(), places.tolist(), strict=True))
        return np.setdiff1d(numbers, self.numbers[places])

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        loader, indices = self.original, [self._index_of[number] for number in numbers]
        if loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler):
            yield from ((1, datasets.fetch_batch(loader, index)) for index in indices)
            return
        size = self.batch_size or getattr(loader.sampler, "batch_size", 1)
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            yield len(part), datasets.fetch_batch(loader, part)


def _undistributed(sampler: Any) -> Any:
    """Lightning wraps a custom sampler to split it among ranks; we split the draws ourselves."""
    wrapped = type(sampler).__name__ == "DistributedSamplerWrapper"
    return internals.wrapped_sampler(sampler) if wrapped else sampler


class Stream(Source):
    """A loader that we cannot see into: its batches are cut after they are made."""

    def __init__(self, loader: Any, ids: SampleIds, transaction: Transaction, excluded: set[int]) -> None:
        assert ids.ids_from_batch is not None
        self.original, self.how, self.registry = loader, ids.ids_from_batch, transaction.registry
        self.excluded = set(self.registry.ids(excluded))
        self._samples: dict[int, Any] = {}
        self._enrolled = self.registry.size
        self._recognised: bool | None = None

    def confirm(self) -> None:
        if self._recognised is False:
            raise RequestError(
                "The store knows none of the ids in `data`. Give ids of the type and form used at training."
            )

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        self.excluded -= set(self.registry.ids(numbers.tolist()))

    def __iter__(self) -> Iterator[Any]:
        empty = True
        for batch in (batch for batch in self.original if batch is not None):
            ids = ids_in(batch, self.how)
            self._recognised = self._recognised or any(
                key in self.registry and self.registry.numbers([key])[0] < self._enrolled for key in ids
            )
            kept = [row for row, key in enumerate(ids) if key not in self.excluded]
            if len(kept) < len(ids):  # a batch that cannot be cut is left out whole
                batch = select_samples(batch, kept, len(ids)) if len(kept) > 1 else None
            if batch is not None:
                empty = False
                yield batch
        if empty:
            raise RequestError(_NOTHING_LEFT)

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Any:
        if batches is None:
            return self
        return _Epochs(lambda _: islice(chain.from_iterable(repeat(self)), batches), batches)

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        wanted = dict(zip(self.registry.ids(numbers.tolist()), numbers.tolist(), strict=True))
        for batch in (batch for batch in self.original if batch is not None):
            ids = ids_in(batch, self.how)
            for row, key in enumerate(ids):
                if key in wanted:
                    sample = batch if len(ids) == 1 else select_samples(batch, [row], len(ids))
                    if sample is None:
                        raise RequestError("Cannot cut one sample out of a batch. Pass data with a batch size of 1.")
                    self._samples[wanted.pop(key)] = sample
            if not wanted:
                break
        return np.array(list(wanted.values()), dtype=np.int64)

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        return ((1, self._samples[number]) for number in numbers)


class _Epochs:
    """An iterable of known length that is made anew for each epoch."""

    def __init__(self, make: Callable[[int], Iterable[Any]], length: int) -> None:
        self.make, self.length, self.epoch = make, length, 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        yield from self.make(self.epoch)


def select_samples(batch: Any, rows: list[int], size: int) -> Any:
    """These rows of every field, or None unless every field plainly has one row per sample."""
    if isinstance(batch, (Tensor, np.ndarray)):
        return batch[torch.tensor(rows) if isinstance(batch, Tensor) else rows] if batch.shape[:1] == (size,) else None
    if isinstance(batch, (list, tuple)) and all(isinstance(item, (str, bytes, int, float)) for item in batch):
        return type(batch)(batch[row] for row in rows) if len(batch) == size else None
    if not isinstance(batch, (Mapping, list, tuple)):
        return None
    parts = [select_samples(part, rows, size) for part in (batch.values() if isinstance(batch, Mapping) else batch)]
    if any(part is None for part in parts):
        return None
    if isinstance(batch, Mapping):
        cut: Any = copy.copy(batch)
        cut.update(zip(batch, parts, strict=True))
        return cut
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
