"""Why a check cannot be made. A plan and a receipt give the same reasons, so this imports no torch."""

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice
from lightning_amnesia.store.footprint import Footprint

NO_DATA = "no data was given"
NO_VALIDATION = "there is no validation data"
TOO_LITTLE_VALIDATION = (
    "there is too little validation data: it takes two batches, "
    f"with {defaults.FEWEST_TARGETS} targets such as labels or tokens in all"
)
VALIDATION_WAS_TRAINED = "the validation data was trained on"
NO_EARLY_MODEL = "the store has no early model, which says how hard a sample is"
SEVERAL_LOADERS = "a batch combines several loaders"
NEVER_TRAINED = "they were never trained on"
SAMPLES_GONE = "the samples have left the data"


def foreseen(samples: Footprint, in_the_data: list[str]) -> list[Notice]:
    """Return a plan's warnings about the checks: for the causes found `in_the_data`, and those that the store shows."""
    causes = list(in_the_data)
    if samples.combines:
        causes.append(SEVERAL_LOADERS)
    if samples.first_use is None:
        causes.append(NEVER_TRAINED)
    if samples.early is None:
        causes.append(NO_EARLY_MODEL)
    return [Notice("cannot-check", _warning(cause)) for cause in causes]


def _warning(cause: str) -> str:
    if cause in (NO_VALIDATION, VALIDATION_WAS_TRAINED):
        remedy = "Pass a loader of unseen samples as `validation`."
        return f"The checks 'forgetting' and 'validation' will not be possible: {cause}. {remedy}"
    return f"The check 'forgetting' will not be possible: {cause}."
