"""Putting back what a refused request has done to the module, apart from the values of its parameters and buffers."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import SimpleNamespace

from lightning.pytorch import LightningModule

from lightning_amnesia.internals.attributes import keep_attributes
from lightning_amnesia.internals.tensors import keep_layers
from lightning_amnesia.recording.attributes import DATA, attributes_of, copies_of, digest, holders_of
from lightning_amnesia.samples.state import DataState


def module_undo(model: LightningModule, changing: Collection[str]) -> Callable[[], None]:
    """Return a function that restores the module's layers, their modes, and its Python attributes.

    The attributes at the paths in `changing` are those that training changes, perhaps in place. They are copied.
    """
    undo, holders = ExitStack(), holders_of("module", model)
    attributes = {path: value for path, value in attributes_of("module", model).items() if not isinstance(value, DATA)}
    copies = copies_of(model, changing)
    modes = [(part, part.training) for part in model.modules()]
    needs = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    def put_back() -> None:
        for path, value in copies.items():
            owner, _, name = path.rpartition(".")
            if name in holders.get(owner, ()) and digest(holders[owner][name]) != digest(value):
                holders[owner][name] = value
        for part, mode in modes:
            part.training = mode
        for parameter, needed in needs:
            parameter.requires_grad = needed

    undo.callback(put_back)
    undo.callback(DataState([SimpleNamespace(**attributes)]).restore)  # what its helper objects and generators hold
    undo.callback(keep_attributes(model))
    undo.callback(keep_layers(model))
    return undo.close
