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
    samples, named, exact = record.samples, request.subject, method.effect == Effect.EXACT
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
    erasure = _erasure(store, request, method.effect, record)
    doubts = list(dict.fromkeys([*start_notices(record.run), *changes.doubts]))
    if exact and changes.verification is None:
        doubts.append(doubt("The method trained by its own means, which nothing has verified."))
    notices = [*doubts, *result.notices, *changes.notices, *result.failures]
    if not exact:
        notices += average_notices(record.run)
    notices += [*naming_notices(store, named), *_moved_files(store, discarded, erasure)]
    return Receipt(
        time=now(),
        method=method.name,
        description=_ADOPTED if samples.adopted and method.effect == Effect.SUBTRACTED else method.description,
        version=__version__,
        subject=replace(named, samples=samples.ids, groups=samples.groups, in_validation=changes.in_validation),
        change=change,
        erasure=erasure,
        details=json.loads(json.dumps(asdict(result.details))) if result.details else {},  # as it will be read back
        options={name: float(value) for name, value in vars(method).items() if isinstance(value, (int, float))},
        verification=_verification(changes.verification, doubts) if exact else None,
        notices=list(dict.fromkeys(notices)),
    )


def _verification(found: Verification | None, doubts: list[Notice]) -> Verification:
    found = found or Verification("unverified", 0, [], [])
    return replace(found, level="unverified", reasons=[each.text for each in doubts]) if doubts else found


def _erasure(store: DeltaStore, request: Request, effect: Effect, record: Record) -> Erasure:
    coverage, commit = record.samples.coverage, request.commit
    snapshots = store.manifest.snapshots
    if commit:
        snapshots = [] if effect == Effect.EXACT else record.manifest.snapshots  # after that, none has seen the samples
    written = [path for path, serial in store.manifest.checkpoints.items() if serial >= coverage.first_serial]
    there = list(filter(saved.may_exist, written))
    if request.loaded_from and request.loaded_from not in there and Path(request.loaded_from).parent != store.path:
        there.append(request.loaded_from)
    return Erasure(
        remaining_rows=len(
            np.setdiff1d(coverage.stored, ledger.erased_updates(store, record, effect) if commit else ())
        ),
        remaining_snapshots=[snapshot.name for snapshot in snapshots],
        remaining_checkpoints=there,
        missing_checkpoints=[path for path in written if path not in there],
    )


def _moved_files(store: DeltaStore, discarded: set[str], erasure: Erasure) -> Iterator[Notice]:
    live = (file.name for file in store.manifest.live_files() if file.name in discarded)
    if gone := [name for name in live if not (store.path / name).exists()] + erasure.missing_checkpoints:
        yield Notice(
            "moved-files",
            f"{listed(map(os.path.basename, gone), longest=None)} held the samples, and are no longer where they were "
            "written. If they were moved and not deleted, delete them where they are now.",
        )
