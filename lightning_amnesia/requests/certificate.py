"""Writing the HTML page that tells one person what was done with their data.

Receipts may name other people, so the template gets only their figures and codes, and text that a `Redactor` passed.
"""

import os
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined, Template

from lightning_amnesia.errors import RequestError
from lightning_amnesia.requests import checks
from lightning_amnesia.requests.names import stored_forms
from lightning_amnesia.requests.redaction import Redactor, without_control_characters
from lightning_amnesia.store import people, rehearsals
from lightning_amnesia.store.coverage import served_samples
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Effect, Entry, ServedRequest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.text import counted, now
from lightning_amnesia.training.doubts import start_notices
from lightning_amnesia.version import __version__

Facts = dict[str, object]  # variables for the template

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
_FIGURE_NAMES = {"retained": "Loss", "validation": "Loss", "score": "Score"}
_FINDINGS_WEAKEST_FIRST = "overshoot", "unmeasured", "too-little", "reduced", "gone"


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

    def read_facts() -> Facts:
        store.check_files(but={file.name for file in store.manifest.live_files()})  # checks only the receipts
        return _Person(store, samples, groups).facts()

    facts = store.retrying(read_facts)
    run = store.manifest.training
    page = _template().render(
        facts,
        model_name=model_name or run.model_name,
        controller=controller or run.controller,
        counted=counted,
        time=now(),
        version=__version__,
    )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Choose another path.") from error
    return target


