"""Noting what a replay must repeat: each batch's samples and place, and each step's rates."""

import math

import numpy as np
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_amnesia.store.format import Starts
from lightning_amnesia.store.transaction import Transaction


def settings_of(group: dict) -> tuple[float, ...]:
    """A parameter group's rate, momentum, second beta and weight decay. NaN stands for none."""
    betas = group.get("betas") or (group.get("momentum"), None)
    values = group.get("lr"), betas[0], betas[-1], group.get("weight_decay")
    return tuple(math.nan if value is None else float(value) for value in values)


class BatchLog:
    """Batches wait here until the next step, under whose serial they are entered."""

    def __init__(self, trainer: Trainer, transaction: Transaction, resumes: bool) -> None:
        self.trainer, self.transaction, self.resumes = trainer, transaction, resumes
        self._waiting: list[tuple[tuple[int, ...], np.ndarray]] = []
        self._epoch: int | None = None
        self._window = -1

    @property
    def is_between_steps(self) -> bool:
        return not self._waiting

    def add_batch(self, parts: list[dict[int, np.ndarray]], batch_idx: int, stage: int) -> None:
        """`parts` has each rank's samples, by loader."""
        trainer = self.trainer
        epoch, window = trainer.current_epoch, batch_idx // trainer.accumulate_grad_batches
        starts = Starts.EPOCH if epoch != self._epoch else Starts.WINDOW if window != self._window else Starts.BATCH
        starts = Starts.FIT if self._epoch is None and not self.resumes else starts
        self._epoch, self._window = epoch, window
        for rank, loaders in enumerate(parts):
            for place, (loader, numbers) in enumerate(loaders.items()):
                level = Starts.LOADER if place else Starts.RANK if rank else starts
                self._waiting.append(((trainer.global_step, epoch, stage, loader, level), numbers))

    def before_step_is_added(self, number: int, optimizer: Optimizer) -> None:
        for entry, numbers in self._waiting:
            self.transaction.add_batch(self.transaction.next_serial, entry, numbers)
        self._waiting = []
        for place, group in enumerate(optimizer.param_groups):
            self.transaction.add_settings((number, place, *settings_of(group)))

    def note_waiting(self) -> None:
        """Enter the batches that await a step: the run may end here, and they have changed BatchNorm's buffers."""
        for _, numbers in self._waiting:
            self.transaction.add_batch(self.transaction.manifest.head, (0, 0, 0, 0, Starts.NO_STEP), numbers)
