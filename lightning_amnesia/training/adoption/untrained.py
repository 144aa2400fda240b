"""Making weights like those from which an adopted model's training began."""

from collections.abc import Callable, Collection, Mapping

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.training.adoption.reading import trainable_parameters
from lightning_amnesia.training.fresh import from_hyperparameters
from lightning_amnesia.weights import buffers_of, load_tensors, parameters_of


def untrained_tensors(model: LightningModule, factory: Callable[[], nn.Module] | None) -> dict[str, Tensor]:
    """Return untrained buffers and trainable parameters: from the factory, the model's class, or new initialisation."""
    trained = trainable_parameters(model)
    with isolate_rng(0):
        if factory:
            new = factory()
            if not _has_other_weights(new, trained):
                raise RequestError(
                    "`model_factory` must make this model as it was before training, with other weights."
                )
            return _copy_tensors(new, trained)
        if (made := from_hyperparameters(model)) and _has_other_weights(made, trained):
            return _copy_tensors(made, trained)
        return _initialised_anew(model, trained)


def is_lora_output(name: str) -> bool:
    """Return whether this is the half of one of peft's adapters that starts at zero, which leaves the base as it is."""
    return "lora_B" in name.split(".")


def _has_other_weights(module: nn.Module, trained: Mapping[str, Tensor]) -> bool:
    """Return whether a module has parameters of the trained ones' names and shapes, but with other values."""
    own = parameters_of(module)
    same_shapes = all(name in own and own[name].shape == p.shape for name, p in trained.items())
    return same_shapes and not all(torch.equal(own[name].to(p), p) for name, p in trained.items())


def _copy_tensors(module: nn.Module, trained: Collection[str]) -> dict[str, Tensor]:
    """Return copies of the buffers and the `trained` parameters. A frozen base stays as in the adopted model."""
    tensors = buffers_of(module) | {name: p for name, p in parameters_of(module).items() if name in trained}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


@torch.no_grad()
def _initialised_anew(model: nn.Module, trained: Collection[str]) -> dict[str, Tensor]:
    """Return the tensors that the model has after initialising its trainable layers, and then restore the model."""
    before = _copy_tensors(model, trained)
    try:
        for layer in model.modules():
            _initialise(layer)
        for name, weight in parameters_of(model).items():
            if name in trained and is_lora_output(name):
                weight.zero_()
        return _copy_tensors(model, trained)
    finally:
        load_tensors(model, before)


def _initialise(layer: nn.Module) -> None:
    """Call the layer's `reset_parameters`, unless it has none or is partly frozen. Then guess an initialisation."""
    own = [p for p in layer.parameters(recurse=False) if p.requires_grad]
    if own and hasattr(layer, "reset_parameters") and all(p.requires_grad for p in layer.parameters()):
        layer.reset_parameters()  # type: ignore[operator]
        return
    for parameter in own:
        std = float(parameter.float().std()) / 2 if parameter.ndim > 1 else 0.0
        mean = 0 if std else round(float(parameter.float().mean()))  # a bias starts at 0, and a norm's scale at 1
        parameter.normal_(mean, std)
