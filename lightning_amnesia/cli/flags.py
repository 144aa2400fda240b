"""The library's messages, in the command's words."""

import re

_OPTIONS = "method|repair|strength|fade|tolerance|validation|data|sample_ids|ids_from_batch|predict|note|count|size"
_RULES = [
    (r"(Pass|pass) data=<[^>]*>", r"\1 --data with the training data"),
    (r"check_data=False", "--no-check-data"),
    (r"record_unknown=True", "--record-unknown"),
    (r"ids_from_batch=\.\.\.", "--ids-from-batch"),
    (r"method='(\w+)'", r"--method \1"),
    (
        rf"`?\b({_OPTIONS}|reference|original|shadows)=(?:\.\.\.|<[^>]*>)?`?(?=[\s,.;:]|$)",
        lambda found: _flag(found[1]),
    ),
    (rf"\b({_OPTIONS})=(?=[-\d])", lambda found: f"{_flag(found[1])} "),
    (r"`(data|validation|forget|retain|unseen)`", r"--\1"),
    (r"(?<![\w/.-])(sample_ids|ids_from_batch)\b(?![=/]|\.\w)", lambda found: _flag(found[1])),
    (r"\bmodel_factory(=\.\.\.)?", "--model"),
    (r"\btrainer_kwargs\b", "trainer_kwargs (from Python)"),
    (r"\baudit\(\)", "`amnesia audit`"),
]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flags(text: str) -> str:
    for pattern, replacement in _RULES:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text
