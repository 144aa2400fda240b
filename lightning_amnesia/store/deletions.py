"""A list of deletions that several stores share. It holds names and times, and nothing else.

It is a folder of parts, each written once by a rename, so writers need no lock and a kill loses nothing. Each part
names those that were the newest before it, and the marker names the newest. So a lost part shows.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict
from uuid import uuid4

from lightning_amnesia.errors import DamagedStoreError, RequestError, StoreError
from lightning_amnesia.store import disk, people
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import MAX_BYTES, Manifest
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.standing import Event, Position, Standing

MARKER, _FORMAT = "deletions.json", 2
_PART = re.compile(r"(event|store)-[0-9a-f]{16}\.json")


class _Content(TypedDict, total=False):
    """What a file of the list holds."""

    format: int  # this and the name are the marker's
    name: str
    after: list[str]  # the parts that were the newest when it was written
    events: list[dict]
    path: str  # of a store that uses the list


class Deletions:
    """Reads the whole list, and raises unless it is complete. `known` is what a store remembers of it."""

    def __init__(self, folder: Path, known: dict[str, str] | None = None) -> None:
        self.folder, known = folder, known or {}
        if not os.path.lexists(folder / MARKER):
            raise StoreError(
                f"There is no list of deletions at {folder}: it has no {MARKER}. If there was one, mount or restore "
                "it, or we cannot tell who must stay out. AmnesiacCallback(deletions=...) starts a new one."
            )
        marker = self._read(MARKER)  # first: a part is written before the marker names it
        if marker["format"] > _FORMAT:
            raise StoreError(f"The list of deletions at {folder} is from a later release. Upgrade lightning-amnesia.")
        self.name = marker["name"]
        if known.get("name", self.name) != self.name:
            raise StoreError(
                f"{folder} is another list of deletions than this run has had, which was at {known['path']}. Pass "
                "that one, or put it back."
            )
        self._parts: dict[str, _Content] = {}
        self._read_new_parts()
        named = [*marker.get("after", ()), *(name for part in self._parts.values() for name in part.get("after", ()))]
        for name in (*named, *known.get("newest", "").split()):
            if name not in self._parts and not (folder / name).exists():
                raise _damaged(folder / name, "it is missing")

    @classmethod
    def of(cls, content: Manifest | None, folder: Path | None = None) -> "Deletions | None":
        """Return a store's list, or the one that it is being given. A list may move, but not be replaced."""
        known = content.deletions if content else None
        folder = folder or (Path(known["path"]) if known else None)
        return cls(folder, known) if folder else None

    @staticmethod
    def start(folder: Path) -> None:
        """Make an empty list and say so, unless the folder holds anything."""
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if any(not name.startswith(".") for name in os.listdir(folder)):
                return
        _write(folder / MARKER, {"format": _FORMAT, "name": uuid4().hex})
        print(f"Amnesia: started an EMPTY list of deletions at {folder}. If you have one already, stop and pass that.")

    def _read(self, name: str) -> _Content:
        with disk.reading(self.folder / name) as file, suppress(ValueError, KeyError, TypeError, RecursionError):
            found = json.loads(file.read(MAX_BYTES))
            if found["checksum"] == _checksum(found["content"]):
                return found["content"]
        raise _damaged(self.folder / name, "it fails its checksum")

    def _read_new_parts(self) -> None:
        try:
            names = os.listdir(self.folder)
        except OSError as error:
            raise StoreError(f"Could not read {self.folder}: {error}. Check its permissions.") from error
        if new := {name: self._read(name) for name in names if _PART.fullmatch(name) and name not in self._parts}:
            self._parts |= new
            vars(self).pop("standing", None)

    @cached_property
    def standing(self) -> Standing:
        return Standing(Event(**event) for part in self._parts.values() for event in part.get("events", ()))

    def stores(self) -> list[Path]:
        return sorted(Path(part["path"]) for part in self._parts.values() if "path" in part)

    def _newest(self) -> list[str]:
        """Return the parts that no other names. Several writers at once leave several."""
        return sorted(self._parts.keys() - {name for part in self._parts.values() for name in part.get("after", ())})

    def _append(self, name: str, part: _Content) -> None:
        """Write a part, which then counts, and name it in the marker."""
        self._parts[name] = part = part | {"after": self._newest()}
        vars(self).pop("standing", None)
        _write(self.folder / name, part)
        _write(self.folder / MARKER, {"format": _FORMAT, "name": self.name, "after": [name]})

    def _add(self, events: Sequence[Event], name: str | None = None) -> None:
        """Add events that come after all others, whatever the writers' clocks say."""
        latest = max((event["time"] for part in self._parts.values() for event in part.get("events", ())), default=0)
        stamp = max(time.time_ns(), latest + 1)
        if events:
            self._append(name or _new_name(), {"events": [vars(replace(each, time=stamp)) for each in events]})

    def remember_in(self, content: Manifest) -> None:
        """Let a store notice another list in this one's place, or an older copy of it."""
        content.deletions = {"path": str(self.folder), "name": self.name, "newest": " ".join(self._newest())}

    def join(self, content: Manifest, registry: SampleRegistry) -> None:
        """Make this the store's list. A store that had none adds whom its ledger bars, and none of its readmissions."""
        if not content.deletions:
            samples = [*registry.ids(sorted(people.barred_by_id(content, registry))), *people.absent_samples(content)]
            self._add(_bars(content, registry, samples, people.forgotten_groups(content)))
        self.remember_in(content)

    def add_store(self, path: Path) -> None:
        """Enter a store's path, for `amnesia owed`."""
        self._read_new_parts()
        if (name := f"store-{_checksum(str(path))}.json") not in self._parts:
            self._append(name, {"path": str(path)})

    def bar(
        self,
        content: Manifest,
        registry: SampleRegistry,
        samples: Sequence[Id],
        groups: Sequence[Id],
        others: tuple[Sequence[Id], Sequence[Id]] = ((), ()),
    ) -> None:
        """Enter a request, before the store commits it. `others` are the ids and labels of people with like names."""
        standing, events = self.standing, _bars(content, registry, samples, groups)
        distinct = [Event(False, label, []) for label in others[1] if not standing.groups.is_listed(label)]
        distinct += [Event(False, None, [key]) for key in others[0] if not standing.ids.is_listed(key)]
        if distinct or not all(map(self._is_barred, events)):
            self._add([*events, *distinct])
        self.remember_in(content)

    def _is_barred(self, event: Event) -> bool:
        standing, rows = self.standing, event.rows
        if event.group is not None and not standing.groups.is_listed(event.group):
            return False
        if rows is None:
            return all(map(standing.ids.is_listed, event.samples))
        positions = [Position(event.run, rows, key) for key in event.samples]
        if event.group is not None and not all(map(standing.in_a_barred_group, positions)):
            return False
        return all(each in standing.positions for each in positions)

    def readmit(self, content: Manifest, samples: Sequence[Id], groups: Sequence[Id]) -> None:
        """Enter a readmission, after the store has committed it. If this raises, everybody is still barred."""
        standing, name, named = self.standing, _new_name(), set(samples)
        events = [Event(False, label, []) for label in groups if standing.groups.keeps_out(label)]
        events += _lifts(each for each in standing.own_positions(content) if each.place in named)
        is_id = (key for key in samples if content.numbering == "key" or isinstance(key, str))
        events += [Event(False, None, [key]) for key in is_id if standing.ids.keeps_out(key)]
        try:
            self._add(events, name)
        except StoreError:
            if not (self.folder / name).exists():  # otherwise it counts, and the next writer names it
                raise

    def identify(self, ids: Sequence[Id]) -> int:
        """Bar these ids in place of the rows that only a position names, and return how many rows those were."""
        positions = [each for each in self.standing.positions if not self.standing.in_a_barred_group(each)]
        places, runs = {each.place for each in positions}, {each.run for each in positions}
        if not positions or len(set(ids)) < len(places):
            raise RequestError(
                f"The list has {len(places):,} rows that only a position names, and you gave {len(set(ids)):,} ids. "
                "Give the id of each such row; `amnesia export` shows them."
            )
        self._add([Event(True, None, list(ids), run=runs.pop() if len(runs) == 1 else None), *_lifts(positions)])
        return len(places)


