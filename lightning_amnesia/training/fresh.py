"""Making another module like the user's, for a fit to train: from its class, or as a copy."""

import copy
from collections.abc import Collection

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from lightning_amnesia.internals import copying
from lightning_amnesia.internals.frameworks import isolate_rng, overrides
from lightning_amnesia.internals.tensors import is_plain
from lightning_amnesia.recording.attributes import DATA, attributes_of, digests_of
from lightning_amnesia.weights import parameters_of, tensors_of


def from_hyperparameters(model: LightningModule) -> LightningModule | None:
    """Return a new module of the model's class, or None if its hyperparameters do not suffice to make one."""
    arguments = {name: value for name, value in model.hparams.items() if not name.startswith("_")}
    if any(isinstance(value, nn.Module) for value in arguments.values()):  # that network has been trained
        return None
    try:
        with isolate_rng(0):
            module = type(model)(**copy.deepcopy(arguments))
    except Exception:  # many constructors need more than the hyperparameters
        return None
    copying.compile_like(module, model)
    return module


def rebuilt(model: LightningModule, changed_in_training: Collection[str]) -> LightningModule | None:
    """Return a new module from the model's hyperparameters if it matches the model, and shares no tensor with it.

    Code outside the constructor may have changed the user's layers, hooks, settings or memory format. Only the
    attributes at the paths in `changed_in_training` may differ.
    """
    module = from_hyperparameters(model)
    if module is None or _storages(module) & _storages(model):
        return None
    made = _structure(module)
    wanted = _structure(model)
    makes_layers_later = overrides(module, "setup") or overrides(module, "configure_model")
    if made.keys() - wanted.keys():
        return None
    for name, kind in wanted.items():
        if (name in made or not makes_layers_later) and made.get(name) not in (kind, "lazy"):
            return None
    digests = digests_of({"module": module})
    differing = {path for path, value in digests_of({"module": model}).items() if digests.get(path) != value}
    return module if all(path in changed_in_training or ".hparams._" in path for path in differing) else None


def _structure(module: nn.Module) -> dict[str, object]:
    """Return each submodule's class and number of hooks, and each tensor's strides, by name."""
    found: dict[str, object] = {}
    for name, layer in module.named_modules():
        found[name] = "lazy" if isinstance(layer, LazyModuleMixin) else (type(layer), len(copying.hooks_of(layer)))
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_lazy(tensor):
            found[name] = "lazy"
        elif is_plain(tensor):
            found[name] = tensor.stride() if tensor.ndim > 1 else ()
        else:
            found[name] = None
    return found


def _storages(module: nn.Module) -> set[int]:
    return {tensor.data_ptr() for tensor in tensors_of(module).values() if is_plain(tensor)} - {0}


def copy_of_module(model: LightningModule, frozen: Collection[str] = ()) -> LightningModule:
    """Return a deep copy that shares the model's data. Its `frozen` parameters share their memory with the model's."""
    shared = shared_with_a_copy("module", model)
    for name, parameter in parameters_of(model).items():
        if name in frozen and is_plain(parameter):
            shared[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    return copying.copy_of(model, shared)


def shared_with_a_copy(key: str, owner: object) -> copying.Memo:
    """Return a deepcopy memo that shares an object's data, and what cannot be copied, such as an open file."""
    values = attributes_of(key, owner).values()
    return {id(value): value for value in values if isinstance(value, DATA) or not _can_copy(value)}


def _can_copy(value: object) -> bool:
    if isinstance(value, (nn.Module, Tensor, list, tuple, dict)) or callable(value):
        return True
    try:
        return bool(value.__reduce_ex__(4))
    except Exception:  # each kind of object refuses with an error of its own
        return False
