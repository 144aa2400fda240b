"""Manifest entries that change no weights: people who were never trained on, readmissions and declarations."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_amnesia.errors import Notice, RequestError, StoreError
from lightning_amnesia.requests.names import stored_forms
from lightning_amnesia.store import manifest, people
from lightning_amnesia.store.deletions import Deletions
from lightning_amnesia.store.fits import check_start
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import Effect, Entry, Manifest, Ticket
from lightning_amnesia.store.names import folded
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.standing import Names, Standing
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now, table
from lightning_amnesia.version import __version__

_LONGEST_NOTE = 10_000
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+[eE]\+\d+")  # a spreadsheet's 1.23E+11
_SEPARATORS = re.compile(r"[,;|\s]+")  # between several names that were given as one
_IGNORED_CATEGORIES = "C", "Z", "Mn", "Pi", "Pf"  # Unicode's control characters, spaces, accents and quotation marks


def check_note(note: object) -> None:
    if note is not None and (not isinstance(note, str) or len(note) > _LONGEST_NOTE):
        raise RequestError(f"A note is text of at most {_LONGEST_NOTE:,} characters, such as a ticket's number.")


def with_absent_apart(store: DeltaStore, named: Subject) -> Subject:
    """Return the subject with the names that were never trained on moved to `absent_samples` and `absent_groups`."""
    samples, groups = _find_absent(store, named.samples, named.groups)
    return replace(
        named,
        samples=_without(named.samples, samples),
        groups=_without(named.groups, groups),
        absent_samples=samples,
        absent_groups=groups,
    )


def _without(ids: list[Id], absent: list[Id]) -> list[Id]:
    unwanted = set(absent)
    return [key for key in ids if key not in unwanted]


def _find_absent(store: DeltaStore, samples: list[Id], groups: list[Id]) -> tuple[list[Id], list[Id]]:
    """Return the samples and the groups that no recorded step has held.

    Raises for a name that may be misspelt, since the receipt would then be false.
    """
    registry = store.registry
    if groups and not registry.groups:
        registry.members(groups[0])  # raises, and says that the store has no groups
    _refuse_near_misses([label for label in groups if label not in registry.groups], registry.groups, "group")
    _refuse_near_misses([key for key in samples if key not in registry], registry.all_ids(), "sample")
    seen = store.index.seen(np.arange(store.manifest.steps), registry.size)
    return (
        [key for key in dict.fromkeys(samples) if key not in registry or not seen[registry.numbers([key])[0]]],
        [label for label in dict.fromkeys(groups) if not seen[list(registry.groups.get(label, ()))].any()],
    )


def _refuse_near_misses(unknown: list[Id], known: Iterable[Id], noun: str) -> None:
    """Raise if an unknown name looks like a known one that was mistyped, rounded, joined to another or converted."""
    if not unknown:
        return
    if rounded := [key for key in unknown if _ROUNDED_NUMBER.fullmatch(str(key))]:
        raise RequestError(
            f"A spreadsheet has rounded {listed(rounded)}. Format the column as text, and save it again."
        )
    by_part = {_simplified(part): key for key in unknown for part in (key, *_SEPARATORS.split(str(key)))}
    by_part.pop("", None)
    by_simplified = by_part | {_simplified(key): key for key in unknown}
    known_types = set()
    for key in known:
        known_types.add(type(key))
        if (simplified := _simplified(key)) in by_simplified:
            raise RequestError(
                f"The store has no {noun} {listed([by_simplified[simplified]])}, but one that is a part of it, or "
                "differs only in how it is written. Give each name by itself, as it was given at training."
            )
    if wrong := [key for key in unknown if type(key) not in known_types]:
        raise RequestError(f"No {noun} in the store is of the type of {listed(wrong)}. Give it as it was at training.")


def _simplified(key: Id) -> str:
    """Return a name without case, accents, spaces, quotation marks, invisible characters or a spreadsheet's zeros."""
    letters = unicodedata.normalize("NFKD", str(key)).casefold().replace("'", "").replace('"', "")
    kept = (letter for letter in letters if not unicodedata.category(letter).startswith(_IGNORED_CATEGORIES))
    return "".join(kept).removesuffix(".0").lstrip("0")


