"""The Source for a loader whose ids are in its batches. Forgotten samples are cut out of each finished batch."""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from itertools import chain, islice, repeat

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_amnesia.errors import CannotMeasure, RequestError, SetupError
from lightning_amnesia.samples.batches import Batch, select_samples
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, ids_in
from lightning_amnesia.samples.reader import fetch_batch
from lightning_amnesia.samples.source import (
    NOTHING_LEFT,
    UNLABELLED,
    Epochs,
    LoaderStandIn,
    Selection,
    Source,
    draws_lists,
    draws_of,
    filled,
    loader_like,
)
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.keys import forms_of
from lightning_amnesia.store.people import absent_samples
from lightning_amnesia.store.registry import SampleRegistry

_UNKNOWN_IDS = "The store knows none of the ids in `data`. Give ids of the type and form used at training."
_NO_INDICES = (
    "A replay must fetch single samples, and `data` cannot be indexed. Pass one DataLoader over a map-style dataset of "
    "the same samples, or use another method."
)


def label_stream(ids: SampleIds, registry: SampleRegistry) -> bool:
    """Enter the groups of samples whose ids are in their batches. Return whether there are any."""
    groups = ids.groups
    keys = ids.sample_ids
    if isinstance(groups, dict):
        numbers = registry.enrol(list(groups)) if keys is None else registry.numbers(list(groups))
        registry.label(numbers, list(groups.values()))
    elif groups is not None:
        if not isinstance(groups, list) or not isinstance(keys, list):
            raise SetupError("With ids_from_batch, give groups as a dict from id to label, or add sample_ids.")
        if len(groups) != len(keys):
            raise SetupError(f"`groups` has {len(groups):,} labels for {len(keys):,} ids. Give one for each.")
        registry.label(registry.enrol(keys), groups)
    return groups is not None


