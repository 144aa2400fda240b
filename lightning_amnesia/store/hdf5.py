"""HDF5 files whose datasets are contiguous, so that they can be written, read and erased by offset.

h5py only lays out the header, in memory. It never opens a file of the store: a full disk cannot crash it, a
forked worker cannot inherit it, and no link or declared size in a file from elsewhere is ever followed.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from lightning_amnesia.store.disk import Bytes

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_HEADER_BYTES = 8192


class _HeaderOnly(io.BytesIO):
    """An in-memory file that keeps only the header. Past that, HDF5 may write nothing but zeros."""

    def write(self, data: "ReadableBuffer") -> int:
        data, position = bytes(data), self.tell()
        room = max(0, MAX_HEADER_BYTES - position)
        if any(data[room:]):
            raise RuntimeError("This h5py lays out its files in a way that we do not know.")
        if room:
            super().write(data[:room])
        self.seek(position + len(data))
        return len(data)


def frame(datasets: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> tuple[bytes, dict[str, int]]:
    """The header of a file with these (shape, dtype) datasets, and where each one's bytes belong after it."""
    return _frame(tuple(datasets.items()))


@lru_cache(64)
def _frame(datasets: tuple[tuple[str, tuple[tuple[int, ...], np.dtype]], ...]) -> tuple[bytes, dict[str, int]]:
    import h5py

    image = _HeaderOnly()
    with h5py.File(image, "w", libver=("earliest", "v110"), alignment_threshold=1, alignment_interval=8) as file:
        made = {name: file.create_dataset(name, *kind, fill_time="never", track_times=False) for name, kind in datasets}
        file.flush()
        for dataset in made.values():
            if dataset.size:  # the first write gives a dataset its place, after all the metadata
                dataset[(0,) * dataset.ndim] = np.zeros((), dataset.dtype)
        offsets = {name: dataset.id.get_offset() if dataset.size else 0 for name, dataset in made.items()}
    end = min((offset for offset in offsets.values() if offset), default=MAX_HEADER_BYTES)
    if any(image.getvalue()[end:]):
        raise RuntimeError("This h5py lays out its files in a way that we do not know.")
    return image.getvalue()[:end].ljust(end, b"\0"), offsets


def pack(datasets: Mapping[str, Sequence[np.ndarray]]) -> tuple[Iterator[Bytes], dict[str, list[int]]]:
    """A whole file, each dataset being its 1-D pieces end to end, and each dataset's [offset, length]."""
    lengths = {name: sum(len(piece) for piece in pieces) for name, pieces in datasets.items()}
    header, offsets = frame({name: ((lengths[name],), pieces[0].dtype) for name, pieces in datasets.items()})

    def parts() -> Iterator[Bytes]:
        yield header
        position = len(header)
        for name in sorted((name for name in datasets if lengths[name]), key=offsets.__getitem__):
            yield bytes(offsets[name] - position)
            position = offsets[name]
            for piece in datasets[name]:
                yield np.ascontiguousarray(piece).view(np.uint8)
                position += piece.nbytes

    return parts(), {name: [offsets[name], lengths[name]] for name in datasets}


def unpack(data: Bytes, place: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    offset, length = place
    return np.frombuffer(data, dtype, length, offset)
