"""Stores each sample's fingerprint: three checksums, by which a request notices that the dataset has changed."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.disk import File
from lightning_amnesia.store.format import FINGERPRINT

_MOST_SPARE_FILES = 32  # beyond this, all are written anew
_SAMPLES_PER_FILE = 1 << 20


class Fingerprints:
    """The fingerprints by sample number, where zeros mean none.

    Each file holds those that are new since the file before it. `files` is the manifest's list, and is kept up to date.
    """

    def __init__(self, folder: Path, files: list[File]) -> None:
        self.folder = folder
        self.files = files
        self._table = np.zeros((0, 3), np.uint32)
        self._unsaved: list[np.ndarray] = []  # sample numbers
        for file in files:
            entries = self._read(file)
            self._set(entries["sample"].astype(np.int64), entries["checksums"])

    @property
    def count(self) -> int:
        """The size of the table. No sample with this number or a higher one has a fingerprint."""
        return len(self._table)

    def reserve(self, size: int) -> None:
        """Grow the table to hold `size` samples."""
        if size > self.count:
            grown = np.zeros((size, 3), np.uint32)
            grown[: self.count] = self._table
            self._table = grown

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """Return these samples' fingerprints."""
        fingerprints = np.zeros((len(numbers), 3), np.uint32)
        in_table = (numbers >= 0) & (numbers < self.count)
        fingerprints[in_table] = self._table[numbers[in_table]]
        return fingerprints

    def has(self, numbers: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that have a fingerprint."""
        return np.append(self._table.any(1), False)[numbers.clip(max=self.count)]

    def update(self, numbers: np.ndarray, fingerprints: np.ndarray) -> None:
        is_new = (self.of(numbers) != fingerprints).any(1)
        if is_new.any():
            self._set(numbers[is_new], fingerprints[is_new])
            self._unsaved.append(numbers[is_new].astype(np.uint32))

    def drop_unsaved(self) -> None:
        self._unsaved = []

    def save(self, new_path: Callable[[], Path]) -> list[str]:
        """Write the new fingerprints, and return the names of any files that this has made obsolete."""
        if not self._unsaved:
            return []
        numbers = np.unique(np.concatenate(self._unsaved))
        self._unsaved = []
        replaced = []
        stored = sum(file.datasets["fingerprints"][1] for file in self.files)
        if len(self.files) >= _MOST_SPARE_FILES + self.count // _SAMPLES_PER_FILE or stored > 2 * self.count:
            numbers = np.flatnonzero(self._table.any(1))
            replaced = [file.name for file in self.files]
            self.files.clear()
        for start in range(0, len(numbers), _SAMPLES_PER_FILE):
            self.files.append(self._write(new_path(), numbers[start : start + _SAMPLES_PER_FILE]))
        return replaced

    def erase(self, numbers: np.ndarray, new_path: Callable[[], Path]) -> None:
        """Rewrite the files without these samples, since even a short checksum can confirm a guessed sample."""
        self._table[numbers[numbers < self.count]] = 0
        for place, file in enumerate(self.files):
            held = self._read(file)["sample"]
            is_erased = np.isin(held, numbers)
            if is_erased.any():
                self.files[place] = self._write(new_path(), held[~is_erased])

    def _set(self, numbers: np.ndarray, fingerprints: np.ndarray) -> None:
        self.reserve(int(numbers.max(initial=-1)) + 1)
        self._table[numbers] = fingerprints

    def _read(self, file: File) -> np.ndarray:
        try:
            return hdf5.unpack(file.read(self.folder), file.datasets["fingerprints"], FINGERPRINT)
        except (ValueError, KeyError) as error:
            raise disk.damaged(self.folder / file.name, "it is smaller than its declared table") from error

    def _write(self, path: Path, numbers: np.ndarray) -> File:
        entries = np.empty(len(numbers), FINGERPRINT)
        entries["sample"] = numbers
        entries["checksums"] = self._table[numbers]
        return hdf5.write(path, {"fingerprints": [entries]})
