"""The private parts of torch's modules, tensors and optimisers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeGuard, TypeVar

import lightning.pytorch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_amnesia.internals.patch import private

_Module = TypeVar("_Module", bound=nn.Module)
Version = tuple[int, int, torch.dtype]
PLAIN_TYPES: list[type] = [Tensor, nn.Parameter]  # the tests add their imitation of a CUDA tensor

# The attributes that torch and Lightning keep on a module for themselves.
TORCHS_OWN = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs", "_hparams", "_hparams_initial"}
TORCHS_OWN |= {"_initialize_hook", "_load_hook"}  # of a lazy layer, until its first batch
LIGHTNINGS_OWN = frozenset(vars(lightning.pytorch.LightningModule())) - {"_automatic_optimization"}
LIGHTNINGS_OWN |= {"log", "log_dict", "trainer", "_hparams", "_hparams_initial", "_hparams_name", "_compiled_call_impl"}


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Return whether this is an ordinary dense tensor with values: not sharded, lazy, sparse, nested or quantised."""
    if type(value) not in PLAIN_TYPES:
        return False
    assert isinstance(value, Tensor)
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether this is the wrapper that `torch.compile` puts around a module."""
    return type(module).__name__ == "OptimizedModule"


def uncompiled(model: _Module) -> _Module:
    return private(model, "_orig_mod") if is_compile_wrapper(model) else model


def hooked_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """Return the optimiser that runs torch's step hooks: this one, or one that it wraps, as Opacus's does."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks") and getattr(type(optimizer).step, "hooked", False):
        return optimizer
    held = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
    return next((hooked_optimizer(each) for each in held if each.param_groups is optimizer.param_groups), None)


def stepping_optimizers(trainer: lightning.pytorch.Trainer) -> list[Optimizer]:
    """Return the Trainer's optimisers, with each wrapper replaced by the optimiser inside it."""
    return [hooked_optimizer(optimizer) or optimizer for optimizer in trainer.optimizers]


class SampleGradients:
    """A switch for Opacus's per-sample gradient hooks, which must see no backward pass but the training loop's."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = [part for part in model.modules() if vars(part).get("hooks_enabled") is True]

    def collect(self, enabled: bool = True) -> None:
        for part in self._parts:
            vars(part)["hooks_enabled"] = enabled


def step_was_skipped(optimizer: Optimizer) -> bool:
    """Return whether the gradient scaler found an overflow. A fused optimiser's `step` is called even then."""
    found = getattr(optimizer, "found_inf", None)
    return found is not None and bool(found)


def report_rates(scheduler: LRScheduler | ReduceLROnPlateau) -> None:
    """Make `get_last_lr()` return the learning rates that the scheduler's optimiser has now."""
    vars(scheduler)["_last_lr"] = [group.get("lr") for group in scheduler.optimizer.param_groups]


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, private(nn.modules.batchnorm, "_BatchNorm"))


def keeps_statistics(module: nn.Module) -> bool:
    """Return whether this is a BatchNorm or InstanceNorm layer."""
    return isinstance(module, private(nn.modules.batchnorm, "_NormBase"))


def plain_name(name: str) -> str:
    """Return a name without the prefixes that torch.compile, activation checkpointing and our own wrapper add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "").replace("_plain_network.", "")


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def is_quantised(tensor: Tensor) -> bool:
    """Return whether this is a quantised tensor subclass, such as torchao's. Those support few operations."""
    kind = type(tensor)
    return hasattr(kind, "__tensor_flatten__") and kind.dequantize is not Tensor.dequantize


def plain_values(tensor: Tensor) -> Tensor:
    """Return the tensor, dequantised if it is quantised."""
    return tensor.dequantize().detach() if is_quantised(tensor) else tensor


def stored_part(tensor: Tensor) -> Tensor:
    """Return an ordinary view that changes with the tensor: its shard, its quantised codes, or a float8's bytes."""
    tensor = local_part(tensor)
    while is_quantised(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        tensor = max(inner, key=lambda each: each.numel()).detach()
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def typical_weight(model: nn.Module) -> Tensor:
    """Return a parameter with the dtype and device that inputs should have, avoiding quantised ones."""
    ordinary = (p for p in model.parameters() if p.dtype.is_floating_point and p.dtype.itemsize > 1)
    return next(ordinary, next(model.parameters(), torch.empty(0)))


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return private(module, "_buffers")


def unsaved_buffers(model: nn.Module) -> Iterator[str]:
    """Yield the plain names of the buffers that are not persistent."""
    for prefix, part in model.named_modules():
        for name in private(part, "_non_persistent_buffers_set"):
            yield plain_name(f"{prefix}.{name}").lstrip(".")


def tensor_places(model: nn.Module) -> Iterator[tuple[str, dict, str]]:
    """Yield each parameter's and buffer's plain name, with the dict and the key under which its layer holds it."""
    for prefix, part in model.named_modules():
        for slots in (private(part, "_parameters"), buffer_slots(part)):
            for key in slots:
                yield plain_name(f"{prefix}.{key}").lstrip("."), slots, key


def _slots_of(module: nn.Module) -> list[dict]:
    return [private(module, name) for name in ("_modules", "_parameters", "_buffers")]


def keep_layers(model: nn.Module, keep_added: bool = False) -> Callable[[], None]:
    """Return a function that puts back replaced layers and tensors. It removes added ones, unless `keep_added`."""
    held = [(slots, dict(slots)) for part in model.modules() for slots in _slots_of(part)]

    def put_back() -> None:
        for slots, old in held:
            if not keep_added:
                slots.clear()
            slots.update({name: each for name, each in old.items() if each is not None or name not in slots})

    return put_back


@contextmanager
def keeping_layers(model: nn.Module, keep_added: bool = False) -> Iterator[None]:
    """Afterwards, put back replaced layers and tensors, as `keep_layers` does."""
    put_back = keep_layers(model, keep_added)
    try:
        yield
    finally:
        put_back()


def own_attributes(module: nn.Module) -> dict[str, object]:
    """Return a module's Python attributes, such as counters or lists of outputs, without torch's bookkeeping."""
    return {name: value for name, value in vars(module).items() if name not in TORCHS_OWN}


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target in one call, which on an accelerator is one kernel launch."""
    private(torch, "_foreach_copy_")(targets, sources)


def version_of(tensor: Tensor) -> Version:
    """Return a value that changes with every in-place operation on the tensor, except one through `.data`."""
    return id(tensor), private(tensor, "_version"), tensor.dtype


def sparse_rows(gradient: Tensor) -> Tensor:
    """Return the distinct rows of a sparse gradient, without the cost of summing its values."""
    return private(gradient, "_indices")()[0].unique()


def parameter_layout(model: nn.Module) -> list[int]:
    """Return a list that changes when a parameter is added, removed, replaced or made by a lazy module.

    This runs at every step, and is far cheaper than `named_parameters`.
    """
    modules = [model]
    seen = {id(model)}
    found: list[int] = []
    for module in modules:  # which grows meanwhile
        for child in private(module, "_modules").values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
        for parameter in private(module, "_parameters").values():
            found += (id(parameter), id(type(parameter)))
    return found
