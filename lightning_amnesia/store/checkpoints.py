"""Writes and reads files of `torch.save`: restore points, and the checkpoint that a request or a fit leaves."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from xxhash import xxh3_64

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import disk
from lightning_amnesia.store.disk import File


class _Sink:
    """A file for torch.save that checksums what it gets. It keeps a write's error, which torch.save would hide."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = 0
        self.digest = xxh3_64()
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
        length = memoryview(data).nbytes
        try:
            if length and not self.error:
                disk.write_at(self.descriptor, self.size, data)
                self.digest.update(data)
        except BaseException as error:  # `write` below raises it
            self.error = error
        self.size += length
        return length

    def flush(self) -> None:
        """Nothing is buffered."""


def write(path: Path, checkpoint: Mapping[str, object]) -> File:
    """Save and fsync a checkpoint, and return its entry for the manifest."""
    with disk.writing(path), disk.syncing(disk.create(path)) as descriptor:
        sink = _Sink(descriptor)
        torch.save(checkpoint, sink)  # type: ignore[arg-type]
        if sink.error:
            raise sink.error
    return File(path.name, sink.size, sink.digest.intdigest())


def read(folder: Path, file: File) -> dict:
    try:
        return dict(torch.load(io.BytesIO(file.read(folder)), map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
        raise disk.damaged(folder / file.name, "it is not a checkpoint of plain tensors and values") from error


def read_user_checkpoint(path: str | Path) -> dict:
    """Load a checkpoint that the user gave us. Like the store's own, it may hold only tensors and plain values."""
    if os.path.isdir(path):
        raise RequestError(
            f"{path} is a folder. If it is a sharded checkpoint, make one file of it with "
            "`python -m lightning.pytorch.utilities.consolidate_checkpoint`."
        )
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise RequestError(f"Could not read the checkpoint {path}: {error.strerror}. Check the path.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise RequestError(
            f"{path} is not a checkpoint of plain tensors and values. If it holds objects of your own, allow "
            "their classes with torch.serialization.add_safe_globals in the model's module."
        ) from error
    if not isinstance(saved, dict):
        raise RequestError(f"{path} holds a {type(saved).__name__}. Pass a Lightning checkpoint or a state_dict.")
    return saved
