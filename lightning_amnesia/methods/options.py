"""Checking the options that several methods take."""

import math
from numbers import Real

from lightning_amnesia.errors import RequestError

_LONGEST_REPAIR = 10  # as a multiple of the run's steps


def check_share(name: str, value: object) -> None:
    """Raise unless the option is None, or a finite number that is not negative."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise RequestError(f"`{name}` is {value!r}, which is not a share. Pass a number such as 0.1, or leave it out.")


def check_repair(repair: float | None, may_be_zero: bool = False) -> None:
    check_share("repair", repair)
    if repair == 0 and not may_be_zero:
        raise RequestError("This method works by training, so a `repair` of 0 would do nothing. Leave it out.")
    if repair is not None and repair > _LONGEST_REPAIR:
        raise RequestError(
            f"`repair` is {repair}, but it is a share of the training steps, not a count; 0.1 is a tenth. "
            f"The limit is {_LONGEST_REPAIR}."
        )


def check_factory(model_factory: object) -> None:
    if model_factory is not None and not callable(model_factory):
        raise RequestError("`model_factory` must be a function that makes the untrained model.")
