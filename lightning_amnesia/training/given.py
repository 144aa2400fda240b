"""The user's model during a request: it receives the result, or is put back as it was."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import SimpleNamespace

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amnesia.internals.attributes import keep_attributes
from lightning_amnesia.internals.tensors import keep_layers
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.attributes import DATA, attributes_of, copies_of, digest, hand_over, holders_of
from lightning_amnesia.samples.state import DataState
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.weights import load_tensors, parameters_of, tensors_of


class GivenModel:
    """The module that the user passed, and copies of all that a request may change in it."""

    def __init__(self, module: LightningModule, manifest: Manifest, copy_frozen: bool) -> None:
        """Parameters that training left frozen are copied only with `copy_frozen`. Otherwise they must not change."""
        self.module = module
        run = manifest.training
        self._changed_attributes = run.changed_attributes
        self.frozen: set[str] = set()  # the parameters of which there is no copy
        if not copy_frozen:
            never_changed = set(run.frozen) - {name for _, name in manifest.slots} - run.self_updated.keys()
            parameters = parameters_of(module)
            self.frozen = {name for name in never_changed & parameters.keys() if not parameters[name].requires_grad}
        self.original: dict[str, Tensor] = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in tensors_of(module).items()
            if name not in self.frozen
        }
        self.set_after_training: set[str] = set()  # tensors that changed after the last step; OtherState finds them
        self._undo = ExitStack()
        self._undo.callback(keep_modes(module))
        self._undo.callback(_keep_python_state(module, run.changed_attributes))
        self._undo.callback(keep_layers(module))

    def receive(self, trained: LightningModule) -> None:
        """Give the user's model the tensors of a module that was trained, and the attributes that training changes."""
        self._undo.callback(fit_state.load_weights, self.module, {}, fit_state.extra_state_of(self.module))
        self._undo.callback(hand_over(trained, self.module, self._changed_attributes))
        tensors = {name: tensor for name, tensor in tensors_of(trained).items() if name not in self.frozen}
        fit_state.load_weights(self.module, tensors, fit_state.extra_state_of(trained))

    def roll_back(self) -> None:
        """Restore the module's layers, modes, attributes and tensors."""
        self._undo.close()
        load_tensors(self.module, self.original)


def keep_modes(module: LightningModule) -> Callable[[], None]:
    """Return a function that restores each layer's train or eval mode, and each parameter's `requires_grad`."""
    modes = [(part, part.training) for part in module.modules()]
    gradient_flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]

    def put_back() -> None:
        for part, mode in modes:
            part.training = mode
        for parameter, requires_grad in gradient_flags:
            parameter.requires_grad = requires_grad

    return put_back


def _keep_python_state(module: LightningModule, changed: Collection[str]) -> Callable[[], None]:
    """Return a function that restores the module's attributes, and what its helper objects and generators hold.

    The attributes at the paths in `changed` are those that a training step changes, perhaps in place. They are copied.
    """
    holders = holders_of("module", module)
    attributes = {path: each for path, each in attributes_of("module", module).items() if not isinstance(each, DATA)}
    helpers = DataState([SimpleNamespace(**attributes)])
    copies = copies_of(module, changed)
    put_back_attributes = keep_attributes(module)

    def put_back() -> None:
        put_back_attributes()
        helpers.restore()
        for path, value in copies.items():
            owner, _, name = path.rpartition(".")
            if name in holders.get(owner, ()) and digest(holders[owner][name]) != digest(value):
                holders[owner][name] = value

    return put_back
