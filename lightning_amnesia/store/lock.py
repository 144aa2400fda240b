"""A lock between processes, also where the file system has no `flock`."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock


def acquire(path: Path) -> BaseFileLock:
    """Take the lock, or raise filelock's Timeout if another process holds it.

    Without `flock`, a second file exists for as long as the lock is held. A kill can leave that file behind.
    """
    lock: BaseFileLock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
        lock = SoftFileLock(path.with_name(f".{path.name}"), thread_local=False)
        lock.acquire(timeout=0)
    return lock
