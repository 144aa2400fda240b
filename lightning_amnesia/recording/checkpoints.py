"""A fit's checkpoints: listing those that the Trainer saves, and keeping the store's current.ckpt up to date."""

import math
import os
from pathlib import Path

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.internals.trainers import weights_checkpoint
from lightning_amnesia.store import checkpoints, saved
from lightning_amnesia.store.manifest import Manifest, Trained
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.weights import for_writing


class CheckpointLog:
    """Enters a fit's checkpoints in the manifest, so that receipts can list them and `record_deletion` delete them."""

    def __init__(self, trainer: Trainer, manifest: Manifest) -> None:
        self._trainer = trainer
        self._manifest = manifest
        self._saved: set[str] = set()  # by this fit, through the Trainer
        self._copies: set[str] = set()

    def note_saving(self, path: str | Path) -> None:
        self._saved.add(saved.absolute(path))
        self._enter(saved.absolute(path))

    def _enter(self, path: str) -> None:
        self._manifest.checkpoints[path] = self._manifest.head
        self._manifest.checkpoint_digests.pop(path, None)

    def note_removal(self, path: str | Path) -> None:
        self._manifest.checkpoints.pop(saved.absolute(path), None)
        self._manifest.checkpoint_digests.pop(saved.absolute(path), None)

    def note_copies(self) -> None:
        """Enter a last.ckpt that ModelCheckpoint has copied, as it does where it cannot make a link."""
        if not self._saved:
            return
        for saver in self._trainer.checkpoint_callbacks:
            last = getattr(saver, "last_model_path", "")
            if last and saved.absolute(last) not in self._saved and not os.path.islink(last):
                self._copies.add(saved.absolute(last))
                self._enter(saved.absolute(last))

    def note_digests(self) -> None:
        """Enter a digest of each checkpoint that is left. Call this once the fit has written its last file."""
        self.note_copies()
        paths = (self._saved | self._copies) & self._manifest.checkpoints.keys()
        self._saved = set()
        if self._trainer.is_global_zero:
            for path in paths:
                saved.note_digest(self._manifest, path)


def update_current(trainer: Trainer, transaction: Transaction, writer: StoreWriter | None) -> None:
    """Save the trained weights as current.ckpt, if the store has that file already or LightningCLI runs the fit.

    Other runs are spared the copy of a large frozen base. Every rank must call this, and only rank 0 has a `writer`.
    """
    manifest = transaction.manifest
    is_from_cli = manifest.training.project or "_instantiator" in trainer.lightning_module.hparams
    if manifest.trial or not (manifest.current or is_from_cli):
        return
    checkpoint = weights_checkpoint(trainer)
    state = checkpoint["state_dict"]
    assert isinstance(state, dict)
    state.update({name: for_writing(value) for name, value in state.items() if isinstance(value, Tensor)})
    trained = manifest.training.trained()
    if not writer or any(state[name].isnan().any() for name in state if plain_name(name) in trained):
        return
    file = checkpoints.write(transaction.new_path("trained", manifest.head, "ckpt"), checkpoint)
    manifest.trained = Trained(file.name, file.size, file.checksum, serial=manifest.head)
    sizes = {name: math.prod(shape) for name, shape in manifest.parameters.items()}
    if 2 * sum(sizes[name] for name in trained) < sum(sizes.values()):  # a frozen base is kept only once
        manifest.checkpoint = None
    writer.commit(manifest)
    writer.link_current(manifest)
    writer.sweep(manifest)
