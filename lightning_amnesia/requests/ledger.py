"""Entering a request in the store: whose weights these are, and the one commit that makes it hold."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lightning_amnesia.errors import AmnesiaWarning, RequestError, StoreError
from lightning_amnesia.requests.checkpoint import write_checkpoint
from lightning_amnesia.requests.context import Outcome
from lightning_amnesia.requests.entries import add_absence
from lightning_amnesia.requests.plan import Plan
from lightning_amnesia.samples.probes import drop_samples
from lightning_amnesia.store import disk, manifest
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.history import Index, lineage_of
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import KnownWeights, Request
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, digest
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.weights import find_known, parameters_of


def recognise(store: DeltaStore, model: nn.Module, weights: str) -> KnownWeights:
    """Where the model stands in the store's history. Refuses foreign and stale weights."""
    known, requests = find_known(store.manifest, parameters_of(model), weights), len(store.manifest.requests)
    if known and known.request == requests:
        return known
    if known:
        raise RequestError(
            f"These weights are stale: they are from before request {known.request + 1} and still hold its samples. "
            f"Load the current checkpoint, {store.checkpoint}, or one trained from it."
        )
    found = {name: list(parameter.shape) for name, parameter in parameters_of(model).items()}
    expected = store.manifest.parameters
    if differing := [name for name in {**expected, **found} if expected.get(name) != found.get(name)]:
        name = differing[0]
        raise RequestError(
            f"This is another model than the store {store.path} recorded: for {name}, expected "
            f"{expected.get(name, 'no such parameter')} and found {found.get(name, 'none')}. Pass the recorded model."
        )
    files = [store.checkpoint] if requests else [path for path in store.manifest.checkpoints if os.path.exists(path)]
    raise RequestError(
        f"The store {store.path} does not know these weights (hash {weights[:12]}): they are another run's, or were "
        "changed after they were recorded (averaging, pruning, a cast, a trial request). Load weights that this run "
        "saved" + (f", such as {listed(map(str, files[-1:]), longest=None)}." if files else ".")
    )


def holders(store: DeltaStore, plan: Plan) -> tuple[list[str], list[str]]:
    """Checkpoints that we saw being saved after the samples' first step: those still there, and those that are not."""
    saved = [path for path, serial in store.manifest.checkpoints.items() if serial >= plan.first_serial]
    there = [path for path in saved if "://" in path or os.path.exists(path)]
    return there, [path for path in saved if path not in there]


def commit(
    writer: StoreWriter, outcome: Outcome, checkpoint: dict[str, Any], receipt: Receipt, erase: np.ndarray, exact: bool
) -> None:
    """Write the checkpoint and receipt, commit, and only then erase. Completes `receipt`."""
    transaction = outcome.transaction
    content, numbers = transaction.manifest, transaction.registry.numbers(receipt.samples)
    receipt.number = len(content.requests) + 1
    receipt.previous = content.requests[-1].receipt_hash if content.requests else None
    transaction.seal([])
    transaction.join_last_indexes()
    _drop_losses(transaction, numbers)
    transaction.erase(erase, strip=exact)
    receipt.erased_rows = len(erase)
    receipt.checkpoint = transaction.folder / f"unlearned-{receipt.number:04d}.ckpt"
    content.checkpoint = write_checkpoint(receipt.checkpoint, checkpoint)
    name, data = f"receipt-{receipt.number:04d}.json", receipt.to_bytes()
    disk.write_file(transaction.folder / name, [data])
    content.requests.append(
        Request(receipt.number, receipt.method, numbers.tolist(), name, digest(data), receipt.groups)
    )
    add_absence(content, receipt.absent_samples, receipt.absent_groups, receipt.note)
    content.trial = False
    drop_samples(content.dataset.get("probes", []), set(numbers.tolist()))
    transaction.add_known_weights(receipt.weights_after, outcome.progress)
    try:
        writer.commit(content)
        writer.recover()
    except StoreError as error:
        if not is_committed(transaction.folder, receipt):
            raise
        notice = receipt.note_unfinished_erasure(str(error))
        warnings.warn(AmnesiaWarning(notice.text, notice.code), stacklevel=4)


def _drop_losses(transaction: Transaction, numbers: np.ndarray) -> None:
    """A batch's loss can confirm a guess of one of its labels. The store has the first batch's, and the last one's."""
    content, index = transaction.manifest, Index(transaction.folder, transaction.manifest)
    lineage = lineage_of(content, content.head)
    training = lineage[index.steps()["kind"][lineage] == TRAINING]
    if index.first_use(training[:1], numbers) is not None:
        content.training.first_loss = None
    if index.first_use(training[-1:], numbers) is not None:
        content.training.metrics = {name: float(f"{value:.1g}") for name, value in content.training.metrics.items()}


def is_committed(folder: Path, receipt: Receipt) -> bool:
    return receipt.number is not None and len(manifest.load(folder).requests) >= receipt.number
