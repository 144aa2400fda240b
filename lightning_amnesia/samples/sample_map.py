"""Which sample each row and index of today's data is. Recording, requests and `retained()` all ask here."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.samples.ids import SampleIds, check_unique
from lightning_amnesia.samples.pipeline import Base, Pipeline, outer_positions
from lightning_amnesia.samples.reader import Reads
from lightning_amnesia.samples.tracked import column_of
from lightning_amnesia.store.format import NUMBER, VARIANT
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import DatasetRecord
from lightning_amnesia.store.registry import SampleRegistry

_WHICH = (
    "Say which: wrap the dataset that they go with, as track(dataset, ids=..., groups=...), and leave them out here."
)
_NONE = np.arange(0)


def has_ids(pipelines: Sequence[Pipeline]) -> bool:
    return any(base.tracked is not None and base.tracked.tracked_ids is not None for p in pipelines for base in p.bases)


class SampleMap:
    """Enrols the samples of some loaders. A *position* counts the rows of their base datasets, end to end."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        ids: SampleIds,
        registry: SampleRegistry,
        recorded: DatasetRecord,
        error: type[AmnesiaError],
    ) -> None:
        self.pipelines, self.registry, self.error, self._given = list(pipelines), registry, error, ids
        self.bases = list({id(base.dataset): base for pipeline in pipelines for base in pipeline.bases}.values())
        self.size = sum(base.size for base in self.bases)
        starts = np.cumsum([0, *(base.size for base in self.bases)]).tolist()
        self._firsts = {id(base.dataset): start for base, start in zip(self.bases, starts, strict=False)}
        self._outer_size, self._outer = self._wrappers_positions()
        self.keys = self._keys()
        self.is_outer = self._goes_by_the_wrapper(recorded)
        if problem := next((each.problem for each in pipelines if each.problem and not self.is_outer), None):
            raise error(problem)
        self._numbers = self._enrol(recorded)  # by position, or by the wrapper's
        self._by_row = [self._numbers_by_row(loader) for loader in range(len(self.pipelines))]

    def _positions(self, pipeline: Pipeline) -> np.ndarray:
        """By row."""
        firsts = (self._firsts[id(base.dataset)] for base in pipeline.bases)
        spans = [np.arange(at, at + base.size, dtype=np.int32) for at, base in zip(firsts, pipeline.bases, strict=True)]
        return np.concatenate([np.arange(0, dtype=np.int32), *spans])

    def _wrappers_positions(self) -> tuple[int, list[np.ndarray] | None]:
        """Their count, and each loader's by index. None where they are the base's."""
        if not any(pipeline.wrapped or pipeline.problem for pipeline in self.pipelines):
            return self.size, None
        size, outer = outer_positions([pipeline.top[0] for pipeline in self.pipelines])
        same = (
            not each.problem
            and (each.rows.min(initial=0) >= 0)
            and np.array_equal(self._positions(each)[each.rows], own)
            for each, own in zip(self.pipelines, outer, strict=True)
        )
        return size, None if size == self.size and all(same) else outer

    def _keys(self) -> list[Id] | None:
        given, tracked = self._given.sample_ids, [base.tracked for base in self.bases if base.tracked is not None]
        own = [each.tracked_ids for each in tracked if each.tracked_ids is not None]
        if own and len(own) < len(self.bases):
            raise self.error("Only some of the tracked datasets have `ids`. Give them to each.")
        keys = self._column(given) if isinstance(given, str) else given
        joined = own[0] if len(own) == 1 else list(chain.from_iterable(own))
        if own and keys is not None and keys != joined:
            raise self.error("The dataset has its ids from track(), and `sample_ids` are others. Leave those out.")
        if keys is not None and not own:
            check_unique(keys)
        return joined if own else keys

    def _column(self, name: str) -> list[Id]:
        return [value for base in self.bases for value in column_of(base.dataset, name)]

    def _goes_by_the_wrapper(self, recorded: DatasetRecord) -> bool:
        """A list of ids may have one for each of a wrapper's items, and earlier releases counted those."""
        if self._outer is None or has_ids(self.pipelines) or isinstance(self._given.sample_ids, str):
            return False
        if self.keys is None:
            return recorded.by_wrapper
        if self._fits_both(self.keys) and not (recorded.by_wrapper and not self.registry.keyed):
            raise self.error(f"`sample_ids` fit both a wrapper's items and the rows beneath it, which differ. {_WHICH}")
        return len(self.keys) == self._outer_size

    def _fits_both(self, values: Sequence[Id]) -> bool:
        if self._outer is None or not len(values) == self.size == self._outer_size:
            return False
        if any(pipeline.problem for pipeline in self.pipelines):
            return False
        pairs = (
            zip(self._positions(p)[p.rows].tolist(), own.tolist(), strict=True)
            for p, own in zip(self.pipelines, self._outer, strict=True)
        )
        return any(values[inner] != values[outer] for inner, outer in chain.from_iterable(pairs))

    def _enrol(self, recorded: DatasetRecord) -> np.ndarray:
        size, registry = self._outer_size if self.is_outer else self.size, self.registry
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
        if len(self.bases) > 1 and (len(self.pipelines) > 1 or self.pipelines[0].tangled):
            raise self.error(
                "The data draws from several base datasets, so a position does not name one sample. Wrap each in "
                f"track(dataset, ids=...), or pass `sample_ids` with {size:,} ids: one for each row, end to end."
            )
        if recorded.size is None and not registry.size:
            recorded.size = size
            registry.grow(size)
        if recorded.size != size:
            had = (
                "only seen it through ids" if recorded.size is None else f"{recorded.size:,} rows, and it has {size:,}"
            )
            raise self.error(
                f"This is not the dataset that the store numbered: the store has {had}. If rows were deleted or added, "
                "positions have shifted. Pass `sample_ids` with each row's original position; new rows take "
                "new numbers."
            )
        return np.arange(size, dtype=np.int32)

    def _numbers_by_row(self, loader: int) -> np.ndarray:
        pipeline = self.pipelines[loader]
        if not self.is_outer:
            return self._numbers if len(self.bases) == 1 else self._numbers[self._positions(pipeline)]
        numbers, known = np.full(pipeline.size, -1, np.int32), pipeline.rows >= 0
        numbers[pipeline.rows[known]] = self.of_indices(loader)[known]
        return numbers

    def of_rows(self, loader: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self._by_row[loader][rows].astype(np.int64)

    def of_indices(self, loader: int, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Each item's own sample, or -1 if it has none."""
        if self.is_outer:
            assert self._outer
            return self._numbers[self._outer[loader][indices]].astype(np.int64)
        rows = self.pipelines[loader].rows[indices]
        return np.where(rows >= 0, self.of_rows(loader, rows), -1)

    def items_of(self, loader: int, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """As `of_indices`, with a variant in the high bits where a sample has several items."""
        variants = None if self.is_outer else self.pipelines[loader].variants
        return self.of_indices(loader, indices) + (0 if variants is None else variants[indices] << VARIANT)

    def of_batch(self, loader: int, reads: Reads) -> tuple[np.ndarray, np.ndarray, bool]:
        """Its items, the other samples that they read, and whether an index has come to mean another row."""
        own = self.pipelines[loader].rows.take(reads.indices, mode="wrap")
        if own.shape == reads.rows.shape and (own == reads.rows).all():
            is_simple = not self.is_outer and self.pipelines[loader].variants is None
            return self.of_rows(loader, own) if is_simple else self.items_of(loader, reads.indices), _NONE, False
        moved = len(reads.rows) >= len(own) and not np.isin(own[own >= 0], reads.rows).all()
        if (moved and len(reads.rows) == len(own)) or own.min(initial=0) < 0:
            items, others = self.of_rows(loader, reads.rows), np.arange(0)
        else:
            items, others = self.items_of(loader, reads.indices), self.of_rows(loader, _without(reads.rows, own))
        if min(items.min(initial=0), others.min(initial=0)) < 0:
            raise self.error(
                f"An item read a row that has no id: `sample_ids` are those of a wrapper's items. {_WHICH}"
            )
        return items, others, moved

    def barred_rows(self, loader: int, numbers: Collection[int]) -> frozenset[int]:
        return frozenset(np.flatnonzero(np.isin(self._by_row[loader], list(numbers))).tolist() if numbers else ())

    def rows_of(self, numbers: np.ndarray) -> dict[int, tuple[Base, int]]:
        """Where today's data has these samples."""
        found: dict[int, tuple[Base, int]] = {}
        for pipeline, by_row in zip(self.pipelines, self._by_row, strict=True):
            for base in pipeline.bases:
                own = by_row[base.first : base.first + base.size]
                found |= {int(own[row]): (base, row) for row in np.flatnonzero(np.isin(own, numbers)).tolist()}
        return found

    def of_other(self, pipeline: Pipeline) -> np.ndarray:
        """By index of a further dataset, such as the validation data: its samples, as far as they are known, or -1."""
        numbers = np.full(pipeline.size + 1, -1, np.int64)
        for base in pipeline.bases:
            span, ids = slice(base.first, base.first + base.size), self._ids_of(base)
            shared = ((by_row, own) for p, by_row in zip(self.pipelines, self._by_row, strict=True) for own in p.bases)
            if found := next((pair for pair in shared if pair[1].dataset is base.dataset), None):
                numbers[span] = found[0][found[1].first :][: base.size]
            elif ids is not None:
                numbers[span] = self.registry.find(ids)
        return numbers[pipeline.rows]

    def _ids_of(self, base: Base) -> list[Id] | None:
        if base.tracked is not None and base.tracked.tracked_ids is not None:
            return base.tracked.tracked_ids
        try:
            return column_of(base.dataset, self._given.sample_ids) if isinstance(self._given.sample_ids, str) else None
        except AmnesiaError:
            return None

    def label(self) -> bool:
        """Enter the samples' groups. Returns whether there are any."""
        given, labelled = self._given.groups, False
        for base in self.bases:
            if base.tracked is not None and (groups := base.tracked.tracked_groups) is not None:
                self._label(groups, self._of_base(base))
                labelled = True
        if isinstance(given, str):
            for base in self.bases:
                self._label(column_of(base.dataset, given), self._of_base(base))
        elif isinstance(given, list):
            self._label_by_position(given)
        elif given is not None:
            self._label(given, self._numbers)
        return labelled or given is not None

    def _of_base(self, base: Base) -> np.ndarray:
        loader = next(n for n, pipeline in enumerate(self.pipelines) if any(each is base for each in pipeline.bases))
        return self._by_row[loader][base.first : base.first + base.size]

    def _label(self, groups: list[Id] | dict[Id, Id], numbers: np.ndarray) -> None:
        if isinstance(groups, dict):
            self.registry.label(self.registry.numbers(list(groups)), list(groups.values()))
        elif numbers.min(initial=0) < 0:
            self.registry.label(numbers[numbers >= 0], [groups[at] for at in np.flatnonzero(numbers >= 0).tolist()])
        else:
            self.registry.label(numbers, groups)

    def _label_by_position(self, labels: list[Id]) -> None:
        if self._fits_both(labels):
            raise self.error(f"`groups` fit both a wrapper's items and the rows beneath it, which differ. {_WHICH}")
        if len(labels) == len(self._numbers):
            self._label(labels, self._numbers)
        elif (
            self._outer and len(labels) == self._outer_size and all(p.rows.min(initial=0) >= 0 for p in self.pipelines)
        ):
            for loader, outer in enumerate(self._outer):
                self._label([labels[at] for at in outer.tolist()], self.of_indices(loader))
        elif self.is_outer and len(labels) == self.size:
            for pipeline, by_row in zip(self.pipelines, self._by_row, strict=True):
                self._label([labels[at] for at in self._positions(pipeline).tolist()], by_row)
        else:
            raise self.error(
                f"`groups` has {len(labels):,} labels, and the base dataset {self.size:,} rows. Give one for each."
            )

    def wrappers_ids(self, positions: Sequence[int]) -> dict[int, list[int]]:
        """For a store that counted a wrapper's items: those that read each of these positions."""
        assert self._outer
        inner = np.concatenate([np.append(self._positions(each), -1)[each.rows] for each in self.pipelines])
        return {at: np.unique(np.concatenate(self._outer)[inner == at]).tolist() for at in positions}

    @property
    def is_renumbered(self) -> bool:
        """Whether the store's ids are a wrapper's positions, though the user may take them for the base's."""
        return self.is_outer and self.keys is None and not any(pipeline.problem for pipeline in self.pipelines)


def _without(rows: np.ndarray, own: np.ndarray) -> np.ndarray:
    """`rows` less one of each of `own`."""
    return np.array(list((Counter(rows.tolist()) - Counter(own.tolist())).elements()), np.int64)


def numbers_of(items: np.ndarray) -> np.ndarray:
    return items & NUMBER
