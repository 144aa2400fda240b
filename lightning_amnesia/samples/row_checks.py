"""Comparing today's rows with their fingerprints: a request refuses any difference, and a fit only rows that moved."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError, SetupError
from lightning_amnesia.internals.reads import Indexable
from lightning_amnesia.samples.batches import leaves, parts_of
from lightning_amnesia.samples.fingerprints import ARRAYS, SCALARS, STORED, Owners, Storage, differing, of_item
from lightning_amnesia.samples.ids import NOT_CHECKED
from lightning_amnesia.samples.reader import fetch_batch
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.source import draws_lists
from lightning_amnesia.samples.state import looking
from lightning_amnesia.store import migrate
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.transaction import Transaction

_SAMPLE = 64  # rows that are compared before the first step, besides those of a request


def _item(dataset: Indexable, row: int) -> object:
    """Read one row, also from a dataset that is indexed only by whole batches."""
    try:
        return dataset[row]
    except (TypeError, AttributeError):
        return dataset[[row]]  # type: ignore[index]


class RowChecks:
    def __init__(self, samples: SampleMap, transaction: Transaction) -> None:
        self.samples, self.transaction, self.recorded = samples, transaction, transaction.manifest.dataset
        self.table = transaction.fingerprints
        self.is_random = self.recorded.random  # the dataset draws random numbers as it reads a row
        self._moved: set[int] = set()

    def _some(self, but: np.ndarray) -> np.ndarray:
        """Samples of today's data that have a fingerprint, evenly spaced."""
        present = np.concatenate([self.samples.of_rows(loader) for loader in range(len(self.samples.pipelines))])
        present = present[present >= 0] if self.table.count else present[:0]
        known = np.setdiff1d(present[self.table.has(present)], but)
        return known[:: len(known) // _SAMPLE + 1]

    def _read(self, numbers: np.ndarray, lazily: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Those that today's data has, and their fingerprints. `lazily`, only storage that differs needs its item."""
        places = self.samples.rows_of(numbers)
        numbers, prints = np.array(list(places), np.int64), np.zeros((len(places), 3), np.uint32)
        recorded, trusted = self.table.of(numbers)[:, STORED], lazily and STORED not in self.recorded.varies
        for base in {id(base): base for base, _ in places.values()}.values():
            own = [(at, row) for at, (other, row) in enumerate(places.values()) if other is base]
            storage = Storage(base.dataset)
            prints[[at for at, _ in own], STORED] = storage.of_rows([row for _, row in own])
            with looking(base.dataset) as is_random:
                for at, row in own:
                    with suppress(Exception):  # it may work only inside a worker; if it is broken, training will say so
                        if not (trusted and 0 != prints[at, STORED] == recorded[at]):
                            prints[at] = *of_item(_item(base.dataset, row)), *storage.of_rows([row])  # it may cache
                self.is_random |= is_random()
        return numbers, prints

    def _differing(self, numbers: np.ndarray, prints: np.ndarray) -> np.ndarray:
        """However rare an augmentation is, one item of a random dataset proves nothing."""
        varies = {*self.recorded.varies, *((ARRAYS, SCALARS) if self.is_random else ())}
        return differing(self.table.of(numbers), prints, varies)

    @cached_property
    def _owners(self) -> Owners:
        return Owners(self.table.of(np.arange(self.transaction.registry.size)))

    def _note_moves(self, numbers: np.ndarray, prints: np.ndarray) -> None:
        for part in (STORED, ARRAYS):
            recorded = self.table.of(numbers)[:, part]
            if (other := (recorded != prints[:, part]) & (recorded != 0) & (prints[:, part] != 0)).any():
                owners = self._owners.of(prints[other], part)
                self._moved.update(numbers[other][(owners >= 0) & (owners != numbers[other])].tolist())

    def _mostly_differ(self, numbers: np.ndarray, prints: np.ndarray, part: int) -> bool | None:
        """None if that part cannot tell."""
        recorded, today = self.table.of(numbers)[:, part], prints[:, part]
        usable = (recorded != 0) & (today != 0)
        if part in self.recorded.varies or len(np.unique(recorded[usable])) < 2:
            return None
        return bool((recorded != today)[usable].mean() > 0.25)

    def _refusal(self, numbers: list[int], what: str) -> str:
        remedy = (
            "Give the ids in the order of the rows as they are today."
            if self.samples.keys is not None
            else "If rows were deleted or moved, positions have shifted. Pass `sample_ids` with each row's original "
            "position, or the dataset as it was."
        )
        names = listed(self.transaction.registry.ids(numbers))
        return f"The rows of samples {names} are not those that were trained on: they {what}. {remedy} {NOT_CHECKED}"

    def before_request(self, named: np.ndarray, loader: DataLoader) -> bool:
        """The request's own rows first. Returns whether any row could be compared."""
        others = self._read(self._some(named))
        own = self._read(named[self.table.has(named)], lazily=True)
        for numbers, prints in (own, others):
            self.refuse_changes(numbers, prints)
        self._note_moves(*others)
        if len(self._moved) > 1:
            raise RequestError(self._refusal(sorted(self._moved), "have moved"))
        if self.is_random and self._mostly_differ(*others, SCALARS):
            other = self.table.of(others[0])[:, SCALARS] != others[1][:, SCALARS]
            raise RequestError(self._refusal(others[0][other].tolist(), "have other labels"))
        return bool(own[1].any() or others[1].any()) | self._compare_old_checksums(loader, RequestError)

    def refuse_changes(self, numbers: np.ndarray, prints: np.ndarray) -> None:
        if (other := self._differing(numbers, prints)).any():
            raise RequestError(self._refusal(numbers[other].tolist(), "have moved or changed"))

    def before_fit(self, loader: DataLoader) -> None:
        """Rows may be edited between fits, or be prepared in another way. By position, most must be as they were."""
        self._compare_old_checksums(loader, SetupError)
        numbers, prints = self._read(self._some(np.arange(0)))
        self.refuse_moves(numbers, prints)
        other, labels = self._differing(numbers, prints), self._mostly_differ(numbers, prints, SCALARS)
        if self.samples.keys is None and 2 * other.sum() > len(numbers) and labels is not False:
            refusal = self._refusal(numbers[other].tolist(), "differ")
            raise SetupError(f"This is not the dataset that the store numbered. {refusal}")

    def refuse_moves(self, numbers: np.ndarray, prints: np.ndarray) -> None:
        self._note_moves(numbers, prints)
        if len(self._moved) > 1:
            raise SetupError(self._refusal(sorted(self._moved), "have moved"))

    def note_variation(self, numbers: np.ndarray, prints: np.ndarray) -> None:
        """These samples got their fingerprints in this fit, so whatever differs now is no mark of a row."""
        recorded = self.table.of(numbers)
        varies = ((recorded != prints) & (recorded != 0) & (prints != 0)).any(0)
        self.recorded.varies = sorted({*self.recorded.varies, *np.flatnonzero(varies).tolist()})

    def after_fit(self, numbers: np.ndarray) -> None:
        """Read some rows again, since a hook may have changed the dataset.

        Rows that were only ever read as whole batches have no fingerprint yet, and these few get one now.
        """
        numbers, prints = self._read(numbers[:: len(numbers) // _SAMPLE + 1], lazily=True)
        self.note_variation(numbers, prints)
        if (new := ~self.table.has(numbers) & prints.any(1)).any():
            self.table.update(numbers[new], prints[new])
        self.recorded.random = self.is_random

    def _compare_old_checksums(self, loader: DataLoader, error: type[SetupError] | type[RequestError]) -> bool:
        """Format 3 kept some rows' checksums, for each tensor of a batch. One that reads alike twice must match."""
        if not (old := dict(self.recorded.checksums)):
            return False
        numbers, other, count = self.samples.of_indices(0), list[int](), 0
        with looking(loader.dataset), suppress(Exception):
            lists = draws_lists(loader)
            for index in np.flatnonzero(np.isin(numbers, list(old)))[:_SAMPLE].tolist():
                batches = (fetch_batch(loader, [index] if lists else index) for _ in range(2))
                first, again = (
                    [leaf for leaf in leaves(each, parts_of) if isinstance(leaf, Tensor)] for each in batches
                )
                today = [
                    (migrate.row_checksum(a, lists), migrate.row_checksum(b, lists))
                    for a, b in zip(first, again, strict=True)
                ]
                fields = zip(today, old[int(numbers[index])], strict=False)
                same = [now == then for (now, twice), then in fields if now == twice and now[0] == then[0]]
                other, count = other + [int(numbers[index])] * (not all(same)), count + bool(same)
        if len(other) > count // 4:
            raise error(self._refusal(other, "have moved or changed"))
        return count > 0
