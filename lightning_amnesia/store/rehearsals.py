"""Keeps the latest rehearsal of each method on each model, for certificates to cite. The manifest does not list it."""

import json
from pathlib import Path
from typing import Any

from lightning_amnesia.errors import StoreError
from lightning_amnesia.store import disk

NAME = "rehearsals.json"


def read(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the rehearsals' summaries, by method, options and weights."""
    if not (folder / NAME).exists():
        return {}
    with disk.reading(folder / NAME) as file:
        try:
            return dict(json.load(file))
        except (ValueError, TypeError) as error:
            raise StoreError(f"{folder / NAME} is damaged. Delete it, and rehearse again.") from error


def add(folder: Path, summary: dict[str, Any]) -> None:
    """Save a rehearsal's summary, in place of an earlier one of the same method, options and weights."""
    key = "{method} {options} {weights_hash}".format(**summary)
    disk.write_atomically(folder / NAME, json.dumps(read(folder) | {key: summary}, indent=1).encode())
