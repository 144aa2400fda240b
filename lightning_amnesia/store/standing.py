"""Who a list of deletions bars now, and which of a dataset's samples those are.

A person is barred from their request until a later readmission. A position names a row only in its own store.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_amnesia.errors import SetupError
from lightning_amnesia.store import people
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.keys import Keys
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.names import alike, composed, folded
from lightning_amnesia.store.registry import SampleRegistry

_INTEGER = re.compile(r"-?[0-9]+")


@dataclass(frozen=True)
class Event:
    """One person's request or readmission: a group with its forgotten samples, or some samples alone."""

    bars: bool  # False lets them in again
    group: Id | None
    samples: list[Id]
    rows: int | None = None  # of the dataset, if the samples are positions in it
    run: str | None = None  # the store that knows these samples, whatever they are called elsewhere
    time: int = 0  # nanoseconds since 1970, and later than any event that its writer had read


class Position(NamedTuple):
    run: str | None  # None in a list of format 1
    rows: int
    place: Id


def _text(name: Id) -> str:
    """Return the form in which names are compared: one system has 17, and another "17"."""
    return str(composed(str(name)))


class Names:
    """The barred labels, or the barred ids. One that differs from those only in case or outer spaces stays out too."""

    def __init__(self) -> None:
        self.barred: dict[str, tuple[Id, Event]] = {}  # each as it was written, with its last event
        self._folded: dict[Id, set[str]] = defaultdict(set)
        self._admitted: dict[Id, dict[str, bool]] = defaultdict(dict)  # True for another person with a like name

    def apply(self, name: Id, event: Event) -> None:
        text, like = _text(name), folded(str(name))
        if event.bars:
            self.barred[text] = name, event
            self._folded[like].add(text)
            others = self._admitted[like].items()
            self._admitted[like] = {other: True for other, is_distinct in others if is_distinct and other != text}
        else:
            self._admitted[like][text] = self.barred.pop(text, None) is None
            self._folded[like].discard(text)

    def is_listed(self, name: Id) -> bool:
        """Return whether this very name is barred."""
        return _text(name) in self.barred

    def keeps_out(self, name: Id) -> bool:
        like = folded(str(name))
        return bool(self._folded.get(like)) and _text(name) not in self._admitted[like]

    def all(self) -> list[Id]:
        return [name for name, _ in self.barred.values()]

    def among(self, keys: Keys) -> list[Id]:
        forms: list[Id] = [*self.barred, *(int(text) for text in self.barred if _INTEGER.fullmatch(text))]
        return list(filter(self.keeps_out, alike(keys, forms))) if forms else []


class Standing:
    def __init__(self, events: Iterable[Event]) -> None:
        self.groups, self.ids = Names(), Names()
        self.positions: dict[Position, Event] = {}
        self._owners: dict[str | Position, set[Id]] = defaultdict(set)  # by sample, the groups that it left with
        for event in sorted(events, key=lambda event: (event.time, event.bars)):
            if event.group is not None:
                self.groups.apply(event.group, event)
            for key in event.samples:
                self._apply(key, event)

    def _apply(self, key: Id, event: Event) -> None:
        sample = _text(key) if event.rows is None else Position(event.run, event.rows, key)
        if event.group is not None:
            self._owners[sample].add(event.group)
        if not isinstance(sample, Position):
            self.ids.apply(key, event)
        elif event.bars:
            self.positions[sample] = event
        else:
            self.positions.pop(sample, None)

    def own_positions(self, content: Manifest) -> list[Position]:
        """Return those that this store counted. Format 1 does not say, so there the store's own ledger does."""
        named = {number for request in content.requests for number in request.samples}
        own = named.union(*(entry.samples for entry in content.entries)) if content.numbering == "position" else ()
        return [
            each
            for each in self.positions
            if each.run == content.run or (each.run is None and each.rows == content.dataset.size and each.place in own)
        ]

    def samples_in(self, registry: SampleRegistry, content: Manifest | None) -> set[int]:
        """Return the numbers of the barred samples. `content` is the manifest of the registry's store, if any."""
        if registry.keyed:
            keys = self.ids.among(registry.keys)
        else:
            keys = [each.place for each in self.own_positions(content)] if content else []
        numbers, labels = registry.find(keys), self.groups.among(registry.groups.labels)
        return set(numbers[numbers >= 0].tolist()).union(*(registry.groups[label] for label in labels))

    def in_a_barred_group(self, sample: str | Position) -> bool:
        return any(map(self.groups.is_listed, self._owners.get(sample, ())))

    def check(self, registry: SampleRegistry, content: Manifest | None) -> None:
        """Refuse data in which some barred person or row could not be recognised."""
        labelled, only_numbers = bool(registry.groups), registry.keys.kinds() == {int}
        own = set(self.own_positions(content) if content else ())

        def knows_by_id(key: Id, event: Event) -> bool:
            if content and event.run == content.run:
                return True
            return event.rows is None and registry.keyed and (not only_numbers or bool(_INTEGER.fullmatch(str(key))))

        for _, event in () if labelled else self.groups.barred.values():
            if not event.samples or not all(knows_by_id(key, event) for key in event.samples):
                raise SetupError(
                    "The list of deletions has groups, and this data has no labels. Give `groups`, as with "
                    "track(dataset, ids=, groups=)."
                )
        for text, (key, event) in self.ids.barred.items():
            if not knows_by_id(key, event) and not (labelled and self.in_a_barred_group(text)):
                raise SetupError(
                    "The list of deletions has samples by their ids, and this data has none of that kind. Give each "
                    "row its id, as with track(dataset, ids=)."
                )
        if any(each not in own and not (labelled and self.in_a_barred_group(each)) for each in self.positions):
            raise SetupError(
                "The list of deletions has rows by their position in another store's dataset, which says nothing of "
                "this one. Give each row a stable id, as with track(dataset, ids=), and name those rows' ids with "
                "`amnesia identify`. `amnesia export` shows their positions."
            )


def barred_samples(content: Manifest | None, registry: SampleRegistry, standing: Standing | None) -> set[int]:
    """Return the samples that training must leave out, by a store, its list, or both.

    Once a store has joined, the list alone speaks for groups. Rows that the store itself has forgotten stay out.
    """
    found = standing.samples_in(registry, content) if standing else set()
    if content is None:
        return found
    if standing and content.deletions:
        forgotten = {number for request in content.requests for number in request.samples}
        return found | (people.barred_by_id(content, registry) & forgotten)
    return found | people.barred_samples(content, registry)


def barred_names(content: Manifest | None, standing: Standing | None) -> tuple[list[Id], list[Id]]:
    """Return the ids and the labels that stay out, besides the samples of a store's own requests."""
    ids, labels = (standing.ids.all(), standing.groups.all()) if standing else ([], [])
    if content is None or (standing and content.deletions):
        return ids, labels
    return ids + people.absent_samples(content), labels + people.forgotten_groups(content)
