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

_MOST_BATCHES = 100  # of a validation stream that are searched for ids


def samples_in(loader: object, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the dataset indices that another loader draws, and each one's sample number, or -1 if it has none.

    Both arrays are empty if the loader's items cannot be traced to the training data.
    """
    if isinstance(source, Indexed) and isinstance(loader, DataLoader) and why_opaque(loader) is None:
        with suppress(AmnesiaError):
            numbers = source.samples.of_other(Pipeline(loader.dataset))
            indices = drawn_rows(loader)
            return indices, numbers[indices]
    return np.arange(0), np.arange(0)


class HeldOut:
    """A validation loader, with the sample number, id and group label of each item, as far as those are known."""

    def __init__(self, loader: Iterable[Batch], source: Source, transaction: Transaction) -> None:
        self.was_trained = False  # set by `without`: whether all the items that it left were trained on
        self._loader = loader
        self._source = source
        self._registry = transaction.registry
        self._indices, self._numbers = samples_in(loader, source)
        self._ids = self._labels = np.empty(0, object)  # as texts, which are empty where they are not known
        if len(self._indices):
            assert isinstance(loader, DataLoader)
            run = transaction.manifest.training
            ids, labels = names_in(Pipeline(loader.dataset), run.id_column, run.group_column)
            self._ids = ids[self._indices]
            self._labels = labels[self._indices]

    def among(self, subject: Subject) -> list[Id] | None:
        """Return the subject's ids and group labels that have validation items, or None if that cannot be told."""
        registry = self._registry
        numbers, ids, labels = self._identities()
        samples = [*subject.samples, *subject.absent_samples]
        groups = [*subject.groups, *subject.absent_groups]
        present_numbers = set(numbers[numbers >= 0].tolist())
        present_ids = set(ids.tolist())
        present_labels = set(labels.tolist())

        found = []
        for key, number, text in zip(samples, registry.find(samples).tolist(), as_texts(samples), strict=True):
            if number in present_numbers or text in present_ids:
                found.append(key)
        for label, text in zip(groups, as_texts(groups), strict=True):
            if text in present_labels or present_numbers & registry.groups.get(label, set()):
                found.append(label)
        if found:
            return found

        # "None of them" is only certain if every item could have been recognised.
        group_of_sample = np.append(registry.groups.of_samples(registry.size), -1)  # the last is for the number -1
        has_id = (numbers >= 0) | (ids != "")
        has_group = (group_of_sample[numbers] >= 0) | (labels != "")
        if not len(numbers) or (samples and not has_id.all()) or (groups and not has_group.all()):
            return None
        return []

    def _identities(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the items' sample numbers, ids and group labels. A stream is read for them."""
        if not isinstance(self._source, Stream):
            return self._numbers, self._ids, self._labels
        keys = self._streamed_ids(self._source)
        return self._registry.find(keys), np.array(as_texts(keys), object), np.full(len(keys), "", object)

    def _streamed_ids(self, source: Stream) -> list[Id]:
        """Return the ids in the loader's batches, or [] if they have none or there are too many batches."""
        try:
            with isolate_rng(0, self._loader):
                batches = islice(self._loader, _MOST_BATCHES + 1)
                ids = [ids_in(batch, source.ids_from_batch) for batch in batches if batch is not None]
        except AmnesiaError:
            return []
        return list(chain.from_iterable(ids)) if len(ids) <= _MOST_BATCHES else []

    def without(
        self, excluded: set[int], barred: tuple[list[Id], list[Id]], seen: np.ndarray, notices: list[Notice]
    ) -> Iterable[Batch] | None:
        """Return a loader without the `excluded` samples and the trained ones, or None if nothing is left.

        `barred` has ids and group labels, for rows that the store never met. `seen` marks the samples that were trained
        on. Those stay if there are no others, and `was_trained` then says so.
        """
        if isinstance(self._source, Stream):
            return _WithoutIds(self._loader, self._source) if self._source.excluded else self._loader
        numbers = self._numbers
        barred_ids, barred_labels = barred
        dropped = np.isin(numbers, list(excluded)) | named(self._ids, barred_ids) | named(self._labels, barred_labels)
        was_seen = np.append(seen, False)  # the last is for the number -1, and for samples that are new to the store
        trained = was_seen[numbers.clip(max=len(seen))] & ~dropped
        self.was_trained = bool(trained.any() and (trained | dropped).all())
        if trained.any():
            outcome = "So nothing was measured on unseen data." if self.was_trained else "They were left out."
            text = f"{trained.sum():,} of the {len(numbers):,} validation samples have been trained on. {outcome}"
            notices.append(Notice("validation-trained", text))
        if not self.was_trained:
            dropped |= trained
        if not dropped.any():
            return self._loader
        if dropped.all():
            return None
        assert isinstance(self._loader, DataLoader)
        return _loader_of(self._indices[~dropped].tolist(), like=self._loader)


def _loader_of(indices: list[int], like: DataLoader) -> DataLoader:
    """Return a loader like the given one that draws only these indices, in order."""
    if not draws_lists(like):
        return loader_like(like, indices)
    size = like.batch_size or getattr(like.sampler, "batch_size", 1)
    return loader_like(like, [indices[start : start + size] for start in range(0, len(indices), size)])


@dataclass
class _WithoutIds:
    """A validation loader's batches, without the rows whose ids the training stream excludes."""

    loader: Iterable[Batch]
    source: Stream

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            with suppress(AmnesiaError):  # validation batches need have no ids
                ids = ids_in(batch, self.source.ids_from_batch)
                kept = [row for row, key in enumerate(ids) if key not in self.source.excluded]
                if len(kept) < len(ids):
                    batch = select_samples(batch, kept, len(ids)) if kept else None
            if batch is not None:
                yield batch
