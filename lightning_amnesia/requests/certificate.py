"""One person's page. Receipts may name other people, so it takes only figures and codes from them."""

import os
import re
import unicodedata
from importlib.resources import files
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from jinja2 import Environment, StrictUndefined

from lightning_amnesia.errors import RequestError
from lightning_amnesia.requests import checks
from lightning_amnesia.requests.names import forms
from lightning_amnesia.store import people, rehearsals
from lightning_amnesia.store.coverage import served_samples
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Effect, Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.text import counted, now
from lightning_amnesia.training.doubts import start_notices
from lightning_amnesia.version import __version__

T = TypeVar("T")

_CAVEATS = {
    "weak-method": "This method removes little of a sample.",
    "low-coverage": "Some of the request's training steps could no longer be subtracted.",
    "partly-subtracted": "Only a small part of the samples' contribution could be subtracted.",
    "plain-diffs": "The recorded updates hold only a part of each sample's contribution.",
    "estimated": "Training had not been recorded, so the data's effect was only estimated, which leaves more traces.",
    "whole-steps": "Only whole training steps could be subtracted, which leaves more traces.",
    "no-repair": "The model was not trained on afterwards, so its statistics still come from all the data.",
    "no-anchor": "The store was too old for a part of the method, so more of the samples may remain.",
    "fitted-start": "The model shows training from before the recording. That training is not covered.",
    "not-exact": "It could not be verified that nothing in the new training depends on the data.",
    "other-state": "Some of the model's values are beyond this method, and may still hold the samples.",
    "rows-not-reset": "Parameters that belong to these samples alone may not have been reset.",
    "rows-tied": "An embedding table that all data trains was treated as any other layer, and not reset.",
    "old-models-untouched": "The old models in the store were not changed.",
    "data-unchecked": "The rows of the data could not be compared with those that were trained on.",
    "older-weights": "The request began from older weights. The newer ones were not changed, and still hold the data.",
    "broken-check": "One of the request's checks broke, and was not made.",
    "validation-trained": "Some or all of the validation data had been trained on.",
    "files-kept": "Files that the model's own code saves were left as they were.",
    "erasure-unfinished": "The erasure in the store is unfinished.",
    "unspecified": "The receipt has further warnings.",
}
_QUESTIONS = {
    "forgetting": "Was the data forgotten?",
    "retained": "Was the other training data kept?",
    "validation": "Does the model work as well on new data?",
    "score": "Did the operator's own score hold?",
}
_FINDINGS = "overshoot", "unmeasured", "too-little", "reduced", "gone"  # the weakest evidence first
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_DATE = re.compile(rf"\b\d\d?\.? {_MONTH}(?:,? \d{{4}})?|\b{_MONTH} \d\d?\b(?:, \d{{4}})?|\d+(?::\d\d)+", re.IGNORECASE)
_FIGURES = {"retained": "Loss", "validation": "Loss", "score": "Score"}


