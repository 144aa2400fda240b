"""Finds the samples that each training batch holds, and stops training if one of them is forgotten."""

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

_CACHED_MIXING = (
    "This dataset caches mixed samples, so their sources can't be tracked. Put the cache beneath track(), and the "
    "mixing above it."
)
_NO_SAMPLES = np.arange(0)


def _holds_forgotten(holder: str, ids: list[Id]) -> str:
    return (
        f"{holder} holds forgotten samples, {listed(ids)}, so training stopped before learning from them. Train on "
        "callback.retained(dataset) or retained(dataset, deletions), which leave them out. If a forgotten group has "
        "come back, or this is somebody else with a like name, call Unlearner.readmit."
    )


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate, without a copy in the usual case of a single array."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class _RankBatch(NamedTuple):
    """One rank's share of a batch, by sample number."""

    items: dict[int, np.ndarray]  # by loader
    partners: np.ndarray = _NO_SAMPLES  # the further samples that were mixed into the items
    replaced: np.ndarray = _NO_SAMPLES  # drawn by the sampler, but replaced since their items read a barred row
    fingerprinted: np.ndarray = _NO_SAMPLES
    fingerprints: np.ndarray = _NO_SAMPLES


class BatchSamples:
    """Finds the sample numbers of each batch, over all ranks, and raises if one is forgotten.

    A request uses it as it is. The user's own fit uses `SampleTracker`.
    """

    def __init__(
        self, ids: SampleIds, transaction: Transaction, loader_hook: LoaderHook, ranks: Ranks, forgotten: set[int]
    ) -> None:
        self.ids = ids
        self.transaction = transaction
        self.loader_hook = loader_hook
        self.ranks = ranks
        self.forgotten = forgotten
        self.samples: SampleMap | None = None  # of the current loaders, unless the ids are in the batches
        self.local = _NO_SAMPLES  # this rank's samples in the current batch
        self.parts: list[dict[int, np.ndarray]] = []  # the items of the current batch: each rank's, by loader
        self.rows_moved = False  # an index has come to mean another row under a running loader
        self.standing: Standing | None = None  # whom the list of deletions bars
        self._has_cached_items = False
        has_list = transaction.manifest.deletions is not None  # a list itself bars the ids that the store never met
        if ids.ids_from_batch is not None and transaction.registry.keyed and not has_list:
            self.forgotten.update(transaction.registry.enrol(absent_samples(transaction.manifest)).tolist())

    def skip_batch(self) -> None:
        """Skip a batch for which a loader yielded None."""
        if self.ids.ids_from_batch is None:
            self.loader_hook.fetches()

    def numbers(self, batch: Batch) -> np.ndarray:
        """Return the samples of the batch that is starting, on all ranks. Raise if one is forgotten."""
        if self.ids.ids_from_batch is None:
            shares = self.ranks.gather(self._own_share())
        else:
            shares = self._shares_by_id(ids_in(batch, self.ids.ids_from_batch))
        self._store_fingerprints(shares)
        self.parts = [share.items for share in shares]
        by_rank = [numbers_of(_joined(list(share.items.values()))) for share in shares]
        self.local = by_rank[self.ranks.rank]
        partners = [share.partners for share in shares if len(share.partners)]
        numbers = _joined([*by_rank, *partners])

        dataset = self.transaction.manifest.dataset
        dataset.mixes |= bool(partners)
        if dataset.mixes and self._has_cached_items:
            raise SetupError(_CACHED_MIXING)
        if self.forgotten:
            met = self.forgotten.intersection(self._drawn(numbers, shares).tolist())
            if met:
                raise SetupError(_holds_forgotten("A batch", self.transaction.registry.ids(sorted(met))))
        return numbers

    def _shares_by_id(self, own_ids: list[Id]) -> list[_RankBatch]:
        """Return each rank's share of a batch that holds its own ids."""
        by_rank = self.ranks.gather(own_ids)
        if self.standing:
            on_the_list = [key for ids in by_rank for key in ids if self.standing.ids.keeps_out(key)]
            if on_the_list:
                raise SetupError(_holds_forgotten("A batch", on_the_list))
        return [_RankBatch(items={0: self.transaction.registry.enrol(ids)}) for ids in by_rank]

    def _own_share(self) -> _RankBatch:
        """Return this rank's share of the current batch, from the notes of its loaders' readers."""
        self._follow_reload()
        samples = self.samples
        assert samples
        items = {}
        partners = []
        replaced = [_NO_SAMPLES]
        fingerprinted = []
        fingerprints = []
        for loader, notes in self.loader_hook.fetches():
            reads = cast(Reads, notes)
            contents = samples.of_batch(loader, reads)
            items[loader] = contents.items
            partners.append(contents.partners)
            self.rows_moved |= contents.rows_moved
            self._has_cached_items |= len(reads.rows) < len(reads.indices)
            if reads.indices is not reads.drawn and not np.array_equal(reads.indices, reads.drawn):
                replaced.append(samples.of_indices(loader, reads.drawn[reads.drawn != reads.indices]))
            if len(reads.fingerprinted):
                self._mark_fingerprinted(loader, reads.fingerprinted)
                fingerprinted.append(samples.of_rows(loader, reads.fingerprinted))
            else:
                fingerprinted.append(_NO_SAMPLES)
            fingerprints.append(reads.fingerprints)
        return _RankBatch(items, _joined(partners), _joined(replaced), _joined(fingerprinted), _joined(fingerprints))

    def _follow_reload(self) -> None:
        """Bring `samples` up to date if Lightning has reloaded the loaders. A request sets `samples` itself."""

    def _drawn(self, numbers: np.ndarray, shares: Sequence[_RankBatch]) -> np.ndarray:
        """Return the samples that must not be forgotten ones. In a request, a replaced item is no mistake."""
        return numbers

    def _mark_fingerprinted(self, loader: int, rows: np.ndarray) -> None:
        """Tell the loader's reader that these rows have fingerprints. A request's readers note that themselves."""

    def _store_fingerprints(self, shares: Sequence[_RankBatch]) -> None:
        """Requests store no fingerprints."""


