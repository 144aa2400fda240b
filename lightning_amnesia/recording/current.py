"""Keeping current.ckpt up to date at the end of a fit."""

import math

from torch import Tensor

from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.internals.trainers import weights_checkpoint
from lightning_amnesia.recording.recorder import Recorder
from lightning_amnesia.store import checkpoints
from lightning_amnesia.store.manifest import Trained
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.weights import for_writing


def keep_current(recorder: Recorder, writer: StoreWriter | None) -> None:
    """Once the store has that file, or under LightningCLI. Other runs are spared the copy of a large frozen base."""
    trainer, transaction = recorder.trainer, recorder.transaction
    content, from_cli = transaction.manifest, "_instantiator" in trainer.lightning_module.hparams
    if not (content.current or content.training.project or from_cli) or content.trial:
        return
    saved = weights_checkpoint(trainer)
    state = saved["state_dict"]
    assert isinstance(state, dict)
    state.update({name: for_writing(value) for name, value in state.items() if isinstance(value, Tensor)})
    trained = content.training.trained()
    if writer and not any(state[name].isnan().any() for name in state if plain_name(name) in trained):
        file = checkpoints.write(transaction.new_path("trained", content.head, "ckpt"), saved)
        content.trained = Trained(file.name, file.size, file.checksum, {}, content.head)
        sizes = {name: math.prod(shape) for name, shape in content.parameters.items()}
        if 2 * sum(sizes[name] for name in trained) < sum(sizes.values()):  # a frozen base is kept only once
            content.checkpoint = None
        writer.commit(content)
        writer.show_current(content)
        writer.sweep(content)
