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


def foreseen(samples: Footprint, validation_problem: str | None, have_left: bool) -> list[Notice]:
    """Return a plan's warning about each check that a request for these samples could not make."""
    if validation_problem in (NO_VALIDATION, VALIDATION_WAS_TRAINED):
        text = f"The checks 'forgetting' and 'validation' will not be possible: {validation_problem}."
        return [Notice("cannot-check", f"{text} Pass a loader of unseen samples as `validation`.")]
    causes = {
        validation_problem: validation_problem is not None,
        SEVERAL_LOADERS: samples.combines,
        NEVER_TRAINED: samples.first_use is None,
        SAMPLES_GONE: have_left,
        NO_EARLY_MODEL: samples.early is None,
    }
    text = "The check 'forgetting' will not be possible: {}."
    return [Notice("cannot-check", text.format(cause)) for cause, holds in causes.items() if holds]
