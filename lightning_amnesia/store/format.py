"""The tables and sizes of store format 5. docs/format.md is the specification."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

VERSION = 5
BLOCK = 256  # values that share a scale; every tensor starts on a block
SMALLEST_PACKED = 1 << 14  # values; in old models, smaller tensors keep their precision
BLOCK_BYTES = {"float32": 4 * BLOCK, "int8": BLOCK + 4, "int4": BLOCK // 2 + 4}

SPARSE = -1  # as the start of a layout's only piece: it holds some rows of a table, and then their numbers
ROW_NUMBER = np.dtype("<i4")

TRAINING, REPAIR = 0, 1
STEP = np.dtype([("samples", "<u4"), ("batches", "<u4"), ("kind", "<u4")])
SAMPLE = np.dtype("<u4")
UPDATE = np.dtype([("serial", "<i8"), ("segment", "<u4"), ("row", "<u4"), ("checksum", "<u8")])
TERM = np.dtype(
    [
        ("serial", "<i8"),
        ("first", "<u4"),
        ("count", "<u4"),
        ("beta", "<f8"),
        ("lead", "<f8"),
        ("carry", "<f8"),
        ("intake", "<f8"),
    ]
)
RATE = np.dtype([("rate", "<f8"), ("coupled", "<f8"), ("decoupled", "<f8")])  # one beside each TERM
SCALING = np.dtype([("serial", "<i8"), ("slot", "<u4"), ("factor", "<f8")])
AVERAGING = np.dtype([("serial", "<i8"), ("fraction", "<f8")])
BATCH = np.dtype(  # what one loader of one rank gave to a batch
    [
        ("serial", "<i8"),
        ("global_step", "<i8"),
        ("epoch", "<u4"),
        ("stage", "<u4"),
        ("loader", "<u2"),
        ("starts", "<i2"),
        ("samples", "<u4"),
    ]
)
SETTINGS = np.dtype(  # of one parameter group in one step
    [
        ("serial", "<i8"),
        ("optimizer", "<u4"),
        ("group", "<u4"),
        ("lr", "<f8"),
        ("momentum", "<f8"),
        ("beta2", "<f8"),
        ("weight_decay", "<f8"),
    ]
)
VARIANT = 32  # an item is a sample's number, and above this bit which of that sample's items it is
NUMBER = (1 << VARIANT) - 1
FINGERPRINT = np.dtype([("sample", "<u4"), ("checksums", "<u4", (3,))])
SKETCH = 16
WITNESS = np.dtype(  # what a training step saw and left
    [("serial", "<i8"), ("weights", "<u8"), ("batch", "<u8"), ("sketch", "<f4", (SKETCH,))]
)
GENERATORS = np.dtype([("serial", "<i8"), ("starts", "<u8"), ("data", "u1", (240,))])  # a piece of their states


class Starts(IntEnum):
    """The largest unit of training that begins with an entry of `batches`."""

    NO_STEP = -1  # it came after the step with its serial, and no step followed before a commit
    LOADER = 0
    RANK = 1
    BATCH = 2
    WINDOW = 3  # the batches whose gradients are accumulated
    EPOCH = 4
    FIT = 5  # with new optimisers; a resumed fit is none


def blocks(count: int) -> int:
    return -(-count // BLOCK)


def update_bytes(counts: Iterable[int], codec: str) -> int:
    """The size of a stored update that holds tensors with these numbers of values."""
    return sum(blocks(count) for count in counts) * BLOCK_BYTES[codec]


def readable(size: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