def record_absence(
    path: Path, subject: Subject, method: str, commit: bool, confirm: Callable[[Receipt], bool] | None
) -> Receipt:
    """Serve a request that names nobody who was trained on. Its receipt has no number, as no weights change."""
    notices = list(naming_notices(DeltaStore(path), subject))
    receipt = Receipt(now(), method, description="", version=__version__, subject=subject, notices=notices)
    if confirm and not confirm(receipt):
        raise RequestError("The request was not confirmed, so nothing changed.")

    def change(store: DeltaStore) -> None:
        samples, groups = _find_absent(store, subject.absent_samples, subject.absent_groups)
        if samples != subject.absent_samples or groups != subject.absent_groups:
            raise RequestError("A fit has trained on some of these samples meanwhile. Repeat the request.")
        add_names(store.manifest, subject)
        bar_on_the_list(store.manifest, store.registry, subject)

    if commit:
        amend(path, change)
    return receipt


def naming_notices(store: DeltaStore, subject: Subject) -> Iterator[Notice]:
    """Yield the reasons why the model may hold more data of these people than the store can find by their names."""
    if (subject.groups or subject.absent_groups) and (count := people.unlabelled(store.index, store.registry)):
        text = f"{count:,} samples were trained on without a group label. If any are these people's, name them by id."
        yield Notice("unlabelled", text)
    absent = [*subject.absent_groups, *subject.absent_samples]
    if absent and store.manifest.is_adopted(store.lineage):
        text = (
            f"The data that was given at the adoption lacks {listed(absent)}. But the training before that was not "
            "recorded, so the model may still have seen them. If so, only the method 'retrain' removes them."
        )
        yield Notice("not-recorded", text, loud=True)


def add_names(content: Manifest, subject: Subject) -> None:
    """Add a request's new tickets to the manifest, and an entry for its names that were never trained on."""
    known = set(map(_ticket_key, content.tickets))
    content.tickets += [ticket | {"time": now()} for ticket in subject.tickets if _ticket_key(ticket) not in known]
    if subject.absent_samples or subject.absent_groups:
        has_stored_receipt = subject.samples or subject.groups
        entry = Entry(
            "absent",
            now(),
            len(content.requests),
            samples=subject.absent_samples,
            groups=subject.absent_groups,
            note=None if has_stored_receipt else subject.note,
            in_validation=subject.in_validation,
        )
        content.entries.append(entry)


def _ticket_key(ticket: Ticket) -> tuple[object, ...]:
    return ticket["name"], ticket["is_group"], ticket["ticket"], ticket["received"]


def bar_on_the_list(
    content: Manifest, registry: SampleRegistry, subject: Subject, others: tuple[list[Id], list[Id]] = ([], [])
) -> None:
    """Add a request's names to the store's shared list of deletions, if it has one.

    `others` are the ids and the labels of other people with similar names, who are not barred.
    """
    if deletions := Deletions.of(content):
        groups = [*stored_forms(registry.groups.labels, subject.groups), *subject.absent_groups]
        deletions.bar(content, registry, [*subject.samples, *subject.absent_samples], groups, others)


def amend(path: Path, change: Callable[[DeltaStore], None]) -> Entry:
    """Commit what `change` does to a store's manifest, and return the manifest's last entry."""
    with closing(StoreWriter(path)) as writer:
        writer.recover()
        store = DeltaStore(path)
        change(store)
        writer.commit(store.manifest)
        return store.manifest.entries[-1]


