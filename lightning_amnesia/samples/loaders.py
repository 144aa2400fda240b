"""Opening the user's training data as sources, once we are sure which sample is which."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.reader import Reader, Reads
from lightning_amnesia.samples.row_checks import RowChecks
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.source import Selection, Source
from lightning_amnesia.samples.stream import Stream
from lightning_amnesia.store.ids import Id, listed

_UNCHECKED = Notice(
    "data-unchecked",
    "No row of the data could be compared with training, so we trusted that positions have not shifted.",
)


class WrongRows(RequestError):
    """The request would forget other rows than it names, even if it needs no data."""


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


def map_samples(loaders: list[DataLoader], selection: Selection) -> SampleMap:
    """Refuses data whose samples we cannot name with certainty."""
    if opaque := [reason for reason in map(why_opaque, loaders) if reason]:
        raise RequestError(f"Cannot see into `data`: {opaque[0]}. Pass the training DataLoader, or `ids_from_batch`.")
    registry, recorded = selection.transaction.registry, selection.transaction.manifest.dataset
    known, pipelines = registry.size, [Pipeline(loader.dataset) for loader in loaders]
    samples = SampleMap(pipelines, selection.ids, registry, recorded, RequestError)
    if all((samples.of_rows(loader) >= known).all() for loader in range(len(loaders))):
        raise RequestError("The store knows none of the data's ids. Give ids of the type and form used at training.")
    if samples.is_renumbered:
        _refuse_positions(samples, selection.named)
    return samples


def _refuse_positions(samples: SampleMap, named: list[Id]) -> None:
    """Its groups are right, unless they fitted the base dataset too."""
    translated = samples.wrappers_ids([int(key) for key in named])
    if any(ids != [key] for key, ids in translated.items()) or (not named and samples.size == samples.registry.size):
        ids = sorted({key for found in translated.values() for key in found})
        rows = f" Rows {listed(named)} of the base dataset are its samples {listed(ids) or 'none'}." if named else ""
        raise WrongRows(
            "An earlier release recorded this store by the positions of a wrapper, which are not those of the dataset "
            f"beneath it.{rows} To go by the wrapper's positions, pass sample_ids=range({samples.registry.size})."
        )


def open_sources(combined: CombinedLoader, selection: Selection, samples: SampleMap | None = None) -> list[Source]:
    """One for each loader of a CombinedLoader."""
    loaders, ids = combined.flattened, selection.ids
    if ids.ids_from_batch is not None:
        whole = loaders[0] if combined.iterables is loaders[0] else _WholeBatches(combined)
        return [Stream(whole, ids.ids_from_batch, selection)]
    samples = samples or map_samples(loaders, selection)
    checks = RowChecks(samples, selection.transaction) if ids.check_data else None
    checked = bool(checks and checks.before_request(selection.requested, loaders[0]))
    sources: list[Source] = []
    for number, loader in enumerate(loaders):
        reader = Reader(loader, samples.pipelines[number], takes_prints=ids.check_data)
        reader.listener = partial(_check, checks, number) if checks else None
        sources.append(Indexed(loader, samples, number, reader, selection))
    if not checked and samples.keys is None:
        sources[0].notices.append(_UNCHECKED)
    return sources


def _check(checks: RowChecks, loader: int, reads: Reads) -> None:
    if len(reads.printed):
        checks.refuse_changes(checks.samples.of_rows(loader, reads.printed), reads.prints)


def rows_of(loaders: list[DataLoader], selection: Selection, numbers: np.ndarray) -> dict[int, object]:
    """What the base datasets hold for these samples today, once that has been checked."""
    samples = map_samples(loaders, selection)
    if selection.ids.check_data:
        RowChecks(samples, selection.transaction).before_request(numbers, loaders[0])
    return {number: base.dataset[row] for number, (base, row) in samples.rows_of(numbers).items()}
