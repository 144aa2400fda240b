"""Everything that the package raises or warns."""

from contextlib import suppress
from typing import Any, NamedTuple


class AmnesiaError(Exception):
    """Base of all our errors. The message names the cause and the remedy."""


class SetupError(AmnesiaError):
    """The training set-up cannot be recorded exactly."""


class RequestError(AmnesiaError):
    """A request cannot be served as it was made. Nothing has changed."""


class StoreError(AmnesiaError):
    """A store is missing, or cannot be read or written."""


class DamagedStoreError(StoreError):
    """A file of the store is not what the manifest says it is."""


class StoreBusyError(StoreError):
    """Another writer holds the store."""


class AmnesiaWarning(UserWarning):
    """Base of all our warnings. `code` names the kind, and stays the same when the wording changes."""

    def __init__(self, message: str = "", code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Notice(NamedTuple):
    """A warning on a plan or a receipt."""

    code: str
    text: str


def as_request_error(error: Exception) -> RequestError:
    """A failure of the user's code or of a library. It stays an instance of its own class, for those who catch that."""
    message = (
        f"The request failed, and nothing has changed: {type(error).__name__}: {error}\nThe traceback shows where. "
        "A request runs the module's hooks and steps as training did, so check that the model, `data` and "
        "trainer_kwargs are those of the recorded run."
    )

    def reduce(_: Exception) -> tuple[Any, ...]:
        return RequestError, (message,)

    with suppress(TypeError):  # some classes cannot be subclassed
        members = {"__str__": Exception.__str__, "__reduce__": reduce, "__init__": Exception.__init__}
        return type("RequestError", (RequestError, type(error)), members | {"__module__": __name__})(message)
    return RequestError(message)
