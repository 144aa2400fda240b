"""Judging a request by its validation loss, before anything is committed."""

from collections.abc import Iterator

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store.receipt import Receipt

_REMEDIES = "Try a longer repair=, a lower strength= or fade=, or method='retrain'."


def has_recovered(loss: float, target: float) -> bool:
    return loss <= target + defaults.RECOVERED * abs(target)


def recovery_target(before: float, earlier: list[Receipt]) -> float:
    """The best loss since the model was last trained, so that small losses cannot add up over many requests."""
    target = start = before
    for receipt in reversed(earlier):
        figures = receipt.validation
        if not figures or abs(figures["after"] - start) > 1e-4 * abs(start):  # other weights, or other data
            break
        start = figures["before"]
    return min(target, start)


def judge(validation: dict[str, float] | None, tolerance: float | None) -> Iterator[Notice]:
    """Raises if the loss has risen by more than `tolerance`."""
    if validation is None:
        text = (
            "There was no validation loss, so we could not check what this did to the model's quality. Pass "
            "validation=."
        )
        yield Notice("not-validated", text)
        return
    before, after = validation["before"], validation["after"]
    rise = f"The validation loss rose from {before:.4g} to {after:.4g}"
    if tolerance is not None and not after <= before + tolerance * abs(before):
        raise RequestError(f"{rise}, more than tolerance={tolerance} allows, so nothing was changed. {_REMEDIES}")
    if tolerance is None and not has_recovered(after, before):
        yield Notice(
            "not-recovered", f"{rise}: the model has not recovered. {_REMEDIES} With tolerance=, this is refused."
        )
