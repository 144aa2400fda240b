"""Deleting the checkpoints that receipts list, but never another file that has since taken the same path."""

import math
import os
from contextlib import suppress

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import saved
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Entry, Manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.text import now


def record_deletion(store: DeltaStore, note: str | None, remove: bool) -> None:
    """Add an entry that the listed checkpoints are gone. Any that are left are deleted if `remove`, or else raise."""
    content = store.manifest
    if not content.requests:
        raise RequestError("No request has been served, so no checkpoint is listed for deletion.")
    already_recorded = max((entry.request for entry in content.entries if entry.kind == "deleted"), default=0)
    receipts = store.receipts()[already_recorded:]
    listed_by = _last_request_by_path(receipts)

    # A checkpoint of a later step than the request's own result was saved anew, by a recorded fit.
    serial_after = {known.request: known.serial for known in reversed(content.known_weights)}
    old = [path for path, request in listed_by.items() if content.checkpoints.get(path, -1) <= serial_after[request]]
    existing = [path for path in old if _exists(path, must_know=remove)]
    to_delete = [path for path in existing if _holds_old_weights(content, path, listed_by[path])]
    if to_delete and not remove:
        names = listed(to_delete, len(to_delete), longest=None)
        raise RequestError(f"These checkpoints still hold forgotten samples: {names}. Delete them, or pass `remove`.")
    for path in to_delete:
        try:
            saved.remove(path)
        except Exception as error:  # each file system has errors of its own
            raise RequestError(f"Could not delete {path}: {error}. Delete it by hand.") from error
    for path in old:
        content.checkpoints.pop(path, None)
        content.checkpoint_digests.pop(path, None)

    # A file that was already missing at the request, or whose folder is missing now, may only have moved.
    existed = {path for receipt in receipts for path in receipt.remaining_checkpoints}
    vanished = {path for path in existed.difference(existing) if os.path.isdir(os.path.dirname(path))}
    checked = [path for path in listed_by if path in to_delete or path in vanished]
    unchecked = [path for path in listed_by if path not in checked]
    entry = Entry("deleted", now(), len(content.requests), note=note, checked=checked, unchecked=unchecked)
    content.entries.append(entry)


def _last_request_by_path(receipts: list[Receipt]) -> dict[str, int]:
    """Return the number of the last request that listed each checkpoint."""
    return {
        path: receipt.number or 0
        for receipt in receipts
        for path in (*receipt.remaining_checkpoints, *receipt.missing_checkpoints)
    }


def _exists(path: str, must_know: bool) -> bool:
    """Return whether the file exists. One that cannot be reached raises if `must_know`, or else counts as missing."""
    try:
        return bool(saved.file_system(path).exists(path))
    except Exception as error:  # each file system has errors of its own
        if must_know:
            raise RequestError(f"Could not reach {path}: {error}. Delete it by hand, and omit `remove`.") from error
        return False


def _holds_old_weights(content: Manifest, path: str, request: int) -> bool:
    """Return whether this is the file that was saved, or has weights from before the request. Raises if unsure."""
    expected = content.checkpoint_digests.get(path)
    if expected is not None and saved.digest(path) == expected:
        return True
    with suppress(Exception):  # the file may hold anything, and need not be a checkpoint
        return _requests_served_at(content, path) < request
    if expected is None:
        raise RequestError(
            f"We cannot tell whether {path} is the old checkpoint that was saved there. If it is, delete it by hand. "
            "If it is another model, move it."
        )
    return False


def _requests_served_at(content: Manifest, path: str) -> float:
    """Return how many requests had been served when the store recorded a file's weights: infinity if it never did."""
    import torch

    from lightning_amnesia.internals.tensors import plain_name
    from lightning_amnesia.weights import find_known, weights_hash

    with saved.file_system(path).open(path) as file:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    tensors = {plain_name(name): tensor for name, tensor in checkpoint.get("state_dict", checkpoint).items()}
    parameters = {name: tensors[name] for name in content.parameters}
    known = find_known(content, parameters, weights_hash(parameters))
    return known.request if known else math.inf