def write_certificate(
    store: DeltaStore,
    samples: list[Id],
    groups: list[Id],
    path: str | os.PathLike[str],
    model_name: str | None,
    controller: str | None,
) -> Path:
    if len(groups) > 1 or bool(groups) == bool(samples):
        raise RequestError("A certificate is for one person. Name one group, or else that person's samples.")
    target = local_path(path, RequestError)
    if target.suffix.lower() not in (".html", ".htm"):
        raise RequestError(f"Cannot save a certificate as {target.name!r}. End the name in .html.")
    source = files("lightning_amnesia.requests").joinpath("certificate.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=_visible)
    environment.filters["first_sentence"] = lambda text: text.partition(". ")[0].rstrip(".") + "."  # the rest is advice
    facts = store.steadily(lambda: _Person(store, samples, groups).facts())
    run = store.manifest.training
    facts |= {"model_name": model_name or run.model_name, "controller": controller or run.controller}
    page = environment.from_string(source).render(**facts, counted=counted, time=now(), version=__version__)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Choose another path.") from error
    return target


def not_removed(store: DeltaStore, numbers: set[int]) -> set[int]:
    """Return those of these samples whose certificate would say that the model still holds them."""
    seen, served = store.index.seen(store.lineage, store.registry.size), served_samples(store, lambda _: True)
    remains: dict[int, bool] = {}
    for entry, receipt in zip(store.manifest.requests, store.receipts(), strict=True):
        is_left = not receipt.exact and _finding(receipt) == "left"
        remains |= dict.fromkeys(entry.samples, entry.effect == Effect.WEAK or is_left)
    return {number for number in numbers if remains.get(number) or (seen[number] and number not in served)}


class _Person:
    def __init__(self, store: DeltaStore, samples: list[Id], groups: list[Id]) -> None:
        self.store, self.name, registry = store, groups or samples, store.registry
        self.samples, self.groups = samples, groups = (
            [*samples, *forms(registry.keys, samples)],
            [*groups, *forms(registry.groups.labels, groups)],
        )
        known = registry.numbers([key for key in samples if key in registry]).tolist()
        self.numbers = set(known).union(*(registry.groups.get(label, ()) for label in groups))

    def facts(self) -> dict[str, Any]:
        store, content = self.store, self.store.manifest
        store.check_files(but={file.name for file in content.live_files()})
        pairs = zip(content.requests, store.receipts(), strict=True)
        served = [
            (own, entry, receipt) for entry, receipt in pairs if (own := self.numbers.intersection(entry.samples))
        ]
        entries = [e for e in content.entries if set(e.groups) & set(self.groups) or set(e.samples) & set(self.samples)]
        entries = [entry for entry in entries if entry.kind != "distinct"]
        if not served and not entries:
            raise RequestError("No request has been served for this person, so there is nothing to certify.")
        absent = {key for entry in entries for key in entry.samples}
        if any(key not in store.registry and key not in absent for key in self.samples):
            store.registry.numbers(self.samples)
        latest = {number: receipt for own, _, receipt in served for number in own}
        seen = store.index.seen(store.lineage, store.registry.size)
        served_still = served_samples(store, lambda _: True)
        unserved = [number for number in self.numbers - served_still if seen[number]]
        validated = self._in_validation([*(receipt.subject for _, _, receipt in served), *entries])
        deciding = [(content.requests[(each.number or 0) - 1].effect, each.exact) for each in latest.values()]
        last = served[-1][2] if served else None
        newest = list({each.number: each for each in latest.values()}.values())  # the requests that count
        failures = {(name, name in each.accepted) for each in newest for name in checks.failed(each)}
        inexact = [each for each in newest if not each.exact]
        status = _status(deciding, bool(unserved), {_finding(each) for each in inexact})
        if status == "absent":
            status = "unrecorded" if content.is_adopted(store.lineage) else "validated" if validated else status
        return {
            "subject": ", ".join(" ".join(str(name).split()) for name in self.name),
            "is_group": bool(self.groups),
            "status": status,
            "overridden": any(each.accepted for each in newest),
            "shared": any(not self._own_names().issuperset(each.samples) for each in inexact),
            "aimed_at": any(each.corrections for each in inexact),
            "adopted": content.adoption is not None,
            "validated": validated,
            "tickets": self._tickets(),
            "failures": [{"question": _QUESTIONS[name], "accepted": accepted} for name, accepted in sorted(failures)],
            "unserved": len(unserved),
            "trained_start": bool(start_notices(content.training))
            or any("fitted-start" in each.warning_codes for each in newest),
            "requests": [self._request(len(own), entry.receipt_hash, receipt) for own, entry, receipt in served],
            "entries": [
                {"kind": e.kind, "time": e.time, "by_id": bool(e.samples), "note": self._note(e)} for e in entries
            ],
            "rehearsal": last and self._rehearsal(last),
            "unlabelled": people.unlabelled(store.index, store.registry) if self.groups else 0,
            "kept_out": self._is_kept_out(),
            "updates": self._updates_left(latest),
            "old_models": 0 if not seen[list(latest)].any() else len(content.snapshots),
            "checkpoints": self._checkpoints([receipt for _, _, receipt in served]),
        }

    def _is_kept_out(self) -> bool:
        standing = standing_of(self.store.manifest)
        if standing:
            return any(map(standing.groups.is_listed, self.groups))
        return bool(set(self.groups) & set(self.store.forgotten_groups))

    def _request(self, count: int, digest: str, receipt: Receipt) -> dict[str, Any]:
        shown = (
            "number",
            "time",
            "method",
            "exact",
            "verification",
            "validation",
            "weights_after",
            "version",
            "total_steps",
        )
        return {name: getattr(receipt, name) for name in shown} | {
            "count": count,
            "hash": digest,
            "description": receipt.description,
            "note": self._note(receipt.subject),
            "caveats": [_CAVEATS[code] for code in dict.fromkeys(receipt.warning_codes) if code in _CAVEATS],
            "accepted": [code for code in receipt.change.accepted if code not in checks.NAMES],
            "shared": len(receipt.subject.samples) > count,
            "checks": [self._check(name, receipt) for name in receipt.checks],
            "evidence": receipt.evidence,
            "other_state": receipt.change.other_state,
        }

    def _check(self, name: str, receipt: Receipt) -> dict[str, object]:
        check, question = receipt.checks[name], _QUESTIONS[name]
        measured = check.after is not None
        if "validation-trained" in receipt.warning_codes:
            question = question.replace("new data", "the validation data")
        return {
            "name": name,
            "question": question,
            "passed": check.passed,
            "finding": check.finding,
            "accepted": name in receipt.accepted,
            "measured": measured,
            "reason": check.reason if measured else self._why_not(check.reason),
            "figures": f"{_FIGURES[name]} {check.before:.3g} before and {check.after:.3g} after."
            if measured and name in _FIGURES
            else "",
        }

    def _why_not(self, reason: str) -> str:
        """It may be an error's message, which can quote anybody's data. So it ends before any number or quotation."""
        clauses = re.split(r"(?=[,:] )|(?<=failed)(?= with )", reason.partition(". ")[0])
        plain = "".join(takewhile(re.compile(r"([A-Za-z ,`_-]|(?<=\w)'(?=[st] ))*").fullmatch, clauses))
        return plain if plain and not self._names_another(plain) else "it could not be measured"

    def _own_names(self) -> set[Id]:
        return {*self.groups, *self.samples, *self.store.registry.ids(self.numbers)}

    def _in_validation(self, records: list[Subject | Entry]) -> bool | None:
        """None if no request could look."""
        found = [record.in_validation for record in records if record.in_validation is not None]
        return bool({*self.groups, *self.samples}.intersection(chain(*found))) if found else None

    def _tickets(self) -> list[dict[str, str]]:
        groups, samples = set(self.groups), {*self.samples, *self.store.registry.ids(self.numbers)}
        own = [t for t in self.store.manifest.tickets if t["name"] in (groups if t["is_group"] else samples)]
        texts = {(each["ticket"], each["received"]): each["time"] for each in reversed(own)}
        return [
            {"ticket": self._shown(ticket), "received": self._shown(received, is_date=True), "time": time}
            for (ticket, received), time in reversed(texts.items())
        ]

    def _checkpoints(self, receipts: list[Receipt]) -> dict[str, int]:
        """Of those that the receipts list: how many were seen to be gone, are said to be, and are still to delete."""
        states: dict[str, str] = {}
        for receipt in receipts:
            later = [
                e for e in self.store.manifest.entries if e.kind == "deleted" and e.request >= (receipt.number or 0)
            ]
            for path in (*receipt.remaining_checkpoints, *receipt.missing_checkpoints):
                seen = any(path in entry.checked for entry in self.store.manifest.entries)
                states[path] = "left" if not later else "gone" if seen else "said"
        return {state: list(states.values()).count(state) for state in ("gone", "said", "left")}

    def _note(self, record: Subject | Entry) -> str | None:
        """Free text can name people in ways that we cannot see, so one that was written for several is never shown."""
        absent = (*record.absent_samples, *record.absent_groups) if isinstance(record, Subject) else ()
        alone = self._own_names().issuperset((*record.samples, *record.groups, *absent))
        return self._shown(record.note) if record.note and alone else None

    def _shown(self, text: str, is_date: bool = False) -> str:
        return "(withheld, since it names someone else)" if self._names_another(text, is_date) else text

    def _names_another(self, text: str, is_date: bool = False) -> bool:
        """Return whether the text has another person's name, outside any date.

        A number is taken for a name only if a request had it, and it stands by itself.
        """
        text = _DATE.sub(" ", re.sub(r"\s", " ", _visible(text)))
        store, own = self.store, self._own_names()
        records: list[Subject | Entry] = [*(receipt.subject for receipt in store.receipts()), *store.manifest.entries]
        named = [key for record in records for key in record.groups or record.samples]
        words, everyone = _words(text), chain(store.registry.groups, store.registry.keys, named)
        for name in filter(None, (_words(str(key)) for key in own if not str(key).isdecimal())):
            words = re.sub(_whole(name), "|", words)
        names = (_words(key) for key in everyone if isinstance(key, str) and not key.isdecimal() and key not in own)
        numbers = {str(key) for key in named if str(key).isdecimal() and key not in own}
        if not is_date and numbers.intersection(re.findall(r"(?<![\w./-])\d+(?![\w/-]|\.\d)", text)):
            return True
        return any(name and name in words and re.search(_whole(name), words) for name in names)

    def _rehearsal(self, receipt: Receipt) -> dict[str, Any] | None:
        """Of this method with these options, on weights that only approximate requests part from the request's."""
        same, steps = {receipt.weights_before}, [each for each in self.store.receipts() if not each.verification]
        for each in (*reversed(steps), *steps):
            if same & (pair := {each.weights_before, each.weights_after}):
                same |= pair
        found = (
            summary
            for summary in rehearsals.read(self.store.path).values()
            if summary.get("served_by", [summary["method"]]) == [receipt.method] and summary["weights_hash"] in same
            if summary["options"] == receipt.options
        )
        return max(found, key=lambda summary: summary["time"], default=None)

    def _updates_left(self, numbers: dict[int, Receipt]) -> int:
        index, content = self.store.index, self.store.manifest
        stored = index.updates(index.visits(np.array(list(numbers), np.int64))[0])["serial"]
        return len(np.setdiff1d(stored, np.setdiff1d(content.erased, content.erasing or [])))


def _visible(value: T) -> T:
    """Return a text without control characters, such as those that reverse its direction. Line breaks stay."""
    if not isinstance(value, str) or hasattr(value, "__html__"):  # the template's own markup
        return value
    lines = (line.replace("\t", " ") for line in value.splitlines())
    kept = ("".join(each for each in line if unicodedata.category(each)[0] != "C") for line in lines)
    return cast(T, "\n".join(kept))


def _words(text: str) -> str:
    """Apart from case, Unicode form and what stands between them."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", _visible(text)).casefold()))


def _whole(name: str) -> str:
    """Scripts without spaces have no words to go by."""
    return rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])"


def _finding(receipt: Receipt) -> str:
    check = receipt.checks.get("forgetting")
    return (check and check.finding) or "unmeasured"


def _status(deciding: list[tuple[Effect, bool]], unserved: bool, findings: set[str]) -> str:
    """Return the key of the headline, which says no more than the weakest evidence for any of the person's samples.

    `deciding` has the effect of the latest request for each of them, and whether it was exact. `findings` has what the
    check `forgetting` found in those that were not.
    """
    if unserved:
        return "partial"
    if not deciding:
        return "absent"
    if any(effect == Effect.WEAK for effect, _ in deciding):
        return "weak"
    if "left" in findings:
        return "remembered"
    if all(effect == Effect.EXACT for effect, _ in deciding):
        return "exact" if all(exact for _, exact in deciding) else "unverified"
    return min(findings, key=_FINDINGS.index)
