"""A loader whose sampling we cannot control: samples are removed from its batches after they are made."""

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
    SHOWN,
    UNLABELLED,
    Epochs,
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

_UNKNOWN = "The store knows none of the ids in `data`. Give ids of the type and form used at training."
_NO_INDICES = (
    "A replay must fetch single samples, and `data` cannot be indexed. Pass one DataLoader over a map-style dataset of "
    "the same samples, or use another method."
)


def label_stream(ids: SampleIds, registry: SampleRegistry) -> bool:
    """Enter the groups of samples whose ids are in their batches. Returns whether there are any."""
    groups, keys = ids.groups, ids.sample_ids
    if isinstance(groups, dict):
        registry.label((registry.enrol if keys is None else registry.numbers)(list(groups)), list(groups.values()))
    elif groups is not None:
        if not isinstance(groups, list) or not isinstance(keys, list):
            raise SetupError("With ids_from_batch, give groups as a dict from id to label, or add sample_ids.")
        if len(groups) != len(keys):
            raise SetupError(f"`groups` has {len(groups):,} labels for {len(keys):,} ids. Give one for each.")
        registry.label(registry.enrol(keys), groups)
    return groups is not None


class Stream(Source):
    def __init__(self, loader: Iterable[Batch], how: IdsFromBatch, selection: Selection) -> None:
        super().__init__(loader, selection.fixed_batches)
        registry = selection.transaction.registry
        self.how, self.registry, self.known_safe = how, registry, selection.known_safe
        self.excluded = {form for key in self.registry.ids(selection.excluded) for form in forms_of(key)}
        self.excluded.update(absent_samples(selection.transaction.manifest))
        self._present: set[Id] = set()
        self._samples: dict[int, Batch] = {}
        self._enrolled = self.registry.size
        self._types = registry.keys.kinds() if registry.keyed else {int}
        self._recognised: bool | None = None

    def confirm(self) -> None:
        if self._recognised is False:
            raise RequestError(_UNKNOWN)

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        self.excluded -= {form for key in self.registry.ids(numbers.tolist()) for form in forms_of(key)}

    def __iter__(self) -> Iterator[Batch]:
        empty = True
        for batch in (batch for batch in self.original if batch is not None):
            ids = ids_in(batch, self.how)
            if ids and self._types.isdisjoint(map(type, ids)):  # no need to wait for the end
                raise RequestError(_UNKNOWN)
            self._recognised = self._recognised or any(
                key in self.registry and self.registry.numbers([key])[0] < self._enrolled for key in ids
            )
            kept = [place for place, key in enumerate(ids) if self._allows(key)]
            self._present.update(ids)
            if len(kept) < len(ids):  # a batch that cannot be cut is left out whole
                kept = filled(kept, map(self._allows, ids)) if self.fixed and kept else kept
                batch = select_samples(batch, kept, len(ids)) if len(kept) > 1 else None
            if batch is not None:
                empty = False
                yield batch
        if empty:
            raise RequestError(NOTHING_LEFT)

    def _allows(self, key: Id) -> bool:
        if key in self.excluded or self.known_safe is None:
            return key not in self.excluded
        number = self.registry.numbers([key])[0] if key in self.registry else len(self.known_safe)
        if number < len(self.known_safe) and self.known_safe[number]:
            return True
        self.notices = [UNLABELLED]
        return False

    def pass_length(self) -> None:
        """Unknown: a stream may never end."""

    def whole_pass(self, batches: int) -> Iterable[Batch]:
        return islice(self, batches)

    def present(self) -> np.ndarray:
        return self.registry.numbers([key for key in self._present if key in self.registry])

    def __getattr__(self, name: str) -> object:
        if name in SHOWN:
            return getattr(self.original, name)
        raise AttributeError(name)

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Iterable[Batch]:
        if batches is None:
            return self
        return Epochs(lambda _: islice(chain.from_iterable(repeat(self)), batches), batches, self.original)

    def keys_of(self, numbers: np.ndarray) -> dict[int, Hashable]:
        """Reads the dataset once, but first tries the ids that are among its indices."""
        loader = self.original
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise CannotMeasure(_NO_INDICES)
        wanted = dict(zip(self.registry.ids(numbers.tolist()), numbers.tolist(), strict=True))
        found, lists = dict[int, Hashable](), draws_lists(loader)
        keys = _dataset_keys(loader, lists)
        known = keys if isinstance(keys, range) else set(keys)
        for key in [key for key in wanted if (type(key) is int or known is not keys) and key in known]:
            if (batch := fetch_batch(loader, [key] if lists else key)) is None or ids_in(batch, self.how) != [key]:
                break
            found[wanted.pop(key)] = key
        keys = keys if wanted else []
        for index, batch in zip(keys, loader_like(loader, [[key] if lists else key for key in keys]), strict=True):
            ids = [] if batch is None else ids_in(batch, self.how)
            if len(ids) > 1:
                raise CannotMeasure(_NO_INDICES)
            if ids and ids[0] in wanted:
                found[wanted.pop(ids[0])] = index
            if not wanted:
                break
        return found

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        wanted = dict(zip(self.registry.ids(numbers.tolist()), numbers.tolist(), strict=True))
        for batch in (batch for batch in self.original if batch is not None):
            ids = ids_in(batch, self.how)
            for place, key in enumerate(ids):
                if key in wanted:
                    sample = batch if len(ids) == 1 else select_samples(batch, [place], len(ids))
                    if sample is None:
                        raise CannotMeasure("Cannot cut one sample out of a batch. Pass `data` with a batch size of 1.")
                    self._samples[wanted.pop(key)] = sample
            if not wanted:
                break
        return np.array(list(wanted.values()), dtype=np.int64)

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        return ((1, self._samples[number]) for number in numbers)


def _dataset_keys(loader: DataLoader, lists: bool) -> Sequence[Hashable]:
    """All positions if the sampler draws positions, or else the keys that it draws."""
    draws = draws_of(loader)
    keys = list(dict.fromkeys(chain.from_iterable(draws) if lists else draws))
    if isinstance(loader.dataset, Sized) and all(isinstance(key, (int, np.integer, Tensor)) for key in keys):
        return range(len(loader.dataset)) if max(keys, default=0) < len(loader.dataset) else keys
    return keys
