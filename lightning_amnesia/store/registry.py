"""Maps users' sample ids to the numbers that the index uses, and keeps the samples' groups and which are watched.

On disk, each roster file holds the changes since the one before: as JSON, or for many ids as arrays.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.disk import File
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.keys import BULK, TABLE, Id, Keys, Table, table_of
from lightning_amnesia.store.manifest import Manifest

_MAX_POSITION = 2**32 - 1
_SLICE = 1 << 17  # ids that are handled at once
_MEMBERS = {"groups": "<u4", "samples": "<u4"}  # the arrays of (label's number, sample number) pairs, sorted by label
_Change = dict[str, Any]  # the content of a roster file: JSON, or arrays


def has_arrays(change: _Change) -> bool:
    """Return whether a change goes into an HDF5 file, and not into JSON."""
    return any(isinstance(value, np.ndarray) for value in change.values())


def _kinds(keys: Keys) -> str:
    """Return the ids' types, for a message. Examples would reveal other people's ids."""
    return " and ".join(sorted("strings" if kind is str else "integers" for kind in keys.kinds()))


class Groups(Mapping[Id, set[int]]):
    """Maps each label to its sample numbers."""

    def __init__(self) -> None:
        self.labels = Keys()
        self.sets: dict[int, set[int]] = {}  # members that came a few at a time, by the label's number
        self.tables: list[Table] = []  # members that came in bulk, as _MEMBERS

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Id]:
        return iter(self.labels)

    def __contains__(self, label: object) -> bool:
        return label in self.labels

    def __getitem__(self, label: Id) -> set[int]:
        number = int(self.labels.find([label])[0])
        if number < 0:
            raise KeyError(label)
        members = set(self.sets.get(number, ()))
        bounds = np.array([number, number + 1], _MEMBERS["groups"])
        for table in self.tables:
            start, end = np.searchsorted(table["groups"], bounds)
            members.update(table["samples"][start:end].tolist())
        return members

    @cached_property
    def has_only_strings(self) -> bool:
        return self.labels.kinds() == {str}

    def of_samples(self, size: int) -> np.ndarray:
        """Return for each of the first `size` samples the number of one of its groups, or -1."""
        numbers = np.full(size, -1, np.int32)
        for group, members in self.sets.items():
            numbers[list(members)] = group
        for table in self.tables:
            numbers[table["samples"]] = table["groups"]
        return numbers

    def typical_size(self) -> int:
        """Return the median number of samples in a group, and at least 1."""
        sizes = np.zeros(max(len(self), 1), np.int64)
        sizes[list(self.sets)] = list(map(len, self.sets.values()))
        for table in self.tables:
            np.add.at(sizes, table["groups"], 1)
        return max(1, int(np.median(sizes)))


class SampleRegistry:
    """Numbers every sample of a store. Under position numbering, a sample's number is its id."""

    def __init__(self, numbering: str) -> None:
        self.keyed = numbering == "key"  # the user gave ids; if not, positions in the dataset are the ids
        self.size = 0
        self.keys = Keys()
        self.groups = Groups()
        self.watched: set[int] = set()  # the samples whose steps are stored
        self.watch_all = False
        self._unsaved: list[_Change] = []

    @classmethod
    def load(cls, folder: Path, manifest: Manifest) -> "SampleRegistry":
        registry = cls(manifest.numbering)
        for file in manifest.rosters:
            if file.datasets:
                registry._add_tables(_memory_mapped(folder, file))
            else:
                registry._add_json(json.loads(file.read(folder)))
        registry._unsaved = []
        return registry

    def _add_json(self, change: _Change) -> None:
        for key in change.get("keys", []):
            self.keys.append(key)
        self.size = max(change.get("size", 0), self.size, len(self.keys))
        self._label_few(change.get("groups", []), as_written=True)
        self.watched.update(change.get("watched", []))
        self.watch_all |= change.get("watch_all", False)

    def _add_tables(self, arrays: dict[str, np.ndarray]) -> None:
        for prefix, keys in (("id", self.keys), ("label", self.groups.labels)):
            if f"{prefix}_text" in arrays:
                keys.append_table({name: arrays[f"{prefix}_{name}"] for name in TABLE})
        if "groups" in arrays:
            self.groups.tables.append(arrays)
        self.size = max(self.size, len(self.keys))

    def _add_new_tables(self, arrays: dict[str, np.ndarray]) -> None:
        self._add_tables(arrays)
        self._unsaved.append(arrays)

    def _note(self, field: str, value: object) -> None:
        """Add to the next JSON roster. A list extends the field, and any other value replaces it."""
        if not self._unsaved or has_arrays(self._unsaved[-1]):
            self._unsaved.append({})
        change = self._unsaved[-1]
        if isinstance(value, list):
            change.setdefault(field, []).extend(value)
        else:
            change[field] = value

    def take_changes(self) -> list[_Change]:
        """Return what is new since the last call, as the contents of the next roster files."""
        changes = self._unsaved
        self._unsaved = []
        if changes and len(changes[-1].get("keys", ())) >= BULK:  # many ids came with batches, a few at a time
            table = self.keys.pack_last(len(changes[-1].pop("keys")))
            changes.insert(-1, {f"id_{name}": array for name, array in table.items()})
            self.keys.join_indexes()
        return [change for change in changes if change]

    def grow(self, size: int) -> None:
        """Make sure that a store numbered by position has at least `size` samples."""
        if size > self.size:
            self.size = size
            self._note("size", size)

    def enrol(self, ids: Sequence[Id]) -> np.ndarray:
        """Return the numbers of these ids. New ids get the next free numbers."""
        if not self.keyed:
            wrong = [key for key in ids if not isinstance(key, int) or not 0 <= key < _MAX_POSITION]
            if wrong:
                raise RequestError(
                    f"This store knows samples by their position in the dataset that it first recorded, so "
                    f"{listed(wrong)} cannot be ids. Pass each row's original position."
                )
            self.grow(max(map(int, ids), default=-1) + 1)
            return np.array(ids, dtype=np.int64)
        if len(ids) >= BULK:
            return self._enrol_many(self.keys, "id", ids)
        self.keys.join_indexes()
        numbers = self.keys.find(ids)
        new: dict[Id, int] = {}
        for place in np.flatnonzero(numbers < 0).tolist():
            if ids[place] not in new:
                new[ids[place]] = self.keys.append(ids[place])
            numbers[place] = new[ids[place]]
        if new:
            self._note("keys", list(new))
        self.size = len(self.keys)
        return numbers

    def _enrol_many(self, keys: Keys, prefix: str, ids: Sequence[Id]) -> np.ndarray:
        """Return the numbers of many ids or labels, and add the new ones to `keys` as tables."""
        numbers = np.empty(len(ids), np.int64)
        for start in range(0, len(ids), _SLICE):
            part = ids[start : start + _SLICE]
            distinct = list(dict.fromkeys(part))
            found = keys.find(distinct)
            if len(new := np.flatnonzero(found < 0)):
                found[new] = len(keys) + np.arange(len(new))
                table = table_of([distinct[place] for place in new.tolist()])
                self._add_new_tables({f"{prefix}_{name}": array for name, array in table.items()})
            if len(distinct) < len(part):
                number_of = dict(zip(distinct, found.tolist(), strict=True))
                found = np.fromiter(map(number_of.get, part), np.int64, len(part))
            numbers[start : start + _SLICE] = found
        return numbers

    def label(self, numbers: np.ndarray, labels: Sequence[Id]) -> None:
        """Add each sample to the group with its label. A sample may be in several groups."""
        if len(labels) < BULK:
            self._label_few(zip(numbers.tolist(), labels, strict=True))
            return
        old_groups = self.groups.of_samples(self.size)
        for start in range(0, len(labels), 8 * _SLICE):
            span = slice(start, start + 8 * _SLICE)
            samples = numbers[span]
            groups = self._enrol_many(self.groups.labels, "label", labels[span])
            if len(new := np.flatnonzero(old_groups[samples] != groups)):
                new = new[np.argsort(groups[new], kind="stable")]
                self._add_new_tables({"groups": groups[new].astype("<u4"), "samples": samples[new].astype("<u4")})

    def _label_few(self, pairs: Iterable[tuple[int, Id]], as_written: bool = False) -> None:
        labels = self.groups.labels
        number_of: dict[Id, int] = {}
        new = []
        for sample, label in pairs:
            if label not in number_of:
                found = int(labels.find([label], as_written)[0])
                number_of[label] = labels.append(label) if found < 0 else found
            members = self.groups.sets.setdefault(number_of[label], set())
            if sample not in members:
                members.add(sample)
                new.append((sample, labels[number_of[label]]))
        if new:
            self._note("groups", new)

    def watch(self, numbers: Iterable[int] | None) -> None:
        """Store the steps of these samples from now on, or with None those of all samples."""
        if numbers is None:
            if not self.watch_all:
                self.watch_all = True
                self._note("watch_all", True)
        elif new := sorted(set(numbers) - self.watched):
            self.watched.update(new)
            self._note("watched", new)

    def __contains__(self, key: object) -> bool:
        if self.keyed:
            return key in self.keys
        return isinstance(key, int) and 0 <= key < self.size

    def find(self, ids: Sequence[Id]) -> np.ndarray:
        """Return each id's number, or -1."""
        if self.keyed:
            return self.keys.find(ids)
        return np.array([key if key in self else -1 for key in ids], np.int64)

    def numbers(self, ids: list[Id]) -> np.ndarray:
        """Return each id's number. Raise if one is unknown."""
        found = self.find(ids)
        if unknown := [ids[place] for place in np.flatnonzero(found < 0).tolist()]:
            if self.keyed:
                known = f"the ids given at training, which are {_kinds(self.keys)}"
            else:
                known = f"positions in the training dataset, from 0 to {self.size - 1}"
            raise RequestError(f"Unknown samples: {listed(unknown)}. This store's samples are {known}.")
        return found

    def ids(self, numbers: Iterable[int]) -> list[Id]:
        return [self.keys[number] if self.keyed else int(number) for number in numbers]

    @cached_property
    def has_only_strings(self) -> bool:
        return self.keys.kinds() == {str}

    def all_ids(self) -> Iterable[Id]:
        return self.keys if self.keyed else range(self.size)

    def members(self, group: Id) -> set[int]:
        """Return a group's sample numbers. Raise if the group is unknown."""
        if group in self.groups:
            return self.groups[group]
        if self.groups:
            kinds = _kinds(self.groups.labels)
            advice = f"Its labels are {kinds}. If this person was never in the data, set `record_unknown`"
        else:
            advice = "It was recorded without groups, so name the samples"
        raise RequestError(f"Unknown group: this store has no group {group!r}. {advice}.")


def _memory_mapped(folder: Path, file: File) -> dict[str, np.ndarray]:
    """Return a roster's arrays. Only the pages that a lookup touches enter memory."""
    file.verify(folder)
    path = folder / file.name
    data = np.memmap(path, mode="r")
    types = TABLE | _MEMBERS  # by a dataset's name, without its prefix "id_" or "label_"
    try:
        return {name: hdf5.unpack(data, place, types[name.rpartition("_")[2]]) for name, place in file.datasets.items()}
    except (ValueError, KeyError) as error:
        raise disk.damaged(path, "it is smaller than its declared tables") from error
