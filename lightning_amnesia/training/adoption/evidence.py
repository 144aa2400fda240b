"""What is known of an unrecorded training: its checkpoints, its optimiser, and a start like its own."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.store.checkpoints import read_users
from lightning_amnesia.weights import load_tensors, parameters_of, tensors_of

Tensors = dict[str, Tensor]
_MOST_CHECKPOINTS = 64


@dataclass
class Checkpoint:
    path: str
    step: int
    groups: list[list[dict]]  # each optimiser's parameter groups
    stops_early: bool
    is_final: bool  # it has the model's weights

    def tensors(self) -> Tensors:
        return _tensors_in(read_users(self.path))


def _tensors_in(saved: Mapping) -> Tensors:
    return {plain_name(name): t for name, t in saved.get("state_dict", saved).items() if isinstance(t, Tensor)}


def read_checkpoints(paths: Iterable[str | os.PathLike[str]], model: nn.Module, steps: int | None) -> list[Checkpoint]:
    """Oldest first. They are read one at a time."""
    paths, found = [os.path.abspath(path) for path in paths], []
    if len(paths) > _MOST_CHECKPOINTS:
        raise RequestError(
            f"There are {len(paths):,} checkpoints. Pass at most {_MOST_CHECKPOINTS}, spread over the run."
        )
    own = {name: p for name, p in parameters_of(model).items() if p.requires_grad}
    for path in paths:
        tensors = _tensors_in(saved := read_users(path))
        if wrong := [name for name, p in own.items() if name not in tensors or tensors[name].shape != p.shape]:
            raise RequestError(f"{path} is not a checkpoint of this model: it has no {wrong[0]} of the right shape.")
        is_final = all(torch.equal(tensors[name].to(p), p) for name, p in own.items())
        step = saved.get("global_step", steps if is_final else None)
        if not isinstance(step, int):
            raise RequestError(f"{path} has no global_step. Pass Lightning's own checkpoints, or give `steps`.")
        groups = [list(state["param_groups"]) for state in saved.get("optimizer_states", ())]
        stops = any(str(key).startswith("EarlyStopping") for key in saved.get("callbacks", ()))
        found.append(Checkpoint(path, step // max(len(groups), 1), groups, stops, is_final))
    return sorted(found, key=lambda each: each.step)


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


def untrained(model: LightningModule, factory: Callable[[], LightningModule] | None) -> Tensors:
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
            return _copies(new)
        arguments = {name: value for name, value in model.hparams.items() if not name.startswith("_")}
        with suppress(Exception):  # many constructors need more than the hyperparameters
            plain = not any(isinstance(each, nn.Module) for each in arguments.values())
            if plain and fits(new := type(model)(**copy.deepcopy(arguments))):
                return _copies(new)
        return _initialised(model)


def _copies(module: nn.Module) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors_of(module).items()}


@torch.no_grad()
def _initialised(model: nn.Module) -> Tensors:
    own = _copies(model)
    try:
        for part in model.modules():
            direct = [p for p in part.parameters(recurse=False) if p.requires_grad]
            if direct and hasattr(part, "reset_parameters") and all(p.requires_grad for p in part.parameters()):
                part.reset_parameters()  # type: ignore[operator]
            else:
                for parameter in direct:
                    spread = float(parameter.float().std()) / 2 if parameter.ndim > 1 else 0.0
                    parameter.normal_(0 if spread else round(float(parameter.float().mean())), spread)
        return _copies(model)
    finally:
        load_tensors(model, own)
