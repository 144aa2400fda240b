"""A running fit's state between two batches: taking it, and giving it to another fit.

It is what Lightning puts in a checkpoint, without calling the user's `on_save_checkpoint`, which may write files or
leave weights out. What that hook would add is among the attributes.
"""

import copy
from collections.abc import Collection, Mapping

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_amnesia.internals import fit_loop, trainers
from lightning_amnesia.internals.tensors import buffer_slots, is_quantised, plain_name
from lightning_amnesia.recording import values
from lightning_amnesia.recording.attributes import Attributes, objects_of
from lightning_amnesia.recording.fit_log import modes_of
from lightning_amnesia.store.fits import Value
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.weights import for_writing, is_sharded, load_tensors, parameters_of, tensors_of

_DROPPED = object()


def capture(trainer: Trainer, tensors: Collection[str], attributes: Collection[str], rows: int | None = None) -> State:
    """With these of the module's tensors, which are not copied. With sharded ones, every rank must call this."""
    module = trainer.lightning_module
    sharded = any(map(is_sharded, module.parameters()))
    optimizers = [
        each.state_dict() if sharded else trainer.strategy.optimizer_state(each) for each in trainer.optimizers
    ]
    eval_mode, frozen = modes_of(module)
    return State(
        state_dict={name: _own(for_writing(tensor)) for name, tensor in tensors_of(module).items() if name in tensors},
        extra_state=extra_state_of(module),
        optimizer_states=_plain_dicts(optimizers),
        lr_schedulers=_plain_dicts([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]),
        callback_metrics=_plain_dicts([trainers.finished_metrics(trainer)])[0],
        total_batches=fit_loop.total_batches(trainer),
        attributes=Attributes(objects_of(trainer)).state(attributes, rows),
        eval_mode=eval_mode,
        frozen=frozen,
    )


def _own(tensor: Tensor) -> Tensor:
    """`torch.save` writes all of a view's storage, which may be a batch or the whole data."""
    if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes:
        return tensor.clone()
    return tensor


def _with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    parts = module.named_modules()
    return {
        plain_name(name): part for name, part in parts if type(part).get_extra_state is not nn.Module.get_extra_state
    }


def extra_state_of(module: nn.Module) -> dict[str, Value]:
    encode = values.Encoder(lambda tensor: {"tensor": tensor.detach().to("cpu", copy=True), "on": str(tensor.device)})
    return {name: encode(part.get_extra_state()) for name, part in _with_extra_state(module).items()}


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


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], extra_state: Mapping[str, Value]) -> None:
    """Buffers take the size of their values, and one that is None is made."""
    for prefix, part in module.named_modules():
        slots = buffer_slots(part)
        for name, now in slots.items():
            new = tensors.get(plain_name(f"{prefix}.{name}".lstrip(".")))
            if new is not None and (now is None or (type(now) is Tensor and now.shape != new.shape)):
                slots[name] = new.clone() if now is None else new.to(now.device, copy=True)
    load_tensors(module, tensors)
    for name, part in _with_extra_state(module).items():
        if name in extra_state and values.is_known(extra_state[name]):
            part.set_extra_state(values.decode(extra_state[name], {}))


def load(trainer: Trainer, state: State, with_optimizers: bool) -> None:
    """`state` stays as it is, for a later fit."""
    module = trainer.lightning_module
    Attributes(objects_of(trainer)).restore(state.get("attributes", {}))
    load_weights(module, state["state_dict"], state.get("extra_state", {}))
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
        config.scheduler.load_state_dict(copy.deepcopy(saved))
    trainers.finished_metrics(trainer).update(state.get("callback_metrics", {}))


def _like(parameter: Tensor, moments: dict) -> dict:
    """In the parameter's memory format, as fused kernels expect."""
    return {
        key: torch.empty_like(parameter).copy_(value)
        if getattr(value, "shape", None) == parameter.shape
        else copy.deepcopy(value)
        for key, value in moments.items()
    }
