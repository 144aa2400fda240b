"""Stand-ins for `os` that fail, or kill the process, at a chosen write, fsync, rename or unlink."""

import errno
import os
import signal
from contextlib import contextmanager

import pytest

from lightning_amnesia.store import disk, writer

_OPERATIONS = "write", "fsync", "replace", "unlink"


class FailingOS:
    """Operation number `at` fails as on a full disk, and if `lasting`, so do all after it."""

    def __init__(self, at, lasting):
        self.at = at
        self.lasting = lasting
        self.count = 0

    def __getattr__(self, name):
        def operation(*args):
            self.count += 1
            if self.count == self.at or (self.lasting and self.count > self.at):
                if name == "write" and self.count == self.at:
                    os.write(args[0], args[1][: len(args[1]) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            return getattr(os, name)(*args)

        return operation if name in _OPERATIONS else getattr(os, name)


@contextmanager
def failing(at, lasting):
    """Give the store a FailingOS, and yield it."""
    fake = FailingOS(at, lasting)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "os", fake)
        patch.setattr(writer, "os", fake)
        yield fake


class KillingOS:
    """Kills the process at operation number `at`."""

    def __init__(self, at):
        self.left = at

    def __getattr__(self, name):
        if name in _OPERATIONS:
            self.left -= 1
            if not self.left:
                os.kill(os.getpid(), signal.SIGKILL)
        return getattr(os, name)
