"""A lock between processes, also where the file system has no `flock`."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock


def acquire(path: Path) -> BaseFileLock:
    """Raises filelock's Timeout if another process holds it.

    Without `flock`, the lock is that a second file exists. A kill can leave that behind.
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
