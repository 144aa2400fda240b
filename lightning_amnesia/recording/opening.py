"""Deciding whether a fit starts a store, continues one, or must leave it alone."""

from collections.abc import Callable
from dataclasses import replace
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
    writer: StoreWriter, trainer: Trainer, find: Finder, options: dict[str, str], keyed: bool, deletions: Path | None
) -> Transaction:
    """Return a transaction whose head is the step that gave the model's weights. Raise if the fit does not belong here.

    Args:
        find: gives a manifest's entry for the model's weights, if it has one.
        options: the callback's `attribution`, `keep` and `codec`.
        keyed: whether the samples have ids of their own, and not only positions.
        deletions: the folder of a shared list of deletions, which a store that has none will join.
    """
    transaction = _open(writer, trainer, find, options, keyed)
    opened = transaction.manifest
    if deletions and (opened.steps or opened.entries) and not opened.deletions and not is_fast_dev_run(trainer):
        _join_list(writer, deletions)
        return _open(writer, trainer, find, options, keyed)
    return transaction


def _open(writer: StoreWriter, trainer: Trainer, find: Finder, options: dict[str, str], keyed: bool) -> Transaction:
    folder = writer.folder
    current = writer.recover()
    known = find(current) if current else None
    if current is None or (known is None and _can_be_replaced(current)):
        new = _new_manifest(folder, trainer, options, keyed)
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
        vars(current).update(_initial(options))
    for name, value in options.items():
        stored = getattr(current, name)
        if value not in (stored, "auto"):
            raise SetupError(f"The store {folder} has {name}={stored!r}, not {value!r}. Pass {name}={stored!r}.")
    current.trial &= is_fast_dev_run(trainer)
    transaction = Transaction(folder, current)
    if known:
        transaction.continue_from(known)
    else:
        _start_again(transaction)
    return transaction


def _initial(options: dict[str, str]) -> dict[str, str]:
    """Return the options with keep="auto" as "steps", which holds until the forecast says otherwise."""
    return options | {"keep": "steps"} if options["keep"] == "auto" else options


def _new_manifest(folder: Path, trainer: Trainer, options: dict[str, str], keyed: bool) -> Manifest:
    if trainer.global_step > 0:
        raise SetupError(
            f"This run resumes at step {trainer.global_step:,}, and the store {folder} did not record the steps "
            "before it, so their samples could never be subtracted. Point the callback at that run's store, or "
            "train from the start."
        )
    return Manifest(
        run=uuid4().hex,
        attribution=options["attribution"],
        keep=_initial(options)["keep"],
        codec=options["codec"],
        numbering="key" if keyed else "position",
        trial=is_fast_dev_run(trainer),
        keeps_snapshots=options["keep"] == "snapshots" or options["attribution"] != "step",
        unfinished=True,
    )


def _can_be_replaced(current: Manifest) -> bool:
    """Return whether a store holds nothing worth keeping: no requests, and at most the steps of a fast_dev_run."""
    return not current.requests and not current.entries and (current.trial or not current.steps)


def _was_cut_short(current: Manifest) -> bool:
    """Return whether the store's only run ended before it saved anything to resume from."""
    return current.unfinished and not any(map(saved.may_exist, current.checkpoints)) and not current.requests


def _start_again(transaction: Transaction) -> None:
    """Move the head back to before the first step. The earlier attempt's steps stay, as an abandoned branch."""
    current = transaction.manifest
    transaction.dropped += [file.name for file in (*current.restore_points, *current.first_values)]
    current.head = -1
    current.restore_points = []
    current.first_values = []
    current.fits = []
    current.training = replace(current.training, epochs=0, first_loss=None, trained_start=None, start_loss_tested=False)


def is_first_recorded_fit(current: Manifest) -> bool:
    """Return whether the fit that is beginning is the store's first, and so may still choose its options."""
    return not current.steps or bool(current.adoption and len(current.fits) == 1 and not current.segments)


def _join_list(writer: StoreWriter, folder: Path) -> None:
    """Give a store that has a history its first list of deletions. The commit holds even if the fit is refused."""
    store = DeltaStore(writer.folder)
    shared = Deletions(folder)
    shared.join(store.manifest, store.registry)
    writer.commit(store.manifest)
    shared.add_store(writer.folder)


def standing_for(transaction: Transaction, trainer: Trainer, folder: Path | None) -> Standing | None:
    """Return who is barred by the store's list of deletions. A store keeps the list that it was once given."""
    current = transaction.manifest
    if not (shared := Deletions.of(current, folder)):
        return None
    origin = Path(trainer.ckpt_path or "").parent
    if not current.deletions and trainer.ckpt_path and (origin / NAME).exists():
        Deletions.of(manifest.load(origin), folder)  # raises if the checkpoint's own store has another list
    if current.trial or not is_fast_dev_run(trainer):
        shared.remember_in(current)
    return shared.standing


def enter_in_list(transaction: Transaction) -> None:
    """Enter the store in its list of deletions, if it has one. Call this after the store's first commit."""
    if not transaction.manifest.trial and (shared := Deletions.of(transaction.manifest)):
        shared.add_store(transaction.folder)
