"""Encoding a step's update for the store. This runs at every step, so it works in buffers that are made once."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amnesia.internals.tensors import copy_each, sparse_rows
from lightning_amnesia.recording.attribution import Level
from lightning_amnesia.store import codecs
from lightning_amnesia.store.format import BLOCK, ROW_NUMBER, SPARSE, blocks, update_bytes
from lightning_amnesia.store.segments import BufferPool, UpdateWriter
from lightning_amnesia.weights import is_sharded

CPU_CHUNK = 1 << 18  # values, so that a chunk stays in the cache
DEVICE_CHUNK = 1 << 24  # an accelerator pays per launch, not per cache miss
_SMALL = 1 / 16  # of a chunk; smaller tensors are gathered, and share their arithmetic
_FEWEST_ROWS = 16  # for which a sparse table's update has room

_Step = tuple[Level, float] | None  # a piece's (level, beta); None if it did not step


class _Part(NamedTuple):
    """The values of one piece that fall into one chunk."""

    piece: int
    in_piece: slice
    in_chunk: slice
    views: tuple[Tensor, Tensor] | None  # for a small tensor: its place in `_after` and `_values`, in its own shape


class _Chunk(NamedTuple):
    first_block: int
    parts: list[_Part]
    gaps: Tensor | None  # the indices of the padding between its tensors
    before: Tensor  # the levels before the step


class UpdateEncoder:
    """Turns the levels before and after a step into an encoded update, one chunk at a time.

    A *piece* is this rank's part of one parameter, and `shapes` has each one's shape. The encoder holds one copy of the
    levels. `bounded` levels are near 1, as Adam's are: an accelerator keeps those in float16, which is finer than the
    codec.
    """

    def __init__(self, shapes: Sequence[torch.Size], codec: str, device: torch.device, bounded: bool = False) -> None:
        counts = [shape.numel() for shape in shapes]
        total = sum(map(blocks, counts)) * BLOCK
        on_host = device.type == "cpu"
        largest_chunk = CPU_CHUNK if on_host else DEVICE_CHUNK
        size = min(total, largest_chunk)
        dtype = torch.float16 if bounded and not on_host and codec != "float32" else torch.float32
        before = torch.zeros(total, dtype=dtype, device=device)
        self._codec = codec
        self._values, self._after = torch.zeros(2, size, dtype=torch.float32, device=device)
        self._zero = torch.zeros((), dtype=torch.float32, device=device)
        self._staging = None if on_host else torch.empty(update_bytes(counts, codec), dtype=torch.uint8, device=device)
        parts: list[list[_Part]] = [[] for _ in range(0, total, size)]
        gaps: list[list[int]] = [[] for _ in parts]
        position = 0
        for piece, count in enumerate(counts):
            start = 0
            while start < count:
                number, offset = divmod(position, size)
                length = min(count - start, size - offset)
                padded = blocks(length) * BLOCK
                in_chunk = slice(offset, offset + length)
                views = None
                if length == count <= _SMALL * largest_chunk:
                    views = self._after[in_chunk].view(shapes[piece]), self._values[in_chunk].view(shapes[piece])
                parts[number].append(_Part(piece, slice(start, start + length), in_chunk, views))
                gaps[number] += range(offset + length, offset + padded)
                start += length
                position += padded
        self._chunks = [
            _Chunk(start // BLOCK, own, torch.tensor(gap, device=device) if gap else None, before[start:][:size])
            for start, own, gap in zip(range(0, total, size), parts, gaps, strict=True)
        ]

    @torch.no_grad()
    def read_before(self, levels: dict[int, Level | None]) -> None:
        """Store these pieces' levels before a step. The others keep the level that `write_update` last saw."""
        if not levels:
            return
        steps = {piece: None if level is None else (level, 0.0) for piece, level in levels.items()}
        for chunk in self._chunks:
            for is_given, parts in groupby(chunk.parts, lambda part: part.piece in levels):
                if is_given:
                    for place, beta in self._compute_levels(parts, steps):
                        chunk.before[place] = 0 if beta is None else self._after[place]

    @torch.no_grad()
    def write_update(self, steps: Sequence[_Step], update: Tensor) -> torch.cuda.Event | None:
        """Fill `update` from each piece's step. On a GPU, return an event that says when it is filled."""
        target = update if self._staging is None else self._staging
        for chunk in self._chunks:
            for place, beta in self._compute_levels(chunk.parts, steps):
                if beta is None:
                    self._values[place].zero_()
                    continue
                after = self._after[place]
                before = chunk.before[place]
                torch.sub(after, before, alpha=beta, out=self._values[place])
                before.copy_(after)
            if chunk.gaps is not None:
                self._values.index_fill_(0, chunk.gaps, 0)
            values = self._values[: len(chunk.before)].view(-1, BLOCK)
            scratch = self._after[: len(chunk.before)].view(-1, BLOCK)
            codecs.encode(values, scratch, target, chunk.first_block, self._codec)
        return None if self._staging is None else _copy_to_host(self._staging, update)

    def _compute_levels(
        self, parts: Iterable[_Part], steps: Sequence[_Step] | Mapping[int, _Step]
    ) -> Iterable[tuple[slice, float | None]]:
        """Write the parts' levels to `_after`, in runs of equal settings, and yield each run's slice and beta.

        Beta is None for a run that did not step. This overwrites `_values`.
        """

        def run_key(part: _Part) -> tuple[float, float, float, float, bool, int] | None:
            if (step := steps[part.piece]) is None:
                return None
            level, beta = step
            alone = part.piece if part.views is None else -1  # only small tensors share a run
            return beta, level.gain, level.eps, level.decay, level.bottom is None, alone

        for key, group in groupby(parts, run_key):
            run = list(group)
            place = slice(run[0].in_chunk.start, run[-1].in_chunk.stop)
            if key:
                levels = [step[0] for part in run if (step := steps[part.piece])]
                self._compute_run(run, levels, self._after[place], self._values[place])
            yield place, key[0] if key else None

    def _compute_run(self, run: list[_Part], levels: list[Level], out: Tensor, spare: Tensor) -> None:
        """Evaluate the formula of `Level` for a run of parts, into `out`."""

        def read(field: str, into: Tensor) -> Tensor:
            """Return a field of the levels as one flat tensor. Small tensors are gathered `into` `out` or `spare`."""
            if run[0].views is None:
                return getattr(levels[0], field).reshape(-1)[run[0].in_piece].float()
            side = 0 if into is out else 1
            copy_each([part.views[side] for part in run if part.views], [getattr(each, field) for each in levels])
            return into

        level = levels[0]
        if level.bottom is None:
            torch.mul(read("top", out), level.gain, out=out)
            return
        if out.is_cpu:  # NumPy's square root is ten times as fast as torch's on some processors
            with np.errstate(invalid="ignore"):  # the padding holds anything
                np.sqrt(read("bottom", spare).numpy(), out=spare.numpy())
        else:
            torch.sqrt(read("bottom", spare), out=spare)
        torch.addcdiv(self._zero, read("top", out), spare.add_(level.eps), value=level.gain, out=out)
        if level.weights is not None:
            out.add_(read("weights", spare), alpha=level.decay)


