"""Opening the user's training data as sources, once we are sure which sample is which."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.loader_hook import why_opaque
from lightning_amnesia.samples import probes
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import NOT_CHECKED, SampleIds, check_unique
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.positions import Positions
from lightning_amnesia.samples.source import Selection, Source
from lightning_amnesia.samples.stream import Stream
from lightning_amnesia.store.transaction import Transaction

_UNCHECKED = Notice(
    "data-unchecked",
    "No row of the data could be compared with training, so we trusted that positions have not shifted.",
)


@dataclass
class _WholeBatches:
    """A CombinedLoader's batches as `training_step` gets them, which is where `ids_from_batch` finds its ids."""

    combined: Iterable[tuple[Batch, int, int]]

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch, _, _ in self.combined)


def whole_batches(loader: Iterable[Batch]) -> Iterator[Batch]:
    """The batches of what `recombine` made."""
    return iter(_WholeBatches(loader) if hasattr(loader, "flattened") else loader)


def recombine(combined: CombinedLoader, sources: list[Source], loaders: list[Iterable[Batch]]) -> Iterable[Batch]:
    """The sources' new loaders, in the structure that the user's had."""
    if isinstance(sources[0], Stream):
        return loaders[0]
    combined = copy.copy(combined)
    combined.flattened, combined.limits = loaders, None
    return combined


def open_sources(combined: CombinedLoader, selection: Selection) -> list[Source]:
    """One source per loader of a CombinedLoader. Refuses data whose samples we cannot name with certainty."""
    loaders, ids, transaction, excluded = combined.flattened, selection.ids, selection.transaction, selection.excluded
    if ids.ids_from_batch is not None:
        whole = loaders[0] if combined.iterables is loaders[0] else _WholeBatches(combined)
        return [Stream(whole, ids.ids_from_batch, selection)]
    if opaque := [reason for reason in map(why_opaque, loaders) if reason]:
        raise RequestError(f"Cannot see into `data`: {opaque[0]}. Pass the training DataLoader, or `ids_from_batch`.")
    positions = Positions(loaders)
    if ids.sample_ids is not None:
        check_unique(ids.sample_ids)
        if len(ids.sample_ids) != positions.size:
            raise RequestError(
                f"`sample_ids` has {len(ids.sample_ids):,} ids, but the dataset beneath any Subset has "
                f"{positions.size:,} rows. Give one id per row of the data as it is today."
            )
        if not any(key in transaction.registry for key in ids.sample_ids):
            raise RequestError("The store knows none of `sample_ids`. Give ids of the type and form used at training.")
        numbers = transaction.registry.enrol(ids.sample_ids)
    elif transaction.registry.keyed:
        raise RequestError("This store knows its samples by id. Pass `sample_ids`, the ids of `data` as it is today.")
    elif positions.ambiguous:
        raise RequestError("`data` draws from several base datasets. Pass `sample_ids`, one per row, end to end.")
    else:
        numbers = np.arange(positions.size)
    by_loader = [numbers[known] for known in positions.maps]
    checked = _check_samples(loaders, by_loader, positions.size, ids, transaction, excluded)
    sources: list[Source] = [Indexed(*pair, selection) for pair in zip(loaders, by_loader, strict=True)]
    if not checked:
        sources[0].notices.append(_UNCHECKED)
    return sources


def _check_samples(
    loaders: list[DataLoader],
    numbers: list[np.ndarray],
    size: int,
    ids: SampleIds,
    transaction: Transaction,
    excluded: set[int],
) -> bool:
    """Raises if the samples are not what their ids or positions say. Returns whether ids or checksums back them."""
    recorded, by_id, compared = transaction.manifest.dataset, ids.sample_ids is not None, 0
    reason = None if by_id else probes.why_resized(recorded, size)
    if not reason and ids.check_data:
        compared, differing = probes.compare(recorded.get("probes", []), loaders, numbers, excluded)
        reason = probes.why_changed(compared, differing, by_id)
    if reason:
        remedy = (
            "Pass `sample_ids` in the order of the rows as they are today."
            if by_id
            else "If rows were deleted or moved, positions have shifted. Pass `sample_ids` with each row's original "
            "position, or the dataset as it was."
        )
        raise RequestError(
            f"`data` is not the dataset that the store numbered: {reason}. Repair could train on the samples to "
            f"forget. {remedy} {NOT_CHECKED}"
        )
    return by_id or compared > 0
