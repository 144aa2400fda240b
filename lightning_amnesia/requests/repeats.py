"""Requests for samples that have been served before."""

from dataclasses import replace

import numpy as np

from lightning_amnesia.methods import Method
from lightning_amnesia.requests.entries import add_absence
from lightning_amnesia.requests.plan import already_served
from lightning_amnesia.requests.request import Request
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now


def _latest(store: DeltaStore) -> dict[int, Receipt]:
    """By sample."""
    pairs = zip(store.manifest.requests, store.receipts(), strict=True)
    return {number: receipt for entry, receipt in pairs for number in entry.samples}


def unserved(store: DeltaStore, numbers: np.ndarray, method: Method, request: Request) -> np.ndarray:
    """A retraining that was not exact may be repeated with the remedy that its receipt named."""
    served = already_served(store, method)
    if method.from_scratch and (request.model_factory or {"max_epochs", "max_steps"} & request.trainer_kwargs.keys()):
        served -= {number for number, receipt in _latest(store).items() if receipt.version and not receipt.exact}
    return np.setdiff1d(numbers, list(served))


def repeat(
    store: DeltaStore, writer: StoreWriter | None, request: Request, numbers: np.ndarray, groups: list[Id]
) -> Receipt:
    """The last receipt for these samples, with the limits of the earlier ones. Only new names go on record."""
    latest = _latest(store)
    receipts = {receipt.number or 0: receipt for number in numbers.tolist() if (receipt := latest.get(number))}
    notices = list(dict.fromkeys(notice for _, receipt in sorted(receipts.items()) for notice in receipt.notices))
    absent, content = (request.absent_samples, request.absent_groups), store.manifest
    barred = store.forgotten_groups
    if writer and ((new := [label for label in groups if label not in barred]) or any(absent)):
        content.entries += [Entry("barred", now(), len(content.requests), [], new, request.note)] * bool(new)
        add_absence(content, *absent, request.note)
        writer.commit(content)
    last = replace(receipts[max(receipts)], repeated=True, checkpoint=store.checkpoint)
    last.warn(*(notice for notice in notices if notice not in last.notices))
    last.exact = all(receipt.exact for receipt in receipts.values())
    last.absent_samples, last.absent_groups = absent
    return last
