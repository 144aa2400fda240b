"""The numbers that the index knows the samples by, their groups, and which of them are watched."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.keys import BULK, TABLE, Id, Keys, table_of
from lightning_amnesia.store.manifest import File, Manifest

MAX_POSITION = 2**32 - 1
_SLICE = 1 << 17  # ids that are handled at once
_MEMBERS = {"groups": "<u4", "samples": "<u4"}  # pairs, in order of group
_Change = dict[str, Any]  # the content of a roster file: JSON, or arrays


def _kinds(keys: Keys) -> str:
    """The ids' types, for a message. Examples would reveal other people's ids."""
    return " and ".join(sorted("strings" if kind is str else "integers" for kind in keys.kinds()))


class Groups(Mapping[Id, set[int]]):
    """Each label's sample numbers."""

    def __init__(self) -> None:
        self.labels = Keys()
        self.few: dict[int, set[int]] = {}  # by the label's number
        self.tables: list[Mapping[str, np.ndarray]] = []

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
        ends = np.array([number, number + 1], _MEMBERS["groups"])
        spans = (table["samples"][slice(*np.searchsorted(table["groups"], ends))].tolist() for table in self.tables)
        return set(self.few.get(number, ())).union(*spans)

    @cached_property
    def has_only_strings(self) -> bool:
        return self.labels.kinds() == {str}

    def of_samples(self, size: int) -> np.ndarray:
        """By sample, the number of one of its groups, or -1."""
        numbers = np.full(size, -1, np.int32)
        for group, members in self.few.items():
            numbers[list(members)] = group
        for table in self.tables:
            numbers[table["samples"]] = table["groups"]
        return numbers

    def typical_size(self) -> int:
        sizes = np.zeros(max(len(self), 1), np.int64)
        sizes[list(self.few)] = list(map(len, self.few.values()))
        for table in self.tables:
            np.add.at(sizes, table["groups"], 1)
        return max(1, int(np.median(sizes)))


