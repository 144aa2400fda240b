"""Model inversion: finding inputs that a model takes for a class, and scoring how much they look like that class."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import trange

from lightning_amnesia.audits.intervals import Estimate, proportion
from lightning_amnesia.audits.likeness import Examples
from lightning_amnesia.audits.observation import check_model
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import default_predict
from lightning_amnesia.evaluation.predictions import class_logits
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch

# The image prior steers an inversion towards a picture, and away from noise that only the model responds to. It works
# on images of shape (restarts, ..., height, width), scaled to values from -1 to 1.
_RATE = 0.1  # the root mean square of the model's part of the first step
_MOMENTUM = 0.9  # averages the jitter out of the gradient, or the penalties would erase a faint memory
_WARP = 0.15  # the jitter's largest shift as a share of half the side, and its largest stretch or shear
_NOISE = 0.3  # the standard deviation of the jitter's noise
_PENALTY_WEIGHT = 0.4  # against a gradient whose root mean square is 1
_EDGE = 0.2  # below this difference between neighbouring pixels, total variation is rounded off


@dataclass(frozen=True, eq=False)
class Inversion:
    """The images that `invert` found, and their scores. Scores that need a judge or examples are None without them."""

    target: int
    images: Tensor = field(repr=False)
    model_probability: float  # the inverted model's own mean probability of the target
    score: float | None = None  # the judge's mean probability of the target
    noise_score: float | None = None  # the same for the starting noise, as a baseline
    recognised: Estimate | None = None  # the share of images that the judge puts in the target class
    likeness: float | None = None  # the images' mean correlation with the nearest real example of the class
    real_likeness: float | None = None  # the same for the real examples among themselves
    lookalikes: Estimate | None = None  # the share of images that resemble real examples of the class

    def grid(self, columns: int = 12) -> Tensor:
        """Return all images side by side, each stretched to full contrast, as uint8 of shape (3, height, width)."""
        images = self.images.nan_to_num()
        while images.ndim < 4:
            images = images.unsqueeze(1)
        if images.shape[1] != 3:
            images = images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        low = images.amin((1, 2, 3), keepdim=True)
        high = images.amax((1, 2, 3), keepdim=True)
        tiles = functional.pad((images - low) / (high - low).clamp(min=1e-12), (1, 1, 1, 1), value=1)
        columns = min(columns, len(tiles))
        blanks = tiles.new_ones(-len(tiles) % columns, *tiles.shape[1:])
        rows = [torch.cat(list(row), 2) for row in torch.cat([tiles, blanks]).split(columns)]
        return (torch.cat(rows, 1) * 255).round().byte()

    def png(self, columns: int = 12) -> bytes:
        """Return the grid as a PNG file's content."""
        content = io.BytesIO()
        Image.fromarray(self.grid(columns).permute(1, 2, 0).numpy()).save(content, "PNG")
        return content.getvalue()

    def save(self, path: str | os.PathLike[str], columns: int = 12) -> Path:
        """Write the grid to a .png file."""
        path = Path(path)
        if path.suffix.lower() != ".png":
            raise AmnesiaError(f"Cannot save an inversion as '{path.name}'. End the name in .png.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.png(columns))
        except OSError as error:
            raise AmnesiaError(f"Cannot write {path}: {error}. Choose another path.") from error
        return path


def invert(
    model: nn.Module,
    target: int,
    *,
    shape: Sequence[int],
    judge: nn.Module | None = None,
    steps: int = 1000,
    restarts: int = 12,
    step_size: float = 1.0,
    process_every: int | None = 500,
    bounds: tuple[float, float] = (-1.0, 1.0),
    start: float | None = None,
    seed: int = 0,
    progress: bool = True,
    examples: Iterable[Batch] | None = None,
    prior: bool = True,
) -> Inversion:
    """Find inputs that `model` takes for class `target`, starting from slight noise.

    Args:
        shape: the shape of one input, such as (1, 28, 28). If it has a height and a width, it is taken for an image.
        examples: batches of real (inputs, labels) of this and other classes, to score the result against.
        judge: an independent classifier that knows the class and takes the same inputs.
        restarts: how many inputs to find.
        step_size: scales every step.
        prior: False drops the jitter and the penalties that images get, which leaves the paper's attack.
        process_every: steps between rounds of denoising and sharpening, which images alone get; None for never.
        bounds: the range of input values.
        start: the background's value; by default the median of `examples`, or else the middle of `bounds`.
    """
    check_model("model", model)
    if judge is not None:
        check_model("judge", judge)
        if judge is model:
            raise AmnesiaError("A model cannot judge its own inversion. Pass a separately trained classifier.")
    if steps < 1 or restarts < 1 or not step_size > 0 or (process_every is not None and process_every < 1):
        raise AmnesiaError("steps, restarts, step_size and process_every must be positive. Pass larger values.")
    if not bounds[0] < bounds[1] or not 1 <= len(shape) <= 3:
        raise AmnesiaError(
            f"Cannot invert with {bounds=} and {shape=}. Pass (low, high), and one input's 1 to 3 sizes."
        )
    real = None if examples is None else Examples(examples, target, shape, bounds)
    if start is None:
        start = sum(bounds) / 2 if real is None else real.background
    uses_prior = prior and len(shape) > 1 and min(shape[-2:]) > 1
    with isolate_rng(seed), evaluating(model), torch.enable_grad():
        noise = (start + 0.01 * (bounds[1] - bounds[0]) * torch.randn(restarts, *shape)).clamp(*bounds)
        images = noise  # stays on the CPU, where warping has a deterministic gradient
        velocity = torch.zeros_like(images)
        for step in trange(1, steps + 1, desc="Inverting", disable=not progress, delay=2, leave=False):
            if uses_prior:
                change, velocity = _step_with_prior(model, images, target, bounds, start, velocity)
                change = change * (1 - (step - 1) / steps)
            else:
                change = _plain_step(model, images, target)
            images = (images + step_size * change).clamp(*bounds)
            if process_every and step % process_every == 0 and step < steps and len(shape) > 1:
                images = _denoise_and_sharpen(images).clamp(*bounds)
        if not images.isfinite().all():
            raise AmnesiaError("The model's gradients are NaN, so it cannot be inverted. Check its weights.")
        inversion = Inversion(target, images, float(_probabilities(model, images, target)[:, target].mean()))
        if judge is not None:
            judged = _probabilities(judge, images, target)
            inversion = replace(
                inversion,
                score=float(judged[:, target].mean()),
                noise_score=float(_probabilities(judge, noise, target)[:, target].mean()),
                recognised=proportion(int((judged.argmax(1) == target).sum()), restarts),
            )
    if real is None:
        return inversion
    likeness, lookalikes = real.compare(images)
    return replace(inversion, likeness=likeness, real_likeness=real.likeness, lookalikes=lookalikes)


def _plain_step(model: nn.Module, images: Tensor, target: int) -> Tensor:
    """Return the gradient of the target's log-probability, as in the paper's attack."""
    images = images.detach().requires_grad_()
    return torch.autograd.grad(_log_probabilities(model, images, target)[:, target].sum(), images)[0]


def _step_with_prior(
    model: nn.Module, images: Tensor, target: int, bounds: tuple[float, float], background: float, velocity: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a step up the class's log-odds, which never saturate, and the new velocity.

    The step is normalised, so that an unsure model is attacked just as hard.
    """
    middle = sum(bounds) / 2
    radius = (bounds[1] - bounds[0]) / 2
    scaled = ((images - middle) / radius).requires_grad_()
    logits = _log_probabilities(model, middle + radius * _jittered(scaled), target)
    others = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1).logsumexp(1)
    (ascent,) = torch.autograd.grad((logits[:, target] - others).sum(), scaled)
    velocity = _MOMENTUM * velocity + _normalised(ascent)
    (descent,) = torch.autograd.grad(_penalty(scaled, (background - middle) / radius), scaled)
    return _RATE * radius * (_normalised(velocity) - descent), velocity


def _jittered(images: Tensor) -> Tensor:
    """Warp each image a little and add noise. A shape survives that, and an adversarial pattern does not."""
    planes = images.reshape(len(images), -1, *images.shape[-2:])
    warps = torch.eye(2, 3) + _WARP * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = functional.affine_grid(warps, list(planes.shape), align_corners=False)
    warped = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return warped.reshape(images.shape) + _NOISE * torch.randn_like(images)


def _penalty(images: Tensor, background: float) -> Tensor:
    """Return the images' total variation, plus their distance from a plain background."""
    across = functional.pad(images.diff(dim=-1), (0, 1))
    down = functional.pad(images.diff(dim=-2), (0, 0, 0, 1))
    return _PENALTY_WEIGHT * ((across**2 + down**2 + _EDGE**2).sqrt().sum() + (images - background).abs().sum())


def _denoise_and_sharpen(images: Tensor) -> Tensor:
    """Apply the paper's processing: a 3×3 median filter, then an unsharp mask."""

    def windows(planes: Tensor) -> Tensor:
        return functional.pad(planes, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)

    smooth = windows(images.reshape(-1, 1, *images.shape[-2:])).median(-1).values
    return (2 * smooth - windows(smooth).mean(-1)).reshape(images.shape)


def _normalised(images: Tensor) -> Tensor:
    """Scale each image to a root mean square of 1."""
    flat = images.flatten(1)
    return (functional.normalize(flat, eps=1e-30) * flat.shape[1] ** 0.5).view_as(images)


def _log_probabilities(model: nn.Module, images: Tensor, target: int) -> Tensor:
    name = type(model).__name__
    weight = typical_weight(model)
    try:
        inputs = images.to(weight.device, weight.dtype)
        logits, _ = default_predict(model, (inputs, torch.zeros(len(images), dtype=torch.long)))
    except RuntimeError as error:
        raise AmnesiaError(f"{name} fails on inputs of shape {tuple(images.shape)}: {error}. Check `shape`.") from error
    logits = class_logits(logits.reshape(len(images), -1))
    if not 0 <= target < logits.shape[1]:
        raise AmnesiaError(f"{name} has no class {target}. Pass a target from 0 to {logits.shape[1] - 1}.")
    return logits.log_softmax(1)


def _probabilities(model: nn.Module, images: Tensor, target: int) -> Tensor:
    with evaluating(model), torch.no_grad():
        return _log_probabilities(model, images, target).exp().cpu()
