"""Zeroes some rows of embedding tables in every stored update.

Every update needs it, since momentum and weight decay carry a row's values into steps that never looked it up.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_amnesia.store import disk
from lightning_amnesia.store.format import BLOCK, BLOCK_BYTES, ROW_NUMBER, SPARSE, blocks
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import Manifest, Segment

_ZERO_BYTE = {"int8": 0, "int4": 8}  # by codec, the byte that decodes to zeros


class Blanker:
    """Zeroes the embedding rows in `manifest.blanking`: the new checksums before the commit, and the files after it."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._offsets = [_offsets_to_zero(manifest, layout) for layout in manifest.layouts]
        self._erased = set(manifest.erased)

    def new_checksums(self, updates: np.ndarray) -> np.ndarray:
        """Return the checksums that these UPDATE entries will have once they are blanked."""
        checksums = updates["checksum"].copy()
        for place, (serial, number, row, checksum) in enumerate(updates.tolist()):
            segment = self.manifest.segments[number]
            if self._affects(serial, segment):
                blanked = self._blanked(segment, segment.read_update(self.folder, row, checksum))
                checksums[place] = disk.checksum(blanked)
        return checksums

    def blank_files(self) -> None:
        """Blank the updates on disk. It is safe to repeat this after an interruption."""
        rows_by_segment = defaultdict(list)
        for chunk in Index(self.folder, self.manifest):
            for serial, number, row, _ in chunk.updates.tolist():
                if self._affects(serial, self.manifest.segments[number]):
                    rows_by_segment[number].append(row)
        for number, rows in rows_by_segment.items():
            segment = self.manifest.segments[number]
            disk.overwrite(self.folder / segment.name, self._changes(segment, rows))

    def _affects(self, serial: int, segment: Segment) -> bool:
        return serial not in self._erased and len(self._offsets[segment.layout]) > 0

    def _changes(self, segment: Segment, rows: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (file offset, bytes) for the part of each of these updates that blanking changes."""
        for row in rows:
            old = segment.read_update(self.folder, row, None)  # unchecked, since it may be partly blanked already
            new = self._blanked(segment, old)
            changed = np.flatnonzero(np.frombuffer(old, "u1") != new)
            if len(changed):
                yield segment.offset(row) + int(changed[0]), new[changed[0] : changed[-1] + 1]

    def _blanked(self, segment: Segment, data: bytearray) -> np.ndarray:
        """Return a blanked copy of an update's bytes."""
        manifest = self.manifest
        update = np.frombuffer(data, "u1").copy()
        end = len(update) - manifest.sparse_rows(segment.layout) * ROW_NUMBER.itemsize
        offsets = self._offsets[segment.layout]
        if end < len(update):  # a sparse update ends with the numbers of the embedding rows that it holds
            ((slot, _, _),) = manifest.layouts[segment.layout]
            name = manifest.parameter_of(slot)
            is_blanked = np.isin(update[end:].view(ROW_NUMBER), manifest.blanking[name])
            offsets = np.flatnonzero(np.repeat(is_blanked, manifest.parameters[name][1]))
        _zero_values(update[:end], offsets, manifest.codec)
        return update


def _zero_values(encoded: np.ndarray, offsets: np.ndarray, codec: str) -> None:
    """Set these of an update's values to zero in place, and the scale of any block that has no other value left."""
    if codec == "float32":
        encoded.view("<f4")[offsets] = 0
        return
    count = len(encoded) // BLOCK_BYTES[codec]
    scales = encoded[: 4 * count].view("<f4")
    codes = encoded[4 * count :].reshape(count, -1)
    block, place = np.divmod(offsets, BLOCK)
    if codec == "int8":
        codes[block, place] = 0
    else:
        is_high = place < BLOCK // 2  # a block's first half is in the high nibbles
        codes[block[is_high], place[is_high]] &= 0x0F
        low = block[~is_high], place[~is_high] - BLOCK // 2
        codes[low] = (codes[low] & 0xF0) | _ZERO_BYTE[codec]
    touched = np.unique(block)
    is_empty = (codes[touched] == _ZERO_BYTE[codec]).all(1)
    scales[touched[is_empty]] = 0


def _offsets_to_zero(manifest: Manifest, layout: list[list[int]]) -> np.ndarray:
    """Return which values of an update with this layout belong to the blanked embedding rows."""
    found = [np.arange(0)]
    piece_offset = 0
    for slot, start, count in layout:
        name = manifest.parameter_of(slot)
        if name in manifest.blanking:
            if start == SPARSE:
                return np.arange(count)  # any of them may; each update says which
            width = math.prod(manifest.parameters[name][1:])
            in_parameter = np.array(manifest.blanking[name])[:, None] * width + np.arange(width)
            in_piece = in_parameter.ravel() - start
            found.append(piece_offset + in_piece[(in_piece >= 0) & (in_piece < count)])
        piece_offset += blocks(count) * BLOCK
    return np.concatenate(found)
