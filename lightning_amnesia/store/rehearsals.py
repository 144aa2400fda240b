"""The latest rehearsal of each method on each model, for certificates to cite. It is no part of the store's history."""

import json
from pathlib import Path
from typing import Any
from uuid import uuid4

from lightning_amnesia.errors import StoreError
from lightning_amnesia.store import disk

NAME = "rehearsals.json"


def read(folder: Path) -> dict[str, dict[str, Any]]:
    if not (folder / NAME).exists():
        return {}
    with disk.reading(folder / NAME) as file:
        try:
            return dict(json.load(file))
        except (ValueError, TypeError) as error:
            raise StoreError(f"{folder / NAME} is damaged. Delete it, and rehearse again.") from error


def add(folder: Path, summary: dict[str, Any]) -> None:
    staged = folder / f".{uuid4().hex}-{NAME}"
    key = "{method} {options} {weights_hash}".format(**summary)
    disk.write_file(staged, [json.dumps(read(folder) | {key: summary}, indent=1).encode()])
    with disk.writing(folder / NAME):
        disk.replace(staged, folder / NAME)
