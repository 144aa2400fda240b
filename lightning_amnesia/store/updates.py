"""Reading updates back: one at a time, checked, and summed in float64."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import codecs, disk
from lightning_amnesia.store.format import BLOCK, ROW_NUMBER, blocks
from lightning_amnesia.store.manifest import Manifest, Segment

_CHUNK = 512  # blocks decoded at once: small enough for the cache

# The first block, room for the decoded blocks, and the (slot, part of that room, part of the sum) of each tensor.
_Chunk = tuple[int, Tensor, list[tuple[int, Tensor, Tensor]]]


def _sum_of(name: str, total: dict[str, Tensor], manifest: Manifest) -> Tensor:
    """A parameter's running sum, which starts at zero."""
    if name not in total:
        total[name] = torch.zeros(math.prod(manifest.parameters[name]), dtype=torch.float64)
    return total[name]


def _chunks(manifest: Manifest, layout: int, total: dict[str, Tensor]) -> list[_Chunk]:
    """How to decode an update of this layout. Small tensors are decoded together."""
    length = sum(blocks(count) for _, _, count in manifest.layouts[layout])
    room = torch.empty(min(length, _CHUNK), BLOCK, dtype=torch.float64)
    chunks: list[_Chunk] = [(first, room[: length - first], []) for first in range(0, length, _CHUNK)]
    position = 0
    for slot, start, count in manifest.layouts[layout]:
        name = manifest.slots[slot][1]
        left = _sum_of(name, total, manifest)[start : start + count]
        while len(left):
            number, offset = divmod(position, _CHUNK)
            source = room[offset:].view(-1)[: len(left)]
            chunks[number][2].append((slot, source, left[: len(source)]))
            left, position = left[len(source) :], position + blocks(len(source))
    return chunks


def _add_sparse(
    total: dict[str, Tensor], manifest: Manifest, segment: Segment, update: Tensor, factors: list[float]
) -> None:
    ((slot, _, count),), room = manifest.layouts[segment.layout], manifest.row_numbers(segment.layout)
    name, end = manifest.slots[slot][1], len(update) - room * ROW_NUMBER.itemsize
    values = torch.empty(blocks(count), BLOCK, dtype=torch.float64)
    codecs.decode(update[:end], 0, values, manifest.codec)
    table = _sum_of(name, total, manifest).view(manifest.parameters[name])
    table.index_add_(0, update[end:].view(torch.int32), values.view(-1)[:count].view(room, -1), alpha=factors[slot])


def sum_updates(
    folder: Path, manifest: Manifest, updates: np.ndarray, factors: Iterable[tuple[int, np.ndarray]]
) -> dict[str, Tensor]:
    """The sum over (serial, factor by slot) of factor times that step's update, by parameter name, in float64."""
    parts = defaultdict(list)
    for serial, *part in updates.tolist():
        parts[serial].append(part)
    total: dict[str, Tensor] = {}
    chunks = cache(lambda layout: _chunks(manifest, layout, total))
    for serial, factor in factors:
        by_slot = factor.tolist()
        for number, place, checksum in parts[serial]:
            segment = manifest.segments[number]
            data = disk.read_span(
                folder / segment.name, segment.size, segment.offset(place), segment.update_bytes, checksum
            )
            update = torch.frombuffer(data, dtype=torch.uint8)
            if manifest.row_numbers(segment.layout):
                _add_sparse(total, manifest, segment, update, by_slot)
                continue
            for first, values, pieces in chunks(segment.layout):
                codecs.decode(update, first, values, manifest.codec)
                for slot, source, target in pieces:
                    target.add_(source, alpha=by_slot[slot])
    for name, flat in total.items():
        if not flat.sum().isfinite():
            raise RequestError(
                f"The recorded updates of {name} are not finite: training diverged. "
                "Use a checkpoint from before that, or the method 'retrain'."
            )
    return {name: flat.view(manifest.parameters[name]) for name, flat in total.items()}
