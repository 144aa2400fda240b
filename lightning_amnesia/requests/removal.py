"""Deleting the checkpoints that receipts list, and no other file that has taken one's name."""

import os
from contextlib import suppress

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import saved
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Entry, Manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.text import now


def record_deletion(store: DeltaStore, note: str | None, remove: bool) -> None:
    """Enter that the listed checkpoints are gone. It raises if some are left, unless it may `remove` them."""
    content, listed_by = store.manifest, dict[str, int]()
    if not content.requests:
        raise RequestError("No request has been served, so no checkpoint is listed for deletion.")
    done = max((entry.request for entry in content.entries if entry.kind == "deleted"), default=0)
    receipts = store.receipts()[done:]
    for receipt in receipts:
        listed_by |= dict.fromkeys([*receipt.remaining_checkpoints, *receipt.missing_checkpoints], receipt.number or 0)
    heads = {known.request: known.serial for known in reversed(content.known_weights)}  # just after each request
    old = [path for path, number in listed_by.items() if content.checkpoints.get(path, -1) <= heads[number]]
    there = {path: _exists(path, remove) for path in old}  # a recorded fit has saved the others anew
    left = [path for path in old if there[path] and _holds_old_weights(content, path, listed_by[path])]
    if left and not remove:
        names = listed(left, len(left), longest=None)
        raise RequestError(f"These checkpoints still hold forgotten samples: {names}. Delete them, or pass `remove`.")
    for path in left:
        try:
            saved.remove(path)
        except Exception as error:  # each file system has errors of its own
            raise RequestError(f"Could not delete {path}: {error}. Delete it by hand.") from error
    for path in old:
        content.checkpoints.pop(path, None)
        content.checkpoint_digests.pop(path, None)
    was_there = {path for receipt in receipts for path in receipt.remaining_checkpoints}
    checked = [
        path
        for path in listed_by
        if path in left or (path in was_there and not there.get(path) and os.path.isdir(os.path.dirname(path)))
    ]
    unchecked = [path for path in listed_by if path not in checked]
    content.entries.append(Entry("deleted", now(), len(content.requests), [], [], note, checked, unchecked))


def _exists(path: str, must_know: bool) -> bool:
    try:
        return bool(saved.file_system(path).exists(path))
    except Exception as error:
        if must_know:
            raise RequestError(f"Could not reach {path}: {error}. Delete it by hand, and omit `remove`.") from error
        return False


def _holds_old_weights(content: Manifest, path: str, request: int) -> bool:
    """Return whether this is the file that was saved, or has weights from before the request. Raises if unsure."""
    expected = content.checkpoint_digests.get(path)
    if expected is not None and saved.digest(path) == expected:
        return True
    with suppress(Exception):  # it may be anything
        return _requests_before(content, path) < request
    if expected is None:
        raise RequestError(
            f"We cannot tell whether {path} is the old checkpoint that was saved there. If it is, delete it by hand. "
            "If it is another model, move it."
        )
    return False


def _requests_before(content: Manifest, path: str) -> float:
    """Return how many requests had been served when the store met a file's weights: infinity if it never did."""
    import torch

    from lightning_amnesia.internals.tensors import plain_name
    from lightning_amnesia.weights import find_known, weights_hash

    with saved.file_system(path).open(path) as file:
        found = torch.load(file, map_location="cpu", weights_only=True)
    tensors = {plain_name(name): tensor for name, tensor in found.get("state_dict", found).items()}
    parameters = {name: tensors[name] for name in content.parameters}
    known = find_known(content, parameters, weights_hash(parameters))
    return known.request if known else float("inf")
