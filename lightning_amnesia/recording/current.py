"""Keeping current.ckpt up to date at the end of a fit."""

from torch import Tensor

from lightning_amnesia.internals.trainers import weights_checkpoint
from lightning_amnesia.recording.recorder import Recorder
from lightning_amnesia.store import checkpoints
from lightning_amnesia.store.manifest import Trained
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.weights import whole


def keep_current(recorder: Recorder, writer: StoreWriter | None) -> None:
    """Once the store has that file, or under LightningCLI. Other runs are spared the copy of a large frozen base."""
    trainer, transaction = recorder.trainer, recorder.transaction
    content, from_cli = transaction.manifest, "_instantiator" in trainer.lightning_module.hparams
    if not (content.current or content.training.project or from_cli) or content.trial:
        return
    saved = weights_checkpoint(trainer)
    state = saved["state_dict"]
    assert isinstance(state, dict)
    for name, value in state.items():
        if isinstance(value, Tensor):
            gathered = whole(value)
            state[name] = gathered.cpu() if writer else None
    if writer and not any(value.isnan().any() for value in state.values() if isinstance(value, Tensor)):
        file = checkpoints.write(transaction.new_path("trained", content.head, "ckpt"), saved)
        content.trained = Trained(file.name, file.size, file.checksum, {}, content.head)
        writer.commit(content)
        writer.show_current(content)
        writer.sweep(content)
