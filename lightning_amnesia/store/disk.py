"""Durable writes and checked reads. Every byte that enters or leaves a store passes here."""

import errno
import hashlib
import mmap
import os
import re
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from uuid import uuid4

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from lightning_amnesia.errors import AmnesiaError, DamagedStoreError, StoreError

Bytes = bytes | bytearray | memoryview | np.ndarray  # contiguous
MAX_JSON_BYTES = 1 << 28
CHUNK_BYTES = 1 << 22  # how much is read or written at once
_PAGE_BYTES = 1 << 12
_SMALLEST_DIRECT_WRITE = 1 << 19  # bytes
_WINDOWS_RETRIES = 200
_URL = re.compile(r"[A-Za-z][\w+.-]+:[:/]")
_WRITE_FLAGS = os.O_WRONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)
_aligned = threading.local()  # each thread's buffer for direct writes


@dataclass
class File:
    """A file of the store, as the manifest lists it."""

    name: str
    size: int
    checksum: int  # of the whole file; for a segment, of its header
    datasets: dict[str, list[int]] = field(default_factory=dict)  # [offset, length] of each HDF5 dataset

    def read(self, folder: Path) -> bytearray:
        """Return the file's bytes. Raise if they fail the checksum."""
        return read_span(folder / self.name, self.size, 0, self.size, self.checksum)

    def verify(self, folder: Path) -> None:
        """Raise if the file fails its checksum, without holding all of it in memory."""
        _, found = size_and_checksum(folder / self.name, self.size)
        if found != self.checksum:
            raise damaged(folder / self.name, "it fails its checksum")


def _view(data: Bytes) -> memoryview:
    return data.data if isinstance(data, np.ndarray) else memoryview(data)


def checksum(data: Bytes) -> int:
    return xxh3_64_intdigest(_view(data))


def damaged(path: Path, cause: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{path} is damaged: {cause}. Restore this file from a backup that was made since it last changed. Otherwise "
        "restore the whole backup into a new folder, and serve the later requests again."
    )


def _unreadable(path: Path, error: OSError) -> StoreError:
    return StoreError(f"Could not read {path}: {error}. Check its permissions.")


def local_path(path: str | os.PathLike[str], error: type[AmnesiaError] = StoreError) -> Path:
    """Return the absolute path. Raise for a URL, which `Path` would silently take for a local folder."""
    if _URL.match(os.fspath(path)):
        raise error(
            f"{os.fspath(path)} is a URL, and only local or mounted folders can be used. Pass such a folder, and copy "
            "it to or from object storage while nothing writes to it."
        )
    return Path(path).expanduser().absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a StoreError that names the remedy."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free some space" if is_full else f"{error}. Remove the cause"
        raise StoreError(
            f"Could not write {path}: {cause} and try again. What was committed before is intact."
        ) from error


def create(path: Path) -> int:
    """Create an empty file, and return its descriptor."""
    return os.open(path, _WRITE_FLAGS | os.O_CREAT | os.O_TRUNC, 0o666)


@contextmanager
def syncing(descriptor: int) -> Iterator[int]:
    """Close the file after the block. If the block succeeds, fsync the file first."""
    try:
        yield descriptor
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, offset: int, data: Bytes) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    view = _view(data).cast("B")
    if len(view) >= _SMALLEST_DIRECT_WRITE and hasattr(os, "O_DIRECT"):
        to_page_end = -offset % _PAGE_BYTES
        _write_all(descriptor, view[:to_page_end])
        view = _write_directly(descriptor, view[to_page_end:])
    _write_all(descriptor, view)


def _write_all(descriptor: int, view: memoryview) -> None:
    while view:
        view = view[os.write(descriptor, view) :]


def _write_directly(descriptor: int, view: memoryview) -> memoryview:
    """Write whole pages without Linux's page cache, and return the bytes that are left.

    Filling that cache takes several times the processor time of a step's encoding, and evicts the training data.
    """
    import fcntl

    if not hasattr(_aligned, "pages"):
        _aligned.pages = memoryview(mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE))
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while size := min(len(view), CHUNK_BYTES) // _PAGE_BYTES * _PAGE_BYTES:
            _aligned.pages[:size] = view[:size]
            view = view[os.write(descriptor, _aligned.pages[:size]) :]
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL means that this file system has no direct writes
            raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return view


def write_file(path: Path, parts: Iterable[Bytes]) -> File:
    """Write and fsync a new file, and return its entry for the manifest."""
    digest = xxh3_64()
    size = 0
    with writing(path), syncing(create(path)) as descriptor:
        for part in map(_view, parts):
            write_at(descriptor, size, part)
            digest.update(part)
            size += part.nbytes
    return File(path.name, size, digest.intdigest())


def write_atomically(path: Path, data: bytes) -> None:
    """Write or replace a file by one rename, so that a reader never sees a part of it."""
    staged = path.with_name(f".staged-{uuid4().hex}")
    write_file(staged, [data])
    with writing(path):
        replace(staged, path)
    sync_folder(path.parent)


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
    """Rename `source` to `target`. Windows refuses while a reader has `target` open, so there we retry for a while."""
    if os.name == "nt":
        for _ in range(_WINDOWS_RETRIES):
            with suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(0.05)
    return os.replace(source, target)


def zero(path: Path, spans: Iterable[tuple[int, int]]) -> None:
    """Overwrite (offset, length) spans with zeros in place, so that open readers and hard links lose them too."""
    zeros = memoryview(bytes(CHUNK_BYTES))
    pieces = (
        (offset + start, zeros[: length - start]) for offset, length in spans for start in range(0, length, CHUNK_BYTES)
    )
    overwrite(path, pieces)


def overwrite(path: Path, pieces: Iterable[tuple[int, Bytes]]) -> None:
    """Write (offset, data) pieces in place."""
    with writing(path), syncing(os.open(path, _WRITE_FLAGS)) as descriptor:
        for offset, data in pieces:
            write_at(descriptor, offset, data)


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise _unreadable(folder, error) from error


@contextmanager
def reading(path: Path, size: int | None = None) -> Iterator[BufferedReader]:
    """Open a file. Raise if it is missing, is no plain file, or does not have the given size."""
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
        raise _unreadable(path, error) from error


def read_span(path: Path, size: int, offset: int, length: int, expected: int | None) -> bytearray:
    """Return `length` bytes of a file of `size` bytes. Raise if they fail the `expected` checksum."""
    with reading(path, size) as file:
        if offset + length > size:
            raise damaged(path, "it is smaller than its declared contents")
        data = bytearray(length)
        file.seek(offset)
        file.readinto(data)
    if expected is not None and checksum(data) != expected:
        raise damaged(path, f"the {length:,} bytes at offset {offset:,} fail their checksum")
    return data


def read_receipt(path: Path, sha256: str) -> bytes:
    """Return a receipt's bytes. Raise unless they have the hash that the manifest lists."""
    with reading(path) as file:
        data = file.read(MAX_JSON_BYTES)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise damaged(path, "it is not the receipt that the ledger recorded")
    return data


def size_and_checksum(path: Path, size: int | None = None) -> tuple[int, int]:
    digest = xxh3_64()
    with reading(path, size) as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
        return file.tell(), digest.intdigest()
