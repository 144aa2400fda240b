"""Noting the checkpoints that a fit saves, so that receipts can list them and `record_deletion` can delete them."""

import os
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_amnesia.store import saved
from lightning_amnesia.store.manifest import Manifest


class CheckpointLog:
    def __init__(self, trainer: Trainer, content: Manifest) -> None:
        self.trainer, self.content = trainer, content
        self._saved: set[str] = set()  # by this fit, through the Trainer
        self._copies: set[str] = set()

    def saving(self, path: str | Path) -> None:
        self._saved.add(saved.absolute(path))
        self._enter(saved.absolute(path))

    def _enter(self, path: str) -> None:
        self.content.checkpoints[path] = self.content.head
        self.content.checkpoint_digests.pop(path, None)

    def removed(self, path: str | Path) -> None:
        self.content.checkpoints.pop(saved.absolute(path), None)
        self.content.checkpoint_digests.pop(saved.absolute(path), None)

    def note_copies(self) -> None:
        """Enter a last.ckpt that ModelCheckpoint has copied, as it does where it cannot make a link."""
        for saver in self.trainer.checkpoint_callbacks if self._saved else ():
            last = getattr(saver, "last_model_path", "")
            if last and saved.absolute(last) not in self._saved and not os.path.islink(last):
                self._copies.add(saved.absolute(last))
                self._enter(saved.absolute(last))

    def note_digests(self) -> None:
        """Call this once the fit has written its last file."""
        self.note_copies()
        self._saved, paths = set(), (self._saved | self._copies) & self.content.checkpoints.keys()
        for path in paths if self.trainer.is_global_zero else ():
            saved.note_digest(self.content, path)