def standing_of(content: Manifest | None, folder: Path | None = None) -> Standing | None:
    """Return who is barred by a store's list, or by the one that it is being given."""
    return shared.standing if (shared := Deletions.of(content, folder)) else None


def _bars(content: Manifest, registry: SampleRegistry, samples: Sequence[Id], groups: Sequence[Id]) -> list[Event]:
    """Return an event for each group, with its rows that the store has forgotten, and one for the other samples."""
    rows, run = (None, None) if registry.keyed else (content.dataset.size or registry.size, content.run)
    forgotten = {number for request in content.requests for number in request.samples}
    members = {label: registry.ids(sorted(forgotten.intersection(registry.groups.get(label, ())))) for label in groups}
    grouped = {key for keys in members.values() for key in keys}
    alone = [key for key in dict.fromkeys(samples) if key not in grouped]
    events = [Event(True, label, keys, rows, run) for label, keys in members.items()]
    return [*events, Event(True, None, alone, rows, run)] if alone else events


def _lifts(positions: Iterable[Position]) -> list[Event]:
    return [Event(False, None, [each.place], each.rows, each.run) for each in positions]


def _new_name() -> str:
    return f"event-{uuid4().hex[-16:]}.json"


def _checksum(content: object) -> str:
    return f"{disk.checksum(json.dumps(content).encode()):016x}"


def _write(path: Path, content: _Content) -> None:
    staged = path.with_name(f".staged-{uuid4().hex}")
    disk.write_file(staged, [json.dumps({"checksum": _checksum(content), "content": content}).encode()])
    with disk.writing(path):
        disk.replace(staged, path)
    disk.sync_folder(path.parent)


def _damaged(path: Path, cause: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{path} is damaged: {cause}. It is a part of a list of deletions, so we cannot tell who must stay out. "
        "Restore it from a backup. Without one, start a new list and new stores, and repeat every request there."
    )
