"""What an operator puts on record besides requests: absent people, people who have come back, deleted checkpoints."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_amnesia.errors import Notice, RequestError, StoreError
from lightning_amnesia.requests.names import forms
from lightning_amnesia.store import manifest, people
from lightning_amnesia.store.deletions import Deletions
from lightning_amnesia.store.fits import check_start
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import Effect, Entry
from lightning_amnesia.store.names import folded
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.standing import Names, Standing
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now, table
from lightning_amnesia.version import __version__

_EXPONENT = re.compile(r"\d[.,]\d+[eE]\+\d+")
_BETWEEN = re.compile(r"[,;|\s]+")  # several names that were given as one
_LONGEST_NOTE = 10_000
_UNSEEN = ("C", "Z", "Mn", "Pi", "Pf")  # Unicode's categories


def check_note(note: object) -> None:
    if note is not None and (not isinstance(note, str) or len(note) > _LONGEST_NOTE):
        raise RequestError(f"A note is text of at most {_LONGEST_NOTE:,} characters, such as a ticket's number.")


def with_absent_apart(store: DeltaStore, named: Subject) -> Subject:
    samples, groups = find_absent(store, named.samples, named.groups)
    named = replace(named, absent_samples=samples, absent_groups=groups)
    return replace(named, samples=_without(named.samples, samples), groups=_without(named.groups, groups))


def _without(ids: list[Id], absent: list[Id]) -> list[Id]:
    unwanted = set(absent)
    return [key for key in ids if key not in unwanted]


def record_absence(
    path: Path, subject: Subject, method: str, commit: bool, confirm: Callable[[Receipt], bool] | None
) -> Receipt:
    """For a request that names nobody who was trained on. Its receipt has no number, as no weights change."""
    absent = subject.absent_samples, subject.absent_groups
    receipt = Receipt(now(), method, "", __version__, subject, notices=list(naming_notices(DeltaStore(path), subject)))
    if confirm and not confirm(receipt):
        raise RequestError("The request was not confirmed, so nothing changed.")

    def change(store: DeltaStore) -> None:
        if find_absent(store, *absent) != absent:
            raise RequestError("A fit has trained on some of these samples meanwhile. Repeat the request.")
        add_names(store.manifest, subject)
        bar_on_the_list(store.manifest, store.registry, subject)

    if commit:
        amend(path, change)
    return receipt


def find_absent(store: DeltaStore, samples: list[Id], groups: list[Id]) -> tuple[list[Id], list[Id]]:
    """Those that no recorded step has held. To say so of a misspelt person would be a false receipt."""
    registry = store.registry
    if groups and not registry.groups:
        registry.members(groups[0])
    _refuse_near_misses([label for label in groups if label not in registry.groups], registry.groups, "group")
    _refuse_near_misses([key for key in samples if key not in registry], registry.all_ids(), "sample")
    seen = store.index.seen(np.arange(store.manifest.steps), registry.size)
    return (
        [key for key in dict.fromkeys(samples) if key not in registry or not seen[registry.numbers([key])[0]]],
        [label for label in dict.fromkeys(groups) if not seen[list(registry.groups.get(label, ()))].any()],
    )


def _plain(key: Id) -> str:
    """Without letter case, accents, spaces, quotation marks, invisible characters and a spreadsheet's zeros."""
    letters = unicodedata.normalize("NFKD", str(key)).casefold()
    kept = (each for each in letters if each not in "'\"" and not unicodedata.category(each).startswith(_UNSEEN))
    return "".join(kept).removesuffix(".0").lstrip("0")


def naming_notices(store: DeltaStore, subject: Subject) -> Iterator[Notice]:
    """Yield the reasons why the model may hold data of these people that the store cannot name."""
    if (subject.groups or subject.absent_groups) and (count := people.unlabelled(store.index, store.registry)):
        text = f"{count:,} samples were trained on without a group label. If any are these people's, name them by id."
        yield Notice("unlabelled", text)
    if (absent := [*subject.absent_groups, *subject.absent_samples]) and store.manifest.is_adopted(store.lineage):
        text = (
            f"The data that was given at the adoption lacks {listed(absent)}. But the training before that was not "
            "recorded, so the model may still have seen them. If so, only the method 'retrain' removes them."
        )
        yield Notice("not-recorded", text, loud=True)


def _refuse_near_misses(unknown: list[Id], known: Iterable[Id], noun: str) -> None:
    if wrong := [key for key in unknown if _EXPONENT.fullmatch(str(key))]:
        raise RequestError(f"A spreadsheet has rounded {listed(wrong)}. Format the column as text, and save it again.")
    forms = {form: key for key in unknown for part in (key, *_BETWEEN.split(str(key))) if (form := _plain(part))}
    forms, kinds = forms | {_plain(key): key for key in unknown}, set()
    for key in known if unknown else ():
        kinds.add(type(key))
        if _plain(key) in forms:
            raise RequestError(
                f"The store has no {noun} {listed([forms[_plain(key)]])}, but one that is a part of it, or differs "
                "only in how it is written. Give each name by itself, as it was given at training."
            )
    if wrong := [key for key in unknown if type(key) not in kinds]:
        raise RequestError(f"No {noun} in the store is of the type of {listed(wrong)}. Give it as it was at training.")


