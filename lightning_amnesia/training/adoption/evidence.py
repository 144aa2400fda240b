"""What the user's checkpoints say about an unrecorded training: its length, and its optimiser's settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amnesia.errors import RequestError
from lightning_amnesia.training.adoption import reading

_MAX_CHECKPOINTS = 64
_OPTIMIZER_OPTIONS = "lr", "initial_lr", "max_lr", "betas", "eps", "momentum", "weight_decay", "nesterov"


@dataclass
class Checkpoint:
    """A checkpoint's place in the run. Its tensors stay on disk."""

    path: str
    step: int
    groups: list[list[dict]]  # each optimiser's parameter groups
    stops_early: bool
    planned_steps: int | None  # of the whole run, if the checkpoint says
    is_final: bool  # it has the model's weights

    def tensors(self, model: nn.Module) -> dict[str, Tensor]:
        return reading.read(Path(self.path), model).tensors


def read_checkpoints(paths: Iterable[str | os.PathLike[str]], model: nn.Module, steps: int | None) -> list[Checkpoint]:
    """Read the checkpoints one at a time, and return them oldest first. `steps` is the run's length, if it is known."""
    absolute = [os.path.abspath(path) for path in paths]
    if len(absolute) > _MAX_CHECKPOINTS:
        raise RequestError(
            f"There are {len(absolute):,} checkpoints. Pass at most {_MAX_CHECKPOINTS}, spread over the run."
        )
    return sorted((_read_checkpoint(path, model, steps) for path in absolute), key=lambda checkpoint: checkpoint.step)


def _read_checkpoint(path: str, model: nn.Module, steps: int | None) -> Checkpoint:
    saved = reading.read(Path(path), model)
    trained = reading.trainable_parameters(model)
    is_final = all(torch.equal(saved.tensors[name].to(p), p) for name, p in trained.items())
    step = steps if saved.step is None and is_final else saved.step
    if step is None:
        remedy = "Give `steps`" if is_final else "Leave it out, or put it in a folder named checkpoint-STEP"
        raise RequestError(f"{path} has no global_step, so we cannot tell when in the run it was saved. {remedy}.")
    return Checkpoint(path, step, saved.groups, saved.stops_early, saved.planned_steps, is_final)


def last_parameter_groups(checkpoints: list[Checkpoint]) -> list[list[dict]]:
    """Return each optimiser's parameter groups, from the last checkpoint that has any."""
    return next((checkpoint.groups for checkpoint in reversed(checkpoints) if checkpoint.groups), [])


def optimizer_like(group: dict, parameters: list[nn.Parameter]) -> Optimizer:
    """Return an optimiser like the one that saved `group`. Its options tell the class, which is not saved."""
    if "betas" in group:
        kind = torch.optim.AdamW if group.get("decoupled_weight_decay", True) else torch.optim.Adam
        return kind(parameters, group["lr"])
    return torch.optim.SGD(parameters, group["lr"], group.get("momentum", 0))


def copy_options(optimizer: Optimizer, saved_groups: list[dict]) -> None:
    """Give an optimiser the options of a checkpoint's parameter groups, if they are of the same kind of optimiser."""
    if len(saved_groups) != len(optimizer.param_groups):
        saved_groups = [saved_groups[0] for _ in optimizer.param_groups]
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        if ("betas" in group) == ("betas" in saved):
            group.update({key: saved[key] for key in _OPTIMIZER_OPTIONS if key in saved})
