"""Opens the user's training loaders for a request, after checking that their samples are those of the store."""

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
    """The request's ids would select other rows than the user means. This stops even a method that needs no data."""


@dataclass
class _WholeBatches:
    """Yields a CombinedLoader's batches as `training_step` gets them, which is where `ids_from_batch` finds its ids."""

    combined: Iterable[tuple[Batch, int, int]]

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch, _, _ in self.combined)


def whole_batches(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Iterate over the result of `recombine`, without the indices that a CombinedLoader adds to each batch."""
    return iter(_WholeBatches(loader) if hasattr(loader, "flattened") else loader)


def recombine(combined: CombinedLoader, sources: list[Source], loaders: list[Iterable[Batch]]) -> Iterable[Batch]:
    """Return `loaders`, one for each source, in the structure of the user's `combined` loader."""
    if isinstance(sources[0], Stream):
        return loaders[0]
    combined = copy.copy(combined)
    combined.flattened = loaders
    combined.limits = None
    return combined


def map_samples(loaders: list[DataLoader], selection: Selection) -> SampleMap:
    """Return the loaders' SampleMap. Raise if their samples cannot be identified with certainty."""
    if opaque := [reason for reason in map(why_opaque, loaders) if reason]:
        raise RequestError(f"Cannot see into `data`: {opaque[0]}. Pass the training DataLoader, or `ids_from_batch`.")
    transaction = selection.transaction
    known = transaction.registry.size  # the SampleMap gives new samples the numbers from here on
    pipelines = [Pipeline(loader.dataset) for loader in loaders]
    samples = SampleMap(pipelines, selection.ids, transaction.registry, transaction.manifest.dataset, RequestError)
    if all((samples.of_rows(loader) >= known).all() for loader in range(len(loaders))):
        raise RequestError("The store knows none of the data's ids. Give ids of the type and form used at training.")
    if samples.ids_are_wrapper_positions:
        _check_wrapper_positions(samples, selection.named)
    return samples


def _check_wrapper_positions(samples: SampleMap, named: list[Id]) -> None:
    """Raise if an old store's ids index the wrapper, and the request may mean rows of the base dataset."""
    translated = samples.to_wrapper_positions([int(key) for key in named])
    ids_differ = any(ids != [key] for key, ids in translated.items())
    # The store's groups are right, unless the list of labels was as long as the base dataset too.
    groups_are_ambiguous = not named and samples.size == samples.registry.size
    if ids_differ or groups_are_ambiguous:
        ids = sorted({key for found in translated.values() for key in found})
        rows = f" Rows {listed(named)} of the base dataset are its samples {listed(ids) or 'none'}." if named else ""
        raise WrongRows(
            "An earlier release recorded this store by the positions of a wrapper, which are not those of the dataset "
            f"beneath it.{rows} To go by the wrapper's positions, pass sample_ids=range({samples.registry.size})."
        )


def open_sources(combined: CombinedLoader, selection: Selection, samples: SampleMap | None = None) -> list[Source]:
    """Return a Source for each loader in `combined`, or one for them all if the ids are in the batches."""
    loaders = combined.flattened
    ids = selection.ids
    if ids.ids_from_batch is not None:
        whole = loaders[0] if combined.iterables is loaders[0] else _WholeBatches(combined)
        return [Stream(whole, ids.ids_from_batch, selection)]
    samples = samples or map_samples(loaders, selection)
    checks = RowChecks(samples, selection.transaction) if ids.check_data else None
    was_compared = checks is not None and checks.before_request(selection.requested, loaders[0])
    sources: list[Source] = []
    for number, loader in enumerate(loaders):
        reader = Reader(loader, samples.pipelines[number], takes_fingerprints=ids.check_data)
        reader.listener = partial(_check_batch, checks, number) if checks else None
        sources.append(Indexed(loader, samples, number, reader, selection))
    if not was_compared and samples.keys is None:
        sources[0].notices.append(_UNCHECKED)
    return sources


def _check_batch(checks: RowChecks, loader: int, reads: Reads) -> None:
    if len(reads.fingerprinted):
        checks.refuse_changes(checks.samples.of_rows(loader, reads.fingerprinted), reads.fingerprints)


def rows_of(loaders: list[DataLoader], selection: Selection, numbers: np.ndarray) -> dict[int, object]:
    """Return the base datasets' items for these samples, by number. Raise if they changed since training."""
    samples = map_samples(loaders, selection)
    if selection.ids.check_data:
        RowChecks(samples, selection.transaction).before_request(numbers, loaders[0])
    return {number: base.dataset[row] for number, (base, row) in samples.locate(numbers).items()}
