"""The checkpoints that the user's training saved outside the store, on a disk or at a URL."""

import os
import re
import shutil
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
    """Return a checksum of a file, or of all in a `checkpoint-N` folder. None if that is not what the path holds."""
    try:
        files = file_system(path)
        if not files.isdir(path):
            return disk.checksum(_ends(files, path))
        if re.fullmatch(r"checkpoint-\d+", os.path.basename(path)):  # any other folder may hold more than a checkpoint
            return disk.checksum(b"".join(_ends(files, name) for name in sorted(files.find(path))))
    except Exception:  # each file system has errors of its own
        pass
    return None


def _ends(files: AbstractFileSystem, path: str) -> bytes:
    """Return a file's size and its two ends."""
    size = files.size(path)
    ends = files.cat_file(path, 0, min(size, _END)), files.cat_file(path, max(0, size - _END), size)
    return b"".join([str(size).encode(), *ends])


def remove(path: str) -> None:
    """Delete a file or a folder. Its name is no pattern, though it may look like one."""
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        file_system(path).rm_file(path)


def note_digest(content: Manifest, path: str) -> None:
    """Remember what this checkpoint holds, since another file may take its name."""
    if (found := digest(path)) is not None:
        content.checkpoint_digests[path] = found
