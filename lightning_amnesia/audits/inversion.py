"""Model inversion: rebuild a class's look from the model alone, and score the result."""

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

from lightning_amnesia.audits import image_prior
from lightning_amnesia.audits.likeness import Examples
from lightning_amnesia.audits.observation import check_model
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import default_predict
from lightning_amnesia.evaluation.intervals import Estimate, proportion
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch


@dataclass(frozen=True, eq=False)
class Inversion:
    """Every restart's image, and their scores. Those that need a judge or examples are None without them."""

    target: int
    images: Tensor = field(repr=False)
    model_probability: float  # the inverted model's own mean probability of the target
    score: float | None  # the judge's mean probability of the target
    noise_score: float | None  # the same for the starting noise: what no knowledge scores
    recognised: Estimate | None  # the share of images that the judge puts in the target class
    likeness: float | None = None  # the images' mean correlation with the nearest real example of the class
    real_likeness: float | None = None  # the same for the real examples among themselves
    lookalikes: Estimate | None = None  # the share of images that resemble real examples of the class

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
    examples: Iterable[Batch] | None = None,
    prior: bool = True,
) -> Inversion:
    """Find inputs that `model` takes for class `target`, starting from slight noise.

    Args:
        shape: of one input, such as (1, 28, 28). If it has a height and a width, it is taken for an image.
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
    if min(steps, restarts, 1 if process_every is None else process_every) < 1 or not step_size > 0:
        raise AmnesiaError("steps, restarts, step_size and process_every must be positive. Pass larger values.")
    if not bounds[0] < bounds[1] or not 1 <= len(shape) <= 3:
        raise AmnesiaError(
            f"Cannot invert with {bounds=} and {shape=}. Pass (low, high), and one input's 1 to 3 sizes."
        )
    real = None if examples is None else Examples(examples, target, shape, bounds)
    if start is None:
        start = sum(bounds) / 2 if real is None else real.background
    with isolate_rng(seed), evaluating(model), torch.enable_grad():
        noise = (start + 0.01 * (bounds[1] - bounds[0]) * torch.randn(restarts, *shape)).clamp(*bounds)
        images = noise  # stays on the CPU, where warping has a deterministic gradient
        velocity = torch.zeros_like(images)
        for step in trange(1, steps + 1, desc="Inverting", disable=not progress, delay=2, leave=False):
            if prior and len(shape) > 1 and min(shape[-2:]) > 1:
                change, velocity = _step_with_prior(model, images, target, bounds, start, velocity)
                change = change * (1 - (step - 1) / steps)
            else:
                change = _plain_step(model, images, target)
            images = (images + step_size * change).clamp(*bounds)
            if process_every and step % process_every == 0 and step < steps and len(shape) > 1:
                images = image_prior.denoise_and_sharpen(images).clamp(*bounds)
        if not images.isfinite().all():
            raise AmnesiaError("The model's gradients are NaN, so it cannot be inverted. Check its weights.")
        own = float(_probabilities(model, images, target)[:, target].mean())
        found = Inversion(target, images, own, None, None, None)
        if judge is not None:
            judged, baseline = (_probabilities(judge, inputs, target) for inputs in (images, noise))
            found = replace(
                found,
                score=float(judged[:, target].mean()),
                noise_score=float(baseline[:, target].mean()),
                recognised=proportion(int((judged.argmax(1) == target).sum()), restarts),
            )
    if real is None:
        return found
    likeness, lookalikes = real.compare(images)
    return replace(found, likeness=likeness, real_likeness=real.typical, lookalikes=lookalikes)


def _plain_step(model: nn.Module, images: Tensor, target: int) -> Tensor:
    images = images.detach().requires_grad_()
    return torch.autograd.grad(_log_probabilities(model, images, target)[:, target].sum(), images)[0]


def _step_with_prior(
    model: nn.Module, images: Tensor, target: int, bounds: tuple[float, float], background: float, velocity: Tensor
) -> tuple[Tensor, Tensor]:
    """A step up the class's log-odds, which never saturate, and the new velocity.

    The step is normalised, so that an unsure model is attacked just as hard.
    """
    middle, radius = sum(bounds) / 2, (bounds[1] - bounds[0]) / 2
    scaled = ((images - middle) / radius).requires_grad_()
    logits = _log_probabilities(model, middle + radius * image_prior.jittered(scaled), target)
    others = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1).logsumexp(1)
    (ascent,) = torch.autograd.grad((logits[:, target] - others).sum(), scaled)
    velocity = image_prior.MOMENTUM * velocity + _normalised(ascent)
    (descent,) = torch.autograd.grad(image_prior.penalty(scaled, (background - middle) / radius), scaled)
    return image_prior.RATE * radius * (_normalised(velocity) - descent), velocity


def _normalised(images: Tensor) -> Tensor:
    """Each image scaled to a root mean square of 1."""
    flat = images.flatten(1)
    return (functional.normalize(flat, eps=1e-30) * flat.shape[1] ** 0.5).view_as(images)


def _log_probabilities(model: nn.Module, images: Tensor, target: int) -> Tensor:
    name, weight = type(model).__name__, typical_weight(model)
    try:
        inputs = images.to(weight.device, weight.dtype)
        logits, _ = default_predict(model, (inputs, torch.zeros(len(images), dtype=torch.long)))
    except RuntimeError as error:
        raise AmnesiaError(f"{name} fails on inputs of shape {tuple(images.shape)}: {error}. Check `shape`.") from error
    logits = logits.float().reshape(len(images), -1)
    logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    if not 0 <= target < logits.shape[1]:
        raise AmnesiaError(f"{name} has no class {target}. Pass a target from 0 to {logits.shape[1] - 1}.")
    return logits.log_softmax(1)


def _probabilities(model: nn.Module, images: Tensor, target: int) -> Tensor:
    with evaluating(model), torch.no_grad():
        return _log_probabilities(model, images, target).exp().cpu()
