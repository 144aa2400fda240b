"""Reads stored updates back, one at a time, and sums them in float64."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import codecs
from lightning_amnesia.store.codecs import CHUNK_BLOCKS
from lightning_amnesia.store.format import BLOCK, ROW_NUMBER, blocks
from lightning_amnesia.store.manifest import Manifest


class _Part(NamedTuple):
    """Some blocks of an update that are decoded together, and where their values go."""

    first_block: int
    values: Tensor  # the buffer to decode into
    pieces: list[tuple[int, Tensor, Tensor]]  # (slot, a view of `values`, a view of that parameter's sum)


class _Sum:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.totals: dict[str, Tensor] = {}  # flat, by parameter
        self._parts: dict[int, list[_Part]] = {}  # by layout

    def add(self, layout: int, update: Tensor, factors: list[float]) -> None:
        """Add an encoded update, times each slot's factor."""
        if self.manifest.sparse_rows(layout):
            self._add_sparse(layout, update, factors)
            return
        if layout not in self._parts:
            self._parts[layout] = self._parts_of(self.manifest.layouts[layout])
        for part in self._parts[layout]:
            codecs.decode(update, part.first_block, part.values, self.manifest.codec)
            for slot, source, target in part.pieces:
                target.add_(source, alpha=factors[slot])

    def _total_of(self, slot: int) -> Tensor:
        name = self.manifest.parameter_of(slot)
        if name not in self.totals:
            self.totals[name] = torch.zeros(math.prod(self.manifest.parameters[name]), dtype=torch.float64)
        return self.totals[name]

    def _parts_of(self, layout: list[list[int]]) -> list[_Part]:
        """Cut a layout into parts that share one buffer. Small tensors are decoded together, large ones piecewise."""
        length = sum(blocks(count) for _, _, count in layout)
        buffer = torch.empty(min(length, CHUNK_BLOCKS), BLOCK, dtype=torch.float64)
        parts = [_Part(first, buffer[: length - first], []) for first in range(0, length, CHUNK_BLOCKS)]
        block = 0
        for slot, start, count in layout:
            target = self._total_of(slot)[start : start + count]
            while len(target):
                number, offset = divmod(block, CHUNK_BLOCKS)
                source = buffer[offset:].view(-1)[: len(target)]
                parts[number].pieces.append((slot, source, target[: len(source)]))
                target = target[len(source) :]
                block += blocks(len(source))
        return parts

    def _add_sparse(self, layout: int, update: Tensor, factors: list[float]) -> None:
        manifest = self.manifest
        ((slot, _, count),) = manifest.layouts[layout]
        rows = manifest.sparse_rows(layout)
        end = len(update) - rows * ROW_NUMBER.itemsize
        values = torch.empty(blocks(count), BLOCK, dtype=torch.float64)
        codecs.decode(update[:end], 0, values, manifest.codec)
        table = self._total_of(slot).view(manifest.parameters[manifest.parameter_of(slot)])
        table.index_add_(0, update[end:].view(torch.int32), values.view(-1)[:count].view(rows, -1), alpha=factors[slot])


def sum_updates(
    folder: Path, manifest: Manifest, updates: np.ndarray, factors: Iterable[tuple[int, np.ndarray]]
) -> dict[str, Tensor]:
    """Return the weighted sum of some steps' stored updates, by parameter name, in float64.

    `factors` has each step's serial and its factor by slot. `updates` has those steps' entries from the index.
    """
    places = defaultdict(list)
    for serial, number, row, checksum in updates.tolist():
        places[serial].append((manifest.segments[number], row, checksum))
    total = _Sum(manifest)
    for serial, by_slot in factors:
        for segment, row, checksum in places[serial]:
            update = torch.frombuffer(segment.read_update(folder, row, checksum), dtype=torch.uint8)
            total.add(segment.layout, update, by_slot.tolist())
    for name, flat in total.totals.items():
        if not flat.sum().isfinite():
            raise RequestError(
                f"The recorded updates of {name} are not finite: training diverged. "
                "Use a checkpoint from before that, or the method 'retrain'."
            )
    return {name: flat.view(manifest.parameters[name]) for name, flat in total.totals.items()}
