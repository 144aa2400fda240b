"""Entering a request in the store: whose weights these are, and the one commit that makes it hold."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lightning_amnesia.errors import AmnesiaWarning, Notice, RequestError, StoreError
from lightning_amnesia.recording.probes import drop_samples
from lightning_amnesia.recording.weights import parameters_of
from lightning_amnesia.store import disk, manifest
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import KnownWeights, Request
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, digest
from lightning_amnesia.store.registry import listed
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.unlearning.checkpoint import write_checkpoint
from lightning_amnesia.unlearning.context import Outcome
from lightning_amnesia.unlearning.plan import Plan


def recognise(store: DeltaStore, model: nn.Module, weights: str) -> KnownWeights:
    """Where the model stands in the store's history. Refuses foreign and stale weights."""
    known, requests = store.manifest.find_weights(weights), len(store.manifest.requests)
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
        "saved" + (f", such as {listed(map(str, files[-1:]))}." if files else ".")
    )


def holders(store: DeltaStore, plan: Plan) -> list[str]:
    """Checkpoints that we saw being saved after the samples' first step, and that are still there."""
    saved = store.manifest.checkpoints.items()
    return [path for path, serial in saved if serial >= plan.first_serial and ("://" in path or os.path.exists(path))]


def commit(
    writer: StoreWriter, outcome: Outcome, checkpoint: dict[str, Any], receipt: Receipt, erase: np.ndarray
) -> None:
    """Write the checkpoint and receipt, commit, and only then erase. Completes `receipt`."""
    transaction = outcome.transaction
    content = transaction.manifest
    receipt.number = len(content.requests) + 1
    receipt.previous = content.requests[-1].receipt_hash if content.requests else None
    transaction.seal([])
    updates = Index(transaction.folder, content).updates(erase)
    for number in updates["segment"].tolist():
        content.segments[number].erased += 1
    content.erasing = erase.tolist()
    content.erased += content.erasing
    receipt.erased_rows = len(erase)
    receipt.checkpoint = transaction.folder / f"unlearned-{receipt.number:04d}.ckpt"
    content.checkpoint = write_checkpoint(receipt.checkpoint, checkpoint)
    name, data = f"receipt-{receipt.number:04d}.json", receipt.to_bytes()
    disk.write_file(transaction.folder / name, [data])
    numbers = transaction.registry.numbers(receipt.samples).tolist()
    content.requests.append(Request(receipt.number, receipt.method, numbers, name, digest(data)))
    content.trial = False
    drop_samples(content.dataset.get("probes", []), set(numbers))
    transaction.add_known_weights(receipt.weights_after, outcome.progress)
    try:
        writer.commit(content)
        writer.recover()
    except StoreError as error:
        if not is_committed(transaction.folder, receipt):
            raise
        message = f"Request {receipt.number} is applied, but its erasure is unfinished. Repeat the request. {error}"
        receipt.warn(Notice("erasure-unfinished", message))
        warnings.warn(AmnesiaWarning(message, "erasure-unfinished"), stacklevel=4)


def is_committed(folder: Path, receipt: Receipt) -> bool:
    return receipt.number is not None and len(manifest.load(folder).requests) >= receipt.number
