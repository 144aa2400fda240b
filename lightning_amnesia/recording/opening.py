"""Deciding whether a fit starts a store, continues one, or must leave it alone."""

import os
from typing import Any
from uuid import uuid4

from lightning_amnesia.errors import SetupError
from lightning_amnesia.recording.internals import plain_name
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter


def open_transaction(
    writer: StoreWriter, trainer: Any, weights: str, options: dict[str, str], keyed: bool
) -> Transaction:
    """A draft whose head is the step that the model's `weights` stand at."""
    folder, current = writer.folder, writer.recover()
    mark = current.find_weights(weights) if current else None
    if current is None or (mark is None and not current.requests and (current.trial or not current.steps)):
        if trainer.global_step > 0:
            raise SetupError(
                f"This run resumes at step {trainer.global_step:,}, and the store {folder} did not record the steps "
                "before it, so their samples could never be subtracted. Point the callback at that run's store, or "
                "train from the start."
            )
        numbering = "key" if keyed else "position"
        return Transaction(
            folder, Manifest(uuid4().hex, numbering=numbering, trial=bool(trainer.fast_dev_run), **options)
        )  # type: ignore[arg-type]
    if mark is None:
        raise SetupError(
            f"The store {folder} belongs to another run: it does not know this model's weights. Give this run a "
            "new path, or resume from one of that run's checkpoints."
        )
    if mark.request < len(current.requests):
        assert current.checkpoint
        raise SetupError(
            f"These weights are from before request {len(current.requests)} and still hold its samples. Load "
            f"{folder / current.checkpoint.name} with load_from_checkpoint, and fit that without ckpt_path."
        )
    for name, value in options.items():
        if getattr(current, name) != value:
            raise SetupError(
                f"The store {folder} has {name}={getattr(current, name)!r}, not {value!r}. Continue with the former."
            )
    current.head = mark.serial
    current.trial &= bool(trainer.fast_dev_run)
    transaction = Transaction(folder, current)
    transaction.altered = mark.altered
    return transaction


def describe_training(trainer: Any) -> dict[str, Any]:
    """What a repair in another process needs to train as this Trainer does, and to find its curves."""
    algorithm = trainer.gradient_clip_algorithm
    boards = [logger for logger in trainer.loggers if type(logger).__name__ == "TensorBoardLogger"]
    return {
        "precision": str(trainer.precision),
        "device": trainer.strategy.root_device.type,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": algorithm and algorithm.value,
        "nodes": trainer.num_nodes,
        "eval_mode": [plain_name(name) for name, part in trainer.lightning_module.named_modules() if not part.training],
        "tensorboard": absolute(boards[0].log_dir) if boards else None,
    }


def absolute(path: Any) -> str:
    return str(path) if "://" in str(path) else os.path.abspath(path)
