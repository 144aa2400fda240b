"""Updates as bytes: float32 values, or one float32 scale per block followed by the quantised values."""

import torch
from torch import Tensor

from lightning_amnesia.store.format import BLOCK, BLOCK_BYTES

_LEVELS = {"int8": 127, "int4": 7}
_TINY = 1e-30  # keeps the reciprocal of an all-zero block's scale finite


def _sections(update: Tensor, codec: str) -> tuple[Tensor, Tensor]:
    count = len(update) // BLOCK_BYTES[codec]
    return update[: 4 * count].view(torch.float32), update[4 * count :].view(torch.int8).view(count, -1)


def encode(values: Tensor, scratch: Tensor, update: Tensor, first: int, codec: str) -> None:
    """Write (blocks, BLOCK) `values` into the uint8 `update`, from block `first`. Overwrites `values` and `scratch`."""
    span = slice(first, first + len(values))
    if codec == "float32":
        update.view(torch.float32).view(-1, BLOCK)[span].copy_(values)
        return
    scales, codes = _sections(update, codec)
    scale = torch.amax(torch.abs(values, out=scratch), 1, out=scales[span]).div_(_LEVELS[codec])
    values.mul_(scale.clamp(min=_TINY).reciprocal_()[:, None]).round_()
    if codec == "int4":  # a block's first half goes in the high nibbles, its second half, plus 8, in the low ones
        high, low = values.chunk(2, 1)
        values = low.add_(high, alpha=16).add_(8)
    codes[span].copy_(values)


def decode(update: Tensor, first: int, values: Tensor, codec: str) -> None:
    """Fill (blocks, BLOCK) `values` from the uint8 `update`, from block `first`."""
    span = slice(first, first + len(values))
    if codec == "float32":
        values.copy_(update.view(torch.float32).view(-1, BLOCK)[span])
        return
    scales, codes = _sections(update, codec)
    codes = codes[span]
    if codec == "int4":
        codes = torch.cat([codes >> 4, (codes & 15) - 8], 1)
    values.copy_(codes).mul_(scales[span, None])