class SampleRegistry:
    """Numbers every sample of a store. Under position numbering, a sample's number is its id."""

    def __init__(self, numbering: str) -> None:
        self.keyed = numbering == "key"
        self.size = 0
        self.keys, self.groups = Keys(), Groups()
        self.watched: set[int] = set()
        self.watch_all = False
        self._unsaved: list[_Change] = []

    @classmethod
    def load(cls, folder: Path, manifest: Manifest) -> "SampleRegistry":
        registry = cls(manifest.numbering)
        for file in manifest.rosters:
            if file.datasets:
                registry._add_tables(_mapped(folder, file))
                continue
            change = json.loads(file.read(folder))
            for key in change.get("keys", []):
                registry.keys.append(key)
            registry.size = max(change.get("size", 0), registry.size, len(registry.keys))
            registry._label_few(change.get("groups", []), as_written=True)
            registry.watched.update(change.get("watched", []))
            registry.watch_all |= change.get("watch_all", False)
        registry._unsaved = []
        return registry

    def _add_tables(self, arrays: dict[str, np.ndarray]) -> None:
        for prefix, keys in (("id", self.keys), ("label", self.groups.labels)):
            if f"{prefix}_text" in arrays:
                keys.append_table({name: arrays[f"{prefix}_{name}"] for name in TABLE})
        if "groups" in arrays:
            self.groups.tables.append(arrays)
        self.size = max(self.size, len(self.keys))

    def _note(self, field: str, value: object) -> None:
        if not self._unsaved or any(isinstance(each, np.ndarray) for each in self._unsaved[-1].values()):
            self._unsaved.append({})
        change = self._unsaved[-1]
        if isinstance(value, list):
            change.setdefault(field, []).extend(value)
        else:
            change[field] = value

    def take_changes(self) -> list[_Change]:
        """What is new since the last call, as the next roster files."""
        changes, self._unsaved = self._unsaved, []
        if changes and len(changes[-1].get("keys", ())) >= BULK:  # from batches
            table = self.keys.pack_last(len(changes[-1].pop("keys")))
            changes.insert(-1, {f"id_{name}": array for name, array in table.items()})
            self.keys.join_indexes()
        return [change for change in changes if change]

    def grow(self, size: int) -> None:
        if size > self.size:
            self.size = size
            self._note("size", size)

    def enrol(self, ids: Sequence[Id]) -> np.ndarray:
        """The numbers of these ids, giving new ones the next free numbers."""
        if not self.keyed:
            wrong = [key for key in ids if not isinstance(key, int) or not 0 <= key < MAX_POSITION]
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
        numbers, new = self.keys.find(ids), dict[Id, int]()
        for place in np.flatnonzero(numbers < 0).tolist():
            if ids[place] not in new:
                new[ids[place]] = self.keys.append(ids[place])
            numbers[place] = new[ids[place]]
        if new:
            self._note("keys", list(new))
        self.size = len(self.keys)
        return numbers

    def _enrol_many(self, keys: Keys, prefix: str, ids: Sequence[Id]) -> np.ndarray:
        numbers = np.empty(len(ids), np.int64)
        for start in range(0, len(ids), _SLICE):
            part = ids[start : start + _SLICE]
            distinct = list(dict.fromkeys(part))
            found = keys.find(distinct)
            if len(lacking := np.flatnonzero(found < 0)):
                found[lacking] = len(keys) + np.arange(len(lacking))
                table = table_of([distinct[place] for place in lacking.tolist()])
                self._unsaved.append({f"{prefix}_{name}": array for name, array in table.items()})
                self._add_tables(self._unsaved[-1])
            if len(distinct) < len(part):
                found = np.fromiter(
                    map(dict(zip(distinct, found.tolist(), strict=True)).get, part), np.int64, len(part)
                )
            numbers[start : start + _SLICE] = found
        return numbers

    def label(self, numbers: np.ndarray, labels: Sequence[Id]) -> None:
        """A sample may be in several groups."""
        if len(labels) < BULK:
            self._label_few(zip(numbers.tolist(), labels, strict=True))
            return
        known = self.groups.of_samples(self.size)
        for start in range(0, len(labels), 8 * _SLICE):
            samples = numbers[start : start + 8 * _SLICE]
            groups = self._enrol_many(self.groups.labels, "label", labels[start : start + 8 * _SLICE])
            if len(new := np.flatnonzero(known[samples] != groups)):
                new = new[np.argsort(groups[new], kind="stable")]
                self._unsaved.append({"groups": groups[new].astype("<u4"), "samples": samples[new].astype("<u4")})
                self._add_tables(self._unsaved[-1])

    def _label_few(self, pairs: Iterable[tuple[int, Id]], as_written: bool = False) -> None:
        groups, numbers, new = self.groups, dict[Id, int](), []
        for sample, label in pairs:
            if label not in numbers:
                found = int(groups.labels.find([label], as_written)[0])
                numbers[label] = groups.labels.append(label) if found < 0 else found
            members = groups.few.setdefault(numbers[label], set())
            if sample not in members:
                members.add(sample)
                new.append((sample, groups.labels[numbers[label]]))
        if new:
            self._note("groups", new)

    def watch(self, numbers: Iterable[int] | None) -> None:
        if numbers is None:
            if not self.watch_all:
                self.watch_all = True
                self._note("watch_all", True)
        elif new := sorted(set(numbers) - self.watched):
            self.watched.update(new)
            self._note("watched", new)

    def __contains__(self, key: object) -> bool:
        return key in self.keys if self.keyed else isinstance(key, int) and 0 <= key < self.size

    def find(self, ids: Sequence[Id]) -> np.ndarray:
        """Each one's number, or -1."""
        return self.keys.find(ids) if self.keyed else np.array([key if key in self else -1 for key in ids], np.int64)

    def numbers(self, ids: list[Id]) -> np.ndarray:
        found = self.find(ids)
        if unknown := [ids[place] for place in np.flatnonzero(found < 0).tolist()]:
            known = (
                f"the ids given at training, which are {_kinds(self.keys)}"
                if self.keyed
                else f"positions in the training dataset, from 0 to {self.size - 1}"
            )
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
        if group not in self.groups:
            known = (
                f"Its labels are {_kinds(self.groups.labels)}. If this person was never in the data, "
                "set `record_unknown`"
                if self.groups
                else "It was recorded without groups, so name the samples"
            )
            raise RequestError(f"Unknown group: this store has no group {group!r}. {known}.")
        return self.groups[group]


def _mapped(folder: Path, file: File) -> dict[str, np.ndarray]:
    """A roster's arrays, of which only the pages that a lookup touches enter memory."""
    path = folder / file.name
    if disk.measure(path, file.size)[1] != file.checksum:
        raise disk.damaged(path, "it fails its checksum")
    data, types = np.memmap(path, mode="r"), TABLE | _MEMBERS
    try:
        return {name: hdf5.unpack(data, place, types[name.rpartition("_")[2]]) for name, place in file.datasets.items()}
    except (ValueError, KeyError) as error:
        raise disk.damaged(path, "it is smaller than its declared tables") from error
