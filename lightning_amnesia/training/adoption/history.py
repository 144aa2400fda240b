"""The steps that stand in for an adopted model's unrecorded training, so that its store has a history as any other."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.transaction import Transaction


@dataclass
class Slot:
    """One trained parameter."""

    name: str
    late_rate: float  # its mean rate over the part of the training that a repair goes by


def add_steps(transaction: Transaction, slots: list[Slot], samples: np.ndarray, steps: int, size: int) -> None:
    """Add `steps` steps of `size`. The first holds every sample, the last has the rates, and none has an update."""
    # An intake of minus zero says that no gradient is known, and not that the step is stored as a plain diff.
    terms = [(number, 1, 0.0, 1.0, 0.0, -0.0, slot.late_rate, 0.0, 0.0) for number, slot in enumerate(slots)]
    for step in range(1, steps + 1):
        held = samples if step == 1 else samples[:0]
        transaction.add_step(held, math.ceil(len(held) / size), TRAINING, terms if step == steps else ())
