"""A list of deletions that several stores share: a folder in which each file is written once, whole.

So writers need no lock, and a kill loses nothing. It holds names, and when they were listed, and nothing else.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from uuid import uuid4

import numpy as np

from lightning_amnesia.errors import SetupError, StoreError
from lightning_amnesia.store import disk, people
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.keys import Keys
from lightning_amnesia.store.manifest import MAX_BYTES, Manifest
from lightning_amnesia.store.names import alike, composed, folded
from lightning_amnesia.store.registry import SampleRegistry

MARKER = "deletions.json"
_EVENT, _MEMBER = re.compile(r"event-[0-9a-f]{16}\.json"), re.compile(r"store-[0-9a-f]{16}\.json")
_BARS = {"absent": True, "barred": True, "readmitted": False, "distinct": False}  # by the kind of a ledger's entry


@dataclass(frozen=True)
class Event:
    """One person: a group with the samples that it had, or some samples alone."""

    time: int  # nanoseconds since 1970
    bars: bool  # False lets them in again
    group: Id | None
    samples: list[Id]
    rows: int | None  # of the dataset, if the samples are positions in it


class Deletions:
    def __init__(self, folder: Path, expected: str | None = None) -> None:
        self.folder = folder
        if not os.path.lexists(folder / MARKER):
            raise StoreError(
                f"There is no list of deletions at {folder}: it has no {MARKER}. If there was one, mount or restore "
                "it, or we cannot tell who must stay out. AmnesiacCallback(deletions=...) starts a new one."
            )
        self.name: str = self._read(MARKER)["name"]
        if expected not in (None, self.name):
            raise StoreError(f"{folder} is another list of deletions than the store was given. Put that one back.")

    @classmethod
    def of(cls, content: Manifest) -> "Deletions | None":
        """The one that a store depends on."""
        return cls(Path(content.deletions["path"]), content.deletions["name"]) if content.deletions else None

    @classmethod
    def start(cls, folder: Path) -> "Deletions":
        """Unless the folder has one."""
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            names = [name for name in os.listdir(folder) if not name.startswith(".")]
        if not names:
            staged = _stage(folder, {"format": 1, "name": uuid4().hex})
            with disk.writing(folder), suppress(FileExistsError):  # another process was first
                os.link(staged, folder / MARKER)
            with disk.writing(folder):
                os.unlink(staged)
            disk.sync_folder(folder)
        return cls(folder)

    def _names(self, pattern: re.Pattern[str]) -> list[str]:
        try:
            return sorted(filter(pattern.fullmatch, os.listdir(self.folder)))
        except OSError as error:
            raise StoreError(f"Could not read {self.folder}: {error}. Check its permissions.") from error

    def _read(self, name: str) -> dict:
        with disk.reading(self.folder / name) as file, suppress(ValueError, KeyError, TypeError, RecursionError):
            found = json.loads(file.read(MAX_BYTES))
            if found["checksum"] == _checksum(found["content"]):
                return found["content"]
        raise disk.damaged(self.folder / name, "it fails its checksum")

    def _write(self, name: str, content: dict) -> None:
        staged = _stage(self.folder, content)
        with disk.writing(self.folder):
            os.replace(staged, self.folder / name)
        disk.sync_folder(self.folder)

    def publish(self, path: Path, content: Manifest, registry: SampleRegistry) -> None:
        """Add what a store's ledger has and the list lacks. It comes before the store's own commit."""
        known, latest = set(self._names(_EVENT)), None
        for place, events in _events_of(content, registry):
            if (
                name := f"event-{_checksum([content.run, place, [asdict(each) for each in events]])}.json"
            ) not in known:
                latest = max(time.time_ns(), 1 + (latest or max((each.time for each in self.events()), default=0)))
                self._write(name, {"events": [asdict(each) | {"time": latest} for each in events]})
        if (name := f"store-{_checksum(str(path))}.json") not in self._names(_MEMBER):
            self._write(name, {"path": str(path)})

    def events(self) -> list[Event]:
        found = (Event(**each) for name in self._names(_EVENT) for each in self._read(name)["events"])
        return sorted(found, key=lambda event: event.time)

    def stores(self) -> list[Path]:
        return sorted(Path(self._read(name)["path"]) for name in self._names(_MEMBER))

    @cached_property
    def standing(self) -> "Standing":
        return Standing(self.events())


def publish(path: Path, content: Manifest, registry: SampleRegistry) -> None:
    """To the store's list, if it has one."""
    if shared := Deletions.of(content):
        shared.publish(path, content, registry)


def barred_names(content: Manifest) -> tuple[list[Id], list[Id]]:
    """The ids and the labels that a store's ledger and its list keep out, besides the samples of its requests."""
    own = people.absent_samples(content), people.forgotten_groups(content)
    listed = shared.standing.names() if (shared := Deletions.of(content)) else ([], [])
    return own[0] + listed[0], own[1] + listed[1]


def _checksum(content: object) -> str:
    return f"{disk.checksum(json.dumps(content).encode()):016x}"


def _stage(folder: Path, content: dict) -> Path:
    path = folder / f".staged-{uuid4().hex}"
    disk.write_file(path, [json.dumps({"checksum": _checksum(content), "content": content}).encode()])
    return path


