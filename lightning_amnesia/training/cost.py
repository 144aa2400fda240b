"""How much work a request takes. It imports no torch: `amnesia plan` needs it."""

import math
from dataclasses import dataclass

from lightning_amnesia import defaults
from lightning_amnesia.store.receipt import Receipt

_CONTROL_SHARE = 0.05  # of the steps that an exact method runs again
_FEWEST_CONTROL_STEPS = 16
_SAME_LOSS = 1e-4  # the relative difference up to which two losses are of the same weights and data


@dataclass(frozen=True)
class Budget:
    """How many batches each part of a default request reads."""

    share: float  # of the full numbers in `defaults`

    @classmethod
    def for_run(cls, training_steps: float) -> "Budget":
        """Return the full budget, or for a short run a smaller one."""
        return cls(min(1, max(defaults.SMALLEST_BUDGET, training_steps / defaults.SHORT_RUN)))

    @property
    def curvature(self) -> int:
        return math.ceil(self.share * defaults.CURVATURE_BATCHES)

    @property
    def statistics(self) -> int:
        return math.ceil(self.share * defaults.STATISTICS_BATCHES)

    @property
    def checks(self) -> int:
        return math.ceil(self.share * defaults.CHECK_BATCHES)

    @property
    def snapshots(self) -> int:
        return math.ceil(self.share * defaults.SNAPSHOTS)

    def corrections(self, own_batches: int) -> int:
        """Return the number of correction steps for forgotten samples that fill `own_batches` batches."""
        return math.ceil(self.share * (defaults.CORRECTIONS + defaults.CORRECTIONS_PER_BATCH * (own_batches - 1)))

    def method_work(self, own_batches: int) -> float:
        """Return about how many training steps' worth of passes the method makes."""
        recomputing = self.snapshots * (own_batches + 2)
        return self.curvature + recomputing + 3.7 * self.corrections(own_batches) + 24 * self.share

    @property
    def check_work(self) -> float:
        """About how many training steps' worth of passes the checks make."""
        return 3 * self.checks


def repair_steps(training_steps: float, fraction: float | None) -> int:
    """Return the length of a repair: a `fraction` of the run. The default fraction also has a shortest length."""
    share = defaults.REPAIR_SHARE if fraction is None else fraction
    steps = math.ceil(share * training_steps - 1e-9)  # a rounding error must not add a step
    if fraction is None:
        return max(steps, min(defaults.SHORTEST_REPAIR, int(training_steps)))
    return steps


def control_steps(steps: int) -> int:
    """Return the most steps that a control takes, for an exact method that will run `steps` steps again."""
    return min(steps, max(_FEWEST_CONTROL_STEPS, int(_CONTROL_SHARE * steps)))


def requests_before(loss: float, receipts: list[Receipt]) -> list[Receipt]:
    """Return the unbroken series of approximate requests that ended at this validation loss, oldest first."""
    found: list[Receipt] = []
    for receipt in reversed(receipts):
        losses = receipt.change.validation
        if receipt.exact or not losses or abs(losses["after"] - loss) > _SAME_LOSS * abs(loss):
            break
        found.insert(0, receipt)
        loss = losses["before"]
    return found
