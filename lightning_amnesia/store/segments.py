"""Rows on their way to disk: a few reused buffers, one background thread, and segments sealed as they fill."""

import os
import queue
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.format import update_bytes

SEGMENT_BYTES = 64 << 20
BUFFER_BYTES = 1 << 20  # small rows travel together
BUFFERS = 2

Layout = tuple[tuple[int, str, int, int], ...]  # (optimiser, parameter, start, count) of each piece of a row


@dataclass
class Written:
    """A segment that no manifest names yet."""

    name: str
    layout: Layout
    header: int
    size: int
    checksum: int = 0
    rows: list[tuple[int, int]] = field(default_factory=list)  # (serial, checksum)


@lru_cache(64)
def _header(rows: int, width: int, codec: str) -> bytes:
    dtype = np.dtype("<f4" if codec == "float32" else "u1")
    return hdf5.frame({"rows": ((rows, width // dtype.itemsize), dtype)})[0]


class _Buffer:
    def __init__(self, width: int, pinned: bool) -> None:
        self.rows = torch.empty((max(1, BUFFER_BYTES // width), width), dtype=torch.uint8, pin_memory=pinned)
        self.serials: list[int] = []
        self.copied: Any = None  # a CUDA event, if the rows are still on their way from the device


class Lane:
    """The buffers and the open segment of one layout."""

    def __init__(self, layout: Layout, codec: str, pinned: bool, extra: int) -> None:
        self.layout, self.pinned = layout, pinned
        self.width = update_bytes((piece[3] for piece in layout), codec) + extra
        self.free: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        self.made = 0
        self.filling: _Buffer | None = None
        self.open: tuple[int, Written] | None = None

    def take(self) -> _Buffer:
        if self.free.empty() and self.made < BUFFERS:
            self.made += 1
            return _Buffer(self.width, self.pinned)
        return self.free.get()  # the bound: training waits for a slow disk


class UpdateWriter:
    """Errors of the background thread are raised by the next call."""

    def __init__(self, folder: Path, codec: str) -> None:
        self.folder, self.codec = folder, codec
        self._lanes: list[Lane] = []
        self._sealed: list[Written] = []
        self._error: BaseException | None = None
        self._work: queue.Queue[tuple[Lane, _Buffer | None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="amnesia-writer", daemon=True)
        self._thread.start()

    def lane(self, layout: Layout, pinned: bool = False, extra: int = 0) -> Lane:
        """Its rows have `extra` bytes after their values."""
        self._lanes.append(Lane(layout, self.codec, pinned, extra))
        return self._lanes[-1]

    def retire(self, lane: Lane) -> None:
        """Seal a lane's segment and let its buffers go."""
        self._seal_soon(lane)
        self._lanes.remove(lane)

    def next_update(self, lane: Lane) -> Tensor:
        """Room for a row. It counts once `add` is called."""
        self.check()
        if lane.filling is None:
            lane.filling = lane.take()
        return lane.filling.rows[len(lane.filling.serials)]

    def add(self, lane: Lane, serial: int, copied: Any = None) -> None:
        buffer = lane.filling
        assert buffer is not None
        buffer.serials.append(serial)
        buffer.copied = copied
        if len(buffer.serials) == len(buffer.rows):
            lane.filling = None
            self._work.put((lane, buffer))

    def flush(self) -> list[Written]:
        """Make every row durable, and hand over the segments sealed since the last flush."""
        for lane in self._lanes:
            self._seal_soon(lane)
        self._work.join()
        self.check()
        sealed, self._sealed = self._sealed, []
        return sealed

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()
        for lane in self._lanes:
            if lane.open:
                os.close(lane.open[0])
        self._lanes = []

    def check(self) -> None:
        if self._error:
            raise self._error

    def _seal_soon(self, lane: Lane) -> None:
        if lane.filling and lane.filling.serials:
            self._work.put((lane, lane.filling))
            lane.filling = None
        self._work.put((lane, None))

    def _serve(self) -> None:
        while job := self._work.get():
            lane, buffer = job
            try:
                if not self._error:
                    with disk.writing(self.folder):
                        self._append(lane, buffer) if buffer else self._seal(lane)
            except BaseException as error:
                self._error = error
            if buffer:
                buffer.serials = []
                lane.free.put(buffer)
            self._work.task_done()

    def _append(self, lane: Lane, buffer: _Buffer) -> None:
        if buffer.copied:
            buffer.copied.synchronize()
        if not lane.open:
            name = f"rows-{buffer.serials[0]:08d}-{uuid4().hex[:8]}.h5"
            start = len(_header(1, lane.width, self.codec))
            lane.open = disk.create(self.folder / name), Written(name, lane.layout, start, start)
        descriptor, segment = lane.open
        rows = buffer.rows[: len(buffer.serials)].numpy()
        disk.write_at(descriptor, segment.size, rows)
        segment.size += rows.nbytes
        segment.rows += zip(buffer.serials, map(disk.checksum, rows), strict=True)
        if segment.size >= SEGMENT_BYTES:
            self._seal(lane)

    def _seal(self, lane: Lane) -> None:
        if not lane.open:
            return
        (descriptor, segment), lane.open = lane.open, None
        try:
            header = _header(len(segment.rows), lane.width, self.codec)
            assert len(header) == segment.header
            disk.write_at(descriptor, 0, header)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        segment.checksum = disk.checksum(header)
        self._sealed.append(segment)
