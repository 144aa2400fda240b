"""The hot path: turning levels into a row, a cache-sized chunk at a time, in buffers that are made once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amnesia.recording.attribution import Level
from lightning_amnesia.store import codecs
from lightning_amnesia.store.format import BLOCK, blocks, update_bytes

CPU_CHUNK = 1 << 18  # values
DEVICE_CHUNK = 1 << 24  # an accelerator pays per launch, not per cache miss


class _Part(NamedTuple):
    piece: int
    span: slice  # of the piece
    before: Tensor
    after: Tensor
    update: Tensor


class _Chunk(NamedTuple):
    first: int  # block
    parts: list[_Part]
    gaps: Tensor | None  # the padding between its tensors
    values: Tensor
    scratch: Tensor


class UpdateEncoder:
    """Holds one float32 copy of the levels before the step."""

    def __init__(self, counts: Sequence[int], codec: str, device: torch.device) -> None:
        self.codec, self.device = codec, device
        total = sum(map(blocks, counts)) * BLOCK
        size = min(total, CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK)
        before = torch.zeros(total, dtype=torch.float32, device=device)
        self._values, scratch = torch.zeros(2, size, dtype=torch.float32, device=device)
        on_host = device.type == "cpu"
        self._staging = None if on_host else torch.empty(update_bytes(counts, codec), dtype=torch.uint8, device=device)
        parts: list[list[_Part]] = [[] for _ in range(0, total, size)]
        gaps: list[list[int]] = [[] for _ in parts]
        position = 0
        for piece, count in enumerate(counts):
            start = 0
            while start < count:
                number, offset = divmod(position, size)
                length = min(count - start, size - offset)
                here, padded = slice(offset, offset + length), blocks(length) * BLOCK
                views = before[position : position + length], scratch[here], self._values[here]
                parts[number].append(_Part(piece, slice(start, start + length), *views))
                gaps[number] += range(offset + length, offset + padded)
                start, position = start + length, position + padded
        self._chunks = []
        for number, start in enumerate(range(0, total, size)):
            padding = torch.tensor(gaps[number], device=device) if gaps[number] else None
            work = (buffer[: total - start].view(-1, BLOCK) for buffer in (self._values, scratch))
            self._chunks.append(_Chunk(start // BLOCK, parts[number], padding, *work))

    def read_before(self, levels: dict[int, Level | None]) -> None:
        """Take these pieces' levels. The others keep the level that `write_row` last saw."""
        for chunk in self._chunks if levels else ():
            for part in chunk.parts:
                if part.piece in levels:
                    level = levels[part.piece]
                    level.write(part.span, part.before) if level else part.before.zero_()

    def write_update(self, levels: Sequence[tuple[Level, float] | None], update: Tensor) -> Any:
        """Fill `row` from each piece's (level, beta); None for one that did not step. May return a CUDA event."""
        target = update if self._staging is None else self._staging
        for chunk in self._chunks:
            for piece, span, before, after, out in chunk.parts:
                stepped = levels[piece]
                if stepped is None:
                    out.zero_()
                    continue
                level, beta = stepped
                level.write(span, after)
                torch.sub(after, before, alpha=beta, out=out)
                before.copy_(after)
            if chunk.gaps is not None:
                self._values.index_fill_(0, chunk.gaps, 0)
            codecs.encode(chunk.values, chunk.scratch, target, chunk.first, self.codec)
        if self._staging is None:
            return None
        on_cuda = self.device.type == "cuda"
        update.copy_(self._staging, non_blocking=on_cuda)
        return torch.cuda.current_stream(self.device).record_event() if on_cuda else None
