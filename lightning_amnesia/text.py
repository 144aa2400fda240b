"""Text for people. What users gave us, such as a path or a note, must not be able to pose as a line of ours."""

from collections.abc import Iterable
from datetime import datetime, timezone


def printable(text: object) -> str:
    """Control characters and line breaks become their escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def table(title: str, lines: Iterable[tuple[str, object]]) -> str:
    """Lines without a value are left out."""
    return "\n".join([printable(title), *(f"  {name:15} {printable(value)}" for name, value in lines if value)])


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def with_interval(value: float, interval: float) -> str:
    return f"{round(value, 1) + 0.0:.1f} ± {interval:.1f}"  # the sum turns -0.0 into 0.0


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
