"""Which samples each training batch holds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
from torch.utils.data import DataLoader

from lightning_amnesia.errors import AmnesiaError, SetupError
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.internals.trainers import training_loaders
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds, ids_in
from lightning_amnesia.samples.order import surely_drawn
from lightning_amnesia.samples.pipeline import is_tracked
from lightning_amnesia.samples.reader import Reader, Reads
from lightning_amnesia.samples.row_checks import RowChecks
from lightning_amnesia.samples.sample_map import SampleMap, numbers_of
from lightning_amnesia.samples.stream import label_stream
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.people import absent_samples
from lightning_amnesia.store.standing import Standing, barred_samples
from lightning_amnesia.store.transaction import Transaction

_HIDDEN = (
    "A wrapper both mixes rows and keeps its items, so we cannot see what a kept item holds. Put the cache beneath "
    "track(), and the mixing above it."
)


def _forgotten_text(ids: list[Id]) -> str:
    return (
        f"forgotten samples, {listed(ids)}, so training stopped before learning from them. Train on "
        "callback.retained(dataset) or retained(dataset, deletions), which leave them out. If a forgotten group has "
        "come back, or this is somebody else with a like name, call Unlearner.readmit."
    )


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class _Part(NamedTuple):
    """One rank's share of a batch."""

    items: dict[int, np.ndarray]  # by loader
    others: np.ndarray  # the samples that they read besides their own
    refused: np.ndarray  # forgotten samples that the sampler drew
    printed: np.ndarray
    prints: np.ndarray


class BatchSamples:
    """Numbers the samples of each batch, over all ranks. It raises if one is forgotten."""

    def __init__(
        self, ids: SampleIds, transaction: Transaction, loader_hook: LoaderHook, ranks: Ranks, forgotten: set[int]
    ) -> None:
        self.ids, self.transaction, self.loader_hook, self.ranks = ids, transaction, loader_hook, ranks
        self.forgotten = forgotten
        self.samples: SampleMap | None = None  # of the present loaders, unless the ids are in the batches
        self.local = np.arange(0)  # this rank's part of the current batch
        self.parts: list[dict[int, np.ndarray]] = []  # the items of the current batch: each rank's, by loader
        self.rows_moved = False  # an index has come to mean another row under a running loader
        self.standing: Standing | None = None  # of a list of deletions
        self._hides = False
        is_listed = transaction.manifest.deletions is not None  # then the list has them
        if ids.ids_from_batch is not None and transaction.registry.keyed and not is_listed:
            self.forgotten.update(transaction.registry.enrol(absent_samples(transaction.manifest)).tolist())

    def pass_over(self) -> None:
        """A loader gave None instead of a batch."""
        if self.ids.ids_from_batch is None:
            self.loader_hook.fetches()

    def numbers(self, batch: Batch) -> np.ndarray:
        """The samples of the batch that is starting."""
        registry, others, refused = self.transaction.registry, [np.arange(0)], [np.arange(0)]
        if self.ids.ids_from_batch is not None:
            named = self.ranks.gather(ids_in(batch, self.ids.ids_from_batch))
            if self.standing and (
                on_the_list := [key for ids in named for key in ids if self.standing.ids.keeps_out(key)]
            ):
                raise SetupError(f"A batch holds {_forgotten_text(on_the_list)}")
            self.parts = [{0: registry.enrol(ids)} for ids in named]
        else:
            found = self.ranks.gather(self._part())
            self.parts, others, refused = (
                [p.items for p in found],
                [p.others for p in found],
                [p.refused for p in found],
            )
            self._take_prints(found)
        own = [numbers_of(_joined(list(loaders.values()))) for loaders in self.parts]
        self.local, numbers = own[self.ranks.rank], _joined([*own, *filter(len, others)])
        self.transaction.manifest.dataset.mixes |= any(map(len, others))
        if self._hides and self.transaction.manifest.dataset.mixes:
            raise SetupError(_HIDDEN)
        if self.forgotten and (met := self.forgotten.intersection(np.concatenate([numbers, *refused]).tolist())):
            raise SetupError(f"A batch holds {_forgotten_text(registry.ids(sorted(met)))}")
        return numbers

    def _part(self) -> _Part:
        samples, items = self._present_samples(), {}
        others, refused, printed, prints = [], [np.arange(0)], [], []
        for loader, notes in self.loader_hook.fetches():
            reads = cast(Reads, notes)
            items[loader], read, moved = samples.of_batch(loader, reads)
            self.rows_moved |= moved
            self._hides |= len(reads.rows) < len(reads.indices)
            others.append(read)
            if reads.indices is not reads.drawn and not np.array_equal(reads.indices, reads.drawn):
                refused.append(self._refused(samples.of_indices(loader, reads.drawn[reads.drawn != reads.indices])))
            self._has_prints(loader, reads.printed)
            printed.append(samples.of_rows(loader, reads.printed) if len(reads.printed) else reads.printed)
            prints.append(reads.prints)
        return _Part(items, *map(_joined, (others, refused, printed, prints)))

    def _present_samples(self) -> SampleMap:
        assert self.samples
        return self.samples

    def _refused(self, numbers: np.ndarray) -> np.ndarray:
        """Of the samples whose items gave way. A request chose them, and has left the forgotten ones out."""
        return numbers[:0]

    def _has_prints(self, loader: int, rows: np.ndarray) -> None:
        """A request's readers compare their fingerprints themselves."""

    def _take_prints(self, parts: Sequence[_Part]) -> None:
        """And so none is kept."""


