"""Capturing a running fit's state between two batches, and loading it into another fit.

The state is what Lightning puts in a checkpoint, without hyperparameters or frozen tensors. The user's
`on_save_checkpoint` is not called, since it may write files or leave weights out.
"""

import copy
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_amnesia.internals import fit_loop, trainers
from lightning_amnesia.internals.averaging import average_of, averaging_callbacks
from lightning_amnesia.internals.tensors import is_plain, is_quantised, plain_name, tensor_places
from lightning_amnesia.recording.callbacks import by_key
from lightning_amnesia.recording.description import frozen_in, in_eval_mode
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.weights import (
    for_writing,
    has_extra_state,
    is_sharded,
    load_tensors,
    parameters_in,
    parameters_of,
    tensors_of,
)

_DROPPED = object()


def capture(trainer: Trainer, tensors: Collection[str]) -> State:
    """Return the fit's state, with the module's tensors of these names, not copied. If sharded, call on every rank."""
    module = trainer.lightning_module
    if any(map(is_sharded, module.parameters())):
        optimizers = [optimizer.state_dict() for optimizer in trainer.optimizers]
    else:
        optimizers = [trainer.strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers]
    callbacks = by_key(trainers.callbacks_of(trainer))
    return State(
        state_dict={name: _compact(for_writing(each)) for name, each in tensors_of(module).items() if name in tensors},
        extra_state=_loadable_dict(extra_state_of(module)),
        optimizer_states=[_loadable_dict(state) for state in optimizers],
        lr_schedulers=[_loadable_dict(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs],
        callback_metrics=_loadable_dict(trainers.finished_metrics(trainer)),
        total_batches=fit_loop.total_batches(trainer),
        callbacks=_loadable_dict({key: state for key, each in callbacks.items() if (state := each.state_dict())}),
        average=_average(trainer, tensors),
        precision=_loadable_dict(trainer.precision_plugin.state_dict()),
        eval_mode=in_eval_mode(module),
        frozen=frozen_in(module),
    )


def _average(trainer: Trainer, tensors: Collection[str]) -> dict[str, Tensor]:
    """Return WeightAveraging's values of these tensors, once it has averaged anything."""
    for average in map(average_of, averaging_callbacks(trainer)):
        if average.n_averaged:
            wanted = {"n_averaged", *(f"module.{name}" for name in tensors)}
            return {name: tensor.detach() for name, tensor in tensors_of(average).items() if name in wanted}
    return {}


def _compact(tensor: Tensor) -> Tensor:
    """Return the tensor, cloned if it is a view. `torch.save` writes all of a view's storage, which may be the data."""
    if is_plain(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes:
        return tensor.clone()
    return tensor


def _layers_with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): part for name, part in module.named_modules() if has_extra_state(part)}


def extra_state_of(module: nn.Module) -> dict[str, object]:
    """Return a copy of each submodule's extra state, by the submodule's name."""
    return {name: copy.deepcopy(part.get_extra_state()) for name, part in _layers_with_extra_state(module).items()}


def _loadable_dict(state: object) -> dict:
    found = _loadable(state)
    return found if isinstance(found, dict) else {}


def _loadable(value: object) -> object:
    """Return a value without the entries that `weights_only=True` would refuse, or `_DROPPED` if it is such a one.

    If training needs a dropped entry, a replay's control run will not match the record.
    """
    if isinstance(value, Tensor):
        return _DROPPED if is_quantised(value) else _compact(for_writing(value))
    if isinstance(value, Mapping):
        items = ((_loadable(key), _loadable(item)) for key, item in value.items())
        return {key: item for key, item in items if key is not _DROPPED and item is not _DROPPED}
    if isinstance(value, (list, tuple)):
        parts = [_loadable(part) for part in value]
        if any(part is _DROPPED for part in parts):
            return _DROPPED
        return parts if isinstance(value, list) else tuple(parts)
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or type(value) in (bool, int, float, str) else _DROPPED


