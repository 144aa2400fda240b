"""Formats text for people. A user's path or note is escaped, so that it cannot pose as a line of our output."""

from collections.abc import Iterable
from datetime import datetime, timezone


def printable(text: object) -> str:
    """Return the text with its control characters and line breaks escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def table(title: str, lines: Iterable[tuple[str, object]]) -> str:
    """Return the title and a line for each (name, value) pair. Pairs with an empty value are left out."""
    return "\n".join([printable(title), *(f"  {name:15} {printable(value)}" for name, value in lines if value)])


def counted(count: int, noun: str) -> str:
    """Return text such as "1 step" or "1,200 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def with_interval(value: float, interval: float) -> str:
    return f"{round(value, 1) + 0.0:.1f} ± {interval:.1f}"  # the sum turns -0.0 into 0.0


def now() -> str:
    """Return the time in UTC, as ISO 8601 text."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
