"""The checkpoints that the user's training saved outside the store, on a disk or at a URL."""

import os
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from xxhash import xxh3_64

from lightning_amnesia.store.manifest import Manifest

_END, _ZIP = 1 << 20, b"PK\x03\x04"
_WEIGHTS = ".safetensors", "model.bin"


def absolute(path: str | os.PathLike[str]) -> str:
    return str(path) if "://" in str(path) else os.path.abspath(path)


def may_exist(path: str) -> bool:
    """Return whether the file is there. A URL counts as there, without asking its server."""
    return "://" in path or os.path.exists(path)


def file_system(path: str) -> AbstractFileSystem:
    return url_to_fs(path if "://" in path else Path.cwd().anchor)[0]


def digest(path: str) -> int | None:
    """Return a checksum of a file, or of the weights files in a folder. None if none can be read."""
    try:
        files, found = file_system(path), xxh3_64()
        in_folder = (name for name in files.ls(path, detail=False) if name.endswith(_WEIGHTS))
        names = sorted(in_folder) if files.isdir(path) else [path]
        for name in names:
            with files.open(name) as file:
                for part in _telling_parts(file, files.size(name)):
                    found.update(part)
    except Exception:  # each file system has errors of its own
        return None
    return found.intdigest() if names else None


def _telling_parts(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield all of a file, or the two ends of one that torch saved: it ends with a checksum of each tensor."""
    yield (start := file.read(_END))
    if start.startswith(_ZIP):
        file.seek(max(len(start), size - _END))
    yield from iter(partial(file.read, _END), b"")


def remove(path: str) -> None:
    """Delete a file, or a `checkpoint-N` folder. Any other folder may hold more than a checkpoint, and raises."""
    if os.path.isdir(path) and re.fullmatch(r"checkpoint-\d+", os.path.basename(path)):
        shutil.rmtree(path)
    elif file_system(path).isdir(path):
        raise IsADirectoryError("it is a folder, and may hold other things too")
    else:
        file_system(path).rm_file(path)


def note_digest(content: Manifest, path: str) -> None:
    """Remember what this checkpoint holds, since another file may take its name."""
    if (found := digest(path)) is not None:
        content.checkpoint_digests[path] = found
