"""Compares rows with their recorded fingerprints. A request refuses any change, and a fit only rows that moved."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_amnesia.errors import AmnesiaError, RequestError, SetupError
from lightning_amnesia.internals.reads import Indexable
from lightning_amnesia.samples.batches import leaves, parts_of
from lightning_amnesia.samples.fingerprints import (
    ARRAYS,
    SCALARS,
    STORED,
    FingerprintIndex,
    Storage,
    changed_rows,
    mismatches,
    of_item,
)
from lightning_amnesia.samples.reader import fetch_batch
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.source import draws_lists
from lightning_amnesia.samples.state import looking
from lightning_amnesia.store import migrate
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.transaction import Transaction

_SPOT_CHECKS = 64  # rows that are compared before the first step, besides those that a request names
_TOLERATED_SHARE = 0.25  # of the rows, whose labels may differ by chance


class RowChecks:
    """Checks the samples of a SampleMap against the fingerprints in the store. Samples go by their numbers."""

    def __init__(self, samples: SampleMap, transaction: Transaction) -> None:
        self.samples = samples
        self.transaction = transaction
        self.dataset_record = transaction.manifest.dataset
        self.recorded = transaction.fingerprints
        self.is_random = self.dataset_record.random  # the dataset draws random numbers as it reads a row
        self._moved: set[int] = set()  # samples whose row has another sample's fingerprint

    def before_request(self, requested: np.ndarray, loader: DataLoader) -> bool:
        """Raise if the requested rows, or a few others, have changed. Return whether any row could be compared."""
        others, other_fingerprints = self._read(self._spot_checks(excluding=requested))
        own, own_fingerprints = self._read(requested[self.recorded.has(requested)], trust_storage=True)
        self.refuse_changes(own, own_fingerprints)  # first, so that the message names the request's rows
        self.refuse_changes(others, other_fingerprints)
        self.refuse_moves(others, other_fingerprints, RequestError)
        if self.is_random and self._labels_differ(others, other_fingerprints):
            relabelled = self.recorded.of(others)[:, SCALARS] != other_fingerprints[:, SCALARS]
            raise RequestError(self._refusal(others[relabelled].tolist(), "have other labels"))
        had_old_checksums = self._check_old_checksums(loader, RequestError)
        return bool(own_fingerprints.any() or other_fingerprints.any() or had_old_checksums)

    def before_fit(self, loader: DataLoader) -> None:
        """Raise if rows have moved, or if samples go by position and most rows differ.

        Other changes are allowed, since rows may be edited between fits, or be preprocessed in another way.
        """
        self._check_old_checksums(loader, SetupError)
        numbers, fingerprints = self._read(self._spot_checks(excluding=np.arange(0)))
        self.refuse_moves(numbers, fingerprints)
        changed = self._changed(numbers, fingerprints)
        labels_match = self._labels_differ(numbers, fingerprints) is False
        if self.samples.keys is None and 2 * changed.sum() > len(numbers) and not labels_match:
            refusal = self._refusal(numbers[changed].tolist(), "differ")
            raise SetupError(f"This is not the dataset that the store numbered. {refusal}")

    def after_fit(self, numbers: np.ndarray) -> None:
        """Read some of these samples again, since a hook may have changed the dataset.

        Rows that were only ever read as whole batches have no fingerprint yet, and these few get one now.
        """
        numbers, fingerprints = self._read(_evenly_spaced(numbers), trust_storage=True)
        self.note_variation(numbers, fingerprints)
        is_new = ~self.recorded.has(numbers) & fingerprints.any(1)
        if is_new.any():
            self.recorded.update(numbers[is_new], fingerprints[is_new])
        self.dataset_record.random = self.is_random

    def refuse_changes(self, numbers: np.ndarray, fingerprints: np.ndarray) -> None:
        """Raise if any of these samples' rows is not the one that was trained on."""
        changed = self._changed(numbers, fingerprints)
        if changed.any():
            raise RequestError(self._refusal(numbers[changed].tolist(), "have moved or changed"))

    def refuse_moves(
        self, numbers: np.ndarray, fingerprints: np.ndarray, error: type[AmnesiaError] = SetupError
    ) -> None:
        """Raise once two samples, in this call or in earlier ones, have the fingerprints of other samples."""
        recorded = self.recorded.of(numbers)
        for column in (STORED, ARRAYS):
            differs = mismatches(recorded[:, column], fingerprints[:, column])
            if differs.any():
                suspects = numbers[differs]
                matches = self._index.find(fingerprints[differs], column)
                self._moved.update(suspects[(matches >= 0) & (matches != suspects)].tolist())
        if len(self._moved) > 1:
            raise error(self._refusal(sorted(self._moved), "have moved"))

    def note_variation(self, numbers: np.ndarray, fingerprints: np.ndarray) -> None:
        """Record which checksums differ between two reads in one fit. Those cannot show that a row has changed."""
        varies = mismatches(self.recorded.of(numbers), fingerprints).any(0)
        self.dataset_record.varies = sorted({*self.dataset_record.varies, *np.flatnonzero(varies).tolist()})

    @cached_property
    def _index(self) -> FingerprintIndex:
        return FingerprintIndex(self.recorded.of(np.arange(self.transaction.registry.size)))

    def _spot_checks(self, excluding: np.ndarray) -> np.ndarray:
        """Return a few samples of the data that have a recorded fingerprint."""
        if not self.recorded.count:
            return np.arange(0)
        present = np.concatenate([self.samples.of_rows(loader) for loader in range(len(self.samples.pipelines))])
        present = present[present >= 0]
        return _evenly_spaced(np.setdiff1d(present[self.recorded.has(present)], excluding))

    def _read(self, numbers: np.ndarray, trust_storage: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return those of the samples that the data has, and their current fingerprints.

        With `trust_storage`, an item is not loaded if its raw storage is unchanged.
        """
        located = self.samples.locate(numbers)
        numbers = np.array(list(located), np.int64)
        fingerprints = np.zeros((len(numbers), 3), np.uint32)
        recorded_storage = self.recorded.of(numbers)[:, STORED]
        trust_storage = trust_storage and STORED not in self.dataset_record.varies
        for base in {id(base): base for base, _ in located.values()}.values():
            rows = {place: row for place, (owner, row) in enumerate(located.values()) if owner is base}
            storage = Storage(base.dataset)
            fingerprints[list(rows), STORED] = storage.checksums(list(rows.values()))
            with looking(base.dataset) as drew_random_numbers:
                for place, row in rows.items():
                    if trust_storage and 0 != fingerprints[place, STORED] == recorded_storage[place]:
                        continue
                    # The user's dataset may work only inside a worker. If it is broken, training will show that.
                    with suppress(Exception):
                        item_checksums = of_item(_read_row(base.dataset, row))
                        stored = storage.checksums([row])  # again, since the read may have filled a cache
                        fingerprints[place] = [*item_checksums, *stored]
                self.is_random |= drew_random_numbers()
        return numbers, fingerprints

    def _changed(self, numbers: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
        """Return a mask of the samples whose rows have changed."""
        varying = set(self.dataset_record.varies)
        if self.is_random:  # an augmentation may be so rare that training never showed it
            varying |= {ARRAYS, SCALARS}
        return changed_rows(self.recorded.of(numbers), fingerprints, varying)

    def _labels_differ(self, numbers: np.ndarray, fingerprints: np.ndarray) -> bool | None:
        """Return whether many of these samples' scalars have changed, or None if scalars cannot tell rows apart."""
        recorded = self.recorded.of(numbers)[:, SCALARS]
        current = fingerprints[:, SCALARS]
        in_both = (recorded != 0) & (current != 0)
        if SCALARS in self.dataset_record.varies or len(np.unique(recorded[in_both])) < 2:
            return None
        return bool((recorded != current)[in_both].mean() > _TOLERATED_SHARE)

    def _refusal(self, numbers: list[int], what_happened: str) -> str:
        if self.samples.keys is not None:
            remedy = "Give the ids in the order of the rows as they are today."
        else:
            remedy = (
                "If rows were deleted or moved, positions have shifted. Pass `sample_ids` with each row's original "
                "position, or the dataset as it was."
            )
        names = listed(self.transaction.registry.ids(numbers))
        return (
            f"The rows of samples {names} are not those that were trained on: they {what_happened}. {remedy} "
            "If the rows are right and only their contents differ, for instance by preprocessing, pass "
            "check_data=False (--no-check-data)."
        )

    def _check_old_checksums(self, loader: DataLoader, error: type[AmnesiaError]) -> bool:
        """Raise if many rows differ from the checksums that format 3 kept. Return whether any could be compared."""
        recorded = dict(self.dataset_record.checksums)
        if not recorded:
            return False
        numbers = self.samples.of_indices(0)
        changed = []
        compared = 0
        with looking(loader.dataset), suppress(Exception):  # the user's dataset may work only inside a worker
            batched = draws_lists(loader)
            for index in np.flatnonzero(np.isin(numbers, list(recorded)))[:_SPOT_CHECKS].tolist():
                number = int(numbers[index])
                matches = _match_old_checksums(loader, index, batched, recorded[number])
                compared += bool(matches)
                if not all(matches):
                    changed.append(number)
        if len(changed) > compared // 4:
            raise error(self._refusal(changed, "have moved or changed"))
        return compared > 0


def _match_old_checksums(loader: DataLoader, index: int, batched: bool, recorded: list) -> list[bool]:
    """Return whether each tensor of an item matches its [shape, checksum]. Random and reshaped ones are left out."""

    def read() -> list[list]:
        batch = fetch_batch(loader, [index] if batched else index)
        return [migrate.row_checksum(leaf, batched) for leaf in leaves(batch, parts_of) if isinstance(leaf, Tensor)]

    fields = zip(read(), read(), recorded, strict=False)
    return [first == old for first, second, old in fields if first == second and first[0] == old[0]]


def _evenly_spaced(numbers: np.ndarray) -> np.ndarray:
    return numbers[:: len(numbers) // _SPOT_CHECKS + 1]


def _read_row(dataset: Indexable, row: int) -> object:
    """Read one row, also from a dataset that is indexed only by whole batches."""
    try:
        return dataset[row]
    except (TypeError, AttributeError):
        return dataset[[row]]  # type: ignore[index]
