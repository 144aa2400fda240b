"""The checkpoint that a request leaves in the store."""

from typing import Any

import lightning
from lightning.pytorch import LightningModule

from lightning_amnesia.internals import fit_loop, trainers
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.transaction import Progress
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.trainer import TrainerMaker


def checkpoint_of(
    model: LightningModule, record: Record, progress: Progress, maker: TrainerMaker, receipt: Receipt
) -> dict[str, Any]:
    """Return a checkpoint for `load_from_checkpoint` and `ckpt_path`, and add any notice to the receipt.

    It has no optimiser state, which would hold traces of the old weights.
    """
    checkpoint: dict[str, Any] = {
        "epoch": progress.epoch,
        "global_step": progress.logger_step,
        **trainers.no_training_state(),
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": model.state_dict(),
        **trainers.hyperparameter_entries(model),
    }
    if not overrides(model, "on_save_checkpoint"):
        return checkpoint

    # The hook may read `self.trainer` and the entries of a full checkpoint, so provide both while it runs.
    trainer = maker.for_one_device(model, record.run)
    fit_loop.set_position(trainer, progress.epoch, progress.global_step)
    trainer.estimated_steps = record.run.estimated_steps or progress.global_step
    trainer.strategy.connect(model)
    training_state = trainers.training_state(trainer)
    checkpoint |= training_state
    guard = FileGuard(maker.scratch, record.folder)
    own_trainer = trainers.attached_trainer(model)
    model.trainer = trainer
    try:
        with guard.saved_weights():
            model.on_save_checkpoint(checkpoint)
    finally:
        model.trainer = own_trainer
    receipt.notices += guard.notices()
    kept = {key: value for key, value in checkpoint.items() if key not in training_state}
    return kept | trainers.no_training_state()
