"""Comparing a replay's steps with their witnesses."""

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
    error: float = 0.0  # the largest after those, as a share of how far the weights had moved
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
        self.error = max(self.error, self._error(recorded["sketch"], own.sketch))
        self.digests.append(own.weights)
        self.over |= len(self.digests) >= CLOSE_STEPS

    def _error(self, recorded: np.ndarray, own: np.ndarray) -> float:
        """By the median: Adam turns a gradient that is all rounding into a full step."""
        assert self.start is not None
        moved = (recorded != self.start) | (own != self.start)
        if not moved.any():  # as in the first step of a warm-up
            return 0.0
        error = (np.abs(own - recorded) - np.spacing(np.abs(recorded))).clip(min=0)
        share = np.median(error[moved]) / max(float(np.median(np.abs(recorded - self.start)[moved])), 1e-30)
        return float(np.nan_to_num(share, nan=np.inf))
