"""Making sure that the user's factory gives the recorded model, and nothing that it has learnt."""

import math

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.record import Record
from lightning_amnesia.weights import find_known, parameters_of, tensors_of, weights_hash

_ALIKE = 0.3  # a correlation; a fresh layer's with the change that training made is near 0
_CHANCE = 6  # standard errors of a correlation


def check_new(record: Record, given: GivenModel, new: LightningModule) -> None:
    """Raise unless the user's factory has made an untrained module of the recorded form."""
    model = given.module
    if not isinstance(new, namespace_of(model).LightningModule):
        raise RequestError(
            f"`model_factory` (--model) returned a {type(new).__name__}. It must make the recorded LightningModule."
        )
    trained_memory = {tensor.data_ptr() for tensor in parameters_of(model).values() if tensor.requires_grad}
    if trained_memory & {tensor.data_ptr() for tensor in parameters_of(new).values()}:
        raise RequestError(
            "`model_factory` (--model) returned the trained model or parts of it. It must make a new one."
        )
    known = find_known(record.manifest, parameters_of(new), weights_hash(parameters_of(new)))
    if known and known.serial >= 0:
        raise RequestError(
            "`model_factory` (--model) returned trained weights. It must make the model as it was before training."
        )
    check_shapes(model, new, complete=False)
    if trained := _trained_tensors(record, given, new):
        raise RequestError(
            f"In the model from `model_factory` (--model), {listed(trained)} still hold trained values, and so the "
            "samples. It must make every layer as it was before training."
            + (" Or leave it out, to start from the first restore point." if record.samples.first_point else "")
        )


def check_shapes(model: LightningModule, new: LightningModule, complete: bool) -> None:
    """Lazy modules, and layers that `setup` makes, are only complete after training."""
    expected, found = ({name: t.shape for name, t in parameters_of(either).items()} for either in (model, new))
    if differing := [
        name for name in (expected | found if complete else found) if expected.get(name) != found.get(name)
    ]:
        raise RequestError(
            f"`model_factory` (--model) made a model of another shape: {differing[0]} differs. It must make the one "
            "that was recorded."
        )


def _trained_tensors(record: Record, given: GivenModel, new: LightningModule) -> list[str]:
    """Without the first restore point, only unchanged copies can be told from pretrained layers."""
    model, folder, manifest = given.module, record.folder, record.manifest
    fresh, trained = {name: tensor.detach().cpu() for name, tensor in tensors_of(new).items()}, given.original
    if not find_known(manifest, parameters_of(model), record.start.weights_hash):  # it is only there to be overwritten
        there = [snapshot for snapshot in manifest.snapshots if (folder / snapshot.name).exists()]
        saved = snapshots.read(folder, manifest, there[-1]).weights if there else {}
        trained = {name: flat.view(manifest.parameters[name]) for name, flat in saved.items()}
    if point := record.samples.first_point:
        first = record.tensors_at(point)
        both = [name for name in first if name in fresh and name in trained]
        return [name for name in both if _has_learnt(fresh[name], trained[name], first[name])]
    rates = record.index.mean_rates(record.samples.lineage)
    moved = [name for (_, name), rate in zip(manifest.slots, rates, strict=True) if rate]
    for prefix, layer in model.named_modules():
        if is_batch_norm(layer) and plain_name(prefix) not in record.run.eval_mode:
            moved += [plain_name(name) for name, _ in layer.named_buffers(prefix)]
    both = [name for name in dict.fromkeys(moved) if name in fresh and name in trained]
    return [name for name in both if _same(fresh[name], trained[name]) and len(trained[name].unique()) > 1]


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.to(other.dtype), other)


def _has_learnt(fresh: Tensor, trained: Tensor, first: Tensor) -> bool:
    """Whether `fresh` has something in common with `trained` that `first` does not explain."""
    if first.shape != trained.shape or not trained.is_floating_point() or _same(first, trained):
        return False
    if _same(fresh, trained):
        return True
    base, own, learnt = (flat - flat.mean() for flat in (t.double().flatten() for t in (first, fresh, trained)))
    unit = base / base.norm().clamp(min=1e-300)
    own, learnt = own - unit * (unit @ own), learnt - unit * (unit @ learnt)
    if own.norm() <= 1e-6 * base.norm():
        return False
    return float(own @ learnt) > max(_ALIKE, _CHANCE / math.sqrt(len(own))) * float(own.norm() * learnt.norm())
