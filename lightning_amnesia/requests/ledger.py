"""Finding a model's weights in the store's history, and committing a request to the store."""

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
    """Return where the model's weights stand in the store's history. Raise if they are unknown or out of date."""
    parameters = parameters_of(model)
    weights = weights_hash(parameters)
    known = find_known(store.manifest, parameters, weights)
    requests = len(store.manifest.requests)
    if known and known.request == requests:
        return known
    if known:
        raise RequestError(
            f"These weights are stale: they are from before request {known.request + 1} and still hold its samples. "
            f"Load the current checkpoint, {store.checkpoint}, or one trained from it."
        )
    found = {name: list(parameter.shape) for name, parameter in parameters.items()}
    expected = store.manifest.parameters
    if differing := [name for name in {**expected, **found} if expected.get(name) != found.get(name)]:
        name = differing[0]
        raise RequestError(
            f"This is another model than the store {store.path} recorded: for {name}, expected "
            f"{expected.get(name, 'no such parameter')} and found {found.get(name, 'none')}. Pass the recorded model."
        )
    files = [store.checkpoint] if requests else [path for path in store.manifest.checkpoints if os.path.exists(path)]
    example = f", such as {listed([str(files[-1])], longest=None)}" if files else ""
    raise RequestError(
        f"The store {store.path} does not know these weights (hash {weights[:12]}): they are another run's, or were "
        "changed after they were recorded (averaging, pruning, a cast, a trial request). Load weights that this run "
        f"saved{example}."
    )


def stranded_steps(store: DeltaStore, start: KnownWeights) -> int:
    """Count the steps that led to newer weights than `start`, where those weights may still exist.

    Weights may exist if a checkpoint has them, or if a fit or the last request ended with them.
    """
    content = store.manifest
    lineage = store.lineage
    existing = [*_saved_serials(content), *(fit.last for fit in content.fits if fit.ended)]
    if content.requests:
        since_last_request = [known.serial for known in content.known_weights if known.request == len(content.requests)]
        existing += since_last_request[:1]
    newest = np.intersect1d(lineage, existing).max(initial=-1)
    return len(np.setdiff1d(lineage[lineage <= newest], lineage_of(content, start.serial)))


def is_the_best_kept(store: DeltaStore, start: KnownWeights) -> bool:
    """Return whether the last fit saved these weights as its best checkpoint, and saved no later ones."""
    content = store.manifest
    monitored = bool((content.training.checkpointing or {}).get("monitor"))
    is_newest = start.serial == max(_saved_serials(content), default=None)
    return monitored and is_newest and start.serial >= content.fits[-1].first


def _saved_serials(content: Manifest) -> list[int]:
    serials = [serial for path, serial in content.checkpoints.items() if saved.may_exist(path)]
    if content.trained:
        serials.append(content.trained.serial)
    return serials


def discarded_files(store: DeltaStore, samples: Footprint, method: Method) -> set[str]:
    """Return the names of the files that the request deletes without reading. They may be missing or damaged."""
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
    """Return the serials of the recorded steps that lead to the request's result."""
    return lineage_of(record.manifest, record.manifest.head)


def erased_updates(store: DeltaStore, record: Record, effect: Effect) -> np.ndarray:
    """Return the serials of the steps whose stored updates are erased when the request is committed."""
    if effect == Effect.EXACT:  # a step that does not lead to the result may stem from weights that saw the samples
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
    """Write the checkpoint and the receipt, commit them, and only then erase old data from the disk.

    This also fills in the receipt's number, checkpoint and erasure.
    """
    transaction = record.transaction
    content = record.manifest
    numbers = record.samples.numbers
    erased = erased_updates(store, record, effect)
    transaction.seal([])
    transaction.join_last_indexes()
    _drop_losses(record)
    transaction.erase(erased, _digests_to_erase(store, numbers), strip=effect == Effect.EXACT)

    receipt.number = len(content.requests) + 1
    receipt.previous = content.requests[-1].receipt_hash if content.requests else None
    receipt.erasure.erased_rows = len(erased)
    receipt.checkpoint = transaction.folder / manifest.CURRENT
    content.trained = None
    content.checkpoint = checkpoints.write(transaction.folder / f"unlearned-{receipt.number:04d}.ckpt", checkpoint)
    receipt_name = f"receipt-{receipt.number:04d}.json"
    receipt_bytes = receipt.to_bytes()
    disk.write_file(transaction.folder / receipt_name, [receipt_bytes])

    served = ServedRequest(
        number=receipt.number,
        method=receipt.method,
        samples=numbers.tolist(),
        receipt=receipt_name,
        receipt_hash=digest(receipt_bytes),
        groups=receipt.groups,
        effect=effect,
        scrubbed=changes.scrubbed is not False,
        whole_steps=changes.coverage is not None and not changes.coverage.recomputes,
    )
    content.requests.append(served)
    add_names(content, receipt.subject)
    like_ids, like_labels = like_names(store, subject.samples, subject.groups)
    if like_ids or like_labels:  # the user has said that these are other people
        content.entries.append(Entry("distinct", now(), receipt.number, samples=like_ids, groups=like_labels))
    content.trial = False
    transaction.erase_fingerprints(numbers)
    transaction.add_known_weights(receipt.weights_after, changes.progress)
    bar_on_the_list(content, transaction.registry, subject, (like_ids, like_labels))
    try:
        writer.commit(content)
        writer.recover()
    except Exception as error:  # after the commit, no error may suggest that the request was undone
        if not is_committed(transaction.folder, receipt):
            raise
        receipt.note_unfinished_erasure(str(error))


def _digests_to_erase(store: DeltaStore, numbers: np.ndarray) -> range:
    """Return the steps whose digests must be erased, since they could confirm a guessed sample.

    Those are all steps from the samples' first use, on any branch of the history.
    """
    steps = store.manifest.steps
    first = store.index.first_use(np.arange(steps), numbers)
    return range(steps if first is None else first, steps)


def _drop_losses(record: Record) -> None:
    """Remove the stored first loss, and round the last metrics, if their batch held one of the samples.

    A batch's exact loss could confirm a guess of one of its labels.
    """
    run = record.run
    index = record.index
    numbers = record.samples.numbers
    lineage = new_lineage(record)
    training = lineage[index.steps()["kind"][lineage] == TRAINING]
    if index.first_use(training[:1], numbers) is not None:
        run.first_loss = None
    if index.first_use(training[-1:], numbers) is not None:
        run.metrics = {name: float(f"{value:.1g}") for name, value in run.metrics.items()}


def is_committed(folder: Path, receipt: Receipt) -> bool:
    return receipt.number is not None and len(manifest.load(folder).requests) >= receipt.number
