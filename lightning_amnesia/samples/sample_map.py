"""Maps the rows and indices of the user's data to the store's sample numbers, for fits, requests and `retained()`.

An *index* is what a sampler draws, and an *item* is what the dataset returns for it. A *row* belongs to a base dataset,
and each pipeline numbers its own rows. A *position* counts the rows of all pipelines' base datasets, end to end.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.samples.ids import SampleIds, check_unique
from lightning_amnesia.samples.pipeline import Base, Pipeline, wrapper_positions
from lightning_amnesia.samples.reader import Reads
from lightning_amnesia.samples.tracked import column_of
from lightning_amnesia.store.format import SAMPLE_MASK, VARIANT_SHIFT
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import DatasetRecord
from lightning_amnesia.store.registry import SampleRegistry

_SAY_WHICH = (
    "Say which: wrap the dataset that they go with, as track(dataset, ids=..., groups=...), and leave them out here."
)
_NO_SAMPLES = np.arange(0)


def has_ids(pipelines: Sequence[Pipeline]) -> bool:
    """Return whether `track` gave ids to any of the base datasets."""
    return any(base.tracked_ids is not None for pipeline in pipelines for base in pipeline.bases)


def numbers_of(items: np.ndarray) -> np.ndarray:
    """Return the sample numbers in a result of `SampleMap.items_of`."""
    return items & SAMPLE_MASK


class BatchContents(NamedTuple):
    items: np.ndarray  # as `SampleMap.items_of` gives them
    partners: np.ndarray  # the further samples that were mixed into those items
    rows_moved: bool  # an index has read another row than it did when the pipeline was resolved


class SampleMap:
    """Gives each sample of some loaders its number, and enters new samples in the registry.

    A `loader` argument is an index into `pipelines`. Problems are raised as `error`.
    """

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        ids: SampleIds,
        registry: SampleRegistry,
        recorded: DatasetRecord,
        error: type[AmnesiaError],
    ) -> None:
        self.pipelines = list(pipelines)
        self.registry = registry
        self.error = error
        self._given = ids
        self._problems = [pipeline.problem for pipeline in pipelines if pipeline.problem]

        self.bases = list({id(base.dataset): base for pipeline in pipelines for base in pipeline.bases}.values())
        self.size = 0  # the number of positions
        self._first_positions: dict[int, int] = {}  # by the id of a base dataset
        for base in self.bases:
            self._first_positions[id(base.dataset)] = self.size
            self.size += base.size
        self._wrapper_size, self._wrapper_positions = self._find_wrapper_positions()

        self.keys = self._find_keys()  # the id at each position, or None if positions are the ids
        self._by_wrapper = self._counts_wrapper_items(recorded)
        if self._problems and not self._by_wrapper:
            raise error(self._problems[0])
        self._numbers = self._enrol(recorded)  # by position, or by the wrapper's position
        self._by_row = [self._numbers_by_row(loader) for loader in range(len(self.pipelines))]

    def of_rows(self, loader: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return each row's sample, or -1 if it has none."""
        return self._by_row[loader][rows].astype(np.int64)

    def of_indices(self, loader: int, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return each item's own sample, or -1 if it has none."""
        if self._by_wrapper:
            return self._numbers[self._wrapper_positions[loader][indices]].astype(np.int64)
        rows = self.pipelines[loader].rows[indices]
        return np.where(rows >= 0, self.of_rows(loader, rows), -1)

    def items_of(self, loader: int, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return `of_indices`, with high bits that tell apart several items of one sample, such as its crops."""
        numbers = self.of_indices(loader, indices)
        variants = None if self._by_wrapper else self.pipelines[loader].variants
        return numbers if variants is None else numbers + (variants[indices] << VARIANT_SHIFT)

    def of_batch(self, loader: int, reads: Reads) -> BatchContents:
        """Return the samples that a batch holds."""
        pipeline = self.pipelines[loader]
        own_rows = pipeline.rows.take(reads.indices, mode="wrap")
        if own_rows.shape == reads.rows.shape and (own_rows == reads.rows).all():  # the usual case
            if self._by_wrapper or pipeline.variants is not None:
                return BatchContents(self.items_of(loader, reads.indices), _NO_SAMPLES, rows_moved=False)
            return BatchContents(self.of_rows(loader, own_rows), _NO_SAMPLES, rows_moved=False)

        # Fewer reads than items mean that a cache has answered, and not that rows have moved.
        moved = len(reads.rows) >= len(own_rows) and not np.isin(own_rows[own_rows >= 0], reads.rows).all()
        if (moved and len(reads.rows) == len(own_rows)) or own_rows.min(initial=0) < 0:
            items = self.of_rows(loader, reads.rows)
            partners = _NO_SAMPLES
        else:
            items = self.items_of(loader, reads.indices)
            further_rows = Counter(reads.rows.tolist()) - Counter(own_rows.tolist())
            partners = self.of_rows(loader, np.array(list(further_rows.elements()), np.int64))
        if min(items.min(initial=0), partners.min(initial=0)) < 0:
            raise self.error(
                f"An item read a row that has no id: `sample_ids` are those of a wrapper's items. {_SAY_WHICH}"
            )
        return BatchContents(items, partners, moved)

    def of_other(self, pipeline: Pipeline) -> np.ndarray:
        """Return the sample of each item of another dataset, such as the validation data, or -1 if it is unknown."""
        numbers = np.full(pipeline.size + 1, -1, np.int64)  # the extra entry is for items whose row is -1
        column = self._given.sample_ids if isinstance(self._given.sample_ids, str) else None
        for base in pipeline.bases:
            if (shared := self._of_dataset(base.dataset)) is not None:
                numbers[base.span] = shared[: base.size]
            elif (ids := base.ids(column)) is not None:
                numbers[base.span] = self.registry.find(ids)
        return numbers[pipeline.rows]

    def barred_rows(self, loader: int, numbers: Collection[int]) -> frozenset[int]:
        """Return the rows of these samples, for `Reader.barred`."""
        if not numbers:
            return frozenset()
        return frozenset(np.flatnonzero(np.isin(self._by_row[loader], list(numbers))).tolist())

    def locate(self, numbers: np.ndarray) -> dict[int, tuple[Base, int]]:
        """Return the base dataset, and the index in it, of each of these samples that the data has."""
        found: dict[int, tuple[Base, int]] = {}
        for pipeline, by_row in zip(self.pipelines, self._by_row, strict=True):
            for base in pipeline.bases:
                in_base = by_row[base.span]
                for row in np.flatnonzero(np.isin(in_base, numbers)).tolist():
                    found[int(in_base[row])] = base, row
        return found

    def label(self) -> bool:
        """Enter the samples' groups in the registry. Return whether the data has any."""
        tracked = [(base, base.tracked_groups) for base in self.bases if base.tracked_groups is not None]
        for base, groups in tracked:
            self._label_base(base, groups)
        given = self._given.groups
        if isinstance(given, str):
            for base in self.bases:
                self._label_base(base, column_of(base.dataset, given))
        elif isinstance(given, list):
            self._label_by_position(given)
        elif given is not None:
            self._label(given, self._numbers)
        return bool(tracked) or given is not None

    @property
    def ids_are_wrapper_positions(self) -> bool:
        """Whether the store's ids are a wrapper's positions, which the user may take for the base dataset's."""
        return self._by_wrapper and self.keys is None and not self._problems

    def to_wrapper_positions(self, positions: Sequence[int]) -> dict[int, list[int]]:
        """Return, for each of these positions, the wrapper's positions whose items read it."""
        inner = np.concatenate([np.append(self._positions(each), -1)[each.rows] for each in self.pipelines])
        outer = np.concatenate(self._wrapper_positions)
        return {position: np.unique(outer[inner == position]).tolist() for position in positions}

    def _positions(self, pipeline: Pipeline) -> np.ndarray:
        """Return the position of each of the pipeline's rows."""
        positions = np.empty(pipeline.size, np.int32)
        for base in pipeline.bases:
            positions[base.span] = self._first_positions[id(base.dataset)] + np.arange(base.size, dtype=np.int32)
        return positions

    def _find_wrapper_positions(self) -> tuple[int, list[np.ndarray]]:
        """Return `wrapper_positions` of the loaders. The list is empty if they equal the base datasets' positions."""
        if not self._problems and not any(pipeline.wrapped for pipeline in self.pipelines):
            return self.size, []
        size, outer = wrapper_positions([pipeline.dataset for pipeline in self.pipelines])
        if self._problems or size != self.size or not self._every_item_has_a_row():
            return size, outer
        pairs = zip(self.pipelines, outer, strict=True)
        are_equal = all(np.array_equal(self._positions(pipeline)[pipeline.rows], own) for pipeline, own in pairs)
        return size, [] if are_equal else outer

    def _every_item_has_a_row(self) -> bool:
        return all(pipeline.rows.min(initial=0) >= 0 for pipeline in self.pipelines)

    def _find_keys(self) -> list[Id] | None:
        """Return the ids from `track` or from `sample_ids`, if there are any."""
        per_base = [base.tracked_ids for base in self.bases if base.tracked_ids is not None]
        if per_base and len(per_base) < len(self.bases):
            raise self.error("Only some of the tracked datasets have `ids`. Give them to each.")
        given = self._given.sample_ids
        if isinstance(given, str):
            given = [key for base in self.bases for key in column_of(base.dataset, given)]
        if not per_base:
            if given is not None:
                check_unique(given)
            return given
        tracked = per_base[0] if len(per_base) == 1 else list(chain.from_iterable(per_base))
        if given is not None and given != tracked:
            raise self.error("The dataset has its ids from track(), and `sample_ids` differ. Leave `sample_ids` out.")
        return tracked

    def _counts_wrapper_items(self, recorded: DatasetRecord) -> bool:
        """Return whether the samples are a wrapper's items, and not the rows beneath it.

        That is so if `sample_ids` has one id for each item, or if an earlier release numbered the store that way.
        """
        if not self._wrapper_positions or has_ids(self.pipelines) or isinstance(self._given.sample_ids, str):
            return False
        if self.keys is None:
            return recorded.by_wrapper
        store_decides = recorded.by_wrapper and not self.registry.keyed
        if self._is_ambiguous(self.keys) and not store_decides:
            raise self.error(
                f"`sample_ids` fit both a wrapper's items and the rows beneath it, which differ. {_SAY_WHICH}"
            )
        return len(self.keys) == self._wrapper_size

    def _is_ambiguous(self, values: Sequence[Id]) -> bool:
        """Return whether a list could go with the wrapper's items or with the base rows, with different results."""
        if not self._wrapper_positions or self._problems or not len(values) == self.size == self._wrapper_size:
            return False
        for pipeline, outer in zip(self.pipelines, self._wrapper_positions, strict=True):
            inner = self._positions(pipeline)[pipeline.rows]
            if any(values[row] != values[item] for row, item in zip(inner.tolist(), outer.tolist(), strict=True)):
                return True
        return False

    def _enrol(self, recorded: DatasetRecord) -> np.ndarray:
        """Enter the samples in the registry, and return the number of each position."""
        size = self._wrapper_size if self._by_wrapper else self.size
        registry = self.registry
        if self.keys is not None:
            if len(self.keys) != size:
                raise self.error(
                    f"`sample_ids` has {len(self.keys):,} ids, but the base dataset has {size:,} rows. Give one id for "
                    "each row of the data as it is today; several datasets count end to end."
                )
            return registry.enrol(self.keys).astype(np.int32)
        if registry.keyed:
            raise self.error(
                "This store knows its samples by id. Give them as at training: track(dataset, ids=...), `sample_ids` "
                "or `ids_from_batch`."
            )
        if len(self.bases) > 1 and (len(self.pipelines) > 1 or self.pipelines[0].interleaved):
            raise self.error(
                "The data draws from several base datasets, so a position does not name one sample. Wrap each in "
                f"track(dataset, ids=...), or pass `sample_ids` with {size:,} ids: one for each row, end to end."
            )
        if recorded.size is None and not registry.size:
            recorded.size = size
            registry.grow(size)
        if recorded.size != size:
            if recorded.size is None:
                difference = "the store has only seen it through ids"
            else:
                difference = f"the store has {recorded.size:,} rows, and it has {size:,}"
            raise self.error(
                f"This is not the dataset that the store numbered: {difference}. If rows were deleted or added, "
                "positions have shifted. Pass `sample_ids` with each row's original position; new rows take "
                "new numbers."
            )
        return np.arange(size, dtype=np.int32)

    def _numbers_by_row(self, loader: int) -> np.ndarray:
        pipeline = self.pipelines[loader]
        if not self._by_wrapper:
            return self._numbers if len(self.bases) == 1 else self._numbers[self._positions(pipeline)]
        numbers = np.full(pipeline.size, -1, np.int32)
        has_row = pipeline.rows >= 0
        numbers[pipeline.rows[has_row]] = self.of_indices(loader)[has_row]
        return numbers

    def _of_dataset(self, dataset: object) -> np.ndarray | None:
        """Return the sample of each row of `dataset`, or None if it is not one of the base datasets."""
        for pipeline, by_row in zip(self.pipelines, self._by_row, strict=True):
            for base in pipeline.bases:
                if base.dataset is dataset:
                    return by_row[base.span]
        return None

    def _label_base(self, base: Base, groups: list[Id] | dict[Id, Id]) -> None:
        numbers = self._of_dataset(base.dataset)
        assert numbers is not None
        self._label(groups, numbers)

    def _label(self, groups: list[Id] | dict[Id, Id], numbers: np.ndarray) -> None:
        """Enter a dict from id to label, or a list with one label for each of `numbers`."""
        if isinstance(groups, dict):
            self.registry.label(self.registry.numbers(list(groups)), list(groups.values()))
        elif numbers.min(initial=0) < 0:
            self.registry.label(numbers[numbers >= 0], [groups[at] for at in np.flatnonzero(numbers >= 0).tolist()])
        else:
            self.registry.label(numbers, groups)

    def _label_by_position(self, labels: list[Id]) -> None:
        """Enter a list of labels, which may have one for each base row, or one for each of a wrapper's items."""
        if self._is_ambiguous(labels):
            raise self.error(f"`groups` fit both a wrapper's items and the rows beneath it, which differ. {_SAY_WHICH}")
        if len(labels) == len(self._numbers):
            self._label(labels, self._numbers)
        elif self._wrapper_positions and len(labels) == self._wrapper_size and self._every_item_has_a_row():
            for loader, positions in enumerate(self._wrapper_positions):
                self._label([labels[at] for at in positions.tolist()], self.of_indices(loader))
        elif self._by_wrapper and len(labels) == self.size:
            for pipeline, by_row in zip(self.pipelines, self._by_row, strict=True):
                self._label([labels[at] for at in self._positions(pipeline).tolist()], by_row)
        else:
            raise self.error(
                f"`groups` has {len(labels):,} labels, and the base dataset {self.size:,} rows. Give one for each."
            )
