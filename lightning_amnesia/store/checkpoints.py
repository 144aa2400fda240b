"""Files that `torch.save` writes: restore points, and the checkpoint that a request leaves."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch

from lightning_amnesia.store import disk
from lightning_amnesia.store.manifest import File


class _Sink:
    """torch.save hides a failed write behind errors of its own, so the cause is kept here."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, 0
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
        length = memoryview(data).nbytes
        try:
            if length and not self.error:
                disk.write_at(self.descriptor, self.size, data)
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
    return File(path.name, *disk.measure(path))


def read(folder: Path, file: File) -> dict:
    try:
        return dict(torch.load(io.BytesIO(file.read(folder)), map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
        raise disk.damaged(folder / file.name, "it is not a checkpoint of plain tensors and values") from error
