"""A list of deletions that several stores share. It holds names and times, and nothing else.

It is a folder of JSON files, called parts. Each is written once by a rename, so writers need no lock and a kill loses
nothing. Each part names those that were the newest before it, and the marker file names the newest of all. So a
lost part is noticed.
"""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict, cast
from uuid import uuid4

from lightning_amnesia.errors import DamagedStoreError, RequestError, StoreError
from lightning_amnesia.store import disk, migrate, people
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.standing import Event, Position, Standing

MARKER = "deletions.json"
_FORMAT = 2
_PART = re.compile(r"(event|store)-[0-9a-f]{16}\.json")


class _Content(TypedDict, total=False):
    """What a file of the list holds."""

    format: int  # only in the marker
    name: str  # only in the marker
    after: list[str]  # the parts that were the newest when it was written
    events: list[dict]
    path: str  # of a store that uses the list


class Deletions:
    """A list of deletions, read whole. Raises if it is incomplete, or is not the one in a manifest's `known`."""

    def __init__(self, folder: Path, known: dict[str, str] | None = None) -> None:
        self.folder = folder
        known = known or {}
        if not os.path.lexists(folder / MARKER):
            raise StoreError(
                f"There is no list of deletions at {folder}: it has no {MARKER}. If there was one, mount or restore "
                "it, or we cannot tell who must stay out. AmnesiacCallback(deletions=...) starts a new one."
            )
        marker = self._read(MARKER)  # read first, since a part is written before the marker names it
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
        for name in (*marker["after"], *self._named_by_parts(), *known.get("newest", "").split()):
            if name not in self._parts and not (folder / name).exists():
                raise _damaged(folder / name, "it is missing")

    @classmethod
    def of(cls, content: Manifest | None, folder: Path | None = None) -> "Deletions | None":
        """Return the list in `folder`, or else the store's own. A store's list may move, but not be replaced."""
        known = content.deletions if content else None
        if folder is None and known:
            folder = Path(known["path"])
        return cls(folder, known) if folder else None

    @staticmethod
    def start(folder: Path) -> None:
        """Make an empty list and print a note about it, unless the folder already holds anything."""
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if any(not name.startswith(".") for name in os.listdir(folder)):
                return
        _write(folder / MARKER, {"format": _FORMAT, "name": uuid4().hex})
        print(f"Amnesia: started an EMPTY list of deletions at {folder}. If you have one already, stop and pass that.")

    def _read(self, name: str) -> _Content:
        with disk.reading(self.folder / name) as file, suppress(ValueError, KeyError, TypeError, RecursionError):
            found = json.loads(file.read(disk.MAX_JSON_BYTES))
            if found["checksum"] == _checksum(found["content"]):
                return cast(_Content, migrate.list_file(found["content"]))
        raise _damaged(self.folder / name, "it fails its checksum")

    def _read_new_parts(self) -> None:
        for name in disk.list_folder(self.folder):
            if _PART.fullmatch(name) and name not in self._parts:
                self._keep(name, self._read(name))

    def _keep(self, name: str, part: _Content) -> None:
        self._parts[name] = part
        vars(self).pop("standing", None)  # the cached property

    def _events(self) -> list[Event]:
        return [Event(**event) for part in self._parts.values() for event in part.get("events", ())]

    @cached_property
    def standing(self) -> Standing:
        return Standing(self._events())

    def stores(self) -> list[Path]:
        """Return the paths of the stores that use this list."""
        return sorted(Path(part["path"]) for part in self._parts.values() if "path" in part)

    def _named_by_parts(self) -> list[str]:
        return [name for part in self._parts.values() for name in part["after"]]

    def _newest(self) -> list[str]:
        """Return the parts that no other part names. Several writers at once leave several."""
        return sorted(self._parts.keys() - self._named_by_parts())

    def _append(self, name: str, part: _Content) -> None:
        """Write a part, which counts from then on, and name it in the marker."""
        part = part | {"after": self._newest()}
        self._keep(name, part)
        _write(self.folder / name, part)
        _write(self.folder / MARKER, {"format": _FORMAT, "name": self.name, "after": [name]})

    def _add_events(self, events: Sequence[Event], name: str | None = None) -> None:
        """Write a part with these events, dated after all others, whatever the writers' clocks say."""
        if events:
            latest = max((event.time for event in self._events()), default=0)
            stamp = max(time.time_ns(), latest + 1)
            self._append(name or _new_name(), {"events": [vars(replace(event, time=stamp)) for event in events]})

    def remember_in(self, content: Manifest) -> None:
        """Record this list in a manifest, so that the store notices another list or an older copy in its place."""
        content.deletions = {"path": str(self.folder), "name": self.name, "newest": " ".join(self._newest())}

    def join(self, content: Manifest, registry: SampleRegistry) -> None:
        """Make this the store's list. If the store had none, add all whom it bars, but not its readmissions."""
        if not content.deletions:
            samples = [*registry.ids(sorted(people.barred_by_id(content, registry))), *people.absent_samples(content)]
            self._add_events(_barring_events(content, registry, samples, people.forgotten_groups(content)))
        self.remember_in(content)

    def add_store(self, path: Path) -> None:
        """Add a store's path to the list, for `amnesia owed`."""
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
        """Add a request to the list. Call this before the store commits it.

        `others` are the ids and the labels that look like the request's, but are other people's.
        """
        standing = self.standing
        other_ids, other_labels = others
        events = _barring_events(content, registry, samples, groups)
        distinct = [_admit_group(label) for label in other_labels if not standing.groups.is_listed(label)]
        distinct += [_admit_id(key) for key in other_ids if not standing.ids.is_listed(key)]
        if distinct or not all(map(self._is_in_force, events)):
            self._add_events([*events, *distinct])
        self.remember_in(content)

    def _is_in_force(self, event: Event) -> bool:
        """Return whether the list already bars all that this event bars."""
        standing = self.standing
        if event.group is not None and not standing.groups.is_listed(event.group):
            return False
        if event.rows is None:
            return all(map(standing.ids.is_listed, event.samples))
        positions = [Position(event.run, event.rows, key) for key in event.samples]
        if event.group is not None and not all(map(standing.in_a_barred_group, positions)):
            return False
        return all(position in standing.positions for position in positions)

    def readmit(self, content: Manifest, samples: Sequence[Id], groups: Sequence[Id]) -> None:
        """Add a readmission to the list, after the store has committed it. If this raises, everybody stays barred."""
        standing = self.standing
        named = set(samples)
        ids = [key for key in samples if content.numbering == "key" or isinstance(key, str)]
        events = [_admit_group(label) for label in groups if standing.groups.keeps_out(label)]
        events += [_admit_position(each) for each in standing.own_positions(content) if each.place in named]
        events += [_admit_id(key) for key in ids if standing.ids.keeps_out(key)]
        name = _new_name()
        try:
            self._add_events(events, name)
        except StoreError:
            if not (self.folder / name).exists():  # if only the marker failed, the readmission counts
                raise

    def identify(self, ids: Sequence[Id]) -> int:
        """Bar these ids in place of the rows that only a position names, and return how many rows those were."""
        positions = [each for each in self.standing.positions if not self.standing.in_a_barred_group(each)]
        places = {each.place for each in positions}
        if not positions or len(set(ids)) < len(places):
            raise RequestError(
                f"The list has {len(places):,} rows that only a position names, and you gave {len(set(ids)):,} ids. "
                "Give the id of each such row; `amnesia export` shows them."
            )
        runs = {each.run for each in positions}
        event = Event(bars=True, group=None, samples=list(ids), run=runs.pop() if len(runs) == 1 else None)
        self._add_events([event, *map(_admit_position, positions)])
        return len(places)