class SampleTracker(BatchSamples):
    """For the user's own fit: it also enrols the samples, and keeps their fingerprints."""

    labelled = False  # whether the data says who owns its samples
    _loaders: Sequence[Iterable[Batch]] = ()
    _checks: RowChecks | None = None
    _printed = np.zeros(0, bool)  # by sample: whether its fingerprint is from this fit

    def start(self) -> list[str]:
        """Every problem found."""
        problems = []
        for step in (self._follow, self._label, self._enrol_watched, self._check_list):
            try:
                step()
            except AmnesiaError as error:
                problems.append(str(error))
                if not self.transaction.registry.size:
                    break
        return problems

    def _follow(self) -> None:
        loaders = self._loaders = list(training_loaders(self.loader_hook.trainer))
        transaction, ids = self.transaction, self.ids
        if ids.ids_from_batch is not None:
            if any(is_tracked(getattr(loader, "dataset", None)) for loader in loaders):
                raise SetupError("The dataset is tracked, and `ids_from_batch` names its samples again. Keep one.")
            transaction.registry.enrol(ids.sample_ids if isinstance(ids.sample_ids, list) else [])
            return
        if opaque := [reason for reason in map(why_opaque, loaders) if reason]:
            raise SetupError(
                f"Cannot see which samples the loader draws: {'; '.join(opaque)}. Put an id in each sample and pass "
                "`ids_from_batch` (a key, an index or a function of the batch)."
            )
        pipelines = [reader.pipeline for reader in self.readers()]
        self.samples = SampleMap(pipelines, ids, transaction.registry, transaction.manifest.dataset, SetupError)
        self._printed = np.append(self._printed, np.zeros(transaction.registry.size - len(self._printed), bool))
        if ids.check_data:
            self._checks = RowChecks(self.samples, transaction)
            self._checks.before_fit(cast(DataLoader, loaders[0]))
            transaction.fingerprints.reserve(transaction.registry.size)

    def readers(self) -> list[Reader]:
        return [cast(Reader, self.loader_hook.reader_of(cast(DataLoader, loader))) for loader in self._loaders]

    def _label(self) -> None:
        if self.ids.ids_from_batch is not None:
            self.labelled = label_stream(self.ids, self.transaction.registry)
        elif self.samples:
            self.labelled = self.samples.label()

    def _check_list(self) -> None:
        if self.standing and (self.samples or self.ids.ids_from_batch is not None):
            self.standing.check(self.transaction.registry, self.transaction.manifest)

    def _enrol_watched(self) -> None:
        registry, watch = self.transaction.registry, self.ids.watch
        streamed = self.ids.ids_from_batch is not None and self.ids.sample_ids is None
        try:
            registry.watch(
                None if watch is None else (registry.enrol if streamed else registry.numbers)(watch).tolist()
            )
        except AmnesiaError as error:
            raise SetupError(f"watch: {error}") from error

    def bar(self, numbers: set[int]) -> None:
        self.forgotten |= numbers
        for loader, reader in enumerate(self.readers() if self.samples else ()):
            reader.barred |= self._known_samples().barred_rows(loader, self.forgotten)

    def barred(self) -> set[int]:
        """By the store's ledger and the list of deletions."""
        return barred_samples(self.transaction.manifest, self.transaction.registry, self.standing)

    def foreseen(self) -> list[str]:
        """The problem, if it is plain before the first step that the loaders will draw a forgotten sample."""
        met: set[int] = set()
        for place, loader in enumerate(self._loaders if self.samples and self.forgotten else ()):
            assert isinstance(loader, DataLoader)
            met |= self.forgotten.intersection(self._known_samples().of_indices(place, surely_drawn(loader)).tolist())
        return [f"The data holds {_forgotten_text(self.transaction.registry.ids(sorted(met)))}"] if met else []

    def _known_samples(self) -> SampleMap:
        return super()._present_samples()

    def _present_samples(self) -> SampleMap:
        if list(map(id, training_loaders(self.loader_hook.trainer))) != list(map(id, self._loaders)):  # reloaded
            self._follow()
            self._label()
            self._check_list()
            self.bar(self.barred())
        return self._known_samples()

    def _refused(self, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def _has_prints(self, loader: int, rows: np.ndarray) -> None:
        if len(rows):
            self.readers()[loader].has_prints(rows)

    def _take_prints(self, parts: Sequence[_Part]) -> None:
        for part in (part for part in parts if self._checks and len(part.printed)):
            assert self._checks
            again = self._printed[part.printed] & (part.printed >= 0)
            new = ~again & (part.printed >= 0)
            if self.forgotten:
                new &= [number not in self.forgotten for number in part.printed.tolist()]
            if again.any():
                self._checks.note_variation(part.printed[again], part.prints[again])
            if new.any():
                self._checks.refuse_moves(part.printed[new], part.prints[new])
                self.transaction.fingerprints.update(part.printed[new], part.prints[new])
                self._printed[part.printed[new]] = True

    def finish(self) -> None:
        if self._checks:
            self._checks.after_fit(np.flatnonzero(self._printed))
