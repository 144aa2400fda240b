"""How long a repair is, and when it has been long enough. It imports no torch: `amnesia plan` needs it."""

import math

from lightning_amnesia import defaults
from lightning_amnesia.store.receipt import Receipt

_CONTROL, _FEWEST_CONTROL_STEPS = 0.05, 16
_OF_A_REPLAY = 0.05


def repair_steps(training_steps: float, fraction: float | None) -> int:
    steps = math.ceil((defaults.REPAIR if fraction is None else fraction) * training_steps - 1e-9)
    return max(steps, min(defaults.SHORTEST_REPAIR, int(training_steps))) if fraction is None else steps


def reference_steps(training_steps: float, replayed: float = math.inf) -> int:
    """The checks of a short replay must not take as long as it does."""
    wanted = min(defaults.REFERENCE * training_steps, _OF_A_REPLAY * replayed)
    return max(math.ceil(wanted), min(defaults.SHORTEST_REPAIR, int(training_steps) // 4), 1)


def control_steps(steps: int) -> int:
    """The most that a control takes before so many steps are run again."""
    return min(steps, max(_FEWEST_CONTROL_STEPS, int(_CONTROL * steps)))


def has_recovered(loss: float, target: float) -> bool:
    return loss <= target + defaults.HARMLESS * abs(target)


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
