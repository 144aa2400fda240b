"""Entering a request in the store: whose weights these are, and the one commit that makes it hold."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.base import Method
from lightning_amnesia.requests.entries import add_names, bar_on_the_list
from lightning_amnesia.requests.names import like_names
from lightning_amnesia.store import checkpoints, disk, manifest, saved
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.history import lineage_of
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Effect, Entry, File, KnownWeights, Manifest, ServedRequest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject, digest
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now
from lightning_amnesia.training.changes import Changes
from lightning_amnesia.training.record import Record
from lightning_amnesia.weights import find_known, parameters_of, weights_hash


def recognise(store: DeltaStore, model: nn.Module) -> KnownWeights:
    """Where the model stands in the store's history. Refuses foreign and stale weights."""
    weights = weights_hash(parameters_of(model))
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


def stranded_steps(store: DeltaStore, start: KnownWeights) -> int:
    """Return how many steps led to later weights that may still exist, and not to these.

    A fit that died has left none but its checkpoints.
    """
    content, lineage = store.manifest, store.lineage
    kept = [*_saved_serials(content), *(fit.last for fit in content.fits if fit.ended)]
    kept += [known.serial for known in content.known_weights if known.request == len(content.requests) > 0][:1]
    newest = np.intersect1d(lineage, kept).max(initial=-1)
    return len(np.setdiff1d(lineage[lineage <= newest], lineage_of(content, start.serial)))


def is_the_best_kept(store: DeltaStore, start: KnownWeights) -> bool:
    """Whether the last fit kept these weights as its best, and no later ones."""
    content = store.manifest
    monitored = bool((content.training.checkpointing or {}).get("monitor"))
    is_newest = start.serial == max(_saved_serials(content), default=None)
    return monitored and is_newest and start.serial >= content.fits[-1].first


def _saved_serials(content: Manifest) -> list[int]:
    serials = [serial for path, serial in content.checkpoints.items() if saved.may_exist(path)]
    return serials + ([content.trained.serial] if content.trained else [])


def discarded_files(store: DeltaStore, samples: Footprint, method: Method) -> set[str]:
    """Those that the request removes without reading them. It does no harm if they are missing or damaged."""
    content = store.manifest
    files: list[File] = [point for point in content.restore_points if point not in samples.points]
    files += [file for file in (content.checkpoint, content.trained) if file]
    if method.effect == Effect.EXACT:
        kept = samples.lineage[:0] if method.from_scratch else samples.lineage
        if samples.first_use is not None:
            kept = kept[kept <= max((point.serial for point in samples.points), default=-1)]
        needed = set(store.index.updates(kept)["segment"].tolist())
        files += [segment for number, segment in enumerate(content.segments) if number not in needed]
        files += [snapshot for snapshot in content.snapshots if snapshot.serial not in kept]
    return {file.name for file in files}


def new_lineage(record: Record) -> np.ndarray:
    """The steps that lead to the request's result, as far as they are recorded."""
    return lineage_of(record.manifest, record.manifest.head)


def erased_updates(store: DeltaStore, record: Record, effect: Effect) -> np.ndarray:
    """The serials whose stored updates go when the request is committed."""
    if effect == Effect.EXACT:  # any that does not lead to the result may come from weights that knew the samples
        stored = store.index.updates(np.arange(store.manifest.steps))["serial"]
        return np.setdiff1d(np.setdiff1d(stored, store.manifest.erased), new_lineage(record))
    return np.arange(0) if effect == Effect.WEAK else record.samples.coverage.stored


def commit(
    writer: StoreWriter,
    store: DeltaStore,
    record: Record,
    changes: Changes,
    subject: Subject,
    effect: Effect,
    checkpoint: dict[str, Any],
    receipt: Receipt,
) -> None:
    """Write the checkpoint and receipt, commit, and only then erase. Completes `receipt`."""
    transaction, content, numbers = record.transaction, record.manifest, record.samples.numbers
    erase = erased_updates(store, record, effect)
    receipt.number = len(content.requests) + 1
    receipt.previous = content.requests[-1].receipt_hash if content.requests else None
    transaction.seal([])
    transaction.join_last_indexes()
    _drop_losses(record)
    transaction.erase(erase, _witnesses_to_erase(store, record), strip=effect == Effect.EXACT)
    receipt.erasure.erased_rows = len(erase)
    receipt.checkpoint, content.trained = transaction.folder / manifest.CURRENT, None
    content.checkpoint = checkpoints.write(transaction.folder / f"unlearned-{receipt.number:04d}.ckpt", checkpoint)
    name, data = f"receipt-{receipt.number:04d}.json", receipt.to_bytes()
    disk.write_file(transaction.folder / name, [data])
    served = receipt.number, receipt.method, numbers.tolist(), name, digest(data), receipt.groups
    scrubbed, summed = changes.scrubbed is not False, changes.coverage
    content.requests.append(ServedRequest(*served, effect, scrubbed, bool(summed and not summed.recomputes)))
    add_names(content, receipt.subject)
    others = like_names(store, subject.samples, subject.groups)
    if any(others):  # the user has said that these are other people
        content.entries.append(Entry("distinct", now(), receipt.number, *others))
    content.trial = False
    transaction.erase_fingerprints(numbers)
    transaction.add_known_weights(receipt.weights_after, changes.progress)
    bar_on_the_list(content, transaction.registry, subject, others)
    try:
        writer.commit(content)
        writer.recover()
    except Exception as error:
        if not is_committed(transaction.folder, receipt):
            raise
        receipt.note_unfinished_erasure(str(error))


def _witnesses_to_erase(store: DeltaStore, record: Record) -> range:
    """From the samples' first step on any branch: with the steps before it, each later one can confirm a guess."""
    first = store.index.first_use(np.arange(store.manifest.steps), record.samples.numbers)
    return range(store.manifest.steps if first is None else first, store.manifest.steps)


def _drop_losses(record: Record) -> None:
    """A batch's loss can confirm a guess of one of its labels. The store has the first batch's, and the last one's."""
    content, index, numbers, lineage = record.manifest, record.index, record.samples.numbers, new_lineage(record)
    training = lineage[index.steps()["kind"][lineage] == TRAINING]
    if index.first_use(training[:1], numbers) is not None:
        content.training.first_loss = None
    if index.first_use(training[-1:], numbers) is not None:
        content.training.metrics = {name: float(f"{value:.1g}") for name, value in content.training.metrics.items()}


def is_committed(folder: Path, receipt: Receipt) -> bool:
    return receipt.number is not None and len(manifest.load(folder).requests) >= receipt.number