def set_modes(module: nn.Module, eval_mode: Collection[str], frozen: Collection[str]) -> None:
    """Put the named submodules in eval mode and freeze the named parameters. All others are made to train."""
    eval_mode = set(eval_mode)
    frozen = set(frozen)
    for name, part in module.named_modules():
        part.training = plain_name(name) not in eval_mode
    for name, parameter in parameters_of(module).items():
        parameter.requires_grad_(name not in frozen and parameter.is_floating_point())


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], extra_state: Mapping[str, object]) -> None:
    """Load tensors and extra states. A buffer of another shape, or one that is None, is replaced."""
    for name, slots, key in tensor_places(module):
        if name not in tensors:
            continue
        present = slots[key]
        if present is None:
            slots[key] = tensors[name].clone()
        elif is_plain(present) and not isinstance(present, nn.Parameter) and present.shape != tensors[name].shape:
            slots[key] = tensors[name].to(present.device, copy=True)
    load_tensors(module, tensors)
    for name, part in _layers_with_extra_state(module).items():
        if name in extra_state:
            part.set_extra_state(copy.deepcopy(extra_state[name]))


def load(trainer: Trainer, state: State, with_optimizers: bool) -> None:
    """Load a copy of `state` into a fit. Without `with_optimizers`, the fit keeps its own optimisers and modes."""
    module = trainer.lightning_module
    load_weights(module, state["state_dict"], state.get("extra_state", {}))
    for average in map(average_of, averaging_callbacks(trainer)):
        load_tensors(average.module, state["state_dict"])
        load_tensors(average, state.get("average", {}))
    for key, callback in by_key(trainers.callbacks_of(trainer)).items():
        if key in state.get("callbacks", {}):
            callback.load_state_dict(copy.deepcopy(state["callbacks"][key]))
    if state.get("precision"):
        trainer.precision_plugin.load_state_dict(state["precision"])
    if with_optimizers:
        if "frozen" in state:
            set_modes(module, state["eval_mode"], state["frozen"])
        _load_optimizers(trainer, state)
        trainers.finished_metrics(trainer).update(state.get("callback_metrics", {}))


def _load_optimizers(trainer: Trainer, state: State) -> None:
    """Load the states of the optimisers and of their schedulers."""
    for optimizer, saved in zip(trainer.optimizers, state.get("optimizer_states", ()), strict=False):
        saved = copy.deepcopy(saved)
        groups = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
        optimizer.load_state_dict(saved | {"param_groups": [own | group for own, group in groups]})
    names = {id(parameter): name for name, parameter in parameters_of(trainer.lightning_module).items()}
    for optimizer, moments in zip(trainer.optimizers, state.get("moments", ()), strict=False):
        by_index = {
            index: _laid_out_like(parameter, moments[names[id(parameter)]])
            for index, parameter in enumerate(parameters_in([optimizer]))
            if names.get(id(parameter)) in moments
        }
        if by_index:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})
    for config, saved in zip(trainer.lr_scheduler_configs, state.get("lr_schedulers", ()), strict=False):
        config.scheduler.load_state_dict(_with_counters(copy.deepcopy(saved)))


def _with_counters(state: dict) -> dict:
    """Turn MultiStepLR's milestones, which were saved as a dict, back into a Counter, in nested schedulers too."""
    if isinstance(state.get("milestones"), dict):
        state["milestones"] = Counter(state["milestones"])
    for inner in state.get("_schedulers", ()):
        _with_counters(inner)
    return state


def _laid_out_like(parameter: Tensor, moments: dict) -> dict:
    """Return a copy of a parameter's optimiser state in the parameter's memory format, as fused kernels expect."""
    copied = {}
    for key, value in moments.items():
        has_same_shape = getattr(value, "shape", None) == parameter.shape
        copied[key] = torch.empty_like(parameter).copy_(value) if has_same_shape else copy.deepcopy(value)
    return copied
