"""How much work a request takes. It imports no torch: `amnesia plan` needs it."""

import math
from dataclasses import dataclass

from lightning_amnesia import defaults
from lightning_amnesia.store.receipt import Receipt

_CONTROL, _FEWEST_CONTROL_STEPS = 0.05, 16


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
        return math.ceil(self.share * (defaults.CORRECTIONS + defaults.CORRECTIONS_PER_BATCH * (own_batches - 1)))

    def method_work(self, own_batches: int) -> float:
        """Return about how many training steps' worth of passes the method makes."""
        recomputing = self.snapshots * (own_batches + 2)
        return self.curvature + recomputing + 3.7 * self.corrections(own_batches) + 24 * self.share

    @property
    def check_work(self) -> float:
        return 3 * self.checks


def repair_steps(training_steps: float, fraction: float | None) -> int:
    steps = math.ceil((defaults.REPAIR if fraction is None else fraction) * training_steps - 1e-9)
    return max(steps, min(defaults.SHORTEST_REPAIR, int(training_steps))) if fraction is None else steps


def control_steps(steps: int) -> int:
    """The most that a control takes before so many steps are run again."""
    return min(steps, max(_FEWEST_CONTROL_STEPS, int(_CONTROL * steps)))


def requests_before(loss: float, receipts: list[Receipt]) -> list[Receipt]:
    """The approximate requests that led straight to this validation loss since the model was trained, oldest first."""
    found: list[Receipt] = []
    for receipt in reversed(receipts):
        figures = receipt.change.validation
        if receipt.exact or not figures or abs(figures["after"] - loss) > 1e-4 * abs(loss):  # other weights or data
            break
        found.insert(0, receipt)
        loss = figures["before"]
    return found
