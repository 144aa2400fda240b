"""The checkpoint that a request leaves in the store."""

import os
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule
from lightning_utilities import is_overridden

from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.store import disk
from lightning_amnesia.store.manifest import File
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.loop import kept_files
from lightning_amnesia.training.repair import timeline_at
from lightning_amnesia.training.trainer import make_trainer


def checkpoint_of(job: Job, model: LightningModule, trainer: RequestTrainer | None, receipt: Receipt) -> dict[str, Any]:
    """What `load_from_checkpoint` needs. It has no optimiser state, which would hold traces of the old weights."""
    progress = job.changes.progress
    checkpoint: dict[str, Any] = {"epoch": progress.epoch, "global_step": progress.logger_step}
    checkpoint |= {"pytorch-lightning_version": lightning.__version__, "state_dict": model.state_dict()}
    base = namespace_of(model).LightningModule
    if not isinstance(model, base):
        return checkpoint
    checkpoint |= trainers.hyperparameter_entries(model)
    if not is_overridden("on_save_checkpoint", model, base):
        return checkpoint
    if trainer is None:
        trainer = make_trainer(model, job.settings.trainer_kwargs, job.run, False, job.scratch)
        trainer.timeline = timeline_at(job, 0)
    state, own = trainers.training_state(trainer), trainers.attached_trainer(model)
    checkpoint |= state
    guard, model.trainer = FileGuard(job.scratch, job.transaction.folder), trainer
    try:
        with guard.active():
            model.on_save_checkpoint(checkpoint)
    finally:
        model.trainer = own
    receipt.notices += kept_files(guard)
    return {key: value for key, value in checkpoint.items() if key not in state}


class _Sink:
    """torch.save hides a failed write behind errors of its own, so the cause is kept here."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, 0
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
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


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> File:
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
