"""A request's temporary folder. It can hold old weights, so one that a kill has left is removed by the next."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import FileLock

_PREFIX, _LOCK, _MARK = "amnesia-", "in-use.lock", "locked"


@contextmanager
def scratch_folder() -> Iterator[str]:
    for mark in Path(gettempdir()).glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError):  # it is in use, or somebody else's
            with FileLock(mark.with_name(_LOCK), timeout=0):
                pass
            shutil.rmtree(mark.parent)
    with TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder, FileLock(Path(folder, _LOCK)):
        Path(folder, _MARK).touch()
        yield folder
