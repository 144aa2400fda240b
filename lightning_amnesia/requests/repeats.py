"""Requests for samples that have been served before."""

from dataclasses import replace

import numpy as np

from lightning_amnesia.methods.base import Method
from lightning_amnesia.requests.entries import add_names, bar_on_the_list
from lightning_amnesia.requests.request import Request
from lightning_amnesia.store.coverage import served_samples
from lightning_amnesia.store.manifest import Effect, Entry
from lightning_amnesia.store.people import barred_samples
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now


def _latest(store: DeltaStore) -> dict[int, Receipt]:
    """By sample."""
    pairs = zip(store.manifest.requests, store.receipts(), strict=True)
    return {number: receipt for entry, receipt in pairs for number in entry.samples}


def unserved(store: DeltaStore, numbers: np.ndarray, method: Method, request: Request) -> np.ndarray:
    """A request that was not exact may be repeated with the remedy that its receipt named."""
    served = served_samples(store, lambda earlier: not method.adds_to(earlier))
    given = request.trainer_kwargs.keys() & {"max_epochs", "max_steps", "callbacks"}
    if method.from_scratch and (given or not method.needs_weights):
        served -= {number for number, receipt in _latest(store).items() if not receipt.exact}
    elif method.effect == Effect.EXACT and store.manifest.training.start:
        unverified = ((number, receipt) for number, receipt in _latest(store).items() if receipt.verification)
        served -= {number for number, receipt in unverified if "fitted-start" in receipt.warning_codes}
    return np.setdiff1d(numbers, list(served))


def repeat(store: DeltaStore, writer: StoreWriter | None, subject: Subject, numbers: np.ndarray) -> Receipt:
    """The last receipt for these samples, with the limits of the earlier ones. Only new names go on record."""
    latest, content, barred = _latest(store), store.manifest, store.forgotten_groups
    receipts = {receipt.number or 0: receipt for number in numbers.tolist() if (receipt := latest.get(number))}
    new = [label for label in dict.fromkeys(subject.groups) if label not in barred]
    again = store.registry.ids(np.setdiff1d(numbers, list(barred_samples(content, store.registry))).tolist())
    if writer:  # another store may have readmitted them
        bar_on_the_list(content, store.registry, subject)
    if writer and (new or again or subject.absent_samples or subject.absent_groups or subject.tickets):
        if new or again:
            content.entries.append(Entry("barred", now(), len(content.requests), again, new, subject.note))
        add_names(content, subject)
        writer.commit(content)
    last = receipts[max(receipts)]
    notices = [*last.notices, *(notice for number in sorted(receipts) for notice in receipts[number].notices)]
    return replace(
        last,
        subject=replace(last.subject, absent_samples=subject.absent_samples, absent_groups=subject.absent_groups),
        verification=next((each for each in receipts.values() if not each.exact), last).verification,
        notices=list(dict.fromkeys(notices)),
        checkpoint=store.checkpoint,
        repeated=True,
    )
