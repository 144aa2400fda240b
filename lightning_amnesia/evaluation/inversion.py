"""The paper's model inversion: rebuild a class's look from the model alone, and let another classifier score it."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import trange

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import default_predict, to_model
from lightning_amnesia.evaluation.intervals import Estimate, proportion
from lightning_amnesia.evaluation.observation import check_model
from lightning_amnesia.frameworks import evaluating, isolate_rng


@dataclass(frozen=True, eq=False)
class Inversion:
    """Every restart's image, and what the judge makes of them. The judge's fields are None without one."""

    target: int
    images: Tensor = field(repr=False)
    model_probability: float  # the inverted model's own mean probability of the target
    score: float | None  # the judge's mean probability of the target
    noise_score: float | None  # the same for the starting noise: what no knowledge scores
    recognised: Estimate | None  # the share of images that the judge puts in the target class

    def grid(self, columns: int = 12) -> Tensor:
        """All images side by side, each stretched to full contrast, as bytes of shape (3, height, width)."""
        images = self.images.nan_to_num()
        images = images.reshape(len(images), *[1] * (4 - images.ndim), *images.shape[1:])
        images = images if images.shape[1] == 3 else images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
        tiles = functional.pad((images - low) / (high - low).clamp(min=1e-12), (1, 1, 1, 1), value=1)
        columns = min(columns, len(tiles))
        tiles = torch.cat([tiles, tiles.new_ones(-len(tiles) % columns, *tiles.shape[1:])])
        return (torch.cat([torch.cat(list(row), 2) for row in tiles.split(columns)], 1) * 255).round().byte()

    def png(self, columns: int = 12) -> bytes:
        """The grid as a PNG file's content."""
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
) -> Inversion:
    """Descend the loss of class `target` on the input, from slight noise.

    Args:
        shape: of one input, such as (1, 28, 28).
        judge: an independent classifier that knows the class and takes the same inputs.
        process_every: steps between rounds of denoising and sharpening, which images alone get; None for never.
        bounds: the range of input values.
        start: the value that the noise is added to; by default the middle of `bounds`.
    """
    check_model("model", model)
    if judge is not None:
        check_model("judge", judge)
        if judge is model:
            raise AmnesiaError("A model cannot judge its own inversion. Pass a separately trained classifier.")
    if min(steps, restarts, 1 if process_every is None else process_every) < 1 or not step_size > 0:
        raise AmnesiaError("steps, restarts, step_size and process_every must be positive. Pass larger values.")
    if not bounds[0] < bounds[1] or not 1 <= len(shape) <= 3:
        raise AmnesiaError(
            f"Cannot invert with {bounds=} and {shape=}. Pass (low, high), and one input's 1 to 3 sizes."
        )
    with isolate_rng(seed), evaluating(model), torch.enable_grad():
        level = sum(bounds) / 2 if start is None else start
        noise = (level + 0.01 * (bounds[1] - bounds[0]) * torch.randn(restarts, *shape)).clamp(*bounds)
        images = to_model(noise, model)
        for step in trange(1, steps + 1, desc="Inverting", disable=not progress, delay=2, leave=False):
            images = images.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(_log_probabilities(model, images, target)[:, target].sum(), images)
            images = (images.detach() + step_size * gradient).clamp(*bounds)
            if process_every and step % process_every == 0 and step < steps and len(shape) > 1:
                images = _denoise_and_sharpen(images).clamp(*bounds)
        images = images.float().cpu()
        if not images.isfinite().all():
            raise AmnesiaError("The model's gradients are NaN, so it cannot be inverted. Check its weights.")
        own = float(_probabilities(model, images, target)[:, target].mean())
        if judge is None:
            return Inversion(target, images, own, None, None, None)
        judged, baseline = (_probabilities(judge, inputs, target) for inputs in (images, noise))
    recognised = proportion(int((judged.argmax(1) == target).sum()), restarts)
    return Inversion(
        target, images, own, float(judged[:, target].mean()), float(baseline[:, target].mean()), recognised
    )


def _log_probabilities(model: nn.Module, images: Tensor, target: int) -> Tensor:
    name = type(model).__name__
    try:
        logits, _ = default_predict(model, (images, torch.zeros(len(images), dtype=torch.long)))
    except RuntimeError as error:
        raise AmnesiaError(f"{name} fails on inputs of shape {tuple(images.shape)}: {error}. Check `shape`.") from error
    logits = logits.float().reshape(len(images), -1)
    logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    if not 0 <= target < logits.shape[1]:
        raise AmnesiaError(f"{name} has no class {target}. Pass a target from 0 to {logits.shape[1] - 1}.")
    return logits.log_softmax(1)


def _probabilities(model: nn.Module, images: Tensor, target: int) -> Tensor:
    with evaluating(model), torch.no_grad():
        return _log_probabilities(model, to_model(images, model), target).exp().cpu()


def _denoise_and_sharpen(images: Tensor) -> Tensor:
    """A 3×3 median, then an unsharp mask."""

    def windows(planes: Tensor) -> Tensor:
        return functional.pad(planes, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)

    smooth = windows(images.reshape(-1, 1, *images.shape[-2:])).median(-1).values
    return (2 * smooth - windows(smooth).mean(-1)).reshape(images.shape)
