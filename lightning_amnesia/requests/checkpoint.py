"""The checkpoint that a request leaves in the store."""

from typing import Any

import lightning
from lightning.pytorch import LightningModule

from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import namespace_of, overrides
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.loop import kept_files
from lightning_amnesia.training.repair import timeline_at
from lightning_amnesia.training.trainer import make_trainer


def checkpoint_of(job: Job, model: LightningModule, trainer: RequestTrainer | None, receipt: Receipt) -> dict[str, Any]:
    """For `load_from_checkpoint` and `ckpt_path`. An optimiser state would hold traces of the old weights."""
    progress = job.changes.progress
    checkpoint: dict[str, Any] = {"epoch": progress.epoch, "global_step": progress.logger_step}
    checkpoint |= trainers.no_training_state()
    checkpoint |= {"pytorch-lightning_version": lightning.__version__, "state_dict": model.state_dict()}
    base = namespace_of(model).LightningModule
    if not isinstance(model, base):
        return checkpoint
    checkpoint |= trainers.hyperparameter_entries(model)
    if not overrides(model, "on_save_checkpoint"):
        return checkpoint
    if trainer is None:
        trainer = make_trainer(model, job.settings.trainer_kwargs, job.run, job.scratch)
    trainer.timeline = trainer.timeline or timeline_at(job, 0)
    state, own = trainers.training_state(trainer), trainers.attached_trainer(model)
    checkpoint |= state
    guard, model.trainer = FileGuard(job.scratch, job.transaction.folder), trainer
    try:
        with guard.active():
            model.on_save_checkpoint(checkpoint)
    finally:
        model.trainer = own
    receipt.notices += kept_files(guard)
    return {key: value for key, value in checkpoint.items() if key not in state} | trainers.no_training_state()
