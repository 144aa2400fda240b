"""A running fit's state between two batches: taking it, and giving it to another fit.

It is what Lightning puts in a checkpoint, without hyperparameters or frozen tensors. The user's `on_save_checkpoint`
is not called, since it may write files or leave weights out.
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
from lightning_amnesia.recording.fit_log import modes_of
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.weights import for_writing, is_sharded, load_tensors, parameters_of, tensors_of

_DROPPED = object()


def capture(trainer: Trainer, tensors: Collection[str]) -> State:
    """Return the state with these of the module's tensors, which are not copied. If sharded, every rank must call."""
    module = trainer.lightning_module
    sharded = any(map(is_sharded, module.parameters()))
    optimizers = [
        each.state_dict() if sharded else trainer.strategy.optimizer_state(each) for each in trainer.optimizers
    ]
    (eval_mode, frozen), callbacks = modes_of(module), by_key(trainers.callbacks_of(trainer))
    return State(
        state_dict={name: _own(for_writing(tensor)) for name, tensor in tensors_of(module).items() if name in tensors},
        extra_state=_plain_dicts([extra_state_of(module)])[0],
        optimizer_states=_plain_dicts(optimizers),
        lr_schedulers=_plain_dicts([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]),
        callback_metrics=_plain_dicts([trainers.finished_metrics(trainer)])[0],
        total_batches=fit_loop.total_batches(trainer),
        callbacks=_plain_dicts([{key: state for key, each in callbacks.items() if (state := each.state_dict())}])[0],
        average=_average(trainer, tensors),
        precision=_plain_dicts([trainer.precision_plugin.state_dict()])[0],
        eval_mode=eval_mode,
        frozen=frozen,
    )


def _average(trainer: Trainer, tensors: Collection[str]) -> dict[str, Tensor]:
    """Return WeightAveraging's values of these tensors, once it has averaged anything."""
    for average in map(average_of, averaging_callbacks(trainer)):
        if average.n_averaged:
            wanted = {"n_averaged", *(f"module.{name}" for name in tensors)}
            return {name: tensor.detach() for name, tensor in tensors_of(average).items() if name in wanted}
    return {}


def _own(tensor: Tensor) -> Tensor:
    """`torch.save` writes all of a view's storage, which may be a batch or the whole data."""
    if is_plain(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes:
        return tensor.clone()
    return tensor


def _with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    parts = module.named_modules()
    return {
        plain_name(name): part for name, part in parts if type(part).get_extra_state is not nn.Module.get_extra_state
    }


def extra_state_of(module: nn.Module) -> dict[str, object]:
    return {name: copy.deepcopy(part.get_extra_state()) for name, part in _with_extra_state(module).items()}


def _plain_dicts(states: list[dict]) -> list[dict]:
    return [found if isinstance(found := _plain(state), dict) else {} for state in states]


def _plain(value: object) -> object:
    """Without what `weights_only=True` would refuse. A control shows if it is missed."""
    if isinstance(value, Tensor):
        return _own(for_writing(value)) if not is_quantised(value) else _DROPPED
    if isinstance(value, Mapping):
        items = ((_plain(key), _plain(item)) for key, item in value.items())
        return {key: item for key, item in items if key is not _DROPPED and item is not _DROPPED}
    if isinstance(value, (list, tuple)):
        parts = [_plain(part) for part in value]
        return (
            _DROPPED if any(part is _DROPPED for part in parts) else parts if isinstance(value, list) else tuple(parts)
        )
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or type(value) in (bool, int, float, str) else _DROPPED


def set_modes(module: nn.Module, eval_mode: Collection[str], frozen: Collection[str]) -> None:
    evaluated, still = set(eval_mode), set(frozen)
    for name, part in module.named_modules():
        part.training = plain_name(name) not in evaluated
    for name, parameter in parameters_of(module).items():
        parameter.requires_grad_(name not in still and parameter.is_floating_point())


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], extra_state: Mapping[str, object]) -> None:
    """Load tensors and extra states. Buffers take the size of their values, and one that is None is made."""
    for name, slots, key in tensor_places(module):
        new, now = tensors.get(name), slots[key]
        is_resized = is_plain(now) and not isinstance(now, nn.Parameter) and new is not None and now.shape != new.shape
        if new is not None and (now is None or is_resized):
            slots[key] = new.to(new.device if now is None else now.device, copy=True)
    load_tensors(module, tensors)
    for name, part in _with_extra_state(module).items():
        if name in extra_state:
            part.set_extra_state(copy.deepcopy(extra_state[name]))


def load(trainer: Trainer, state: State, with_optimizers: bool) -> None:
    """Give a fit this state, which stays as it is for a later one."""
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
    if not with_optimizers:
        return
    if "frozen" in state:
        set_modes(module, state["eval_mode"], state["frozen"])
    for optimizer, saved in zip(trainer.optimizers, state.get("optimizer_states", ()), strict=False):
        groups = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
        optimizer.load_state_dict(
            copy.deepcopy(saved) | {"param_groups": [own | copy.deepcopy(group) for own, group in groups]}
        )
    names = {id(parameter): name for name, parameter in parameters_of(module).items()}
    for optimizer, moments in zip(trainer.optimizers, state.get("moments", ()), strict=False):
        held = [p for group in optimizer.param_groups for p in group["params"]]
        if found := {
            place: _like(p, moments[names[id(p)]]) for place, p in enumerate(held) if names.get(id(p)) in moments
        }:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": found})
    for config, saved in zip(trainer.lr_scheduler_configs, state.get("lr_schedulers", ()), strict=False):
        config.scheduler.load_state_dict(_with_counters(copy.deepcopy(saved)))
    trainers.finished_metrics(trainer).update(state.get("callback_metrics", {}))


def _with_counters(state: dict) -> dict:
    """MultiStepLR keeps its milestones in a Counter, which was saved as a dict. Schedulers may hold others."""
    if isinstance(state.get("milestones"), dict):
        state["milestones"] = Counter(state["milestones"])
    for inner in state.get("_schedulers", ()):
        _with_counters(inner)
    return state


def _like(parameter: Tensor, moments: dict) -> dict:
    """In the parameter's memory format, as fused kernels expect."""
    return {
        key: torch.empty_like(parameter).copy_(value)
        if getattr(value, "shape", None) == parameter.shape
        else copy.deepcopy(value)
        for key, value in moments.items()
    }
