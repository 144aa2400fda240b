"""Works out whom a list of deletions bars now, and which of a dataset's samples are theirs.

A person is barred from their request until a later readmission. A position names a row only in its own store.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_amnesia.errors import SetupError
from lightning_amnesia.store import migrate, people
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
    """A row that is known only by its index in one store's dataset."""

    run: str | None  # that store's name, or None if the list does not say
    rows: int  # the dataset's length
    place: Id


def _text(name: Id) -> str:
    """Return the form in which names are compared: one system has 17, and another "17"."""
    return str(composed(str(name)))


class Names:
    """The barred labels, or the barred ids. Names that differ only in case or outer spaces stay out too."""

    def __init__(self) -> None:
        self.barred: dict[str, tuple[Id, Event]] = {}  # by `_text`: the name as it was written, and its last event
        # These three are by the folded name, and hold `_text` forms.
        self._barred_alike: dict[Id, set[str]] = defaultdict(set)
        self._readmitted: dict[Id, set[str]] = defaultdict(set)  # in again, until a like name is barred
        self._distinct: dict[Id, set[str]] = defaultdict(set)  # other people, who stay in even then

    def apply(self, name: Id, event: Event) -> None:
        """Bar or admit a name. Admitting one that is not barred says that it is another person's."""
        text = _text(name)
        like = folded(str(name))
        if event.bars:
            self.barred[text] = name, event
            self._barred_alike[like].add(text)
            self._readmitted[like].clear()
            self._distinct[like].discard(text)
        elif self.barred.pop(text, None):
            self._barred_alike[like].discard(text)
            self._readmitted[like].add(text)
        else:
            self._distinct[like].add(text)

    def is_listed(self, name: Id) -> bool:
        """Return whether this very name is barred."""
        return _text(name) in self.barred

    def keeps_out(self, name: Id) -> bool:
        """Return whether this name is barred, or looks like a barred one and has not been admitted."""
        like = folded(str(name))
        if not self._barred_alike.get(like):
            return False
        return _text(name) not in self._readmitted[like] | self._distinct[like]

    def all(self) -> list[Id]:
        return [name for name, _ in self.barred.values()]

    def among(self, keys: Keys) -> list[Id]:
        """Return the `keys` that must stay out."""
        forms: list[Id] = [*self.barred, *(int(text) for text in self.barred if _INTEGER.fullmatch(text))]
        return list(filter(self.keeps_out, alike(keys, forms))) if forms else []


class Standing:
    """The groups, ids and positions that are barred after all events of a list."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.groups = Names()
        self.ids = Names()
        self.positions: dict[Position, Event] = {}
        self._owners: dict[str | Position, set[Id]] = defaultdict(set)  # by sample, the groups it was barred with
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
        """Return the barred positions that index this store's dataset."""
        named: set[Id] = set()
        if content.numbering == "position":
            named.update(content.ever_forgotten(), *(entry.samples for entry in content.entries))
        return [
            position
            for position in self.positions
            if position.run == content.run or migrate.is_own_position(position, content.dataset.size, named)
        ]

    def samples_in(self, registry: SampleRegistry, content: Manifest | None) -> set[int]:
        """Return the numbers of the barred samples. `content` is the manifest of the registry's store, if any."""
        keys: list[Id] = []
        if registry.keyed:
            keys = self.ids.among(registry.keys)
        elif content:
            keys = [position.place for position in self.own_positions(content)]
        numbers = registry.find(keys)
        members = (registry.groups[label] for label in self.groups.among(registry.groups.labels))
        return set(numbers[numbers >= 0].tolist()).union(*members)

    def in_a_barred_group(self, sample: str | Position) -> bool:
        return any(map(self.groups.is_listed, self._owners.get(sample, ())))

    def check(self, registry: SampleRegistry, content: Manifest | None) -> None:
        """Raise if the registry's data lacks the labels or ids by which to recognise somebody who is barred."""
        has_labels = bool(registry.groups)
        has_only_integer_ids = registry.keys.kinds() == {int}

        def is_found_by_id(key: Id, event: Event) -> bool:
            if content and event.run == content.run:
                return True
            if event.rows is not None or not registry.keyed:
                return False
            return not has_only_integer_ids or bool(_INTEGER.fullmatch(str(key)))

        def is_found_by_label(sample: str | Position) -> bool:
            return has_labels and self.in_a_barred_group(sample)

        if not has_labels:
            for _, event in self.groups.barred.values():
                if not event.samples or not all(is_found_by_id(key, event) for key in event.samples):
                    raise SetupError(
                        "The list of deletions has groups, and this data has no labels. Give `groups`, as with "
                        "track(dataset, ids=, groups=)."
                    )
        for text, (key, event) in self.ids.barred.items():
            if not is_found_by_id(key, event) and not is_found_by_label(text):
                raise SetupError(
                    "The list of deletions has samples by their ids, and this data has none of that kind. Give each "
                    "row its id, as with track(dataset, ids=)."
                )
        own = set(self.own_positions(content)) if content else set()
        if any(position not in own and not is_found_by_label(position) for position in self.positions):
            raise SetupError(
                "The list of deletions has rows by their position in another store's dataset, which says nothing of "
                "this one. Give each row a stable id, as with track(dataset, ids=), and name those rows' ids with "
                "`amnesia identify`. `amnesia export` shows their positions."
            )


def barred_samples(content: Manifest | None, registry: SampleRegistry, standing: Standing | None) -> set[int]:
    """Return the samples that training must leave out, by a store, its list, or both.

    Once a store has joined a list, only the list says which groups are barred. The rows that the store's own requests
    have forgotten still stay out.
    """
    found = standing.samples_in(registry, content) if standing else set()
    if content is None:
        return found
    if standing and content.deletions:
        return found | (people.barred_by_id(content, registry) & content.ever_forgotten())
    return found | people.barred_samples(content, registry)


def barred_names(content: Manifest | None, standing: Standing | None) -> tuple[list[Id], list[Id]]:
    """Return the ids and the labels that stay out, besides the samples of a store's own requests."""
    ids = standing.ids.all() if standing else []
    labels = standing.groups.all() if standing else []
    if content is None or (standing and content.deletions):
        return ids, labels
    return ids + people.absent_samples(content), labels + people.forgotten_groups(content)
