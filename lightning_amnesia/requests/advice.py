"""Which method a plan recommends, and why."""

from lightning_amnesia.methods import Amnesiac, Retrain, Rewind
from lightning_amnesia.requests.check import drift
from lightning_amnesia.requests.choices import Choice, is_cheap
from lightning_amnesia.store.manifest import KnownWeights
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.text import counted

_MOST_STEPS = 0.9  # beyond this fraction of the steps, subtraction is little more than starting again
_MOST_SAMPLES = 0.05  # of the dataset
_WORN = 0.1  # of the validation loss: more than two seeds of one recipe differ by


def why_worn(store: DeltaStore, start: KnownWeights | None) -> str | None:
    """Goes by the validation losses on the receipts since the model was last trained."""
    newest = start is None and store.checkpoint_is_newest
    receipts = store.receipts()
    if not receipts or not (newest or (start and start.weights_hash == receipts[-1].weights_after)):
        return None
    count, rise = drift(receipts)
    return f"The last {counted(count, 'request')} raised the validation loss by {rise:.0%}." if rise > _WORN else None


def why_too_large(fraction_of_steps: float, fraction_of_samples: float) -> str | None:
    if fraction_of_steps <= _MOST_STEPS and fraction_of_samples <= _MOST_SAMPLES:
        return None
    by_steps = fraction_of_steps > _MOST_STEPS
    size = f"{fraction_of_steps:.0%} of the steps" if by_steps else f"{fraction_of_samples:.0%} of the data"
    return (
        f"At {size}, this request is too large for subtraction with a short repair. "
        "For a whole class, method='relabel' is a cheaper way out."
    )


def advise(trouble: str | None, choices: list[Choice], rewind_share: float | None) -> tuple[str, str]:
    """`trouble` says what speaks against subtraction."""
    if trouble:
        return Rewind.name if rewind_share is not None and rewind_share < 1 else Retrain.name, trouble
    if is_cheap(choices[1], choices[0]):
        return choices[1].method, "It costs at most twice as much as subtraction and a repair."
    return (
        Amnesiac.name,
        f"Subtraction and a repair take about {choices[0].work / choices[1].work:.0%} of the exact way's time.",
    )
