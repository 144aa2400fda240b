"""The checkpoints that the user's training saved outside the store, on a disk or at a URL."""

import os
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_amnesia.store import disk
from lightning_amnesia.store.manifest import Manifest

_END = 1 << 20  # bytes. The end of a file that torch saved has a checksum of each of its tensors


def absolute(path: str | os.PathLike[str]) -> str:
    return str(path) if "://" in str(path) else os.path.abspath(path)


def may_exist(path: str) -> bool:
    """Return whether the file is there. A URL counts as there, without asking its server."""
    return "://" in path or os.path.exists(path)


def file_system(path: str) -> AbstractFileSystem:
    return url_to_fs(path if "://" in path else Path.cwd().anchor)[0]


def digest(path: str) -> int | None:
    """Return a checksum of a file's size and its two ends, or None if it cannot be read."""
    try:
        files = file_system(path)
        size = files.size(path)
        ends = files.cat_file(path, 0, min(size, _END)), files.cat_file(path, max(0, size - _END), size)
    except Exception:  # each file system has errors of its own
        return None
    return disk.checksum(b"".join([str(size).encode(), *ends]))


def note_digest(content: Manifest, path: str) -> None:
    """Remember what this checkpoint holds, since another file may take its name."""
    if (found := digest(path)) is not None:
        content.checkpoint_digests[path] = found
