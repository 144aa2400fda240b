"""Durable writes and checked reads. Every byte that enters or leaves a store passes here."""

import errno
import mmap
import os
import re
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from lightning_amnesia.errors import AmnesiaError, DamagedStoreError, StoreError

Bytes = bytes | bytearray | memoryview | np.ndarray  # contiguous
_BLOCK, _TRIES = 1 << 22, 200
_PAGE, _SMALLEST_DIRECT = 1 << 12, 1 << 19  # bytes
_aligned = threading.local()  # each thread's buffer for direct writes
_URL = re.compile(r"[A-Za-z][\w+.-]+:[:/]")
_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)


def _view(data: Bytes) -> memoryview:
    return data.data if isinstance(data, np.ndarray) else memoryview(data)


def checksum(data: Bytes) -> int:
    return xxh3_64_intdigest(_view(data))


def damaged(path: Path, cause: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{path} is damaged: {cause}. Restore this file from a backup that was made since it last changed. Otherwise "
        "restore the whole backup into a new folder, and serve the later requests again."
    )


def local_path(path: str | os.PathLike[str], error: type[AmnesiaError] = StoreError) -> Path:
    """An absolute path. URLs are refused: `Path` would silently take one for a local folder."""
    if _URL.match(os.fspath(path)):
        raise error(
            f"{os.fspath(path)} is a URL, and only local or mounted folders can be used. Pass one, and copy it to or "
            "from object storage while nothing writes to it."
        )
    return Path(path).expanduser().absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a StoreError that names the remedy."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free some space" if full else f"{error}. Remove the cause"
        raise StoreError(
            f"Could not write {path}: {cause} and try again. What was committed before is intact."
        ) from error


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _FLAGS, 0o666)


def write_at(descriptor: int, offset: int, data: Bytes) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    view = _view(data).cast("B")
    if len(view) >= _SMALLEST_DIRECT and hasattr(os, "O_DIRECT"):
        _write_all(descriptor, view[: -offset % _PAGE])
        view = _write_directly(descriptor, view[-offset % _PAGE :])
    _write_all(descriptor, view)


def _write_all(descriptor: int, view: memoryview) -> None:
    while view:
        view = view[os.write(descriptor, view) :]


def _write_directly(descriptor: int, view: memoryview) -> memoryview:
    """Write whole pages past Linux's page cache, and return what is left.

    Filling that cache takes several times the processor time of a step's encoding, and evicts the training data.
    """
    import fcntl

    if not hasattr(_aligned, "pages"):
        _aligned.pages = memoryview(mmap.mmap(-1, _BLOCK, mmap.MAP_PRIVATE))
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while size := min(len(view), _BLOCK) // _PAGE * _PAGE:
            _aligned.pages[:size] = view[:size]
            view = view[os.write(descriptor, _aligned.pages[:size]) :]
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that this file system cannot
            raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return view


def write_file(path: Path, parts: Iterable[Bytes]) -> tuple[int, int]:
    """Write and fsync a file that no manifest names yet. Returns its size and checksum."""
    digest, size = xxh3_64(), 0
    with writing(path):
        descriptor = create(path)
        try:
            for part in map(_view, parts):
                write_at(descriptor, size, part)
                digest.update(part)
                size += part.nbytes
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return size, digest.intdigest()


def sync_folder(path: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder
        return
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader has `target` open, which is seldom for long."""
    for _ in range(_TRIES if os.name == "nt" else 0):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    return os.replace(source, target)


def zero(path: Path, spans: Iterable[tuple[int, int]]) -> None:
    """Overwrite (offset, length) spans in place, so that open readers and hard links lose them too."""
    zeros = memoryview(bytes(_BLOCK))
    overwrite(path, ((at + start, zeros[: size - start]) for at, size in spans for start in range(0, size, _BLOCK)))


def overwrite(path: Path, pieces: Iterable[tuple[int, Bytes]]) -> None:
    """Write (offset, data) pieces in place."""
    with writing(path):
        descriptor = os.open(path, os.O_WRONLY | _FLAGS)
        try:
            for offset, data in pieces:
                write_at(descriptor, offset, data)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reading(path: Path, size: int | None = None) -> Iterator[BufferedReader]:
    """Open a plain file of the expected size."""
    try:
        found = os.lstat(path)
        if not stat.S_ISREG(found.st_mode):
            raise damaged(path, "it is a link or a folder, not a plain file")
        if size is not None and found.st_size != size:
            raise damaged(path, f"it has {found.st_size:,} bytes, not {size:,}")
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except OSError as error:
        raise StoreError(f"Could not read {path}: {error}. Check its permissions.") from error


def read_span(path: Path, size: int, offset: int, length: int, expected: int | None) -> bytearray:
    """Part of a file, refused unless it has the `expected` checksum."""
    with reading(path, size) as file:
        if offset + length > size:
            raise damaged(path, "it is smaller than its declared contents")
        data = bytearray(length)
        file.seek(offset)
        file.readinto(data)
    if expected is not None and checksum(data) != expected:
        raise damaged(path, f"the {length:,} bytes at offset {offset:,} fail their checksum")
    return data


def measure(path: Path, size: int | None = None) -> tuple[int, int]:
    """Size and checksum of a file, read block by block."""
    digest = xxh3_64()
    with reading(path, size) as file:
        while block := file.read(_BLOCK):
            digest.update(block)
        return file.tell(), digest.intdigest()
