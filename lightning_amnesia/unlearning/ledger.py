"""Entering a request in the store: whose weights these are, and the one commit that makes it hold."""

import os
import warnings
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from lightning_amnesia.errors import AmnesiaWarning, RequestError, StoreError
from lightning_amnesia.frameworks import namespace_of
from lightning_amnesia.recording import internals
from lightning_amnesia.recording.probes import drop_samples
from lightning_amnesia.recording.weights import parameters_of
from lightning_amnesia.store import disk, manifest
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import File, KnownWeights, Request
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, digest
from lightning_amnesia.store.registry import listed
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.unlearning.plan import Plan


def recognise(store: DeltaStore, model: Any, weights: str) -> KnownWeights:
    """Where the model stands in the store's history. Refuses foreign and stale weights."""
    mark, requests = store.manifest.find_weights(weights), len(store.manifest.requests)
    if mark and mark.request == requests:
        return mark
    if mark:
        raise RequestError(
            f"These weights are stale: they are from before request {mark.request + 1} and still hold its samples. "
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
    known = [store.checkpoint] if requests else [path for path in store.manifest.checkpoints if os.path.exists(path)]
    raise RequestError(
        f"The store {store.path} does not know these weights (hash {weights[:12]}): they are another run's, or were "
        "changed after they were recorded (averaging, pruning, a cast, a trial request). Load weights that this run "
        "saved" + (f", such as {listed(map(str, known[-1:]))}." if known else ".")
    )


def holders(store: DeltaStore, plan: Plan) -> list[str]:
    """Checkpoints that we saw being saved after the samples' first step, and that are still there."""
    saved = store.manifest.checkpoints.items()
    return [path for path, serial in saved if serial >= plan.first_serial and ("://" in path or os.path.exists(path))]


def updates_to_erase(store: DeltaStore, plan: Plan, method: str) -> np.ndarray:
    if method == "finetune":  # kept, so that subtraction can follow
        return np.arange(0)
    if method == "retrain":  # no old row has anything to do with the new weights
        return np.setdiff1d(store.index.updates(np.arange(store.manifest.steps))["serial"], store.manifest.erased)
    return plan.held


def commit(
    writer: StoreWriter, transaction: Transaction, model: Any, receipt: Receipt, erase: np.ndarray, logger_step: int
) -> None:
    """Write the checkpoint and receipt, commit, and only then erase. Completes `receipt`."""
    content = transaction.manifest
    receipt.number = len(content.requests) + 1
    receipt.previous = content.requests[-1].receipt_hash if content.requests else None
    transaction.seal([])
    rows = Index(transaction.folder, content).updates(erase)
    for number in rows["segment"].tolist():
        content.segments[number].erased += 1
    content.erasing = erase.tolist()
    content.erased += content.erasing
    receipt.erased_rows = len(erase)
    receipt.checkpoint = transaction.folder / f"unlearned-{receipt.number:04d}.ckpt"
    content.checkpoint = _write_checkpoint(receipt.checkpoint, model, logger_step)
    name, data = f"receipt-{receipt.number:04d}.json", receipt.to_bytes()
    disk.write_file(transaction.folder / name, [data])
    numbers = transaction.registry.numbers(receipt.samples).tolist()
    content.requests.append(Request(receipt.number, receipt.method, numbers, name, digest(data)))
    content.trial = False
    drop_samples(content.dataset.get("probes", []), set(numbers))
    transaction.add_known_weights(
        receipt.weights_after, logger_step, altered=receipt.method != "retrain" and transaction.altered
    )
    try:
        writer.commit(content)
        writer.recover()
    except StoreError as error:
        if not is_committed(transaction.folder, receipt):
            raise
        message = f"Request {receipt.number} is applied, but its erasure is unfinished. Repeat the request. {error}"
        receipt.warnings.append(message)
        warnings.warn(message, AmnesiaWarning, stacklevel=4)


def is_committed(folder: Path, receipt: Receipt) -> bool:
    return receipt.number is not None and len(manifest.load(folder).requests) >= receipt.number


class _Sink:
    """torch.save hides a failed write behind errors of its own, so the cause is kept here."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, 0
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        length = memoryview(data).nbytes
        try:
            if length and not self.error:
                disk.write_at(self.descriptor, self.size, data)
        except BaseException as error:
            self.error = error
        self.size += length
        return length

    def flush(self) -> None:
        """Nothing is buffered."""


def _write_checkpoint(path: Path, model: Any, logger_step: int) -> File:
    """What `load_from_checkpoint` needs, and no optimiser state."""
    checkpoint = {"epoch": 0, "global_step": logger_step, "pytorch-lightning_version": lightning.__version__}
    checkpoint["state_dict"] = model.state_dict()
    space = namespace_of(model)
    if isinstance(model, space.LightningModule):
        checkpoint |= internals.hyperparameter_entries(model)
        model.on_save_checkpoint(checkpoint)
    with disk.writing(path):
        sink = _Sink(disk.create(path))
        try:
            torch.save(checkpoint, sink)  # type: ignore[arg-type]
            if sink.error:
                raise sink.error
            os.fsync(sink.descriptor)
        finally:
            os.close(sink.descriptor)
    return File(path.name, *disk.measure(path))
