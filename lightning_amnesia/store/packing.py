"""Large tensors of old models in fewer bits. Each block of values has a scale of its own."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.store.format import BLOCK, SMALLEST_PACKED, blocks

_TINY = 1e-30
_CHUNK = 512  # blocks


class Packed(NamedTuple):
    codes: Tensor  # whole blocks
    scales: Tensor  # float32; for `positive`, a pair per block


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= SMALLEST_PACKED


def _chunks_of(tensor: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield some blocks at a time, as copies that fit the cache. The last value fills up the last block."""
    flat = tensor.detach().reshape(-1).cpu()
    buffer = torch.empty(min(_CHUNK, blocks(len(flat))), BLOCK)
    for number, part in enumerate(flat.split(_CHUNK * BLOCK)):
        values = buffer[: blocks(len(part))]
        values.view(-1)[: len(part)], values.view(-1)[len(part) :] = part, part[-1]
        yield slice(number * _CHUNK, number * _CHUNK + len(values)), values


def signed(tensor: Tensor) -> Packed:
    """int16: each value is within 1/65,534 of its block's largest."""
    codes, scales = torch.empty(blocks(tensor.numel()), BLOCK, dtype=torch.int16), torch.empty(blocks(tensor.numel()))
    for span, values in _chunks_of(tensor):
        scales[span] = torch.maximum(values.amax(1), -values.amin(1)).div_(32767)
        codes[span] = values.div_(scales[span].clamp(min=_TINY)[:, None]).round_()
    return Packed(codes.view(-1), scales)


def positive(tensor: Tensor) -> Packed:
    """uint8, evenly spaced in the logarithm: for second moments, of which only the ratios matter."""
    codes, scales = (
        torch.empty(blocks(tensor.numel()), BLOCK, dtype=torch.uint8),
        torch.empty(blocks(tensor.numel()), 2),
    )
    for span, values in _chunks_of(tensor):
        np.log(values.clamp_(min=_TINY).numpy(), out=values.numpy())  # several times as fast as torch's
        low = values.amin(1, keepdim=True)
        step = values.sub_(low).amax(1, keepdim=True).div_(255)
        codes[span], scales[span] = values.div_(step.clamp(min=_TINY)).round_(), torch.cat([low, step], 1)
    return Packed(codes.view(-1), scales.view(-1))


def unpack(packed: Packed, count: int) -> Tensor:
    values = packed.codes.view(-1, BLOCK).float()
    if packed.codes.dtype == torch.int16:
        return values.mul_(packed.scales[:, None]).view(-1)[:count]
    low, step = packed.scales.view(-1, 2, 1).unbind(1)
    return values.mul_(step).add_(low).exp_().view(-1)[:count]
