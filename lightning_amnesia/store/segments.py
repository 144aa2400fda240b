"""Writes each step's update to disk in a background thread, through a few reused buffers.

Updates are appended to a segment file. Sealing a segment writes its HDF5 header and syncs it; it then stays as it is.
"""

import os
import queue
import threading
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.format import update_bytes

SEGMENT_BYTES = 64 << 20
BUFFER_BYTES = 1 << 20  # small updates are written together
BUFFERS = 2

Layout = tuple[tuple[int, str, int, int], ...]  # (optimiser, parameter, start, count) of each piece of an update


@dataclass
class WrittenSegment:
    """A segment that no manifest names yet."""

    name: str
    layout: Layout
    header: int  # bytes
    size: int
    checksum: int = 0  # of the header
    rows: list[tuple[int, int]] = field(default_factory=list)  # each update's (serial, checksum)


def _header(updates: int, width: int, codec: str) -> bytes:
    """Return the HDF5 header of a segment with this many updates of `width` bytes."""
    dtype = np.dtype("<f4" if codec == "float32" else "u1")
    header, _ = hdf5.frame(("rows", (updates, width // dtype.itemsize), dtype))
    return header


class _Buffer:
    def __init__(self, width: int, pinned: bool) -> None:
        self.updates = torch.empty((max(1, BUFFER_BYTES // width), width), dtype=torch.uint8, pin_memory=pinned)
        self.serials: list[int] = []
        self.copied: torch.cuda.Event | None = None  # set if the updates are still on their way from the device


class BufferPool:
    """The buffers and the open segment of one layout."""

    def __init__(self, layout: Layout, codec: str, pinned: bool, extra: int) -> None:
        self.layout = layout
        self.pinned = pinned
        self.width = update_bytes((count for *_, count in layout), codec) + extra
        self.free: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        self.allocated = 0
        self.filling: _Buffer | None = None
        self.open: tuple[int, WrittenSegment] | None = None  # with its file descriptor

    def take(self) -> _Buffer:
        """Return an empty buffer. Waiting for one bounds the memory: a slow disk slows the training."""
        if self.free.empty() and self.allocated < BUFFERS:
            self.allocated += 1
            return _Buffer(self.width, self.pinned)
        return self.free.get()


class UpdateWriter:
    """Owns the background thread. An error in that thread is raised by the next `next_update`, `flush` or `check`."""

    def __init__(self, folder: Path, codec: str) -> None:
        self.folder = folder
        self.codec = codec
        self._pools: list[BufferPool] = []
        self._sealed: list[WrittenSegment] = []
        self._error: BaseException | None = None
        # (pool, buffer) appends the buffer, (pool, None) seals the pool's segment, and None stops the thread.
        self._work: queue.Queue[tuple[BufferPool, _Buffer | None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="amnesia-writer", daemon=True)
        self._thread.start()

    def open_pool(self, layout: Layout, pinned: bool = False, extra: int = 0) -> BufferPool:
        """Start writing updates of this layout. They have `extra` bytes after their values."""
        self._pools.append(BufferPool(layout, self.codec, pinned, extra))
        return self._pools[-1]

    def retire(self, pool: BufferPool) -> None:
        """Seal a pool's segment, and free its buffers."""
        self._seal_soon(pool)
        self._pools.remove(pool)

    def next_update(self, pool: BufferPool) -> Tensor:
        """Return a uint8 tensor to encode the next update into. Call `add` once it is filled."""
        self.check()
        if pool.filling is None:
            pool.filling = pool.take()
        return pool.filling.updates[len(pool.filling.serials)]

    def add(self, pool: BufferPool, serial: int, copied: torch.cuda.Event | None = None) -> None:
        """Queue the update from `next_update`. `copied` is the event that ends its copy from the GPU."""
        buffer = pool.filling
        assert buffer is not None
        buffer.serials.append(serial)
        buffer.copied = copied
        if len(buffer.serials) == len(buffer.updates):
            pool.filling = None
            self._work.put((pool, buffer))

    def flush(self) -> list[WrittenSegment]:
        """Make every update durable, and return the segments sealed since the last flush."""
        for pool in self._pools:
            self._seal_soon(pool)
        self._work.join()
        self.check()
        sealed = self._sealed
        self._sealed = []
        return sealed

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()
        for pool in self._pools:
            if pool.open:
                descriptor, _ = pool.open
                os.close(descriptor)
        self._pools = []

    def check(self) -> None:
        """Raise the background thread's error, if it had one."""
        if self._error:
            raise self._error

    def _seal_soon(self, pool: BufferPool) -> None:
        if pool.filling and pool.filling.serials:
            self._work.put((pool, pool.filling))
            pool.filling = None
        self._work.put((pool, None))

    def _serve(self) -> None:
        while job := self._work.get():
            pool, buffer = job
            try:
                if not self._error:
                    with disk.writing(self.folder):
                        if buffer:
                            self._append(pool, buffer)
                        else:
                            self._seal(pool)
            except BaseException as error:  # the thread must go on freeing buffers, or training would hang
                self._error = error
            if buffer:
                buffer.serials = []
                pool.free.put(buffer)
            self._work.task_done()

    def _append(self, pool: BufferPool, buffer: _Buffer) -> None:
        if buffer.copied:
            buffer.copied.synchronize()
        if not pool.open:
            name = f"rows-{buffer.serials[0]:08d}-{uuid4().hex[:8]}.h5"
            header_bytes = len(_header(1, pool.width, self.codec))  # the same for any number of updates
            segment = WrittenSegment(name, pool.layout, header=header_bytes, size=header_bytes)
            pool.open = disk.create(self.folder / name), segment
        descriptor, segment = pool.open
        updates = buffer.updates[: len(buffer.serials)].numpy()
        disk.write_at(descriptor, segment.size, updates)
        segment.size += updates.nbytes
        segment.rows += zip(buffer.serials, map(disk.checksum, updates), strict=True)
        if segment.size >= SEGMENT_BYTES:
            self._seal(pool)

    def _seal(self, pool: BufferPool) -> None:
        if not pool.open:
            return
        descriptor, segment = pool.open
        pool.open = None
        with disk.syncing(descriptor):
            header = _header(len(segment.rows), pool.width, self.codec)
            assert len(header) == segment.header
            disk.write_at(descriptor, 0, header)
        segment.checksum = disk.checksum(header)
        self._sealed.append(segment)
