"""What steers an inversion towards a picture, and away from noise that only the model responds to.

Images are (restart, ..., height, width), with values from -1 to 1.
"""

import torch
from torch import Tensor
from torch.nn import functional

RATE = 0.1  # the root mean square of the model's part of the first step
MOMENTUM = 0.9  # averages the jitter out of the gradient, or the penalties would erase a faint memory
_WARP = 0.15  # the largest shift as a share of half the side, and the largest stretch or shear
_NOISE = 0.3  # its standard deviation
_WEIGHT = 0.4  # of each penalty, against a gradient whose root mean square is 1
_EDGE = 0.2  # below this difference between neighbours, total variation is rounded off


def jittered(images: Tensor) -> Tensor:
    """Each image warped a little and noised. A shape survives that, and an adversarial pattern does not."""
    planes = images.reshape(len(images), -1, *images.shape[-2:])
    warps = torch.eye(2, 3) + _WARP * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = functional.affine_grid(warps, list(planes.shape), align_corners=False)
    warped = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return warped.reshape(images.shape) + _NOISE * torch.randn_like(images)


def penalty(images: Tensor, background: float) -> Tensor:
    """Total variation, plus the distance from a plain background."""
    across = functional.pad(images.diff(dim=-1), (0, 1))
    down = functional.pad(images.diff(dim=-2), (0, 0, 0, 1))
    return _WEIGHT * ((across**2 + down**2 + _EDGE**2).sqrt().sum() + (images - background).abs().sum())


def denoise_and_sharpen(images: Tensor) -> Tensor:
    """The paper's processing: a 3×3 median, then an unsharp mask."""

    def windows(planes: Tensor) -> Tensor:
        return functional.pad(planes, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)

    smooth = windows(images.reshape(-1, 1, *images.shape[-2:])).median(-1).values
    return (2 * smooth - windows(smooth).mean(-1)).reshape(images.shape)