def _events_of(content: Manifest, registry: SampleRegistry) -> Iterator[tuple[str, list[Event]]]:
    """In the ledger's order, each under a name of its own."""
    rows, found = None if registry.keyed else content.dataset.size, []
    for request in content.requests:
        members = {label: registry.groups[label].intersection(request.samples) for label in request.groups}
        alone = sorted(set(request.samples).difference(*members.values()))
        own = [Event(0, True, label, registry.ids(sorted(numbers)), rows) for label, numbers in members.items()]
        found.append(
            (
                request.number,
                f"request {request.number}",
                own + [Event(0, True, None, registry.ids(alone), rows)] * bool(alone),
            )
        )
    for place, entry in enumerate(content.entries):
        if (bars := _BARS.get(entry.kind)) is not None:
            own = [Event(0, bars, label, [], None) for label in entry.groups]
            found.append(
                (
                    entry.request,
                    f"entry {place}",
                    own + [Event(0, bars, None, entry.samples, rows)] * bool(entry.samples),
                )
            )
    return ((place, events) for _, place, events in sorted(found, key=lambda each: each[0]))


def _text(name: Id) -> Id:
    """One system has 17, and another "17"."""
    return composed(str(name))


class Standing:
    """Who is out now. Each name has the event that barred it."""

    def __init__(self, events: Iterable[Event]) -> None:
        groups, samples = dict[Id, tuple[Id, Event]](), dict[tuple[Id, int | None], tuple[Id, Event]]()
        for event in events:
            groups |= {} if event.group is None else {_text(event.group): (event.group, event)}
            samples |= {(_text(key), event.rows): (key, event) for key in event.samples}
        self.groups = [pair for pair in groups.values() if pair[1].bars]
        self.samples = [pair for pair in samples.values() if pair[1].bars]
        self._events = list({id(event): event for _, event in (*self.groups, *self.samples)}.values())
        self._admitted_groups = {text for text, (_, event) in groups.items() if not event.bars}
        self._admitted = {text for (text, _), (_, event) in samples.items() if not event.bars}
        self._folded = {folded(str(key)) for key, _ in self.samples}

    def names(self) -> tuple[list[Id], list[Id]]:
        return [key for key, event in self.samples if event.rows is None], [label for label, _ in self.groups]

    def has(self, key: Id) -> bool:
        return folded(str(key)) in self._folded and _text(key) not in self._admitted

    def labels_in(self, registry: SampleRegistry) -> list[Id]:
        return _found(registry.groups.labels, (label for label, _ in self.groups), self._admitted_groups)

    def barred(self, registry: SampleRegistry) -> set[int]:
        """Among a registry's samples."""
        by_label = set[int]().union(*map(registry.groups.__getitem__, self.labels_in(registry)))
        kinds = registry.keys.kinds()
        applies = {id(event): self._applies(event, registry, kinds) for event in self._events}
        keys = [key for key, event in self.samples if applies[id(event)]]
        numbers = registry.find(_found(registry.keys, keys, self._admitted) if registry.keyed else keys)
        return by_label.union(numbers[numbers >= 0].tolist())

    def _applies(self, event: Event, registry: SampleRegistry, kinds: set[type]) -> bool:
        """Whether its samples mean the same there. Integer ids may be the rows' original positions."""
        if not registry.keyed:
            return event.rows == registry.size
        if event.rows is None:
            return kinds != {int} or all(str(key).isdecimal() for key in event.samples)
        return kinds <= {int} and (event.group is None or not registry.groups)

    def check(self, registry: SampleRegistry) -> None:
        """Refuses data in which somebody on the list could not be recognised."""
        labelled, kinds = bool(registry.groups), registry.keys.kinds()
        for event in self._events:
            if (event.group is not None and labelled) or (event.samples and self._applies(event, registry, kinds)):
                continue
            if event.group is not None:
                cause, remedy = "groups, and this data has no labels", "Give `groups`"
            elif event.rows is None:
                cause, remedy = "samples by their ids, and this data has none of that kind", "Give each row its id"
            else:
                cause = f"positions in a dataset of {event.rows:,} rows, which this is not"
                remedy = "Give each row its position in that dataset as its id, and new rows new numbers"
            raise SetupError(f"The list of deletions has {cause}. {remedy}, as with track(dataset, ids=, groups=).")


def _found(keys: Keys, names: Iterable[Id], admitted: set[Id]) -> list[Id]:
    forms: list[Id] = []
    for name in names:
        forms += [name, str(name), *([int(name)] if str(name).isdecimal() and str(name).isascii() else ())]
    return [key for key in alike(keys, forms) if _text(key) not in admitted] if forms else []


def owed(
    standing: Standing, content: Manifest, registry: SampleRegistry, seen: np.ndarray
) -> tuple[list[Id], list[Id]]:
    """The samples and groups on the list that a store's weights have `seen`, and that none of its requests covers."""
    open_ = {number for number in standing.barred(registry) - content.forgotten() if seen[number]}
    groups = [label for label in standing.labels_in(registry) if registry.groups[label] & open_]
    return registry.ids(sorted(open_.difference(*map(registry.groups.__getitem__, groups)))), groups
