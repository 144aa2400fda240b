"""A loader that we cannot see into: its batches are cut after they are made."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.recording.samples import IdsFromBatch, ids_in
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.unlearning.training.retained.source import NOTHING_LEFT, Epochs, Source, filled, select_samples

_UNKNOWN = "The store knows none of the ids in `data`. Give ids of the type and form used at training."


class Stream(Source):
    def __init__(
        self, loader: Any, how: IdsFromBatch, registry: SampleRegistry, excluded: set[int], fixed: bool
    ) -> None:
        super().__init__(loader, fixed)
        self.how, self.registry = how, registry
        self.excluded = set(self.registry.ids(excluded))
        self._samples: dict[int, Any] = {}
        self._enrolled = self.registry.size
        self._types = set(map(type, registry.ids(range(registry.size))))
        self._recognised: bool | None = None

    def confirm(self) -> None:
        if self._recognised is False:
            raise RequestError(_UNKNOWN)

    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        self.excluded -= set(self.registry.ids(numbers.tolist()))

    def __iter__(self) -> Iterator[Any]:
        empty = True
        for batch in (batch for batch in self.original if batch is not None):
            ids = ids_in(batch, self.how)
            if ids and self._types.isdisjoint(map(type, ids)):  # no need to wait for the end
                raise RequestError(_UNKNOWN)
            self._recognised = self._recognised or any(
                key in self.registry and self.registry.numbers([key])[0] < self._enrolled for key in ids
            )
            kept = [place for place, key in enumerate(ids) if key not in self.excluded]
            if len(kept) < len(ids):  # a batch that cannot be cut is left out whole
                kept = filled(kept, (key not in self.excluded for key in ids)) if self.fixed and kept else kept
                batch = select_samples(batch, kept, len(ids)) if len(kept) > 1 else None
            if batch is not None:
                empty = False
                yield batch
        if empty:
            raise RequestError(NOTHING_LEFT)

    def __getattr__(self, name: str) -> Any:
        if name in ("dataset", "batch_size"):  # as for Epochs
            return getattr(self.original, name)
        raise AttributeError(name)

    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Any:
        if batches is None:
            return self
        return Epochs(lambda _: islice(chain.from_iterable(repeat(self)), batches), batches, self.original)

    def gather(self, numbers: np.ndarray) -> np.ndarray:
        wanted = dict(zip(self.registry.ids(numbers.tolist()), numbers.tolist(), strict=True))
        for batch in (batch for batch in self.original if batch is not None):
            ids = ids_in(batch, self.how)
            for place, key in enumerate(ids):
                if key in wanted:
                    sample = batch if len(ids) == 1 else select_samples(batch, [place], len(ids))
                    if sample is None:
                        raise RequestError("Cannot cut one sample out of a batch. Pass data with a batch size of 1.")
                    self._samples[wanted.pop(key)] = sample
            if not wanted:
                break
        return np.array(list(wanted.values()), dtype=np.int64)

    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        return ((1, self._samples[number]) for number in numbers)
