"""The tables and sizes of the store's format. docs/format.md is the specification.

A serial numbers every optimiser step that was ever recorded, from 0. A slot numbers an (optimiser, parameter) pair.
"""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

VERSION = 5
BLOCK = 256  # values that share a scale; every tensor starts on a block
SMALLEST_PACKED = 1 << 14  # values; a snapshot keeps smaller tensors in full precision
BLOCK_BYTES = {"float32": 4 * BLOCK, "int8": BLOCK + 4, "int4": BLOCK // 2 + 4}

SPARSE = -1  # the start of a layout's only piece, if the update holds some rows of an embedding and then their numbers
ROW_NUMBER = np.dtype("<i4")

TRAINING, REPAIR = 0, 1  # the kinds of step
STEP = np.dtype([("samples", "<u4"), ("batches", "<u4"), ("kind", "<u4")])
SAMPLE = np.dtype("<u4")
UPDATE = np.dtype([("serial", "<i8"), ("segment", "<u4"), ("row", "<u4"), ("checksum", "<u8")])  # where one is stored
TERM = np.dtype(  # how a step's momentum worked for `count` slots from `first`; reach.py has the formula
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
RATE = np.dtype([("rate", "<f8"), ("coupled", "<f8"), ("decoupled", "<f8")])  # lr and weight decay, for each TERM
SCALING = np.dtype([("serial", "<i8"), ("slot", "<u4"), ("factor", "<f8")])  # a parameter was scaled before that step
AVERAGING = np.dtype([("serial", "<i8"), ("fraction", "<f8")])  # an update of the weights' moving average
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
# A dataset may have several items for one sample. An item is coded as `sample number + (variant << VARIANT_SHIFT)`.
VARIANT_SHIFT = 32
SAMPLE_MASK = (1 << VARIANT_SHIFT) - 1  # `item & SAMPLE_MASK` is the sample's number
FINGERPRINT = np.dtype([("sample", "<u4"), ("checksums", "<u4", (3,))])
SKETCH = 16  # weights whose values a witness keeps
WITNESS = np.dtype(  # checksums of a training step's batch and resulting weights, which a replay must match
    [("serial", "<i8"), ("weights", "<u8"), ("batch", "<u8"), ("sketch", "<f4", (SKETCH,))]
)
GENERATORS = np.dtype([("serial", "<i8"), ("starts", "<u8"), ("data", "u1", (240,))])  # a piece of the random states

INDEX_TABLES: dict[str, np.dtype] = {  # the datasets of an index file
    "steps": STEP,
    "samples": SAMPLE,
    "rows": UPDATE,
    "terms": TERM,
    "rates": RATE,
    "scalings": SCALING,
    "averaging": AVERAGING,
    "batches": BATCH,
    "batch_samples": SAMPLE,
    "variants": SAMPLE,
    "settings": SETTINGS,
    "witnesses": WITNESS,
    "generators": GENERATORS,
}


class Starts(IntEnum):
    """The largest unit of training that begins with an entry of `batches`."""

    NO_STEP = -1  # the batch came after the step with its serial, and no step followed before a commit
    LOADER = 0
    RANK = 1
    BATCH = 2
    WINDOW = 3  # the batches whose gradients are accumulated
    EPOCH = 4
    FIT = 5  # with new optimisers; a resumed fit does not count


def blocks(count: int) -> int:
    """Return how many blocks hold `count` values."""
    return (count + BLOCK - 1) // BLOCK


def update_bytes(counts: Iterable[int], codec: str) -> int:
    """Return the size of a stored update that holds tensors with these numbers of values."""
    return sum(blocks(count) for count in counts) * BLOCK_BYTES[codec]


def readable(size: float) -> str:
    """Return a number of bytes as text, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
