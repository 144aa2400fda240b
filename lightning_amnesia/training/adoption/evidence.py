"""What is known of an unrecorded training: its checkpoints, its optimiser, and a start like its own."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.training.adoption import reading
from lightning_amnesia.training.fresh import from_hyperparameters
from lightning_amnesia.weights import buffers_of, load_tensors, parameters_of

Tensors = dict[str, Tensor]
_MOST_CHECKPOINTS = 64


@dataclass
class Checkpoint:
    path: str
    step: int
    groups: list[list[dict]]  # each optimiser's parameter groups
    stops_early: bool
    steps: int | None  # of the whole run, if it says: its own, if it has the model's weights, or else those planned
    is_final: bool  # it has the model's weights

    def tensors(self, model: nn.Module) -> Tensors:
        return reading.read(Path(self.path), model).tensors


def read_checkpoints(paths: Iterable[str | os.PathLike[str]], model: nn.Module, steps: int | None) -> list[Checkpoint]:
    """Return what they say of the run, oldest first. They are read one at a time."""
    paths = [os.path.abspath(path) for path in paths]
    if len(paths) > _MOST_CHECKPOINTS:
        raise RequestError(
            f"There are {len(paths):,} checkpoints. Pass at most {_MOST_CHECKPOINTS}, spread over the run."
        )
    return sorted((_checkpoint(str(path), model, steps) for path in paths), key=lambda each: each.step)


def _checkpoint(path: str, model: nn.Module, steps: int | None) -> Checkpoint:
    saved = reading.read(Path(path), model)
    trained = ((name, p) for name, p in parameters_of(model).items() if p.requires_grad)
    is_final = all(torch.equal(saved.tensors[name].to(p), p) for name, p in trained)
    step = steps if saved.step is None and is_final else saved.step
    if step is None:
        remedy = "Give `steps`" if is_final else "Leave it out, or put it in a folder named checkpoint-STEP"
        raise RequestError(f"{path} has no global_step, so we cannot tell when in the run it was saved. {remedy}.")
    return Checkpoint(path, step, saved.groups, saved.stops_early, step if is_final else saved.planned_steps, is_final)


def optimizer_like(groups: list[dict], model: nn.Module) -> Optimizer:
    """For a module without `configure_optimizers`. A checkpoint does not name the class, but its options tell."""
    trained, first = [p for p in model.parameters() if p.requires_grad], groups[0]
    if "betas" in first:
        kind = torch.optim.AdamW if first.get("decoupled_weight_decay", True) else torch.optim.Adam
        return kind(trained, first["lr"])
    return torch.optim.SGD(trained, first["lr"], first.get("momentum", 0))


def take_options(optimizer: Optimizer, groups: list[dict]) -> None:
    """The checkpoint's, if it is of the same kind of optimiser."""
    saved = groups if len(groups) == len(optimizer.param_groups) else groups[:1] * len(optimizer.param_groups)
    for own, old in zip(optimizer.param_groups, saved, strict=True):
        if ("betas" in own) == ("betas" in old):
            kept = "lr", "initial_lr", "max_lr", "betas", "eps", "momentum", "weight_decay", "nesterov"
            own.update({key: old[key] for key in kept if key in old})


def untrained(model: LightningModule, factory: Callable[[], nn.Module] | None) -> Tensors:
    """From the factory, or the model's class if that makes other weights. Or else the model, initialised anew."""
    trained = {name: p for name, p in parameters_of(model).items() if p.requires_grad}

    def fits(new: nn.Module) -> bool:
        own = parameters_of(new)
        same_form = all(name in own and own[name].shape == p.shape for name, p in trained.items())
        return same_form and not all(torch.equal(own[name].to(p), p) for name, p in trained.items())

    with isolate_rng(0):
        if factory and not fits(new := factory()):
            raise RequestError("`model_factory` must make this model as it was before training, with other weights.")
        if factory:
            return _copies(new, trained)
        if (made := from_hyperparameters(model)) and fits(made):
            return _copies(made, trained)
        return _initialised(model, trained)


def _copies(module: nn.Module, trained: Collection[str]) -> Tensors:
    """Return its buffers and trainable parameters. A frozen base is as in the adopted model."""
    found = buffers_of(module) | {name: p for name, p in parameters_of(module).items() if name in trained}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in found.items()}


def is_lora_output(name: str) -> bool:
    """Return whether this is the half of one of peft's adapters that starts at zero, which leaves the base as it is."""
    return "lora_B" in name.split(".")


@torch.no_grad()
def _initialised(model: nn.Module, trained: Collection[str]) -> Tensors:
    own = _copies(model, trained)
    try:
        for part in model.modules():
            direct = [p for p in part.parameters(recurse=False) if p.requires_grad]
            if direct and hasattr(part, "reset_parameters") and all(p.requires_grad for p in part.parameters()):
                part.reset_parameters()  # type: ignore[operator]
            else:
                for parameter in direct:
                    spread = float(parameter.float().std()) / 2 if parameter.ndim > 1 else 0.0
                    parameter.normal_(0 if spread else round(float(parameter.float().mean())), spread)
        for name, weight in parameters_of(model).items():
            if name in trained and is_lora_output(name):
                weight.zero_()
        return _copies(model, trained)
    finally:
        load_tensors(model, own)
