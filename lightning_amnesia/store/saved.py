"""Finds, checksums and deletes the checkpoints that the user's training saved outside the store, also at a URL."""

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

_END = 1 << 20  # bytes that are read from each end of a file that torch saved
_ZIP_MAGIC = b"PK\x03\x04"
_WEIGHTS_SUFFIXES = ".safetensors", "model.bin"


def _is_url(path: str) -> bool:
    return "://" in path


def absolute(path: str | os.PathLike[str]) -> str:
    return str(path) if _is_url(str(path)) else os.path.abspath(path)


def may_exist(path: str) -> bool:
    """Return whether the file is there. A URL counts as there, without asking its server."""
    return _is_url(path) or os.path.exists(path)


def file_system(path: str) -> AbstractFileSystem:
    return url_to_fs(path if _is_url(path) else Path.cwd().anchor)[0]


def digest(path: str) -> int | None:
    """Return a checksum of a file, or of the weights files in a folder. Return None if nothing can be read."""
    read_errors = Exception if _is_url(path) else (OSError, ValueError)  # each remote file system has errors of its own
    checksum = xxh3_64()
    try:
        files = file_system(path)
        names = [path]
        if files.isdir(path):
            names = sorted(name for name in files.ls(path, detail=False) if name.endswith(_WEIGHTS_SUFFIXES))
        for name in names:
            with files.open(name) as file:
                for part in _parts_to_checksum(file, files.size(name)):
                    checksum.update(part)
    except read_errors:
        return None
    return checksum.intdigest() if names else None


def _parts_to_checksum(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield all of a file, or only the two ends of one that torch saved: that ends with a checksum of each tensor."""
    start = file.read(_END)
    yield start
    if start.startswith(_ZIP_MAGIC):
        file.seek(max(len(start), size - _END))
    yield from iter(partial(file.read, _END), b"")


def remove(path: str) -> None:
    """Delete a file, or a `checkpoint-N` folder. Raise for any other folder, which may hold more than a checkpoint."""
    if os.path.isdir(path) and re.fullmatch(r"checkpoint-\d+", os.path.basename(path)):
        shutil.rmtree(path)
    elif file_system(path).isdir(path):
        raise IsADirectoryError("it is a folder, and may hold other things too")
    else:
        file_system(path).rm_file(path)


def note_digest(content: Manifest, path: str) -> None:
    """Record a checkpoint's digest in the manifest, since another file may take its name later."""
    if (found := digest(path)) is not None:
        content.checkpoint_digests[path] = found
