"""Checking that the user's `model_factory` makes the recorded model, and that this is untrained."""

import math
from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.record import Record
from lightning_amnesia.weights import find_known, parameters_of, tensors_of, weights_hash

_MIN_CORRELATION = 0.3  # with the change that training made; a fresh layer's is near 0
_MIN_STANDARD_ERRORS = 6  # of that correlation, since a small tensor's can be high by chance


def check_new(record: Record, given: GivenModel, new: LightningModule) -> None:
    """Raise unless the user's factory has made an untrained module of the recorded form."""
    model = given.module
    if not isinstance(new, namespace_of(model).LightningModule):
        raise RequestError(
            f"`model_factory` (--model) returned a {type(new).__name__}. It must make the recorded LightningModule."
        )
    parameters = parameters_of(new)
    trained_memory = {tensor.data_ptr() for tensor in parameters_of(model).values() if tensor.requires_grad}
    if trained_memory & {tensor.data_ptr() for tensor in parameters.values()}:
        raise RequestError(
            "`model_factory` (--model) returned the trained model or parts of it. It must make a new one."
        )
    known = find_known(record.manifest, parameters, weights_hash(parameters))
    if known and known.serial >= 0:
        raise RequestError(
            "`model_factory` (--model) returned trained weights. It must make the model as it was before training."
        )
    check_shapes(model, new, complete=False)
    if trained := _still_trained(record, given, new):
        message = (
            f"In the model from `model_factory` (--model), {listed(trained)} still hold trained values, and so the "
            "samples. It must make every layer as it was before training."
        )
        if record.samples.first_point:
            message += " Or leave it out, to start from the first restore point."
        raise RequestError(message)


def check_shapes(model: LightningModule, new: LightningModule, complete: bool) -> None:
    """Raise if a parameter of `new` has another shape than the model's, or with `complete`, if `new` lacks one.

    Lazy modules, and layers that `setup` makes, are only complete after training.
    """
    expected = {name: p.shape for name, p in parameters_of(model).items()}
    found = {name: p.shape for name, p in parameters_of(new).items()}
    for name in (expected | found) if complete else found:
        if expected.get(name) != found.get(name):
            raise RequestError(
                f"`model_factory` (--model) made a model of another shape: {name} differs. It must make the one that "
                "was recorded."
            )


def _still_trained(record: Record, given: GivenModel, new: LightningModule) -> list[str]:
    """Return the names of the tensors in `new` that show the recorded training.

    Without the first restore point, only exact copies of trained tensors can be told from pretrained ones.
    """
    fresh = {name: tensor.detach().cpu() for name, tensor in tensors_of(new).items()}
    trained = _trained_values(record, given)
    comparable = fresh.keys() & trained.keys()
    if point := record.samples.first_point:
        first = record.tensors_at(point)
        return [name for name in first if name in comparable and _has_learnt(fresh[name], trained[name], first[name])]
    moved = [name for name in _moved_in_training(record, given.module) if name in comparable]
    return [name for name in moved if _equal(fresh[name], trained[name]) and len(trained[name].unique()) > 1]


def _trained_values(record: Record, given: GivenModel) -> Mapping[str, Tensor]:
    """Return the given model's tensors, or the last snapshot's if that model is only there to be overwritten."""
    manifest = record.manifest
    if find_known(manifest, parameters_of(given.module), record.start.weights_hash):
        return given.original
    snapshots = [snapshot for snapshot in manifest.snapshots if (record.folder / snapshot.name).exists()]
    if not snapshots:
        return {}
    weights = record.read_snapshot(snapshots[-1]).weights
    return {name: flat.view(manifest.parameters[name]) for name, flat in weights.items()}


def _moved_in_training(record: Record, model: LightningModule) -> list[str]:
    """Return the names of the parameters that had a learning rate, and of BatchNorm's updated statistics."""
    rates = record.index.mean_rates(record.samples.lineage)
    names = [name for (_, name), rate in zip(record.manifest.slots, rates, strict=True) if rate]
    for prefix, layer in model.named_modules():
        if is_batch_norm(layer) and plain_name(prefix) not in record.run.eval_mode:
            names += [plain_name(name) for name, _ in layer.named_buffers(prefix)]
    return list(dict.fromkeys(names))


def _equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.to(other.dtype), other)


def _has_learnt(fresh: Tensor, trained: Tensor, first: Tensor) -> bool:
    """Return whether `fresh` correlates with `trained`, beyond what both have in common with `first`."""
    if first.shape != trained.shape or not trained.is_floating_point() or _equal(first, trained):
        return False
    if _equal(fresh, trained):
        return True
    base = _centred(first)
    direction = base / base.norm().clamp(min=1e-300)
    fresh_rest = _without(direction, _centred(fresh))
    trained_rest = _without(direction, _centred(trained))
    if fresh_rest.norm() <= 1e-6 * base.norm():
        return False
    threshold = max(_MIN_CORRELATION, _MIN_STANDARD_ERRORS / math.sqrt(len(base)))
    return float(fresh_rest @ trained_rest) > threshold * float(fresh_rest.norm() * trained_rest.norm())


def _centred(tensor: Tensor) -> Tensor:
    flat = tensor.double().flatten()
    return flat - flat.mean()


def _without(direction: Tensor, vector: Tensor) -> Tensor:
    return vector - direction * (direction @ vector)
