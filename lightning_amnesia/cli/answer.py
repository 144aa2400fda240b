"""What a command returns for `main` to print, and the exit codes."""

from enum import IntEnum
from typing import NamedTuple


class ExitCode(IntEnum):
    """argparse itself exits with 2 on wrong usage."""

    DONE = 0
    REFUSED = 1
    STORE_FAULT = 3
    STORE_BUSY = 4
    NOT_CONFIRMED = 5
    AUDIT_FAILED = 6
    INTERRUPTED = 130


class Answer(NamedTuple):
    text: str
    data: object  # printed in place of the text under --json
    code: ExitCode = ExitCode.DONE