class SampleTracker(BatchSamples):
    """Follows the user's own fit. It also enters the samples and their groups in the store, with their fingerprints."""

    labelled = False  # whether the data gives its samples' groups
    _loaders: Sequence[Iterable[Batch]] = ()
    _checks: RowChecks | None = None
    _fingerprinted = np.zeros(0, bool)  # by sample: whether its fingerprint is from this fit

    def start(self) -> list[str]:
        """Enter the loaders' samples in the store, and return a message for every problem found."""
        problems = []
        for step in (self._map_loaders, self._label, self._enrol_watched, self._check_list):
            try:
                step()
            except AmnesiaError as error:
                problems.append(str(error))
                if not self.transaction.registry.size:
                    break
        return problems

    def barred(self) -> set[int]:
        """Return the samples that the store's ledger and the list of deletions bar."""
        return barred_samples(self.transaction.manifest, self.transaction.registry, self.standing)

    def bar(self, numbers: set[int]) -> None:
        """Refuse batches that hold these samples, and keep the readers from mixing them into other items."""
        self.forgotten |= numbers
        if self.samples:
            for loader, reader in enumerate(self._readers()):
                reader.barred |= self.samples.barred_rows(loader, self.forgotten)

    def foreseen(self) -> list[str]:
        """Return a message if it is already clear that the loaders will draw a forgotten sample."""
        if not self.samples or not self.forgotten:
            return []
        met: set[int] = set()
        for place, loader in enumerate(self._loaders):
            assert isinstance(loader, DataLoader)
            met |= self.forgotten.intersection(self.samples.of_indices(place, surely_drawn(loader)).tolist())
        return [_holds_forgotten("The data", self.transaction.registry.ids(sorted(met)))] if met else []

    def finish(self) -> None:
        """Check some fingerprints again at the end of the fit."""
        if self._checks:
            self._checks.after_fit(np.flatnonzero(self._fingerprinted))

    def _map_loaders(self) -> None:
        """Number the samples of the current training loaders, and check that their rows have not moved."""
        loaders = self._loaders = list(training_loaders(self.loader_hook.trainer))
        transaction = self.transaction
        registry = transaction.registry
        if self.ids.ids_from_batch is not None:
            if any(is_tracked(getattr(loader, "dataset", None)) for loader in loaders):
                raise SetupError("The dataset is tracked, and `ids_from_batch` names its samples again. Keep one.")
            registry.enrol(self.ids.sample_ids if isinstance(self.ids.sample_ids, list) else [])
            return
        if opaque := [reason for reason in map(why_opaque, loaders) if reason]:
            raise SetupError(
                f"Cannot see which samples the loader draws: {'; '.join(opaque)}. Put an id in each sample and pass "
                "`ids_from_batch` (a key, an index or a function of the batch)."
            )
        pipelines = [reader.pipeline for reader in self._readers()]
        self.samples = SampleMap(pipelines, self.ids, registry, transaction.manifest.dataset, SetupError)
        self._fingerprinted = np.pad(self._fingerprinted, (0, registry.size - len(self._fingerprinted)))
        if self.ids.check_data:
            self._checks = RowChecks(self.samples, transaction)
            self._checks.before_fit(cast(DataLoader, loaders[0]))
            transaction.fingerprints.reserve(registry.size)

    def _readers(self) -> list[Reader]:
        return [cast(Reader, self.loader_hook.reader_of(cast(DataLoader, loader))) for loader in self._loaders]

    def _label(self) -> None:
        if self.ids.ids_from_batch is not None:
            self.labelled = label_stream(self.ids, self.transaction.registry)
        elif self.samples:
            self.labelled = self.samples.label()

    def _check_list(self) -> None:
        """Raise if somebody on the list of deletions could not be recognised in this data."""
        if self.standing and (self.samples or self.ids.ids_from_batch is not None):
            self.standing.check(self.transaction.registry, self.transaction.manifest)

    def _enrol_watched(self) -> None:
        registry = self.transaction.registry
        try:
            if self.ids.watch is None:
                registry.watch(None)
            elif self.ids.ids_from_batch is not None and self.ids.sample_ids is None:  # no id is known yet
                registry.watch(registry.enrol(self.ids.watch).tolist())
            else:
                registry.watch(registry.numbers(self.ids.watch).tolist())
        except AmnesiaError as error:
            raise SetupError(f"watch: {error}") from error

    def _follow_reload(self) -> None:
        if list(map(id, training_loaders(self.loader_hook.trainer))) != list(map(id, self._loaders)):
            self._map_loaders()
            self._label()
            self._check_list()
            self.bar(self.barred())

    def _drawn(self, numbers: np.ndarray, shares: Sequence[_RankBatch]) -> np.ndarray:
        """Count replaced items too: the user's sampler must not draw a forgotten sample."""
        return np.concatenate([numbers, *(share.replaced for share in shares)])

    def _mark_fingerprinted(self, loader: int, rows: np.ndarray) -> None:
        self._readers()[loader].mark_fingerprinted(rows)

    def _store_fingerprints(self, shares: Sequence[_RankBatch]) -> None:
        """Store each sample's first fingerprint of this fit. Later ones only show which checksums vary."""
        if not self._checks:
            return
        for share in shares:
            numbers = share.fingerprinted
            if not len(numbers):
                continue
            is_repeat = self._fingerprinted[numbers] & (numbers >= 0)
            is_new = ~is_repeat & (numbers >= 0)
            if self.forgotten:
                is_new &= [number not in self.forgotten for number in numbers.tolist()]
            if is_repeat.any():
                self._checks.note_variation(numbers[is_repeat], share.fingerprints[is_repeat])
            if is_new.any():
                self._checks.refuse_moves(numbers[is_new], share.fingerprints[is_new])
                self.transaction.fingerprints.update(numbers[is_new], share.fingerprints[is_new])
                self._fingerprinted[numbers[is_new]] = True
