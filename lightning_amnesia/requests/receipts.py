"""Writing the receipt of a request that has run, and is not yet committed."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods.base import Method, Result
from lightning_amnesia.requests import ledger
from lightning_amnesia.requests.entries import naming_notices
from lightning_amnesia.requests.plan import average_notices
from lightning_amnesia.requests.request import Request
from lightning_amnesia.store import saved
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Effect
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Change, Erasure, Receipt, Verification
from lightning_amnesia.text import now
from lightning_amnesia.training.changes import Changes
from lightning_amnesia.training.doubts import doubt, start_notices
from lightning_amnesia.training.record import Record
from lightning_amnesia.version import __version__
from lightning_amnesia.weights import parameters_of, weights_hash

_ADOPTED = "The model was changed so that it scores the data as it is estimated to score unseen data"


def make_receipt(
    store: DeltaStore,
    request: Request,
    method: Method,
    record: Record,
    changes: Changes,
    result: Result,
    discarded: set[str],
) -> Receipt:
    """Return the receipt, without what the commit adds. `discarded` are the files that the request deletes unread."""
    samples = record.samples
    exact = method.effect == Effect.EXACT
    if exact and record.index.first_use(ledger.new_lineage(record), samples.numbers) is not None:
        raise RequestError(f"The method {method.name!r} calls itself exact, but its weights have seen the samples.")
    change = Change(
        weights_before=record.start.weights_hash,
        weights_after=weights_hash(parameters_of(request.model)),
        total_steps=len(samples.lineage),
        coverage=dict(zip(samples.ids, (changes.coverage or samples.coverage).shares.tolist(), strict=True)),
        repair_steps=changes.steps,
        validation=changes.validation or None,
        checks=changes.checks,
        other_state=changes.other_state,
    )
    erasure = _erasure(store, record, method.effect, request.commit, request.loaded_from)
    doubts = list(dict.fromkeys([*start_notices(record.run), *changes.doubts]))
    if exact and changes.verification is None:
        doubts.append(doubt("The method trained by its own means, which nothing has verified."))
    notices = [*doubts, *result.notices, *changes.notices, *result.failures]
    if not exact:
        notices += average_notices(record.run)
    notices += [*naming_notices(store, request.subject), *_moved_files(store, discarded, erasure)]
    subject = replace(request.subject, samples=samples.ids, groups=samples.groups, in_validation=changes.in_validation)
    return Receipt(
        time=now(),
        method=method.name,
        description=_ADOPTED if samples.adopted and method.effect == Effect.SUBTRACTED else method.description,
        version=__version__,
        subject=subject,
        change=change,
        erasure=erasure,
        details=json.loads(json.dumps(asdict(result.details))) if result.details else {},  # as it will be read back
        options={name: float(value) for name, value in vars(method).items() if isinstance(value, (int, float))},
        verification=_verification(changes.verification, doubts) if exact else None,
        notices=list(dict.fromkeys(notices)),
    )


def _verification(found: Verification | None, doubts: list[Notice]) -> Verification:
    """Return what the controls showed, lowered to "unverified" if there is any doubt."""
    found = found or Verification("unverified", 0, [], [])
    if doubts:
        return replace(found, level="unverified", reasons=[each.text for each in doubts])
    return found


def _erasure(store: DeltaStore, record: Record, effect: Effect, commit: bool, loaded_from: str | None) -> Erasure:
    """Return what will still hold the samples after the request: stored updates, snapshots and checkpoints."""
    coverage = record.samples.coverage
    if commit:
        updates = np.setdiff1d(coverage.stored, ledger.erased_updates(store, record, effect))
        # After an exact method, no snapshot has seen the samples.
        snapshots = [] if effect == Effect.EXACT else record.manifest.snapshots
    else:
        updates = np.unique(coverage.stored)
        snapshots = store.manifest.snapshots
    written = [path for path, serial in store.manifest.checkpoints.items() if serial >= coverage.first_serial]
    existing = [path for path in written if saved.may_exist(path)]
    if loaded_from and loaded_from not in existing and Path(loaded_from).parent != store.path:
        existing.append(loaded_from)
    return Erasure(
        remaining_rows=len(updates),
        remaining_snapshots=[snapshot.name for snapshot in snapshots],
        remaining_checkpoints=existing,
        missing_checkpoints=[path for path in written if path not in existing],
    )


def _moved_files(store: DeltaStore, discarded: set[str], erasure: Erasure) -> Iterator[Notice]:
    """Yield a notice if files that held the samples are missing, since the user may have moved them elsewhere."""
    to_delete = [file.name for file in store.manifest.live_files() if file.name in discarded]
    missing = [name for name in to_delete if not (store.path / name).exists()] + erasure.missing_checkpoints
    if missing:
        yield Notice(
            "moved-files",
            f"{listed(map(os.path.basename, missing), longest=None)} held the samples, and are no longer where they "
            "were written. If they were moved and not deleted, delete them where they are now.",
        )
