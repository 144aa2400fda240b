"""Validation data without the forgotten samples, and without any that were trained on."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from torch.utils.data import DataLoader

from lightning_amnesia.errors import AmnesiaError, Notice
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.samples.batches import Batch, select_samples
from lightning_amnesia.samples.ids import ids_in
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.order import drawn_rows
from lightning_amnesia.samples.owners import as_texts, named, names_in
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.source import Source, draws_lists, loader_like
from lightning_amnesia.samples.stream import Stream
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.receipt import Subject
from lightning_amnesia.store.transaction import Transaction

_MOST_BATCHES = 100  # of a stream, as for the validation loss


def samples_in(loader: object, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The indices that a further loader draws, and the number of each, or -1. Empty if we cannot tell."""
    if isinstance(source, Indexed) and isinstance(loader, DataLoader) and why_opaque(loader) is None:
        with suppress(AmnesiaError):
            numbers, indices = source.samples.of_other(Pipeline(loader.dataset)), drawn_rows(loader)
            return indices, numbers[indices]
    return np.arange(0), np.arange(0)


class HeldOut:
    """A validation loader, and whose its items are."""

    def __init__(self, loader: Iterable[Batch], source: Source, transaction: Transaction) -> None:
        self.loader, self.source, self.registry = loader, source, transaction.registry
        self.indices, self.numbers = samples_in(loader, source)
        self.was_trained = False  # all that `without` has left of it
        self.ids = self.labels = np.full(len(self.indices), "", object)
        if len(self.indices):
            assert isinstance(loader, DataLoader)
            run = transaction.manifest.training
            names = names_in(Pipeline(loader.dataset), run.id_column, run.group_column)
            self.ids, self.labels = (each[self.indices] for each in names)

    def among(self, subject: Subject) -> list[Id] | None:
        """Those of its names that have items here. None if the items do not say whose they are."""
        registry, numbers, ids, labels = self.registry, self.numbers, self.ids, self.labels
        if isinstance(self.source, Stream):
            keys = self._streamed_ids(self.source)
            numbers, ids, labels = registry.find(keys), np.array(as_texts(keys), object), np.full(len(keys), "", object)
        samples, groups = [*subject.samples, *subject.absent_samples], [*subject.groups, *subject.absent_groups]
        present, texts, names = set(numbers[numbers >= 0].tolist()), set(ids.tolist()), set(labels.tolist())
        by_id = zip(samples, registry.find(samples).tolist(), as_texts(samples), strict=True)
        found = [key for key, number, text in by_id if number in present or text in texts]
        by_label = zip(groups, as_texts(groups), strict=True)
        found += [label for label, text in by_label if text in names or present & registry.groups.get(label, set())]
        owned = np.append(registry.groups.of_samples(registry.size), -1)[numbers] >= 0
        known = ((numbers >= 0) | (ids != "") | (not samples)) & (owned | (labels != "") | (not groups))
        return found if found or (len(known) and known.all()) else None

    def _streamed_ids(self, source: Stream) -> list[Id]:
        """Empty if there are none, or too many to go through."""
        with suppress(AmnesiaError), isolate_rng(0, self.loader):
            ids = [ids_in(batch, source.how) for batch in islice(self.loader, _MOST_BATCHES + 1) if batch is not None]
            return list(chain.from_iterable(ids)) if len(ids) <= _MOST_BATCHES else []
        return []

    def without(
        self, excluded: set[int], barred: tuple[list[Id], list[Id]], seen: np.ndarray, notices: list[Notice]
    ) -> Iterable[Batch] | None:
        """`barred` has ids and labels, for rows that the store never met. None if nothing is left."""
        loader, source, numbers, was_seen = self.loader, self.source, self.numbers, np.append(seen, False)
        if isinstance(source, Stream):
            return _WithoutIds(loader, source) if source.excluded else loader
        gone = np.isin(numbers, list(excluded)) | named(self.ids, barred[0]) | named(self.labels, barred[1])
        trained = was_seen[numbers.clip(max=len(seen))] & ~gone
        self.was_trained = bool(trained.any() and (trained | gone).all())
        if trained.any():
            outcome = "So nothing was measured on unseen data." if self.was_trained else "They were left out."
            text = f"{trained.sum():,} of the {len(numbers):,} validation samples have been trained on. {outcome}"
            notices.append(Notice("validation-trained", text))
        if not self.was_trained:
            gone |= trained
        if not gone.any() or gone.all():
            return None if gone.any() else loader
        assert isinstance(loader, DataLoader)
        kept, size = self.indices[~gone].tolist(), loader.batch_size or getattr(loader.sampler, "batch_size", 1)
        batches = [kept[at : at + size] for at in range(0, len(kept), size)]
        return loader_like(loader, batches if draws_lists(loader) else kept)


@dataclass
class _WithoutIds:
    loader: Iterable[Batch]
    source: Stream

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            with suppress(AmnesiaError):  # validation batches need have no ids
                ids = ids_in(batch, self.source.how)
                kept = [place for place, key in enumerate(ids) if key not in self.source.excluded]
                batch = batch if len(kept) == len(ids) else select_samples(batch, kept, len(ids)) if kept else None
            if batch is not None:
                yield batch
