"""Comparing a replay's steps with their witnesses."""

from dataclasses import dataclass, field

import numpy as np

from lightning_amnesia.recording.witness import Witness

CLOSE_STEPS = 4  # rounding grows with every step, so only so many from the first difference on are compared
_TOLERANCE = 0.02  # of how far the weights have moved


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
    near: int = 0  # and so many after those, within the tolerance
    difference: Difference | None = None  # the first
    over: bool = False  # the replay has left the record
    compares: bool = True  # False only follows the record's random states
    digests: list[int] = field(default_factory=list)  # of its own steps from that one on
    start: np.ndarray | None = None  # the sketch before that step

    def add(self, recorded: np.void, own: Witness, batches_compare: bool) -> None:
        """Batches compare unless they were split among another number of ranks."""
        same_batch = own.batch == recorded["batch"] or not batches_compare
        if self.difference is None and not (same_batch and own.weights == recorded["weights"]):
            self.difference = Difference(int(recorded["serial"]), not same_batch)
        self.steps += 1
        if self.difference is None:
            self.equal, self.start = self.steps, own.sketch
            return
        self.near += self._is_near(recorded["sketch"], own.sketch)
        self.digests.append(own.weights)
        self.over |= len(self.digests) >= CLOSE_STEPS

    def _is_near(self, recorded: np.ndarray, own: np.ndarray) -> bool:
        """By the median: Adam turns a gradient that is all rounding into a full step."""
        assert self.start is not None
        moved = (recorded != self.start) | (own != self.start)
        if not moved.any():  # as in the first step of a warm-up
            return True
        error, movement = np.abs(own - recorded)[moved], np.abs(recorded - self.start)[moved]
        return bool(np.median(error) <= _TOLERANCE * np.median(movement))

    @property
    def is_close(self) -> bool:
        return self.near == len(self.digests) > 0