def standing_of(content: Manifest | None, folder: Path | None = None) -> Standing | None:
    """Return who is barred by the list in `folder`, or else by the store's own list. Return None if there is none."""
    shared = Deletions.of(content, folder)
    return shared.standing if shared else None


def _barring_events(
    content: Manifest, registry: SampleRegistry, samples: Sequence[Id], groups: Sequence[Id]
) -> list[Event]:
    """Return an event for each group, with its rows that the store has forgotten, and one for the other samples."""
    bar = Event(bars=True, group=None, samples=[])
    if not registry.keyed:
        bar = replace(bar, rows=content.dataset.size or registry.size, run=content.run)
    forgotten = content.ever_forgotten()
    members = {label: registry.ids(sorted(forgotten.intersection(registry.groups.get(label, ())))) for label in groups}
    events = [replace(bar, group=label, samples=keys) for label, keys in members.items()]
    grouped = {key for keys in members.values() for key in keys}
    if alone := [key for key in dict.fromkeys(samples) if key not in grouped]:
        events.append(replace(bar, samples=alone))
    return events


def _admit_group(label: Id) -> Event:
    return Event(bars=False, group=label, samples=[])


def _admit_id(key: Id) -> Event:
    return Event(bars=False, group=None, samples=[key])


def _admit_position(position: Position) -> Event:
    return Event(bars=False, group=None, samples=[position.place], rows=position.rows, run=position.run)


def _new_name() -> str:
    return f"event-{uuid4().hex[-16:]}.json"


def _checksum(content: object) -> str:
    return f"{disk.checksum(json.dumps(content).encode()):016x}"


def _write(path: Path, content: _Content) -> None:
    disk.write_atomically(path, json.dumps({"checksum": _checksum(content), "content": content}).encode())


def _damaged(path: Path, cause: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{path} is damaged: {cause}. It is a part of a list of deletions, so we cannot tell who must stay out. "
        "Restore it from a backup. Without one, start a new list and new stores, and repeat every request there."
    )
