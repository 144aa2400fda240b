"""Making another module like the user's, for a fit to train: from its class, or as a copy."""

import copy
from collections.abc import Collection

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_amnesia.internals import copying
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.tensors import is_plain
from lightning_amnesia.recording.attributes import DATA, attributes_of
from lightning_amnesia.weights import parameters_of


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
