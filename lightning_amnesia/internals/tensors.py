"""The private parts of torch's modules, tensors, optimisers and loaders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard, TypeVar

import lightning.pytorch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_amnesia.internals.patch import private

_Module = TypeVar("_Module", bound=nn.Module)
Version = tuple[int, int, torch.dtype]
PLAIN_TYPES: list[type] = [Tensor, nn.Parameter]  # the tests add their imitation of a CUDA tensor


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Return whether this is an ordinary dense tensor with values: not sharded, lazy, sparse, nested or quantised."""
    if type(value) not in PLAIN_TYPES:
        return False
    assert isinstance(value, Tensor)
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def uncompiled(model: _Module) -> _Module:
    return private(model, "_orig_mod") if type(model).__name__ == "OptimizedModule" else model


def stepping(optimizer: Optimizer) -> Optimizer | None:
    """The one that runs torch's step hooks: itself, or the one that it wraps, as Opacus's does."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks") and getattr(type(optimizer).step, "hooked", False):
        return optimizer
    held = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
    return next((stepping(each) for each in held if each.param_groups is optimizer.param_groups), None)


def stepping_optimizers(trainer: lightning.pytorch.Trainer) -> list[Optimizer]:
    return [stepping(optimizer) or optimizer for optimizer in trainer.optimizers]


class SampleGradients:
    """Opacus's hooks, which must see the loop's own steps and no other backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = [part for part in model.modules() if vars(part).get("hooks_enabled") is True]

    def collect(self, enabled: bool = True) -> None:
        for part in self._parts:
            vars(part)["hooks_enabled"] = enabled


def step_was_skipped(optimizer: Optimizer) -> bool:
    """A fused optimiser is called even when the gradient scaler found an overflow."""
    found = getattr(optimizer, "found_inf", None)
    return found is not None and bool(found)


def report_rates(scheduler: LRScheduler | ReduceLROnPlateau) -> None:
    """Make `get_last_lr()` give the rates that its optimiser has now."""
    vars(scheduler)["_last_lr"] = [group.get("lr") for group in scheduler.optimizer.param_groups]


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def keeps_statistics(module: nn.Module) -> bool:
    """Return whether this is a BatchNorm or InstanceNorm layer."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def plain_name(name: str) -> str:
    """A parameter's name without the prefixes that torch.compile, activation checkpointing and our own wrapper add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "").replace("_plain_network.", "")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def is_quantised(tensor: Tensor) -> bool:
    """Whether it only stands for its values, as torchao's do, and takes few operations."""
    kind = type(tensor)
    return hasattr(kind, "__tensor_flatten__") and kind.dequantize is not Tensor.dequantize


def plain_values(tensor: Tensor) -> Tensor:
    """As an ordinary tensor."""
    return tensor.dequantize().detach() if is_quantised(tensor) else tensor


def stored_part(tensor: Tensor) -> Tensor:
    """An ordinary view that changes when the tensor does: the shard, the quantised codes, or a float8's bytes."""
    tensor = local_part(tensor)
    while is_quantised(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        tensor = max(inner, key=lambda each: each.numel()).detach()
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def typical_weight(model: nn.Module) -> Tensor:
    """A parameter whose type and device inputs should have. Quantised ones tell nothing of that."""
    ordinary = (p for p in model.parameters() if p.dtype.is_floating_point and p.dtype.itemsize > 1)
    return next(ordinary, next(model.parameters(), torch.empty(0)))


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict in which a module keeps its own buffers."""
    return module._buffers


def unsaved_buffers(model: nn.Module) -> Iterator[str]:
    """Yield the plain names of those that are not persistent."""
    for prefix, part in model.named_modules():
        yield from (plain_name(f"{prefix}.{name}").lstrip(".") for name in part._non_persistent_buffers_set)


def tensor_slots(module: nn.Module) -> list[dict]:
    """Those of its own parameters and of its own buffers."""
    return [module._parameters, module._buffers]


def tensor_places(model: nn.Module) -> Iterator[tuple[str, dict, str]]:
    """Yield each parameter's and buffer's plain name, with the dict and the key under which its layer holds it."""
    for prefix, part in model.named_modules():
        for slots in tensor_slots(part):
            yield from ((plain_name(f"{prefix}.{key}").lstrip("."), slots, key) for key in slots)


def keep_layers(model: nn.Module, keep_added: bool = False) -> Callable[[], None]:
    """Return a function that puts back replaced layers and tensors. Added ones go too, unless `keep_added`."""
    held = [(slots, dict(slots)) for part in model.modules() for slots in (part._modules, *tensor_slots(part))]

    def put_back() -> None:
        for slots, old in held:
            if not keep_added:
                slots.clear()
            slots.update({name: each for name, each in old.items() if each is not None or name not in slots})

    return put_back


@contextmanager
def keeping_layers(model: nn.Module, keep_added: bool = False) -> Iterator[None]:
    put_back = keep_layers(model, keep_added)
    try:
        yield
    finally:
        put_back()


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides torch's own bookkeeping: counters, carried states, lists of outputs."""
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


_TORCHS_OWN = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs", "_hparams", "_hparams_initial"}
_TORCHS_OWN |= {"_initialize_hook", "_load_hook"}  # of a lazy layer, until its first batch
LIGHTNINGS_OWN = frozenset(vars(lightning.pytorch.LightningModule())) - {"_automatic_optimization"}
LIGHTNINGS_OWN |= {"log", "log_dict", "trainer", "_hparams", "_hparams_initial", "_hparams_name", "_compiled_call_impl"}


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one call, and on an accelerator in one launch."""
    torch._foreach_copy_(targets, sources)


def version_of(tensor: Tensor) -> Version:
    """Changes with every in-place operation on the tensor, except through `.data`."""
    return id(tensor), tensor._version, tensor.dtype


def sparse_rows(gradient: Tensor) -> Tensor:
    """The distinct rows of a sparse gradient, without the cost of summing its values."""
    return gradient._indices()[0].unique()


def parameter_layout(model: nn.Module) -> list[int]:
    """Changes when a parameter is added, removed, replaced or made by a lazy module. Far cheaper than their names."""
    modules, seen, found = [model], {id(model)}, list[int]()
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
        for parameter in module._parameters.values():
            found += (id(parameter), id(type(parameter)))
    return found
