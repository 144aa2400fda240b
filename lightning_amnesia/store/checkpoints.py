"""Files that `torch.save` writes: restore points, and the checkpoint that a request leaves."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from xxhash import xxh3_64

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import disk
from lightning_amnesia.store.manifest import File


class _Sink:
    """torch.save hides a failed write behind errors of its own, so the cause is kept here."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size, self.digest = descriptor, 0, xxh3_64()
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
        length = memoryview(data).nbytes
        try:
            if length and not self.error:
                disk.write_at(self.descriptor, self.size, data)
                self.digest.update(data)
        except BaseException as error:
            self.error = error
        self.size += length
        return length

    def flush(self) -> None:
        """Nothing is buffered."""


def write(path: Path, checkpoint: Mapping[str, object]) -> File:
    with disk.writing(path):
        sink = _Sink(disk.create(path))
        try:
            torch.save(checkpoint, sink)  # type: ignore[arg-type]
            if sink.error:
                raise sink.error
            os.fsync(sink.descriptor)
        finally:
            os.close(sink.descriptor)
    return File(path.name, sink.size, sink.digest.intdigest())


def read(folder: Path, file: File) -> dict:
    try:
        return dict(torch.load(io.BytesIO(file.read(folder)), map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
        raise disk.damaged(folder / file.name, "it is not a checkpoint of plain tensors and values") from error


def read_users(path: str | Path) -> dict:
    """A checkpoint from outside the store."""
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
