"""A request's temporary folder. It can hold old weights, so one that a kill has left is removed by the next."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from lightning_amnesia.store import lock

_PREFIX, _LOCK, _MARK = "amnesia-", "in-use.lock", "locked"


@contextmanager
def scratch_folder() -> Iterator[str]:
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