def add_names(content: manifest.Manifest, subject: Subject) -> None:
    """Enter its tickets, and those of its names that were not trained on."""
    absent, tickets = (subject.absent_samples, subject.absent_groups), set(map(_ticket_key, content.tickets))
    content.tickets += [ticket | {"time": now()} for ticket in subject.tickets if _ticket_key(ticket) not in tickets]
    if any(absent):
        note = None if subject.samples or subject.groups else subject.note  # the receipt has it
        entry = Entry("absent", now(), len(content.requests), *absent, note, in_validation=subject.in_validation)
        content.entries.append(entry)


def bar_on_the_list(
    content: manifest.Manifest, registry: SampleRegistry, subject: Subject, others: tuple[list[Id], list[Id]] = ([], [])
) -> None:
    """Enter a request in the store's list of deletions, if it has one. `others` are as for `Deletions.bar`."""
    if shared := Deletions.of(content):
        groups = [*forms(registry.groups.labels, subject.groups), *subject.absent_groups]
        shared.bar(content, registry, [*subject.samples, *subject.absent_samples], groups, others)


def _ticket_key(ticket: manifest.Ticket) -> tuple[object, ...]:
    return ticket["name"], ticket["is_group"], ticket["ticket"], ticket["received"]


def amend(path: Path, change: Callable[[DeltaStore], None]) -> Entry:
    """Commit what `change` does to a store's manifest, and return its last entry."""
    with closing(StoreWriter(path)) as writer:
        writer.recover()
        store = DeltaStore(path)
        change(store)
        writer.commit(store.manifest)
        return store.manifest.entries[-1]


def readmit(path: Path, groups: list[Id], samples: list[Id], note: str | None) -> Entry:
    """Commit a readmission to the store, and then to its list. Until the list has it, they are still barred."""
    check_note(note)
    if not groups and not samples:
        raise RequestError("Name at least one group or sample to readmit.")
    with closing(StoreWriter(path)) as writer:
        writer.recover()
        store = DeltaStore(path)
        content, shared = store.manifest, Deletions.of(store.manifest)
        before = list(content.entries), list(content.readmitted)
        _enter_readmission(store, shared.standing if shared else None, groups, samples, note)
        try:
            writer.commit(content)
        except StoreError:
            if len(manifest.load(path).entries) < len(content.entries):  # otherwise it failed after its commit
                raise
        try:
            if shared:
                shared.readmit(content, samples, groups)
        except StoreError:
            content.entries, content.readmitted = before
            with suppress(StoreError):
                writer.commit(content)
            raise
        return content.entries[-1]


def _enter_readmission(
    store: DeltaStore, standing: Standing | None, groups: list[Id], samples: list[Id], note: str | None
) -> None:
    content, registry = store.manifest, store.registry
    listed_groups, listed_ids = (standing.groups, standing.ids) if standing else (Names(), Names())
    # A name may also be that of somebody else, who is kept out since it is like a barred one.
    barred = {folded(label) for label in store.forgotten_groups}
    if wrong := [label for label in groups if folded(label) not in barred and not listed_groups.keeps_out(label)]:
        raise RequestError(f"The groups {listed(wrong)} are not forgotten, so there is nothing to readmit.")
    positions = [each.place for each in standing.own_positions(content)] if standing else []
    barred = {folded(key) for key in [*store.forgotten, *positions]} if samples else set()
    if wrong := [key for key in samples if folded(key) not in barred and not listed_ids.keeps_out(key)]:
        raise RequestError(f"The samples {listed(wrong)} are not forgotten, so there is nothing to readmit.")
    content.entries.append(Entry("readmitted", now(), len(content.requests), samples, groups, note))
    numbers = set(registry.find(samples).tolist())
    labels = standing.groups.among(registry.groups.labels) if standing else people.barred_labels(content, registry)
    if wrong := [label for label in labels if label not in groups and registry.groups[label] & numbers]:
        raise RequestError(f"These samples belong to the forgotten groups {listed(wrong)}. Readmit those with them.")
    removed = {n for each in content.requests if each.effect != Effect.WEAK for n in content.still_out(each)} & numbers
    content.readmitted = [entry for entry in content.readmitted if entry[0] not in removed]
    content.readmitted += ([number, content.steps, len(content.requests)] for number in sorted(removed))


def declare_start(store: DeltaStore, start: str, note: str | None) -> None:
    check_note(note)
    store.manifest.training.start = check_start(start, RequestError)
    store.manifest.entries.append(Entry("declared", now(), len(store.manifest.requests), note=note))


def describe(entry: Entry) -> str:
    what = {
        "absent": f"Not in the recorded data: {listed([*entry.groups, *entry.samples])}",
        "barred": f"Already forgotten, and kept out from now on: {listed([*entry.groups, *entry.samples])}",
        "readmitted": f"Readmitted: {listed([*entry.groups, *entry.samples])}",
        "distinct": f"Somebody else, with a name like a forgotten one: {listed([*entry.groups, *entry.samples])}",
        "declared": "Declared: the starting weights never met this data",
        "deleted": (
            f"The checkpoints of requests up to {entry.request} are deleted: {len(entry.checked):,} seen to be gone, "
            f"and {len(entry.unchecked):,} on the operator's word"
        ),
    }
    return table(
        f"{what[entry.kind]}, {entry.time}",
        [("in validation", listed(entry.in_validation or ())), ("note", entry.note)],
    )