class Stream(Source, LoaderStandIn):
    """Iterates over the user's loader, whose sampling we cannot control, without the excluded samples."""

    original: Iterable[Batch]

    def __init__(self, loader: Iterable[Batch], ids_from_batch: IdsFromBatch, selection: Selection) -> None:
        super().__init__(loader, selection.fixed_batches)
        self.ids_from_batch = ids_from_batch
        self.registry = selection.transaction.registry
        self.excluded = self._spellings(selection.excluded) | set(absent_samples(selection.transaction.manifest))
        self._known_safe = selection.known_safe
        self._known_count = self.registry.size  # samples from this number on are new to the store
        self._id_types = self.registry.keys.kinds() if self.registry.keyed else {int}
        self._met_known_id: bool | None = None  # None until the first batch
        self._ids_met: set[Id] = set()
        self._gathered: dict[int, Batch] = {}  # by sample, a batch of that one alone

    def _spellings(self, numbers: Iterable[int]) -> set[Id]:
        """Return these samples' ids, in each Unicode form."""
        return {form for key in self.registry.ids(numbers) for form in forms_of(key)}

    def _by_id(self, numbers: np.ndarray) -> dict[Id, int]:
        return dict(zip(self.registry.ids(numbers.tolist()), numbers.tolist(), strict=True))

    def _batches(self) -> Iterator[tuple[Batch, list[Id]]]:
        """Yield each of the user's batches with its ids."""
        for batch in self.original:
            if batch is not None:
                yield batch, ids_in(batch, self.ids_from_batch)

    def confirm(self) -> None:
        if self._met_known_id is False:
            raise RequestError(_UNKNOWN_IDS)

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        self.excluded -= self._spellings(numbers.tolist())

    def __iter__(self) -> Iterator[Batch]:
        is_empty = True
        for batch, ids in self._batches():
            if ids and self._id_types.isdisjoint(map(type, ids)):  # no need to wait for `confirm`
                raise RequestError(_UNKNOWN_IDS)
            self._met_known_id = self._met_known_id or any(0 <= self._number(key) < self._known_count for key in ids)
            self._ids_met.update(ids)
            if (retained := self._without_excluded(batch, ids)) is not None:
                is_empty = False
                yield retained
        if is_empty:
            raise RequestError(NOTHING_LEFT)

    def _without_excluded(self, batch: Batch, ids: list[Id]) -> Batch | None:
        """Return the batch without the excluded samples, or None if it cannot be cut or too little of it is left."""
        allowed = [self._allows(key) for key in ids]
        if all(allowed):
            return batch
        kept = np.flatnonzero(allowed).tolist()
        if self.fixed_batches and kept:
            kept = filled(kept, allowed)
        return select_samples(batch, kept, len(ids)) if len(kept) > 1 else None  # BatchNorm needs two samples

    def _number(self, key: Id) -> int:
        return int(self.registry.find([key])[0])

    def _allows(self, key: Id) -> bool:
        if key in self.excluded:
            return False
        if self._known_safe is None:
            return True
        number = self._number(key)
        if 0 <= number < len(self._known_safe) and self._known_safe[number]:
            return True
        self.notices = [UNLABELLED]
        return False

    def pass_length(self) -> None:
        """Return None, since a stream may never end."""

    def whole_pass(self, batches: int) -> Iterable[Batch]:
        return islice(self, batches)

    def present(self) -> np.ndarray:
        return self.registry.numbers([key for key in self._ids_met if key in self.registry])

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Iterable[Batch]:
        if batches is None:
            return self
        return Epochs(lambda _: islice(chain.from_iterable(repeat(self)), batches), batches, self.original)

    def keys_of(self, numbers: np.ndarray) -> dict[int, Hashable]:
        loader = self.original
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise CannotMeasure(_NO_INDICES)
        wanted = self._by_id(numbers)
        found: dict[int, Hashable] = {}
        batched = draws_lists(loader)
        indices = _dataset_indices(loader, batched)

        # Ids are often the indices themselves, which saves a pass over the dataset.
        for key in _among(wanted, indices):
            batch = fetch_batch(loader, [key] if batched else key)
            if batch is None or ids_in(batch, self.ids_from_batch) != [key]:
                break
            found[wanted.pop(key)] = key

        if not wanted:
            indices = []
        single_samples = loader_like(loader, [[index] if batched else index for index in indices])
        for index, batch in zip(indices, single_samples, strict=True):
            ids = [] if batch is None else ids_in(batch, self.ids_from_batch)
            if len(ids) > 1:
                raise CannotMeasure(_NO_INDICES)
            if ids and ids[0] in wanted:
                found[wanted.pop(ids[0])] = index
            if not wanted:
                break
        return found

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        wanted = self._by_id(numbers)
        for batch, ids in self._batches():
            for place, key in enumerate(ids):
                if key in wanted:
                    sample = batch if len(ids) == 1 else select_samples(batch, [place], len(ids))
                    if sample is None:
                        raise CannotMeasure("Cannot cut one sample out of a batch. Pass `data` with a batch size of 1.")
                    self._gathered[wanted.pop(key)] = sample
            if not wanted:
                break
        return np.array(list(wanted.values()), dtype=np.int64)

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        return ((1, self._gathered[number]) for number in numbers)


def _dataset_indices(loader: DataLoader, batched: bool) -> Sequence[Hashable]:
    """Return all of the dataset's positions if the sampler draws positions, or else the keys that it draws."""
    draws = draws_of(loader)
    keys = list(dict.fromkeys(chain.from_iterable(draws) if batched else draws))
    are_integers = all(isinstance(key, (int, np.integer, Tensor)) for key in keys)
    if isinstance(loader.dataset, Sized) and are_integers and max(keys, default=0) < len(loader.dataset):
        return range(len(loader.dataset))
    return keys


def _among(ids: Iterable[Id], indices: Sequence[Hashable]) -> list[Id]:
    """Return the ids that are also indices of the dataset."""
    if isinstance(indices, range):
        return [key for key in ids if type(key) is int and key in indices]  # a range would scan itself for a string
    known = set(indices)
    return [key for key in ids if key in known]
