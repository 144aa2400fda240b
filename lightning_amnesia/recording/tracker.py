"""Which samples each training batch holds."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader

from lightning_amnesia.errors import AmnesiaError, SetupError
from lightning_amnesia.internals.loader_hook import LoaderHook, why_opaque
from lightning_amnesia.internals.trainers import training_loaders
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples import probes
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import NOT_CHECKED, SampleIds, ids_in
from lightning_amnesia.samples.positions import Positions
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.transaction import Transaction


class SampleTracker:
    """Numbers the samples of each batch, over all ranks, and keeps the forgotten ones out."""

    def __init__(
        self,
        ids: SampleIds,
        transaction: Transaction,
        loader_hook: LoaderHook,
        ranks: Ranks,
        forgotten: set[int],
    ) -> None:
        self.ids, self.transaction, self.loader_hook, self.ranks = ids, transaction, loader_hook, ranks
        self.forgotten = forgotten
        self._absent = [key for entry in transaction.manifest.entries for key in entry.samples]
        self.local = np.arange(0)  # this rank's part of the current batch
        self.parts: list[dict[int, np.ndarray]] = []  # of the current batch: each rank's, by loader
        self._loaders: list[Iterable[Batch]] = []
        self._positions: Positions | None = None
        self._numbers: np.ndarray | None = None  # by position
        self._probing, self._probed = False, 0
        self.rows_moved = False  # a Subset's indices were changed under a running loader

    def start(self, loaders: list[Iterable[Batch]], trusted: bool) -> list[str]:
        """Enrol the samples, and return every problem found. `trusted` loaders have been checked already."""
        registry, ids = self.transaction.registry, self.ids
        if registry.keyed and not ids.keyed:
            return ["This store knows its samples by id. Pass `sample_ids` or `ids_from_batch` as before."]
        problems = []
        try:
            if ids.ids_from_batch is not None and registry.keyed:  # ids are kept out by their numbers
                self.forgotten.update(registry.enrol(self._absent).tolist())
            if ids.sample_ids is not None:
                self._numbers = registry.enrol(ids.sample_ids)
            self._follow(loaders, trusted)
        except AmnesiaError as error:
            problems.append(str(error))
        if trusted or (problems and not registry.size):
            return problems
        for step in (self._enrol_groups, self._enrol_watched):
            try:
                step()
            except AmnesiaError as error:
                problems.append(str(error))
        return problems

    def _follow(self, loaders: list[Iterable[Batch]], trusted: bool) -> None:
        self._loaders = list(loaders)
        if self.ids.ids_from_batch is not None:
            return
        if opaque := [reason for reason in map(why_opaque, loaders) if reason]:
            raise SetupError(
                f"Cannot see which samples the loader draws: {'; '.join(opaque)}. Put an id in each sample and pass "
                "`ids_from_batch` (a key, an index or a function of the batch)."
            )
        data_loaders = [loader for loader in loaders if isinstance(loader, DataLoader)]  # all, as none is opaque
        positions = self._positions = Positions(data_loaders)
        recorded = self.transaction.manifest.dataset
        if self._numbers is not None:
            if len(self._numbers) != positions.size:
                raise SetupError(
                    f"`sample_ids` has {len(self._numbers):,} ids, but the dataset beneath any Subset has "
                    f"{positions.size:,} rows. Give one id per row; several datasets count end to end."
                )
        elif positions.ambiguous:
            raise SetupError(
                "Training draws from several base datasets, so a position does not name one sample. "
                f"Pass `sample_ids` with {positions.size:,} ids: one per row of each whole dataset, end to end."
            )
        elif not recorded:
            self.transaction.registry.grow(positions.size)
            recorded["size"] = positions.size
        if trusted:
            return
        by_id = self._numbers is not None
        reason = None if by_id else probes.why_resized(recorded, positions.size)
        if not reason and self.ids.check_data:
            numbers = [known if self._numbers is None else self._numbers[known] for known in positions.maps]
            found = probes.compare(recorded.get("probes", []), data_loaders, numbers, self.forgotten)
            reason = probes.why_changed(*found, by_id)
        if reason:
            raise SetupError(
                f"This is not the dataset that the store numbered: {reason}. Pass `sample_ids` with each row's id "
                "or original position (new rows take new numbers), or `ids_from_batch` if the data changes between "
                f"epochs. {NOT_CHECKED}"
            )
        if "probes" not in recorded:
            recorded["probes"], self._probing, self.loader_hook.probe = [], True, self._probe

    def _enrol_groups(self) -> None:
        registry, groups = self.transaction.registry, self.ids.groups
        streamed = self.ids.ids_from_batch is not None and self._numbers is None
        if isinstance(groups, dict):
            numbers = registry.enrol(list(groups)) if streamed else registry.numbers(list(groups))
            registry.label(numbers, list(groups.values()))
        elif groups is not None:
            if streamed:
                raise SetupError("With ids_from_batch, give groups as a dict from id to label, or add sample_ids.")
            size = self._positions.size if self._positions else len(self.ids.sample_ids or ())
            if len(groups) != size:
                raise SetupError(
                    f"groups has {len(groups):,} labels, but the dataset beneath any Subset has {size:,} rows. "
                    "Give one label per row."
                )
            registry.label(np.arange(size) if self._numbers is None else self._numbers, groups)

    def _enrol_watched(self) -> None:
        registry, watch = self.transaction.registry, self.ids.watch
        number = registry.enrol if self.ids.ids_from_batch is not None and self._numbers is None else registry.numbers
        try:
            registry.watch(None if watch is None else number(watch).tolist())
        except AmnesiaError as error:
            raise SetupError(f"watch: {error}") from error

    def _probe(self, number: int, drawn: ArrayLike, batch: Batch) -> probes.Checksums | None:
        wanted = self._probing and (
            self._probed < probes.ROWS or number == self.loader_hook.trainer.num_training_batches - 1
        )
        return probes.checksums_of(batch, drawn) if wanted else None

    def end_epoch(self) -> None:
        self._probing = False

    def pass_over(self) -> None:
        """A loader gave None instead of a batch."""
        if self.ids.ids_from_batch is None:
            self.loader_hook.fetches()

    def numbers(self, batch: Batch) -> np.ndarray:
        """The samples of the batch that is starting."""
        if self.ids.ids_from_batch is not None:
            self.parts = [
                {0: self.transaction.registry.enrol(ids)}
                for ids in self.ranks.gather(ids_in(batch, self.ids.ids_from_batch))
            ]
        else:
            self.parts = self.ranks.gather(self._drawn())
        parts = [np.concatenate(list(loaders.values())) for loaders in self.parts]
        self.local, numbers = parts[self.ranks.rank], np.concatenate(parts)
        if self.forgotten and (found := self.forgotten.intersection(numbers.tolist())):
            raise SetupError(
                f"A batch holds forgotten samples, {listed(self.transaction.registry.ids(sorted(found)))}, so training "
                "stopped before learning from them. Train on callback.retained(dataset), which leaves out "
                "DeltaStore(path).forgotten. If a forgotten group has come back, call "
                "Unlearner(path).readmit(groups=...)."
            )
        return numbers

    def _drawn(self) -> dict[int, np.ndarray]:
        loaders = training_loaders(self.loader_hook.trainer)
        if list(map(id, loaders)) != list(map(id, self._loaders)):  # they were reloaded
            self._follow(loaders, trusted=False)
        assert self._positions is not None
        parts = {}
        for fetch in self.loader_hook.fetches():
            positions = self._positions.of(fetch.loader, fetch.index)
            self.rows_moved |= self._positions.moved
            parts[fetch.loader] = positions if self._numbers is None else self._numbers[positions]
            if self._probing and fetch.checksums:
                self._probed += len(positions)
                probe = {"loader": fetch.loader, "single": np.ndim(fetch.index) == 0, **fetch.checksums}
                self.transaction.manifest.dataset["probes"].append(
                    probe | {"numbers": parts[fetch.loader][: probes.ROWS].tolist()}
                )
        return parts
