"""Everything that the package raises or warns."""

from dataclasses import dataclass, field


class AmnesiaError(Exception):
    """Base of all our errors. The message names the cause and the remedy."""


class SetupError(AmnesiaError):
    """The training set-up cannot be recorded completely."""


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


@dataclass(frozen=True)
class Notice:
    """A warning on a plan or a receipt. It only informs: nothing branches on its code or its text."""

    code: str
    text: str
    loud: bool = field(default=False, compare=False)  # `unlearn()` also issues it as an AmnesiaWarning
