"""The ways to serve a request, side by side, and what each would cost."""

import math
from typing import NamedTuple

from lightning_amnesia import defaults
from lightning_amnesia.store.manifest import Manifest

_PROBES = 20  # steps' worth of forward passes, to choose the pull
_STEPS_PER_ROW = 0.25  # reading and summing one stored update
_WORTH_IT = 2  # an exact result may cost this many times an approximate one


class Choice(NamedTuple):
    method: str
    exact: bool
    steps: int  # of training
    work: float  # in steps, with all that it does besides training
    seconds: float | None  # at the recorded run's speed; None for stores that do not know it

    def __str__(self) -> str:
        time = "" if self.seconds is None else f", about {_duration(self.seconds)}"
        return f"{self.method:9}{'exact' if self.exact else 'not exact':10}{self.steps:,} steps{time}"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}" if seconds >= 0.1 else "0.1 s"


def optimizer_count(manifest: Manifest) -> int:
    return max(1, len({optimizer for optimizer, _ in manifest.slots}))


def repair_steps(training_steps: float, fraction: float | None) -> int:
    steps = math.ceil((defaults.REPAIR if fraction is None else fraction) * training_steps - 1e-9)
    return max(steps, min(defaults.SHORTEST_REPAIR, int(training_steps))) if fraction is None else steps


def choice(manifest: Manifest, method: str, exact: bool, steps: float, besides: float = 0) -> Choice:
    each, work = manifest.training.seconds_per_step, steps + besides
    return Choice(method, exact, round(steps), work, None if each is None else round(each * work, 3))


def subtraction_work(manifest: Manifest, steps_hit: int, batches: int) -> float:
    """In steps. The samples fill this many `batches`, which each snapshot runs for the visits on either side of it."""
    if manifest.keep == "steps":
        return _PROBES + _STEPS_PER_ROW * steps_hit
    return _PROBES + len(manifest.snapshots) * (2 * batches + 1)


def is_cheap(exact: Choice | None, approximate: Choice | None) -> bool:
    return exact is not None and (approximate is None or exact.work <= _WORTH_IT * approximate.work)
