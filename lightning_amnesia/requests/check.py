"""Judging a request by its validation loss, before anything is committed."""

from collections.abc import Iterator

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store.receipt import Receipt

_REMEDIES = "Try a longer repair=, a lower strength= or fade=, or method='rewind' or 'retrain'."
_EXACT_REMEDIES = "Check that `data` holds all that was trained on, and that the run's callbacks are in trainer_kwargs."
_RETRAINING_NOISE = 0.1  # of the validation loss; two seeds of one recipe may differ by that much


def has_recovered(loss: float, target: float) -> bool:
    return loss <= target + defaults.RECOVERED * abs(target)


def recovery_target(before: float, earlier: list[Receipt]) -> float:
    """No more than the loss when the model was last trained, so that small losses cannot add up over many requests."""
    return min([before, *list(_losses_back_from(before, earlier))[-1:]])


def drift(receipts: list[Receipt]) -> tuple[int, float]:
    """How many approximate requests have followed one another last, and by what share they raised the loss in all."""
    last = receipts[-1].validation
    losses = list(_losses_back_from(last["after"], receipts)) if last else []
    return (len(losses), (last["after"] - losses[-1]) / abs(losses[-1])) if last and losses and losses[-1] else (0, 0.0)


def _losses_back_from(loss: float, receipts: list[Receipt]) -> Iterator[float]:
    for receipt in reversed(receipts):
        figures = receipt.validation
        if receipt.exact or not figures or abs(figures["after"] - loss) > 1e-4 * abs(loss):  # other weights or data
            return
        yield (loss := figures["before"])


def judge(validation: dict[str, float] | None, tolerance: float | None, exact: bool) -> Iterator[Notice]:
    """Raises if the loss has risen by more than `tolerance`."""
    if validation is None and exact:
        return
    if validation is None:
        text = (
            "There was no validation loss, so we could not check what this did to the model's quality. Pass "
            "validation=."
        )
        yield Notice("not-validated", text)
        return
    before, after = validation["before"], validation["after"]
    remedies = _EXACT_REMEDIES if exact else _REMEDIES
    recovered = after <= before + _RETRAINING_NOISE * abs(before) if exact else has_recovered(after, before)
    rise = f"The validation loss rose from {before:.4g} to {after:.4g}"
    if tolerance is not None and not after <= before + tolerance * abs(before):
        raise RequestError(f"{rise}, more than tolerance={tolerance} allows, so nothing was changed. {remedies}")
    if tolerance is None and not recovered:
        yield Notice(
            "not-recovered", f"{rise}: the model has not recovered. {remedies} With tolerance=, this is refused."
        )
