"""The hot path: turning levels into an update, a cache-sized chunk at a time, in buffers that are made once."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.internals.tensors import copy_each
from lightning_amnesia.recording.attribution import Level
from lightning_amnesia.store import codecs
from lightning_amnesia.store.format import BLOCK, blocks, update_bytes

CPU_CHUNK = 1 << 18  # values
DEVICE_CHUNK = 1 << 24  # an accelerator pays per launch, not per cache miss
_SMALL = 1 / 16  # of a chunk; smaller tensors are gathered, and share their arithmetic


_Step = tuple[Level, float] | None  # a piece's (level, beta); None if it did not step


class _Part(NamedTuple):
    piece: int
    span: slice  # of the piece
    place: slice  # in the chunk
    slots: tuple[Tensor, Tensor] | None  # for a small tensor: its place in the two buffers, in its own shape


class _Chunk(NamedTuple):
    first: int  # block
    parts: list[_Part]
    gaps: Tensor | None  # the padding between its tensors
    before: Tensor


class UpdateEncoder:
    """Holds one copy of the levels before the step.

    `bounded` levels are near 1, as Adam's are. An accelerator keeps those in float16, which is finer than the codec.
    """

    def __init__(self, shapes: Sequence[torch.Size], codec: str, device: torch.device, bounded: bool = False) -> None:
        self.codec, self.device, counts = codec, device, [shape.numel() for shape in shapes]
        total, on_host = sum(map(blocks, counts)) * BLOCK, device.type == "cpu"
        most = CPU_CHUNK if on_host else DEVICE_CHUNK
        size = min(total, most)
        halves = bounded and not on_host and codec != "float32"
        before = torch.zeros(total, dtype=torch.float16 if halves else torch.float32, device=device)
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
                place, padded, slots = slice(offset, offset + length), blocks(length) * BLOCK, None
                if length == count <= _SMALL * most:
                    slots = self._after[place].view(shapes[piece]), self._values[place].view(shapes[piece])
                parts[number].append(_Part(piece, slice(start, start + length), place, slots))
                gaps[number] += range(offset + length, offset + padded)
                start, position = start + length, position + padded
        self._chunks = [
            _Chunk(start // BLOCK, own, torch.tensor(gap, device=device) if gap else None, before[start:][:size])
            for start, own, gap in zip(range(0, total, size), parts, gaps, strict=True)
        ]

    @torch.no_grad()
    def read_before(self, levels: dict[int, Level | None]) -> None:
        """Take these pieces' levels. The others keep the level that `write_update` last saw."""
        entries = {piece: None if level is None else (level, 0.0) for piece, level in levels.items()}
        for chunk in self._chunks if levels else ():
            for stale, parts in groupby(chunk.parts, lambda part: part.piece in levels):
                for place, beta in self._levels(parts, entries) if stale else ():
                    chunk.before[place] = 0 if beta is None else self._after[place]

    @torch.no_grad()
    def write_update(self, levels: Sequence[_Step], update: Tensor) -> torch.cuda.Event | None:
        """Fill `update` from each piece's step. Returns what `copy_to_host` does, if it was needed."""
        target = update if self._staging is None else self._staging
        for chunk in self._chunks:
            for place, beta in self._levels(chunk.parts, levels):
                if beta is None:
                    self._values[place].zero_()
                    continue
                after, before = self._after[place], chunk.before[place]
                torch.sub(after, before, alpha=beta, out=self._values[place])
                before.copy_(after)
            if chunk.gaps is not None:
                self._values.index_fill_(0, chunk.gaps, 0)
            values, scratch = (buffer[: len(chunk.before)].view(-1, BLOCK) for buffer in (self._values, self._after))
            codecs.encode(values, scratch, target, chunk.first, self.codec)
        return None if self._staging is None else copy_to_host(self._staging, update)

    def _levels(
        self, parts: Iterable[_Part], levels: Sequence[_Step] | Mapping[int, _Step]
    ) -> Iterable[tuple[slice, float | None]]:
        """Write the levels to `_after` in runs of equal settings, and yield (place, beta). Overwrites `_values`."""

        def run_key(part: _Part) -> tuple[float, float, float, float, bool, int] | None:
            if (step := levels[part.piece]) is None:
                return None
            level, beta = step
            alone = part.piece if part.slots is None else -1  # only small tensors share a run
            return beta, level.gain, level.eps, level.decay, level.bottom is None, alone

        for key, group in groupby(parts, run_key):
            run = list(group)
            place = slice(run[0].place.start, run[-1].place.stop)
            if key:
                run_levels = [step[0] for part in run if (step := levels[part.piece])]
                self._write(run, run_levels, self._after[place], self._values[place])
            yield place, key[0] if key else None

    def _write(self, run: list[_Part], levels: list[Level], out: Tensor, spare: Tensor) -> None:
        def read(field: str, buffer: int) -> Tensor:
            if run[0].slots is None:
                return getattr(levels[0], field).reshape(-1)[run[0].span].float()
            copy_each([part.slots[buffer] for part in run if part.slots], [getattr(each, field) for each in levels])
            return (out, spare)[buffer]

        level = levels[0]
        if level.bottom is None:
            torch.mul(read("top", 0), level.gain, out=out)
            return
        if out.is_cpu:  # ten times as fast as torch's on some processors
            with np.errstate(invalid="ignore"):  # the padding holds anything
                np.sqrt(read("bottom", 1).numpy(), out=spare.numpy())
        else:
            torch.sqrt(read("bottom", 1), out=spare)
        torch.addcdiv(self._zero, read("top", 0), spare.add_(level.eps), value=level.gain, out=out)
        if level.weights is not None:
            out.add_(read("weights", 1), alpha=level.decay)


def copy_to_host(source: Tensor, target: Tensor) -> torch.cuda.Event | None:
    """A copy from CUDA does not block, and returns an event that says when it is done."""
    target.copy_(source, non_blocking=source.is_cuda)
    return torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None
