"""What a command gives back."""

from typing import NamedTuple


class Answer(NamedTuple):
    text: str
    data: object  # for --json
    code: int = 0
