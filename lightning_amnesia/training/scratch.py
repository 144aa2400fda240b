"""A request's temporary folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from lightning_amnesia.store import lock

_PREFIX = "amnesia-"
_LOCK = "in-use.lock"
_MARK = "locked"  # made once the lock is held, so that a new folder is never taken for an abandoned one


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Yield a temporary folder. First remove any that killed requests have left, since those can hold old weights."""
    for mark in Path(gettempdir()).glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError):  # it is in use, or somebody else's
            lock.acquire(mark.with_name(_LOCK)).release()
            shutil.rmtree(mark.parent)
    with TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder:
        held = lock.acquire(Path(folder, _LOCK))
        try:
            Path(folder, _MARK).touch()
            yield folder
        finally:
            held.release()
