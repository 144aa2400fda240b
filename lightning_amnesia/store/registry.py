"""Users' sample ids and group labels, and the numbers that the index knows the samples by."""

import json
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.manifest import Manifest

Id = int | str
MAX_POSITION = 2**32 - 1


def as_ids(given: Any, what: str = "samples") -> list[Id]:
    """Plain ints and strings from one id, or any iterable, array or tensor of them."""
    if hasattr(given, "columns"):  # a DataFrame, which iterates over its columns' names
        if len(given.columns) != 1:
            raise RequestError(f"`{what}` is a table of {len(given.columns)} columns. Pass the one that holds the ids.")
        given = np.asarray(given)[:, 0]
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        values = [values]
    ids: list[Id] = []
    for value in values:
        if type(value) not in (int, str):
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, bool):
                raise RequestError(f"`{what}` is a boolean mask. Pass the ids, for instance numpy.flatnonzero(mask).")
            if not isinstance(value, (Integral, str)):
                raise RequestError(
                    f"`{what}` holds {listed([value])}, a {type(value).__name__}. Pass a flat list of ints or strings."
                )
            value = value if isinstance(value, str) else int(value)
        ids.append(value)
    return ids


def as_selection(given: Any, what: str) -> list[Id]:
    """As `as_ids`, where the ids choose some of the samples, and so could be mistaken for a mask."""
    ids = as_ids(() if given is None else given, what)
    if str(getattr(given, "dtype", "")).lower().endswith("int8"):
        refuse_a_mask(ids, what)
    return ids


def refuse_a_mask(ids: list[Id], what: str) -> None:
    if len(ids) > 2 and set(ids) <= {0, 1}:
        raise RequestError(f"`{what}` is a mask of zeros and ones. Pass the ids, for instance numpy.flatnonzero(mask).")


def as_labels(groups: Any, sample_ids: Any) -> list[Id] | dict[Id, Id]:
    """A label per sample: by position, or by id if `groups` is a mapping or a pandas Series indexed by the ids."""
    if isinstance(groups, Mapping):
        return dict(zip(as_ids(groups.keys(), "groups"), as_ids(groups.values(), "groups"), strict=True))
    labels, index = as_ids(groups, "groups"), getattr(groups, "index", None)
    if index is None or callable(index) or not index.is_unique or index.equals(getattr(sample_ids, "index", None)):
        return labels
    keys = index.tolist()
    if index.name is None and keys == list(range(len(keys))):  # pandas' own numbering
        return labels
    known = set(range(len(keys)) if sample_ids is None else as_ids(sample_ids, "sample_ids"))
    if known.issuperset(keys):
        return dict(zip(keys, labels, strict=True))
    if sample_ids is not None and not known.isdisjoint(keys):
        raise RequestError(
            "Only a part of the index of `groups` is in sample_ids. Pass groups.to_dict() if it holds ids, or "
            "groups.to_numpy() if the labels are in the order of the rows."
        )
    return labels


def listed(values: Iterable[Any], most: int = 8) -> str:
    """A few values for a message."""
    values = list(values)
    shown = ", ".join(repr(value)[:80] for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def _kinds(ids: Iterable[Id]) -> str:
    """In place of examples, which would be other people's."""
    return " and ".join(sorted({"strings" if isinstance(key, str) else "integers" for key in ids}))


class SampleRegistry:
    """Numbers every sample of a store. Under position numbering, a sample's number is its id."""

    def __init__(self, numbering: str) -> None:
        self.keyed = numbering == "key"
        self.size = 0
        self.groups: dict[Id, set[int]] = {}
        self.watched: set[int] = set()
        self.watch_all = False
        self._keys: list[Id] = []
        self._numbers: dict[Id, int] = {}
        self._unsaved: dict[str, Any] = {}

    @classmethod
    def load(cls, folder: Path, manifest: Manifest) -> "SampleRegistry":
        registry = cls(manifest.numbering)
        for file in manifest.rosters:
            change = json.loads(file.read(folder))
            registry.enrol(change.get("keys", []))
            registry.size = change.get("size", registry.size)
            registry.label(change.get("groups", []))
            registry.watched.update(change.get("watched", []))
            registry.watch_all |= change.get("watch_all", False)
        registry._unsaved = {}
        return registry

    def take_changes(self) -> bytes | None:
        """What is new since the last call, as the next roster file."""
        change, self._unsaved = self._unsaved, {}
        return json.dumps(change).encode() if change else None

    def grow(self, size: int) -> None:
        if size > self.size:
            self.size = self._unsaved["size"] = size

    def enrol(self, ids: list[Id]) -> np.ndarray:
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
        for key in ids:
            if key not in self._numbers:
                self._numbers[key] = len(self._keys)
                self._keys.append(key)
                self._unsaved.setdefault("keys", []).append(key)
        self.size = len(self._keys)
        return np.array([self._numbers[key] for key in ids], dtype=np.int64)

    def label(self, pairs: Iterable[tuple[int, Id]]) -> None:
        for number, group in pairs:
            members = self.groups.setdefault(group, set())
            if number not in members:
                members.add(number)
                self._unsaved.setdefault("groups", []).append((number, group))

    def watch(self, numbers: Iterable[int] | None) -> None:
        if numbers is None:
            if not self.watch_all:
                self.watch_all = self._unsaved["watch_all"] = True
        elif new := sorted(set(numbers) - self.watched):
            self.watched.update(new)
            self._unsaved.setdefault("watched", []).extend(new)

    def __contains__(self, key: object) -> bool:
        return key in self._numbers if self.keyed else isinstance(key, int) and 0 <= key < self.size

    def numbers(self, ids: list[Id]) -> np.ndarray:
        unknown = [key for key in ids if key not in self]
        if unknown:
            known = (
                f"the ids given at training, which are {_kinds(self._keys)}"
                if self.keyed
                else f"positions in the training dataset, from 0 to {self.size - 1}"
            )
            raise RequestError(f"Unknown samples: {listed(unknown)}. This store's samples are {known}.")
        return np.array([self._numbers[key] for key in ids] if self.keyed else ids, dtype=np.int64)

    def ids(self, numbers: Iterable[int]) -> list[Id]:
        return [self._keys[number] if self.keyed else int(number) for number in numbers]

    def members(self, group: Id) -> set[int]:
        if group not in self.groups:
            known = (
                f"Its labels are {_kinds(self.groups)}. If this person was never in the data, pass record_unknown=True"
                if self.groups
                else "It was recorded without groups, so name the samples"
            )
            raise RequestError(f"Unknown group: this store has no group {group!r}. {known}.")
        return self.groups[group]
