"""Large tensors of old models in fewer bits. Each block of values has a scale of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_amnesia.store.format import BLOCK, SMALLEST_PACKED, blocks

_TINY = 1e-30


class Packed(NamedTuple):
    codes: Tensor  # whole blocks
    scales: Tensor  # float32; for `positive`, a pair per block


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= SMALLEST_PACKED


def _blocks_of(tensor: Tensor) -> Tensor:
    """The last value fills up the last block, so that its range stays the same."""
    flat = tensor.detach().reshape(-1).to("cpu", torch.float32)
    return torch.cat([flat, flat[-1:].expand(blocks(len(flat)) * BLOCK - len(flat))]).view(-1, BLOCK)


def signed(tensor: Tensor) -> Packed:
    """int16: each value is within 1/65,534 of its block's largest."""
    values = _blocks_of(tensor)
    scales = torch.maximum(values.amax(1), -values.amin(1)).div_(32767)
    return Packed(values.div_(scales.clamp(min=_TINY)[:, None]).round_().to(torch.int16).view(-1), scales)


def positive(tensor: Tensor) -> Packed:
    """uint8, evenly spaced in the logarithm: for second moments, of which only the ratios matter."""
    values = _blocks_of(tensor).clamp_(min=_TINY).log_()
    low = values.amin(1, keepdim=True)
    step = values.sub_(low).amax(1, keepdim=True).div_(255)
    codes = values.div_(step.clamp(min=_TINY)).round_().to(torch.uint8)
    return Packed(codes.view(-1), torch.cat([low, step], 1).view(-1))


def unpack(packed: Packed, count: int) -> Tensor:
    values = packed.codes.view(-1, BLOCK).float()
    if packed.codes.dtype == torch.int16:
        return values.mul_(packed.scales[:, None]).view(-1)[:count]
    low, step = packed.scales.view(-1, 2, 1).unbind(1)
    return values.mul_(step).add_(low).exp_().view(-1)[:count]
