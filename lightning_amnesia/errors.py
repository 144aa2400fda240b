"""Everything that the package raises or warns."""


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
    """Base of all our warnings."""
