"""Tensors in fewer bits: the codecs of stored updates, and the packing of a snapshot's large tensors.

Both quantise blocks of `BLOCK` values, each with a float32 scale of its own. An update has all its scales first.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store.format import BLOCK, BLOCK_BYTES, blocks

CHUNK_BLOCKS = 512  # how many are converted at once: few enough for the processor's cache
_LEVELS = {"int8": 127, "int4": 7}
_TINY = 1e-30  # keeps the reciprocal of an all-zero block's scale finite


def _scales_and_codes(update: Tensor, codec: str) -> tuple[Tensor, Tensor]:
    count = len(update) // BLOCK_BYTES[codec]
    return update[: 4 * count].view(torch.float32), update[4 * count :].view(torch.int8).view(count, -1)


def encode(values: Tensor, scratch: Tensor, update: Tensor, first: int, codec: str) -> None:
    """Write (blocks, BLOCK) `values` into the uint8 `update`, from block `first`. Overwrites `values` and `scratch`."""
    span = slice(first, first + len(values))
    if codec == "float32":
        update.view(torch.float32).view(-1, BLOCK)[span].copy_(values)
        return
    scales, codes = _scales_and_codes(update, codec)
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
    scales, codes = _scales_and_codes(update, codec)
    codes = codes[span]
    if codec == "int4":
        codes = torch.cat([codes >> 4, (codes & 15) - 8], 1)
    values.copy_(codes).mul_(scales[span, None])


class Packed(NamedTuple):
    codes: Tensor  # flat, in whole blocks
    scales: Tensor  # float32; `pack_positive` has two for each block


def _chunks_of(tensor: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield a slice of block numbers and a copy of those blocks' values. The last block is padded by its last value."""
    flat = tensor.detach().reshape(-1).cpu()
    buffer = torch.empty(min(CHUNK_BLOCKS, blocks(len(flat))), BLOCK)
    for number, part in enumerate(flat.split(CHUNK_BLOCKS * BLOCK)):
        values = buffer[: blocks(len(part))]
        values.view(-1)[: len(part)] = part
        values.view(-1)[len(part) :] = part[-1]
        first = number * CHUNK_BLOCKS
        yield slice(first, first + len(values)), values


def pack_signed(tensor: Tensor) -> Packed:
    """Quantise weights to int16. A value's error is at most 1/65,534 of its block's largest value."""
    count = blocks(tensor.numel())
    codes = torch.empty(count, BLOCK, dtype=torch.int16)
    scales = torch.empty(count)
    for span, values in _chunks_of(tensor):
        scales[span] = torch.maximum(values.amax(1), -values.amin(1)).div_(32767)
        codes[span] = values.div_(scales[span].clamp(min=_TINY)[:, None]).round_()
    return Packed(codes.view(-1), scales)


def pack_positive(tensor: Tensor) -> Packed:
    """Quantise the logarithm to uint8. This suits second moments, of which only the ratios matter."""
    count = blocks(tensor.numel())
    codes = torch.empty(count, BLOCK, dtype=torch.uint8)
    scales = torch.empty(count, 2)
    for span, values in _chunks_of(tensor):
        np.log(values.clamp_(min=_TINY).numpy(), out=values.numpy())  # several times as fast as torch's
        low = values.amin(1, keepdim=True)
        step = values.sub_(low).amax(1, keepdim=True).div_(255)
        codes[span] = values.div_(step.clamp(min=_TINY)).round_()
        scales[span] = torch.cat([low, step], 1)
    return Packed(codes.view(-1), scales.view(-1))


def unpack(packed: Packed, count: int) -> Tensor:
    """Return the first `count` values of a tensor from `pack_signed` or `pack_positive`, as flat float32."""
    values = packed.codes.view(-1, BLOCK).float()
    if packed.codes.dtype == torch.int16:
        return values.mul_(packed.scales[:, None]).view(-1)[:count]
    low, step = packed.scales.view(-1, 2, 1).unbind(1)
    return values.mul_(step).add_(low).exp_().view(-1)[:count]
