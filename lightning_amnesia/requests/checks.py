"""Judging a request by its validation loss, before anything is committed."""

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.training.cost import has_recovered

_REMEDIES = "Try a longer `repair`, a lower `strength` or `fade`, or the method 'rewind' or 'retrain'."
_EXACT_REMEDIES = "Check that `data` holds all that was trained on, and that `trainer_kwargs` has the run's callbacks."
_RETRAINING_NOISE = 0.1  # of the validation loss; two seeds of one recipe may differ by that much
NOT_VALIDATED = Notice(
    "not-validated",
    "There was no validation loss, so we could not check what this did to the model's quality. Pass `validation`.",
)


def failures(validation: dict[str, float], tolerance: float | None, exact: bool) -> list[Notice]:
    """Raises if the loss has risen by more than `tolerance`."""
    before, after = validation["before"], validation["after"]
    remedies = _EXACT_REMEDIES if exact else _REMEDIES
    recovered = after <= before + _RETRAINING_NOISE * abs(before) if exact else has_recovered(after, before)
    rise = f"The validation loss rose from {before:.4g} to {after:.4g}"
    if tolerance is not None and not after <= before + tolerance * abs(before):
        raise RequestError(f"{rise}, more than a `tolerance` of {tolerance} allows, so nothing was changed. {remedies}")
    if tolerance is not None or recovered:
        return []
    text = f"{rise}: the model has not recovered. {remedies} With `tolerance`, this is refused."
    return [Notice("not-recovered", text, loud=True)]