def sparse_tables(module: nn.Module) -> set[int]:
    """Return the ids of the embedding weights that get sparse gradients."""
    tables = (part for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag)))
    return {id(table.weight) for table in tables if table.sparse and not is_sharded(table.weight)}


class SparseTable:
    """Writes the updates of an embedding with sparse gradients, each with only the rows that its step moved.

    It holds a copy of the table as it was before the step. An update has room for a power of two of rows.
    """

    def __init__(self, optimizer: int, name: str, table: Tensor, writer: UpdateWriter) -> None:
        self._optimizer = optimizer
        self._name = name
        self._writer = writer
        self._parameter = table
        self._before = table.detach().clone()
        self._pools: dict[int, BufferPool] = {}  # by the number of rows that an update has room for

    def retire(self) -> None:
        for pool in self._pools.values():
            self._writer.retire(pool)

    def after_step(self, serial: int, wanted: bool) -> None:
        table = self._parameter.detach()
        gradient = self._parameter.grad
        if gradient is None:
            rows = torch.arange(0, device=table.device)
        elif gradient.is_sparse:
            rows = sparse_rows(gradient)
        else:
            rows = torch.arange(len(table), device=table.device)
        now = table.index_select(0, rows)
        if wanted:
            self._write(serial, rows, now.float() - self._before.index_select(0, rows))
        self._before.index_copy_(0, rows, now)

    def _write(self, serial: int, rows: Tensor, diffs: Tensor) -> None:
        """Write the encoded diffs, followed by their rows' numbers."""
        room = max(_FEWEST_ROWS, 1 << (len(rows) - 1).bit_length())
        count = room * diffs.shape[1]
        number_bytes = room * ROW_NUMBER.itemsize
        if room not in self._pools:
            layout = ((self._optimizer, self._name, SPARSE, count),)
            self._pools[room] = self._writer.open_pool(layout, rows.is_cuda, extra=number_bytes)
        pool = self._pools[room]
        target = self._writer.next_update(pool)
        update = target if rows.is_cpu else torch.empty_like(target, device=rows.device)
        values, scratch = diffs.new_zeros(2, blocks(count), BLOCK)
        values.view(-1)[: diffs.numel()] = diffs.view(-1)
        numbers = update[-number_bytes:].view(torch.int32).zero_()
        numbers[: len(rows)] = rows
        codecs.encode(values, scratch, update[:-number_bytes], 0, self._writer.codec)
        self._writer.add(pool, serial, None if rows.is_cpu else _copy_to_host(update, target))


def _copy_to_host(source: Tensor, target: Tensor) -> torch.cuda.Event | None:
    """Copy `source` into `target`. From CUDA this does not block, and returns an event that says when it is done."""
    target.copy_(source, non_blocking=source.is_cuda)
    return torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None
