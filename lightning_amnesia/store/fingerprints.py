"""Each sample's fingerprint. A file holds those that are new since the one before it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.format import FINGERPRINT
from lightning_amnesia.store.manifest import File

_MOST_FILES = 32
_IN_A_FILE = 1 << 20


class Fingerprints:
    """`files` is the manifest's list, and is kept up to date."""

    def __init__(self, folder: Path, files: list[File]) -> None:
        self.folder, self.files = folder, files
        self._table = np.zeros((0, 3), np.uint32)
        self._unsaved: list[np.ndarray] = []
        for file in files:
            entries = self._entries(file)
            self._set(entries["sample"].astype(np.int64), entries["checksums"])

    def _entries(self, file: File) -> np.ndarray:
        try:
            return hdf5.unpack(file.read(self.folder), file.datasets["fingerprints"], FINGERPRINT)
        except (ValueError, KeyError) as error:
            raise disk.damaged(self.folder / file.name, "it is smaller than its declared table") from error

    @property
    def count(self) -> int:
        """No sample from this number on has one."""
        return len(self._table)

    def reserve(self, size: int) -> None:
        if size > len(self._table):
            self._table, old = np.zeros((size, 3), np.uint32), self._table
            self._table[: len(old)] = old

    def _set(self, numbers: np.ndarray, prints: np.ndarray) -> None:
        self.reserve(int(numbers.max(initial=-1)) + 1)
        self._table[numbers] = prints

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """Zeros stand for none."""
        prints, known = np.zeros((len(numbers), 3), np.uint32), (numbers >= 0) & (numbers < len(self._table))
        prints[known] = self._table[numbers[known]]
        return prints

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return np.append(self._table.any(1), False)[numbers.clip(max=len(self._table))]

    def update(self, numbers: np.ndarray, prints: np.ndarray) -> None:
        if (new := (self.of(numbers) != prints).any(1)).any():
            self._set(numbers[new], prints[new])
            self._unsaved.append(numbers[new].astype(np.uint32))

    def drop_unsaved(self) -> None:
        self._unsaved = []

    def save(self, new_path: Callable[[], Path]) -> list[str]:
        """Returns the names of the files that it has replaced."""
        if not self._unsaved:
            return []
        numbers, replaced, self._unsaved = np.unique(np.concatenate(self._unsaved)), [], []
        stored = sum(file.datasets["fingerprints"][1] for file in self.files)
        if len(self.files) >= _MOST_FILES + self.count // _IN_A_FILE or stored > 2 * self.count:
            numbers, replaced, self.files[:] = np.flatnonzero(self._table.any(1)), [f.name for f in self.files], []
        for start in range(0, len(numbers), _IN_A_FILE):
            self.files.append(self._write(new_path(), numbers[start : start + _IN_A_FILE]))
        return replaced

    def erase(self, numbers: np.ndarray, new_path: Callable[[], Path]) -> None:
        """Even a short checksum can confirm a guess of a sample."""
        self._table[numbers[numbers < self.count]] = 0
        for place, file in enumerate(self.files):
            held = self._entries(file)["sample"]
            if (gone := np.isin(held, numbers)).any():
                self.files[place] = self._write(new_path(), held[~gone])

    def _write(self, path: Path, numbers: np.ndarray) -> File:
        entries = np.empty(len(numbers), FINGERPRINT)
        entries["sample"], entries["checksums"] = numbers, self._table[numbers]
        parts, datasets = hdf5.pack({"fingerprints": [entries]})
        return File(path.name, *disk.write_file(path, parts), datasets)
