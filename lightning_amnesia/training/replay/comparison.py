"""Comparing a replay's steps with their witnesses: the recorded digests of each step's batch and weights."""

import math
from dataclasses import dataclass, field

import numpy as np

from lightning_amnesia.recording.witness import Witness

_STEPS_AFTER_A_DIFFERENCE = 4  # rounding errors grow with every step, so later steps tell nothing


@dataclass(frozen=True)
class Difference:
    """A step that a replay did not repeat bit for bit."""

    serial: int
    in_batch: bool  # its batch had other values; otherwise only the resulting weights differ


@dataclass
class Comparison:
    """How a replay's steps compare with the record, over all of its fits."""

    last_repeatable: float  # the serial after which the record cannot be repeated
    steps: int = 0  # compared so far
    equal_steps: int = 0  # the first so many matched bit for bit
    difference: Difference | None = None  # the first one
    ended: bool = False  # the replay no longer follows the record
    enabled: bool = True  # if False, the replay takes the record's random states, but compares nothing
    max_steps: float = math.inf  # to compare, if an earlier control has decided that
    first_loss: float | None = None
    sketches: list[np.ndarray] = field(default_factory=list)  # a few weights, before the first step and after each
    recorded_sketches: list[np.ndarray] = field(default_factory=list)  # the record's, after each step

    def add(self, recorded: np.void, replayed: Witness, compare_batches: bool) -> None:
        """Compare the next step. Its batches cannot be compared if they were split among another number of ranks."""
        same_batch = replayed.batch == recorded["batch"] or not compare_batches
        if self.difference is None and not (same_batch and replayed.weights == recorded["weights"]):
            self.difference = Difference(int(recorded["serial"]), in_batch=not same_batch)
        self.steps += 1
        if self.difference is None:
            self.equal_steps += 1
        self.sketches.append(replayed.sketch)
        self.recorded_sketches.append(recorded["sketch"])
        limit = self.equal_steps + _STEPS_AFTER_A_DIFFERENCE if math.isinf(self.max_steps) else self.max_steps
        if self.steps >= limit:
            self.ended = True

    def error(self, other: "Comparison | None" = None) -> float:
        """Return the relative error of the weights' movement since the first difference, against the record or `other`.

        It takes medians over the weights, since Adam turns a gradient that is all rounding error into a full step.
        """
        reference = other.sketches if other else [self.sketches[0], *self.recorded_sketches]
        ours = self.sketches[self.equal_steps :]
        theirs = reference[self.equal_steps :]
        errors = [0.0]
        for our_weights, their_weights in zip(ours[1:], theirs[1:], strict=False):
            our_move = our_weights - ours[0]
            their_move = their_weights - theirs[0]
            moved = (our_move != 0) | (their_move != 0)
            if moved.any():  # nothing moves in the first step of a warm-up
                error = (np.abs(our_move - their_move) - np.spacing(np.abs(our_weights))).clip(min=0)
                errors.append(np.median(error[moved]) / max(float(np.median(np.abs(our_move[moved]))), 1e-30))
        return float(np.nan_to_num(np.max(errors), nan=np.inf))
