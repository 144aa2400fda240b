"""Zeroing some rows of embedding tables in every stored update.

Momentum and weight decay carry a row's values into steps that never looked it up.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from lightning_amnesia.store import disk
from lightning_amnesia.store.format import BLOCK, BLOCK_BYTES, ROW_NUMBER, SPARSE, blocks
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import Manifest, Segment

_ZERO = {"int8": 0, "int4": 8}  # a byte whose values are zero


class Blanker:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._places = [_places(manifest, layout, manifest.blanking) for layout in manifest.layouts]
        self._erased = set(manifest.erased)

    def checksum(self, serial: int, segment: int, place: int, before: int) -> int:
        """The checksum that an update will have once it is blanked."""
        found = self.manifest.segments[segment]
        if serial in self._erased or not len(self._places[found.layout]):
            return before
        return disk.checksum(self._blanked(found, place, before)[1])

    def finish(self) -> None:
        """Blank the updates on disk. It is safe to repeat this after an interruption."""
        by_segment: dict[int, list[int]] = {}
        for chunk in Index(self.folder, self.manifest):
            for serial, number, place, _ in chunk.updates.tolist():
                if serial not in self._erased and len(self._places[self.manifest.segments[number].layout]):
                    by_segment.setdefault(number, []).append(place)
        for number, places in by_segment.items():
            segment = self.manifest.segments[number]
            disk.overwrite(self.folder / segment.name, self._changes(segment, places))

    def _changes(self, segment: Segment, places: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        for place in places:
            old, new = self._blanked(segment, place, None)
            if len(changed := np.flatnonzero(old != new)):
                yield segment.offset(place) + int(changed[0]), new[changed[0] : changed[-1] + 1]

    def _blanked(self, segment: Segment, position: int, checksum: int | None) -> tuple[np.ndarray, np.ndarray]:
        span = segment.offset(position), segment.update_bytes
        old = np.frombuffer(disk.read_span(self.folder / segment.name, segment.size, *span, checksum), "u1")
        whole, places, codec = old.copy(), self._places[segment.layout], self.manifest.codec
        new = whole[: len(whole) - self.manifest.row_numbers(segment.layout) * ROW_NUMBER.itemsize]
        if len(numbers := whole[len(new) :].view(ROW_NUMBER)):
            name = self.manifest.slots[self.manifest.layouts[segment.layout][0][0]][1]
            places = np.flatnonzero(
                np.repeat(np.isin(numbers, self.manifest.blanking[name]), self.manifest.parameters[name][1])
            )
        if codec == "float32":
            new.view("<f4")[places] = 0
            return old, whole
        count = len(new) // BLOCK_BYTES[codec]
        scales, codes = new[: 4 * count].view("<f4"), new[4 * count :].reshape(count, -1)
        block, place = np.divmod(places, BLOCK)
        if codec == "int8":
            codes[block, place] = 0
        else:
            high = place < BLOCK // 2
            codes[block[high], place[high]] &= 0x0F
            low = block[~high], place[~high] - BLOCK // 2
            codes[low] = codes[low] & 0xF0 | _ZERO[codec]
        touched = np.unique(block)
        scales[touched[(codes[touched] == _ZERO[codec]).all(1)]] = 0
        return old, whole


def _places(manifest: Manifest, layout: list[list[int]], rows: Mapping[str, Sequence[int]]) -> np.ndarray:
    """Where the rows' values stand among an update's."""
    found, first = [np.arange(0)], 0
    for slot, start, count in layout:
        name = manifest.slots[slot][1]
        if name in rows and start == SPARSE:
            return np.arange(count)  # any of them; each update says which
        if name in rows:
            width = math.prod(manifest.parameters[name][1:])
            values = (np.array(rows[name])[:, None] * width + np.arange(width)).ravel() - start
            found.append(first + values[(values >= 0) & (values < count)])
        first += blocks(count) * BLOCK
    return np.concatenate(found)
