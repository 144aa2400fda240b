"""One person's page. Receipts may name other people, so it takes only figures and codes from them."""

import os
import re
from importlib.resources import files
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from lightning_amnesia.errors import Check, RequestError
from lightning_amnesia.requests import checks
from lightning_amnesia.requests.names import forms
from lightning_amnesia.store import people, rehearsals
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Effect, Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.text import counted, now, printable
from lightning_amnesia.training.doubts import start_notices
from lightning_amnesia.version import __version__

_CAVEATS = {
    "weak-method": "This method removes little of a sample.",
    "low-coverage": "Some of the request's training steps could no longer be subtracted.",
    "partly-subtracted": "Only a small part of the samples' contribution could be subtracted.",
    "plain-diffs": "The recorded updates hold only a part of each sample's contribution.",
    "estimated": "Training had not been recorded, so the data's updates were estimated, which leaves more traces.",
    "no-repair": "The model was not trained on afterwards, so its statistics still come from all the data.",
    "no-anchor": "The store was too old for a part of the method, so more of the samples may remain.",
    "fitted-start": "The model shows training from before the recording. That training is not covered.",
    "not-exact": "It could not be verified that nothing in the new training depends on the data.",
    "self-updated": "Some of the model's parameters are beyond this method, and may still hold the samples.",
    "rows-not-reset": "Parameters that belong to these samples alone may not have been reset.",
    "old-models-untouched": "The old models in the store were not changed.",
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
_FIGURES = {"retained": "Loss", "validation": "Loss", "score": "Score"}


def write_certificate(store: DeltaStore, samples: list[Id], groups: list[Id], path: str | os.PathLike[str]) -> Path:
    if len(groups) > 1 or bool(groups) == bool(samples):
        raise RequestError("A certificate is for one person. Name one group, or else that person's samples.")
    target = local_path(path, RequestError)
    if target.suffix.lower() not in (".html", ".htm"):
        raise RequestError(f"Cannot save a certificate as {target.name!r}. End the name in .html.")
    source = files("lightning_amnesia.requests").joinpath("certificate.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["first_sentence"] = lambda text: text.partition(". ")[0].rstrip(".") + "."  # the rest is advice
    facts = store.steadily(lambda: _Person(store, samples, groups).facts())
    page = environment.from_string(source).render(**facts, counted=counted, time=now(), version=__version__)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Choose another path.") from error
    return target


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
        unserved = [number for number in self.numbers - latest.keys() if seen[number]]
        deciding = [(content.requests[(each.number or 0) - 1].effect, each.exact) for each in latest.values()]
        last = served[-1][2] if served else None
        failures = {(name, name in each.accepted) for each in latest.values() for name in checks.failed(each)}
        return {
            "subject": ", ".join(map(printable, self.name)),
            "is_group": bool(self.groups),
            "status": _status(deciding, bool(unserved), any(name == "forgetting" for name, _ in failures)),
            "failures": [{"question": _QUESTIONS[name], "accepted": accepted} for name, accepted in sorted(failures)],
            "unserved": len(unserved),
            "trained_start": bool(start_notices(content.training))
            or any("fitted-start" in each.warning_codes for each in latest.values()),
            "requests": [self._request(len(own), entry.receipt_hash, receipt) for own, entry, receipt in served],
            "entries": [{"kind": e.kind, "time": e.time, "note": self._note(e.note)} for e in entries],
            "rehearsal": last and self._rehearsal(last),
            "unlabelled": people.unlabelled(store.index, store.registry) if self.groups else 0,
            "kept_out": bool(set(self.groups) & set(store.forgotten_groups)),
            "updates": self._updates_left(latest),
            "old_models": 0 if not seen[list(latest)].any() else len(content.snapshots),
            "checkpoints": len(
                {path for _, _, r in served for path in (*r.remaining_checkpoints, *r.missing_checkpoints)}
            ),
            "deletion": last
            and next((e for e in content.entries if e.kind == "deleted" and e.request >= (last.number or 0)), None),
        }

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
            "note": self._note(receipt.note),
            "caveats": [_CAVEATS[code] for code in dict.fromkeys(receipt.warning_codes) if code in _CAVEATS],
            "shared": len(receipt.subject.samples) > count,
            "checks": [self._check(name, check, name in receipt.accepted) for name, check in receipt.checks.items()],
        }

    def _check(self, name: str, check: Check, accepted: bool) -> dict[str, object]:
        measured = check.after is not None
        return {
            "name": name,
            "question": _QUESTIONS[name],
            "passed": check.passed,
            "accepted": accepted,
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
        return self._note(plain) or "it could not be measured"

    def _note(self, note: str | None) -> str | None:
        """One that was written for a batch of people may name the others."""
        if not note:
            return None
        registry, entries = self.store.registry, self.store.manifest.entries
        everyone = chain(registry.groups, registry.keys, *((*entry.groups, *entry.samples) for entry in entries))
        own, text = {*self.groups, *self.samples, *registry.ids(self.numbers)}, note.casefold()
        names = (key.casefold() for key in everyone if isinstance(key, str) and key and key not in own)
        records: list[Subject | Entry] = [*(receipt.subject for receipt in self.store.receipts()), *entries]
        named = (key for record in records for key in record.groups or record.samples if key not in own)
        numbers = (str(key) for key in named if isinstance(key, int))  # one is taken for a name if a request had it
        if any(name in text and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for name in chain(names, numbers)):
            return "(withheld, since it names someone else)"
        return "\n".join(map(printable, note.splitlines()))

    def _rehearsal(self, receipt: Receipt) -> dict[str, Any] | None:
        found = rehearsals.read(self.store.path)
        return found.get(receipt.method) or found.get("auto")

    def _updates_left(self, numbers: dict[int, Receipt]) -> int:
        index, content = self.store.index, self.store.manifest
        stored = index.updates(index.visits(np.array(list(numbers), np.int64))[0])["serial"]
        return len(np.setdiff1d(stored, np.setdiff1d(content.erased, content.erasing or [])))


def _status(deciding: list[tuple[Effect, bool]], unserved: bool, remembered: bool) -> str:
    """`deciding` has the effect of the latest request for each of the person's samples, and whether it was exact."""
    if unserved:
        return "partial"
    if not deciding:
        return "absent"
    if any(effect == Effect.WEAK for effect, _ in deciding):
        return "weak"
    if remembered:
        return "remembered"
    if all(effect == Effect.EXACT for effect, _ in deciding):
        return "exact" if all(exact for _, exact in deciding) else "unverified"
    return "approximate"
