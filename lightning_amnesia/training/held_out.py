"""Validation data without the forgotten samples, and without trained ones that a new split has put there."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch.utils.data import DataLoader

from lightning_amnesia.errors import AmnesiaError, Notice
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.samples.batches import Batch, select_samples
from lightning_amnesia.samples.ids import ids_in
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.order import drawn_rows
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.source import Source, draws_lists, loader_like
from lightning_amnesia.samples.stream import Stream


def samples_in(loader: object, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The indices that a further loader draws, and the number of each, or -1. Empty if we cannot tell."""
    if isinstance(source, Indexed) and isinstance(loader, DataLoader) and why_opaque(loader) is None:
        with suppress(AmnesiaError):
            numbers, indices = source.samples.of_other(Pipeline(loader.dataset)), drawn_rows(loader)
            return indices, numbers[indices]
    return np.arange(0), np.arange(0)


def held_out(
    loader: Iterable[Batch], source: Source, excluded: set[int], seen: np.ndarray, notices: list[Notice]
) -> Iterable[Batch] | None:
    """None if nothing is left."""
    if isinstance(source, Stream):
        return _WithoutIds(loader, source) if source.excluded else loader
    (indices, numbers), was_seen = samples_in(loader, source), np.append(seen, False)
    gone = np.isin(numbers, list(excluded))
    trained = was_seen[numbers.clip(max=len(seen))] & ~gone
    if trained.any():
        is_new_split = not was_seen[source.present().clip(max=len(seen))].all() and not (trained | gone).all()
        outcome = "They were left out." if is_new_split else "So its loss says little of unseen data."
        text = f"{trained.sum():,} of the {len(numbers):,} validation samples have been trained on. {outcome}"
        notices.append(Notice("validation-trained", text))
        gone |= trained & is_new_split
    if not gone.any() or gone.all():
        return None if gone.any() else loader
    assert isinstance(loader, DataLoader)
    kept, size = indices[~gone].tolist(), loader.batch_size or getattr(loader.sampler, "batch_size", 1)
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
