"""What an operator puts on record besides requests: absent people, people who have come back, deleted checkpoints."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store import manifest, people
from lightning_amnesia.store.deletions import Deletions, publish
from lightning_amnesia.store.fits import check_start
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import Effect, Entry
from lightning_amnesia.store.names import folded
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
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


def _ticket_key(ticket: manifest.Ticket) -> tuple[object, ...]:
    return ticket["name"], ticket["is_group"], ticket["ticket"], ticket["received"]


def amend(path: Path, change: Callable[[DeltaStore], None]) -> Entry:
    """Commit what `change` does to a store's manifest, and return its last entry."""
    with closing(StoreWriter(path)) as writer:
        writer.recover()
        store = DeltaStore(path)
        change(store)
        publish(path, store.manifest, store.registry)
        writer.commit(store.manifest)
        return store.manifest.entries[-1]


def readmit(store: DeltaStore, groups: list[Id], samples: list[Id], note: str | None) -> None:
    check_note(note)
    if not groups and not samples:
        raise RequestError("Name at least one group or sample to readmit.")
    listed_too = [label for label, _ in shared.standing.groups] if (shared := Deletions.of(store.manifest)) else []
    barred = set(map(folded, [*store.forgotten_groups, *listed_too]))  # or somebody else with a like name
    if wrong := [label for label in groups if folded(label) not in barred]:
        raise RequestError(f"The groups {listed(wrong)} are not forgotten, so there is nothing to readmit.")
    listed_too = [key for key, _ in shared.standing.samples] if shared else []
    barred = set(map(folded, [*store.forgotten, *listed_too]))
    if wrong := [key for key in samples if folded(key) not in barred]:
        raise RequestError(f"The samples {listed(wrong)} are not forgotten, so there is nothing to readmit.")
    content, registry = store.manifest, store.registry
    content.entries.append(Entry("readmitted", now(), len(content.requests), samples, groups, note))
    numbers = set(registry.find(samples).tolist())
    labels = [*people.barred_labels(content, registry), *(shared.standing.labels_in(registry) if shared else ())]
    if wrong := [label for label in labels if label not in groups and registry.groups[label] & numbers]:
        raise RequestError(f"These samples belong to the forgotten groups {listed(wrong)}. Readmit those with them.")
    removed = {n for each in content.requests if each.effect != Effect.WEAK for n in content.still_out(each)} & numbers
    content.readmitted = [entry for entry in content.readmitted if entry[0] not in removed]
    content.readmitted += ([number, content.steps, len(content.requests)] for number in sorted(removed))


def declare_start(store: DeltaStore, start: str, note: str | None) -> None:
    check_note(note)
    store.manifest.training.start = check_start(start, RequestError)
    store.manifest.entries.append(Entry("declared", now(), len(store.manifest.requests), note=note))


def record_deletion(store: DeltaStore, note: str | None, remove: bool) -> None:
    """A file that a later fit has saved anew under the same name no longer holds the old weights."""
    check_note(note)
    content, listed_by = store.manifest, dict[str, int]()
    if not content.requests:
        raise RequestError("No request has been served, so no checkpoint is listed for deletion.")
    done = max((entry.request for entry in content.entries if entry.kind == "deleted"), default=0)
    for receipt in store.receipts()[done:]:
        listed_by |= dict.fromkeys([*receipt.remaining_checkpoints, *receipt.missing_checkpoints], receipt.number or 0)
    heads = {known.request: known.serial for known in reversed(content.known_weights)}  # just after each request
    old = [path for path, number in listed_by.items() if content.checkpoints.get(path, -1) <= heads[number]]
    left = [path for path in old if "://" not in path and os.path.exists(path)]
    if left and not remove:
        names = listed(left, len(left), longest=None)
        raise RequestError(f"These checkpoints still hold forgotten samples: {names}. Delete them, or pass `remove`.")
    for path in left:
        try:
            os.remove(path)
        except OSError as error:
            raise RequestError(f"Could not delete {path}: {error.strerror}. Delete it by hand.") from error
    content.checkpoints = {path: serial for path, serial in content.checkpoints.items() if path not in old}
    was_there = {path for receipt in store.receipts()[done:] for path in receipt.remaining_checkpoints}
    checked = [path for path in listed_by if path in was_there and os.path.isdir(os.path.dirname(path))]
    unchecked = [path for path in listed_by if path not in checked]
    content.entries.append(Entry("deleted", now(), len(content.requests), [], [], note, checked, unchecked))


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
