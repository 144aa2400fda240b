"""Deciding whether a fit starts a store, continues one, or must leave it alone."""

from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from lightning.pytorch import Trainer

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.trainers import is_fast_dev_run
from lightning_amnesia.store import manifest, saved
from lightning_amnesia.store.deletions import Deletions
from lightning_amnesia.store.manifest import CURRENT, NAME, KnownWeights, Manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.standing import Standing
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter

Finder = Callable[[Manifest], KnownWeights | None]


def open_transaction(
    writer: StoreWriter, trainer: Trainer, find: Finder, options: dict[str, str], keyed: bool
) -> Transaction:
    """A transaction whose head is the step that gave the model's weights, if `find` knows them."""
    trial, is_auto = is_fast_dev_run(trainer), options["keep"] == "auto"
    options = options | {"keep": "steps"} if is_auto else options  # until the forecast says otherwise
    folder, current = writer.folder, writer.recover()
    known = find(current) if current else None
    if current is None or (
        known is None and not current.requests and not current.entries and (current.trial or not current.steps)
    ):
        if trainer.global_step > 0:
            raise SetupError(
                f"This run resumes at step {trainer.global_step:,}, and the store {folder} did not record the steps "
                "before it, so their samples could never be subtracted. Point the callback at that run's store, or "
                "train from the start."
            )
        choices = options["attribution"], options["keep"], options["codec"], "key" if keyed else "position"
        keeps_snapshots = options["keep"] == "snapshots" or options["attribution"] != "step"
        new = Manifest(uuid4().hex, *choices, trial, keeps_snapshots, unfinished=True)
        new.deletions = current.deletions if current else None
        return Transaction(folder, new)
    if known is None and not (_was_cut_short(current) and trainer.global_step == 0):
        raise SetupError(
            f"The store {folder} belongs to another run: it does not know this model's weights. Give this run a "
            "new path, or resume from one of that run's checkpoints."
        )
    if known and known.request < len(current.requests):
        raise SetupError(
            f"These weights are from before request {len(current.requests)} and still hold its samples. Start from "
            f"{folder / CURRENT}, as `ckpt_path` or with load_from_checkpoint."
        )
    if current.adoption and is_first_recorded_fit(current):
        vars(current).update(options)
    for name, value in options.items():
        if getattr(current, name) != value and not (name == "keep" and is_auto):
            raise SetupError(
                f"The store {folder} has {name}={getattr(current, name)!r}, not {value!r}. Continue with the former."
            )
    current.trial &= trial
    transaction = Transaction(folder, current)
    if known:
        transaction.continue_from(known)
    else:  # the earlier attempt stays, as an abandoned branch
        transaction.dropped += [file.name for file in (*current.restore_points, *current.first_values)]
        current.head, current.restore_points, current.first_values = -1, [], []
        current.fits, run = [], current.training
        run.epochs, run.first_loss, run.trained_start, run.start_loss_tested = 0, None, None, False
    return transaction


def is_first_recorded_fit(content: Manifest) -> bool:
    """Return whether the fit that is beginning may still choose the store's options."""
    return not content.steps or bool(content.adoption and len(content.fits) == 1 and not content.segments)


def join_list(writer: StoreWriter, folder: Path) -> None:
    """Give a store that has a history its first list of deletions. That holds even if the fit is then refused."""
    store, shared = DeltaStore(writer.folder), Deletions(folder)
    shared.join(store.manifest, store.registry)
    writer.commit(store.manifest)
    shared.add_store(writer.folder)


def standing_for(transaction: Transaction, trainer: Trainer, folder: Path | None) -> Standing | None:
    """Return who is barred by the store's list of deletions. A store keeps the list that it was once given."""
    content, origin = transaction.manifest, Path(trainer.ckpt_path or "").parent
    if not (shared := Deletions.of(content, folder)):
        return None
    if not content.deletions and trainer.ckpt_path and (origin / NAME).exists():
        Deletions.of(manifest.load(origin), folder)  # a run that goes on from another store's weights keeps its list
    if content.trial or not is_fast_dev_run(trainer):
        shared.remember_in(content)
    return shared.standing


def enter_in_list(transaction: Transaction) -> None:
    """Enter the store in its list of deletions, if it has one. Call this after its first commit."""
    if not transaction.manifest.trial and (shared := Deletions.of(transaction.manifest)):
        shared.add_store(transaction.folder)


def _was_cut_short(current: Manifest) -> bool:
    """Whether its only run ended before it saved anything to resume from."""
    return current.unfinished and not any(map(saved.may_exist, current.checkpoints)) and not current.requests
