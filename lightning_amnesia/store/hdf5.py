"""HDF5 files whose datasets are contiguous, so that they can be written, read and erased by offset.

h5py only lays out the header, in memory. It never opens a file of the store: a full disk cannot crash it, a
forked worker cannot inherit it, and no link or declared size in a file from elsewhere is ever followed.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from lightning_amnesia.store.disk import Bytes, File, write_file

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_HEADER_BYTES = 8192
_UNKNOWN_LAYOUT = "This version of h5py puts metadata after the data, which we do not support. Install another version."


class _HeaderOnly(io.BytesIO):
    """An in-memory file that keeps only the header. Past that, HDF5 may write nothing but zeros."""

    def write(self, data: "ReadableBuffer") -> int:
        data = bytes(data)
        position = self.tell()
        room = max(0, MAX_HEADER_BYTES - position)
        if any(data[room:]):
            raise RuntimeError(_UNKNOWN_LAYOUT)
        if room:
            super().write(data[:room])
        self.seek(position + len(data))
        return len(data)


@lru_cache(64)
def frame(*datasets: tuple[str, tuple[int, ...], np.dtype]) -> tuple[bytes, dict[str, int]]:
    """Return the header of a file with these (name, shape, dtype) datasets, and the offset of each one's data."""
    import h5py

    image = _HeaderOnly()
    with h5py.File(image, "w", libver=("earliest", "v110"), alignment_threshold=1, alignment_interval=8) as file:
        made = {
            name: file.create_dataset(name, shape, dtype, fill_time="never", track_times=False)
            for name, shape, dtype in datasets
        }
        file.flush()
        for dataset in made.values():
            if dataset.size:  # the first write gives a dataset its place, after all the metadata
                dataset[(0,) * dataset.ndim] = np.zeros((), dataset.dtype)
        offsets = {name: dataset.id.get_offset() if dataset.size else 0 for name, dataset in made.items()}
    end = min((offset for offset in offsets.values() if offset), default=MAX_HEADER_BYTES)
    if any(image.getvalue()[end:]):
        raise RuntimeError(_UNKNOWN_LAYOUT)
    return image.getvalue()[:end].ljust(end, b"\0"), offsets


def write(path: Path, datasets: Mapping[str, Sequence[np.ndarray]]) -> File:
    """Write a file in which each dataset is its 1-D pieces end to end, and return its entry for the manifest."""
    lengths = {name: sum(len(piece) for piece in pieces) for name, pieces in datasets.items()}
    header, offsets = frame(*((name, (lengths[name],), pieces[0].dtype) for name, pieces in datasets.items()))

    def parts() -> Iterator[Bytes]:
        yield header
        position = len(header)
        for name in sorted((name for name in datasets if lengths[name]), key=offsets.__getitem__):
            yield bytes(offsets[name] - position)
            position = offsets[name]
            for piece in datasets[name]:
                yield np.ascontiguousarray(piece).view(np.uint8)
                position += piece.nbytes

    return replace(write_file(path, parts()), datasets={name: [offsets[name], lengths[name]] for name in datasets})


def unpack(data: Bytes, place: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return the dataset at the [offset, length] `place` in a file's bytes, without copying it."""
    offset, length = place
    return np.frombuffer(data, dtype, length, offset)
