"""Comparing a replay's steps with their witnesses."""

import math
from dataclasses import dataclass, field

import numpy as np

from lightning_amnesia.recording.witness import Witness

CLOSE_STEPS = 4  # rounding grows with every step, so only so many from the first difference on are compared


@dataclass(frozen=True)
class Difference:
    serial: int
    in_batch: bool  # it was given other values; otherwise it left other weights


@dataclass
class Comparison:
    """Of the steps that a replay has repeated as they were recorded, over all of its fits."""

    last: float  # the serial after which the record cannot be repeated
    steps: int = 0
    equal: int = 0  # the first so many matched bit for bit
    difference: Difference | None = None  # the first
    over: bool = False  # the replay has left the record
    compares: bool = True  # False only follows the record's random states
    most: float = math.inf  # the steps to compare, where a first control has decided that
    first_loss: float | None = None
    own: list[np.ndarray] = field(default_factory=list)  # a few of the weights before the first step, and after each
    recorded: list[np.ndarray] = field(default_factory=list)  # the record's after each

    def add(self, recorded: np.void, own: Witness, batches_compare: bool) -> None:
        """Compare the next step. Batches compare unless they were split among another number of ranks."""
        same_batch = own.batch == recorded["batch"] or not batches_compare
        if self.difference is None and not (same_batch and own.weights == recorded["weights"]):
            self.difference = Difference(int(recorded["serial"]), not same_batch)
        self.steps += 1
        self.equal += self.difference is None
        self.own.append(own.sketch)
        self.recorded.append(recorded["sketch"])
        self.over |= self.steps >= (self.equal + CLOSE_STEPS if math.isinf(self.most) else self.most)

    def error(self, other: "Comparison | None" = None) -> float:
        """Return how far the record's moves, or an `other` control's, are from these, since the first difference.

        It is a share of the moves' size, by the median: Adam turns a gradient that is all rounding into a full step.
        """
        own, theirs = self.own[self.equal :], (other.own if other else [self.own[0], *self.recorded])[self.equal :]
        errors = [0.0]
        for one, another in zip(own[1:], theirs[1:], strict=False):
            move, other_move = one - own[0], another - theirs[0]
            if (moved := (move != 0) | (other_move != 0)).any():  # none has in the first step of a warm-up
                error = (np.abs(move - other_move) - np.spacing(np.abs(one))).clip(min=0)
                errors.append(np.median(error[moved]) / max(float(np.median(np.abs(move[moved]))), 1e-30))
        return float(np.nan_to_num(np.max(errors), nan=np.inf))