def _template() -> Template:
    def clean(value: object) -> object:
        is_markup = hasattr(value, "__html__")  # the template's own
        return without_control_characters(value) if isinstance(value, str) and not is_markup else value

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=clean)
    environment.filters["first_sentence"] = lambda text: text.partition(". ")[0].rstrip(".") + "."  # the rest is advice
    source = files("lightning_amnesia.requests").joinpath("certificate.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(source)


def not_removed(store: DeltaStore, numbers: set[int]) -> set[int]:
    """Return those of these samples whose certificate would say that the model still holds them."""
    left_by_last_request: dict[int, bool] = {}
    for request, receipt in zip(store.manifest.requests, store.receipts(), strict=True):
        measured_as_left = not receipt.exact and _finding(receipt) == "left"
        left_by_last_request |= dict.fromkeys(request.samples, request.effect == Effect.WEAK or measured_as_left)
    return _unserved(store, numbers) | {number for number in numbers if left_by_last_request.get(number)}


def _unserved(store: DeltaStore, numbers: set[int]) -> set[int]:
    """Return those of these samples that went into the current weights, and that no request covers."""
    seen = store.index.seen(store.lineage, store.registry.size)
    return {number for number in numbers - served_samples(store, lambda _: True) if seen[number]}


def _finding(receipt: Receipt) -> str:
    """Return what the check `forgetting` found."""
    check = receipt.checks.get("forgetting")
    return check.finding if check and check.finding else "unmeasured"


class _Served(NamedTuple):
    """A request that held some of the person's samples."""

    request: ServedRequest
    receipt: Receipt
    numbers: set[int]  # of those samples


class _Person:
    """Collects what a store knows about one group, or about one person's samples."""

    def __init__(self, store: DeltaStore, samples: list[Id], groups: list[Id]) -> None:
        registry = store.registry
        self.store = store
        self.receipts = store.receipts()
        self.given_names = groups or samples
        self.samples = [*samples, *stored_forms(registry.keys, samples)]
        self.groups = {*groups, *stored_forms(registry.groups.labels, groups)}
        self.numbers = set(registry.numbers([key for key in self.samples if key in registry]).tolist())
        self.numbers.update(*(registry.groups.get(label, ()) for label in self.groups))
        self.sample_ids = {*self.samples, *registry.ids(self.numbers)}  # with those of the group's samples
        self.redactor = Redactor(store, self.receipts, self.groups | self.sample_ids)
        self.served = [
            _Served(request, receipt, own)
            for request, receipt in zip(store.manifest.requests, self.receipts, strict=True)
            if (own := self.numbers.intersection(request.samples))
        ]
        self.entries = [
            entry
            for entry in store.manifest.entries
            if entry.kind != "distinct"
            and (self.groups.intersection(entry.groups) or set(self.samples).intersection(entry.samples))
        ]

    def facts(self) -> Facts:
        self._refuse_if_unknown()
        store = self.store
        last_by_sample = {number: served for served in self.served for number in served.numbers}
        # Only the last request for each sample decides the headline.
        deciding = list({served.request.number: served for served in last_by_sample.values()}.values())
        receipts = [served.receipt for served in deciding]
        inexact = [receipt for receipt in receipts if not receipt.exact]
        failures = {(name, name in receipt.accepted) for receipt in receipts for name in checks.failed(receipt)}
        unserved = _unserved(store, self.numbers)
        in_validation = self._in_validation()
        found_trained_start = any("fitted-start" in receipt.warning_codes for receipt in receipts)
        was_trained_on = store.index.seen(store.lineage, store.registry.size)[list(last_by_sample)].any()
        return {
            "subject": ", ".join(" ".join(str(name).split()) for name in self.given_names),
            "is_group": bool(self.groups),
            "status": self._status(deciding, unserved, in_validation),
            "overridden": any(receipt.accepted for receipt in receipts),
            "measured_with_others": any(not self.redactor.own_names.issuperset(receipt.samples) for receipt in inexact),
            "method_aimed_at_test": any(receipt.corrections for receipt in inexact),
            "adopted": store.manifest.adoption is not None,
            "in_validation": in_validation,
            "tickets": self._tickets(),
            "failures": [{"question": _QUESTIONS[name], "accepted": accepted} for name, accepted in sorted(failures)],
            "unserved": len(unserved),
            "trained_start": found_trained_start or bool(start_notices(store.manifest.training)),
            "requests": [self._request_facts(served) for served in self.served],
            "entries": [self._entry_facts(entry) for entry in self.entries],
            "rehearsal": self._rehearsal(self.served[-1].receipt) if self.served else None,
            "unlabelled": people.unlabelled(store.index, store.registry) if self.groups else 0,
            "kept_out": self._is_kept_out(),
            "updates": self._count_stored_updates(last_by_sample),
            "old_models": len(store.manifest.snapshots) if was_trained_on else 0,
            "checkpoints": self._count_checkpoints(),
        }

    def _refuse_if_unknown(self) -> None:
        if not self.served and not self.entries:
            raise RequestError("No request has been served for this person, so there is nothing to certify.")
        on_record = {key for entry in self.entries for key in entry.samples}
        if any(key not in self.store.registry and key not in on_record for key in self.samples):
            self.store.registry.numbers(self.samples)  # raises, and names the unknown ids

    def _status(self, deciding: list[_Served], unserved: set[int], in_validation: bool | None) -> str:
        """Return the key of the headline, which says no more than the weakest evidence for any of the samples."""
        if unserved:
            return "partial"
        if not deciding:
            if self.store.manifest.is_adopted(self.store.lineage):
                return "unrecorded"
            return "validated" if in_validation else "absent"
        effects = {served.request.effect for served in deciding}
        findings = {_finding(served.receipt) for served in deciding if not served.receipt.exact}
        if Effect.WEAK in effects:
            return "weak"
        if "left" in findings:
            return "remembered"
        if effects == {Effect.EXACT}:
            return "exact" if all(served.receipt.exact for served in deciding) else "unverified"
        return min(findings, key=_FINDINGS_WEAKEST_FIRST.index)

    def _in_validation(self) -> bool | None:
        """Return whether the validation data has rows of this person, or None if no request could look."""
        records: list[Subject | Entry] = [*(served.receipt.subject for served in self.served), *self.entries]
        found = [record.in_validation for record in records if record.in_validation is not None]
        if not found:
            return None
        return not self.groups.union(self.samples).isdisjoint(chain(*found))

    def _is_kept_out(self) -> bool:
        """Return whether later training leaves out the person's group."""
        if standing := standing_of(self.store.manifest):
            return any(map(standing.groups.is_listed, self.groups))
        return not self.groups.isdisjoint(self.store.forgotten_groups)

    def _tickets(self) -> list[Facts]:
        """Return each of the person's tickets once, with the time when it was first served."""
        first_served: dict[tuple[str, str], str] = {}
        for ticket in self.store.manifest.tickets:
            if ticket["name"] in (self.groups if ticket["is_group"] else self.sample_ids):
                first_served.setdefault((ticket["ticket"], ticket["received"]), ticket["time"])
        return [
            {"ticket": self.redactor.text(number), "received": self.redactor.text(date, is_date=True), "time": time}
            for (number, date), time in first_served.items()
        ]

    def _entry_facts(self, entry: Entry) -> Facts:
        return {"kind": entry.kind, "time": entry.time, "by_id": bool(entry.samples), "note": self.redactor.note(entry)}

    def _request_facts(self, served: _Served) -> Facts:
        receipt = served.receipt
        return {
            "number": receipt.number,
            "time": receipt.time,
            "method": receipt.method,
            "description": receipt.description,
            "version": receipt.version,
            "exact": receipt.exact,
            "verification": receipt.verification,
            "validation": receipt.validation,
            "weights_after": receipt.weights_after,
            "hash": served.request.receipt_hash,
            "count": len(served.numbers),
            "shared": len(receipt.samples) > len(served.numbers),
            "note": self.redactor.note(receipt.subject),
            "caveats": [_CAVEATS[code] for code in dict.fromkeys(receipt.warning_codes) if code in _CAVEATS],
            "accepted": [code for code in receipt.accepted if code not in checks.NAMES],
            "checks": [self._check_facts(name, receipt) for name in receipt.checks],
            "evidence": receipt.evidence,
            "other_state": receipt.other_state,
        }

    def _check_facts(self, name: str, receipt: Receipt) -> Facts:
        check = receipt.checks[name]
        measured = check.after is not None
        question = _QUESTIONS[name]
        if "validation-trained" in receipt.warning_codes:
            question = question.replace("new data", "the validation data")
        figures = ""
        if measured and name in _FIGURE_NAMES:
            figures = f"{_FIGURE_NAMES[name]} {check.before:.3g} before and {check.after:.3g} after."
        return {
            "name": name,
            "question": question,
            "passed": check.passed,
            "finding": check.finding,
            "accepted": name in receipt.accepted,
            "measured": measured,
            "reason": check.reason if measured else self.redactor.reason(check.reason),
            "figures": figures,
        }

    def _rehearsal(self, receipt: Receipt) -> Facts | None:
        """Return the latest rehearsal of the receipt's method and options on the same model, if there is one.

        Weights count as the same model if only approximate requests lie between them.
        """
        same_model = {receipt.weights_before}
        approximate = [other for other in self.receipts if not other.verification]
        for other in (*reversed(approximate), *approximate):  # follows the chain back, and then forward
            linked = {other.weights_before, other.weights_after}
            if same_model & linked:
                same_model |= linked
        matching = [
            summary
            for summary in rehearsals.read(self.store.path).values()
            if summary.get("served_by", [summary["method"]]) == [receipt.method]
            and summary["weights_hash"] in same_model
            and summary["options"] == receipt.options
        ]
        return max(matching, key=lambda summary: summary["time"], default=None)

    def _count_stored_updates(self, numbers: Iterable[int]) -> int:
        """Return how many updates of steps with these samples are not erased yet."""
        index = self.store.index
        content = self.store.manifest
        serials = index.visits(np.array(list(numbers), np.int64))[0]
        fully_erased = np.setdiff1d(content.erased, content.erasing or [])
        return len(np.setdiff1d(index.updates(serials)["serial"], fully_erased))

    def _count_checkpoints(self) -> dict[str, int]:
        """Count the checkpoints on the person's receipts: seen to be gone, said to be gone, and still to delete."""
        deletions = [entry for entry in self.store.manifest.entries if entry.kind == "deleted"]
        seen_gone = {path for entry in deletions for path in entry.checked}
        states: dict[str, str] = {}
        for request, receipt, _ in self.served:
            deletion_is_recorded = any(entry.request >= request.number for entry in deletions)
            for path in (*receipt.remaining_checkpoints, *receipt.missing_checkpoints):
                if deletion_is_recorded:
                    states[path] = "seen_gone" if path in seen_gone else "said_gone"
                else:
                    states[path] = "to_delete"
        counts = Counter(states.values())
        return {state: counts[state] for state in ("seen_gone", "said_gone", "to_delete")}