def readmit(path: Path, groups: list[Id], samples: list[Id], note: str | None) -> Entry:
    """Commit a readmission to the store, and then to its shared list. Until the list has it, the names stay barred."""
    check_note(note)
    if not groups and not samples:
        raise RequestError("Name at least one group or sample to readmit.")
    with closing(StoreWriter(path)) as writer:
        writer.recover()
        store = DeltaStore(path)
        content = store.manifest
        deletions = Deletions.of(content)
        old_entries = list(content.entries)
        old_readmitted = list(content.readmitted)
        _add_readmission(store, deletions.standing if deletions else None, groups, samples, note)
        try:
            writer.commit(content)
        except StoreError:
            if len(manifest.load(path).entries) < len(content.entries):  # otherwise the error came after the commit
                raise
        try:
            if deletions:
                deletions.readmit(content, samples, groups)
        except StoreError:
            content.entries = old_entries
            content.readmitted = old_readmitted
            with suppress(StoreError):
                writer.commit(content)
            raise
        return content.entries[-1]


def _add_readmission(
    store: DeltaStore, standing: Standing | None, groups: list[Id], samples: list[Id], note: str | None
) -> None:
    """Add a readmission to the manifest. `standing` is that of the shared list, if there is one."""
    content = store.manifest
    registry = store.registry
    _refuse_unbarred(groups, store.forgotten_groups, standing.groups if standing else Names(), "groups")
    if samples:
        positions = [position.place for position in standing.own_positions(content)] if standing else []
        _refuse_unbarred(samples, [*store.forgotten, *positions], standing.ids if standing else Names(), "samples")
    content.entries.append(Entry("readmitted", now(), len(content.requests), samples, groups, note))

    numbers = set(registry.find(samples).tolist())
    labels = standing.groups.among(registry.groups.labels) if standing else people.barred_labels(content, registry)
    if wrong := [label for label in labels if label not in groups and registry.groups[label] & numbers]:
        raise RequestError(f"These samples belong to the forgotten groups {listed(wrong)}. Readmit those with them.")

    removing = [request for request in content.requests if request.effect != Effect.WEAK]
    removed = numbers & {number for request in removing for number in content.not_readmitted(request)}
    content.readmitted = [record for record in content.readmitted if record[0] not in removed]
    content.readmitted += [[number, content.steps, len(content.requests)] for number in sorted(removed)]


def _refuse_unbarred(names: list[Id], forgotten: list[Id], on_the_list: Names, noun: str) -> None:
    """Raise for a name that neither the store nor its list keeps out.

    Case and outer spaces are ignored, since a person is also kept out if their name only resembles a barred one.
    """
    barred = {folded(name) for name in forgotten}
    if wrong := [name for name in names if folded(name) not in barred and not on_the_list.keeps_out(name)]:
        raise RequestError(f"The {noun} {listed(wrong)} are not forgotten, so there is nothing to readmit.")


def declare_start(store: DeltaStore, start: str, note: str | None) -> None:
    """Put in the manifest that the run's starting weights never saw this data."""
    check_note(note)
    store.manifest.training.start = check_start(start, RequestError)
    store.manifest.entries.append(Entry("declared", now(), len(store.manifest.requests), note=note))


def describe(entry: Entry) -> str:
    """Return an entry as the command prints it."""
    names = listed([*entry.groups, *entry.samples])
    titles = {
        "absent": f"Not in the recorded data: {names}",
        "barred": f"Already forgotten, and kept out from now on: {names}",
        "readmitted": f"Readmitted: {names}",
        "distinct": f"Somebody else, with a name like a forgotten one: {names}",
        "declared": "Declared: the starting weights never met this data",
        "deleted": (
            f"The checkpoints of requests up to {entry.request} are deleted: {len(entry.checked):,} seen to be gone, "
            f"and {len(entry.unchecked):,} on the operator's word"
        ),
    }
    lines = [("in validation", listed(entry.in_validation or ())), ("note", entry.note)]
    return table(f"{titles[entry.kind]}, {entry.time}", lines)
