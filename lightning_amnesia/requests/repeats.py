"""Requests for samples that have been served before."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from lightning_amnesia.methods.base import Method
from lightning_amnesia.requests.entries import add_names, bar_on_the_list
from lightning_amnesia.store.coverage import served_samples
from lightning_amnesia.store.manifest import Effect, Entry
from lightning_amnesia.store.people import barred_samples
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now


def _latest_receipts(store: DeltaStore) -> dict[int, Receipt]:
    """Return the latest receipt of each sample that has been served, by the sample's number."""
    pairs = zip(store.manifest.requests, store.receipts(), strict=True)
    return {number: receipt for entry, receipt in pairs for number in entry.samples}


def unserved(store: DeltaStore, numbers: np.ndarray, method: Method, trainer_options: Set[str]) -> np.ndarray:
    """Return those of the samples `numbers` for which the method has work to do.

    A result that was not exact counts as unserved if this request brings a remedy that its receipt named: a
    `model_factory`, the run's length or callbacks among the `trainer_options`, or a start that has since been declared.
    """
    served = served_samples(store, lambda earlier: not method.adds_to(earlier))
    describes_the_run = trainer_options & {"max_epochs", "max_steps", "callbacks"}
    if method.from_scratch and (describes_the_run or not method.needs_weights):
        served -= {number for number, receipt in _latest_receipts(store).items() if not receipt.exact}
    elif method.effect == Effect.EXACT and store.manifest.training.start:
        for number, receipt in _latest_receipts(store).items():
            if receipt.verification and "fitted-start" in receipt.warning_codes:
                served.discard(number)
    return np.setdiff1d(numbers, list(served))


def _record_new_names(store: DeltaStore, writer: StoreWriter, subject: Subject, numbers: np.ndarray) -> None:
    """Commit what a repeated request adds: new groups, tickets, unknown names, and samples that had been readmitted."""
    content = store.manifest
    forgotten_groups = store.forgotten_groups
    new_groups = [label for label in dict.fromkeys(subject.groups) if label not in forgotten_groups]
    readmitted = store.registry.ids(np.setdiff1d(numbers, list(barred_samples(content, store.registry))).tolist())
    bar_on_the_list(content, store.registry, subject)  # always, since another store may have readmitted them
    if new_groups or readmitted:
        content.entries.append(Entry("barred", now(), len(content.requests), readmitted, new_groups, subject.note))
    if new_groups or readmitted or subject.absent_samples or subject.absent_groups or subject.tickets:
        add_names(content, subject)
        writer.commit(content)


def repeat(store: DeltaStore, writer: StoreWriter | None, subject: Subject, numbers: np.ndarray) -> Receipt:
    """Return the samples' latest receipt, with the warnings of their other receipts. The model is not changed."""
    latest = _latest_receipts(store)
    receipts = {receipt.number or 0: receipt for number in numbers.tolist() if (receipt := latest.get(number))}
    if writer:
        _record_new_names(store, writer, subject, numbers)
    last = receipts[max(receipts)]
    notices = [*last.notices, *(notice for number in sorted(receipts) for notice in receipts[number].notices)]
    least_verified = next((receipt for receipt in receipts.values() if not receipt.exact), last)
    return replace(
        last,
        subject=replace(last.subject, absent_samples=subject.absent_samples, absent_groups=subject.absent_groups),
        verification=least_verified.verification,
        notices=list(dict.fromkeys(notices)),
        checkpoint=store.checkpoint,
        repeated=True,
    )
