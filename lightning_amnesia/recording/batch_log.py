"""Noting what a replay must repeat: each batch's samples and position, and each step's optimiser settings."""

import math

import numpy as np
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_amnesia.store.format import Starts
from lightning_amnesia.store.transaction import Transaction


def settings_of(group: dict) -> tuple[float, ...]:
    """Return a parameter group's learning rate, momentum, second beta and weight decay, with NaN for any it lacks."""
    betas = group.get("betas") or (group.get("momentum"), None)
    values = group.get("lr"), betas[0], betas[-1], group.get("weight_decay")
    return tuple(math.nan if value is None else float(value) for value in values)


class BatchLog:
    """Collects batches until the next optimiser step, and then enters them under that step's serial."""

    def __init__(self, trainer: Trainer, transaction: Transaction, resumes: bool) -> None:
        self._trainer = trainer
        self._transaction = transaction
        self._resumes = resumes
        self._waiting: list[tuple[tuple[int, ...], np.ndarray]] = []  # each one's entry, and its samples
        self._epoch: int | None = None
        self._window = -1  # of gradient accumulation, counted within the epoch

    @property
    def is_between_steps(self) -> bool:
        return not self._waiting

    def add_batch(self, parts: list[dict[int, np.ndarray]], batch_idx: int, stage: int) -> None:
        """Note a batch that is starting. `parts` has each rank's samples, by loader."""
        epoch = self._trainer.current_epoch
        window = batch_idx // self._trainer.accumulate_grad_batches
        if self._epoch is None and not self._resumes:
            starts = Starts.FIT
        elif epoch != self._epoch:
            starts = Starts.EPOCH
        elif window != self._window:
            starts = Starts.WINDOW
        else:
            starts = Starts.BATCH
        self._epoch = epoch
        self._window = window
        for loaders in parts:
            for loader, numbers in loaders.items():
                self._waiting.append(((self._trainer.global_step, epoch, stage, loader, starts), numbers))
                starts = Starts.LOADER
            starts = Starts.RANK

    def enter_step(self, number: int, optimizer: Optimizer) -> None:
        """Enter the waiting batches and the settings of optimiser `number`. Call this before `Transaction.add_step`."""
        for entry, numbers in self._waiting:
            self._transaction.add_batch(self._transaction.next_serial, entry, numbers)
        self._waiting = []
        for index, group in enumerate(optimizer.param_groups):
            self._transaction.add_settings((number, index, *settings_of(group)))

    def enter_waiting(self) -> None:
        """Enter the batches that await a step: the run may end here, and they have changed BatchNorm's buffers."""
        for _, numbers in self._waiting:
            self._transaction.add_batch(self._transaction.manifest.head, (0, 0, 0, 0, Starts.NO_STEP), numbers)
