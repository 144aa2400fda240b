"""Naming, hashing and loading a model's tensors.

Three kinds of digest are kept in stores, so their values must never change. `weights_hash` identifies a whole model.
`checksums` read every value of a tensor on the host. `tensor_digest` leaves a large tensor on its device.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric
from xxhash import xxh3_128_digest

from lightning_amnesia.internals.tensors import (
    Version,
    is_plain,
    keeps_statistics,
    local_part,
    plain_name,
    plain_values,
    unsaved_buffers,
    version_of,
)
from lightning_amnesia.store.disk import checksum
from lightning_amnesia.store.manifest import KnownWeights, Manifest
from lightning_amnesia.store.run import TrainingRun

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

EXTRA_STATE = "_extra_state"
_BY_PARTS = "parts:"  # begins a hash that was made from each parameter's own digest
_READ_VALUES = 256  # of a tensor, for `tensor_digest`
_SUMMED_AT_ONCE = 1 << 20  # values


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters by plain name. Tied weights appear once, and lazy ones only after their first batch."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters() if not is_lazy(parameter)}


def parameters_in(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the parameters of all the optimisers' groups, frozen ones included."""
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def trained_names(parameters: Mapping[str, Tensor], optimizers: Iterable[Optimizer]) -> set[str]:
    """Return the names of the parameters that are in one of the optimisers, and not frozen."""
    held = set(map(id, parameters_in(optimizers)))
    return {name for name, parameter in parameters.items() if id(parameter) in held and parameter.requires_grad}


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers by plain name, without lazy and sparse ones."""
    return {plain_name(name): buffer for name, buffer in model.named_buffers() if _is_dense(buffer)}


def _is_dense(buffer: Tensor) -> bool:
    return not is_lazy(buffer) and buffer.layout == torch.strided and not buffer.is_nested


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return parameters_of(model) | buffers_of(model)


def statistics_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the running statistics of the model's normalisation layers."""
    own = {id(each) for part in model.modules() if keeps_statistics(part) for each in part.buffers(recurse=False)}
    return {name: buffer for name, buffer in buffers_of(model).items() if id(buffer) in own}


def other_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that could hold anything: all but a normalisation's statistics and integer counters."""
    statistics = statistics_of(model)
    found = ((name, buffer) for name, buffer in buffers_of(model).items() if name not in statistics)
    return {name: buffer for name, buffer in found if buffer.is_floating_point() or buffer.numel() > 1}


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the persistent `other_buffers`, and the tensors in extra states and in persistent metrics' states."""
    unsaved = set(unsaved_buffers(model))
    found = {name: buffer for name, buffer in other_buffers(model).items() if name not in unsaved and is_plain(buffer)}
    for path, part in model.named_modules():
        states = part.state_dict() if isinstance(part, Metric) else {}
        if has_extra_state(part):
            states[EXTRA_STATE] = part.get_extra_state()
        for key, state in states.items():
            name = plain_name(f"{path}.{key}".lstrip("."))
            tensors: list[Tensor] = []
            apply_to_collection(state, Tensor, tensors.append)
            for index, tensor in enumerate(filter(is_plain, tensors)):
                found[name if tensor is state else f"{name}.{index}"] = tensor
    return found


def is_blank(tensor: Tensor) -> bool:
    """Return whether a tensor holds no data: only zeros, ones or infinities, all alike or as in an attention mask."""
    values = tensor.detach()
    if values.is_complex() or not ((values == 0) | (values == 1) | values.isinf()).all():
        return False
    if values.ndim > 1 and min(values.shape[-2:]) > 1:
        return torch.equal(values[..., 1:, 1:], values[..., :-1, :-1])  # every diagonal is constant
    return len(values.unique()) < 2


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Tensor) -> Tensor:
    """Return the tensor, detached. A sharded one is gathered, for which every rank must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def for_writing(tensor: Tensor) -> Tensor:
    """Return `whole(tensor)`. A gathered one frees its device: it moves to the CPU on rank 0, and else to "meta"."""
    if not is_sharded(tensor):
        return tensor.detach()
    return whole(tensor).to("meta" if torch.distributed.get_rank() else "cpu")


def shard_start(tensor: Tensor) -> int:
    """Return the index in the flattened parameter at which this rank's shard begins."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    axis = next(axis for axis, placement in enumerate(tensor.placements) if placement.is_shard())
    rows_per_rank = math.ceil(tensor.shape[0] / mesh.size(axis))
    first_row = min(rows_per_rank * mesh.get_local_rank(axis), tensor.shape[0])
    return first_row * math.prod(tensor.shape[1:])


def is_first_copy(tensor: Tensor, rank: int) -> bool:
    """Return whether this rank is the first of those that hold the same values, and so the one to write them."""
    if not is_sharded(tensor):
        return rank == 0
    placements = enumerate(tensor.placements)
    return all(placement.is_shard() or tensor.device_mesh.get_local_rank(axis) == 0 for axis, placement in placements)


@torch.no_grad()
def load_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy `values`, flat or shaped, into the parameters and buffers of the same names and sizes."""
    for name, tensor in tensors_of(model).items():
        if name in values and values[name].numel() == tensor.numel():
            new = values[name] if values[name].shape == tensor.shape else values[name].reshape(tensor.shape)
            is_expanded = is_plain(tensor) and 0 in tensor.stride()  # several of its elements share their memory
            if not is_expanded:
                tensor.copy_(new)
            elif not torch.equal(tensor, new.to(tensor)):
                tensor.data = new.to(tensor, copy=True)


@contextmanager
def borrowing(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Load these parameters and buffers, and put the model's own back afterwards."""
    own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors_of(model).items() if name in values}
    try:
        load_tensors(model, values)
        yield
    finally:
        load_tensors(model, own)


class Weights:
    """Subtracts updates from parameters in place. Half precision would round small ones away, so it uses float32."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = {name: parameter.detach() for name, parameter in parameters.items()}
        self._float32 = {name: each.float() for name, each in self.parameters.items() if each.element_size() < 4}

    def subtract(self, update: Mapping[str, Tensor], amount: float) -> None:
        for name, each in update.items():
            parameter = self.parameters[name]
            precise = self._float32.get(name, parameter)
            precise.sub_(each.to(precise.device, precise.dtype), alpha=amount)
            if precise is not parameter:
                parameter.copy_(precise)

    @contextmanager
    def trying(self, update: Mapping[str, Tensor], amount: float) -> Iterator[None]:
        """Subtract the update, and add it back afterwards."""
        self.subtract(update, amount)
        try:
            yield
        finally:
            self.subtract(update, -amount)


def _flat_float32(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32).contiguous().view(-1).numpy()


def checksums(parameters: Iterable[Tensor]) -> list[int]:
    """Return a checksum of all the values that this rank holds of each tensor."""
    return [checksum(_flat_float32(plain_values(local_part(parameter)))) for parameter in parameters]


def tensor_digest(tensor: Tensor, cast: torch.dtype | None = None) -> int:
    """Return a checksum of a tensor's values, as they would be after a `cast`. It is the same on every device.

    A large tensor stays on its device: only some of its values are read, with the sum of all their bit patterns.
    """
    if not is_plain(tensor):
        return 0
    values = tensor.detach().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)

    def bits(part: Tensor) -> Tensor:
        return part.to(cast or part.dtype).float().view(torch.int32) if part.is_floating_point() else part.int()

    sums = [bits(part).sum(0, keepdim=True, dtype=torch.int32) for part in values.split(_SUMMED_AT_ONCE)]
    spaced = bits(evenly_spaced(values, _READ_VALUES).contiguous())
    return checksum(torch.cat([spaced, *sums]).cpu().numpy())


def evenly_spaced(flat: Tensor, count: int) -> Tensor:
    """Return a view of about `count` of a flat tensor's values. The stride is odd, so as not to stay in one column."""
    return flat[:: flat.numel() // count | 1]


def weights_hash(parameters: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the names and float32 values, which no change of device or widening cast affects."""
    return hashes_of(parameters)[0]


def hashes_of(parameters: Mapping[str, Tensor]) -> tuple[str, dict[str, bytes]]:
    """Return the `weights_hash` and each parameter's own digest, in one pass over the weights."""
    digest = hashlib.sha256()
    parts = {}
    for name in sorted(parameters):
        tensor = plain_values(whole(parameters[name]))
        title = f"{name}{list(tensor.shape)}".encode()
        data = _flat_float32(torch.view_as_real(tensor) if tensor.is_complex() else tensor).data
        digest.update(title)
        digest.update(data)
        parts[name] = title + xxh3_128_digest(data)
    return digest.hexdigest(), parts


def _hash_of_parts(parts: Mapping[str, bytes]) -> str:
    return _BY_PARTS + hashlib.sha256(b"".join(parts[name] for name in sorted(parts))).hexdigest()


def find_known(
    manifest: Manifest, parameters: Mapping[str, Tensor], hashed: str, parts: Mapping[str, bytes] | None = None
) -> KnownWeights | None:
    """Return the store's entry for these parameters, if any. `hashed` and `parts` are what `hashes_of` returns."""
    known = manifest.find_weights(hashed)
    if known is None and any(each.weights_hash.startswith(_BY_PARTS) for each in manifest.known_weights):
        known = manifest.find_weights(_hash_of_parts(parts or hashes_of(parameters)[1]))
    return known and replace(known, weights_hash=hashed)


class Hasher:
    """Hashes the weights at every checkpoint of a fit, without reading a frozen base each time.

    A model that is mostly frozen is hashed from its parameters' own digests. `parts` has those as the fit starts.
    """

    def __init__(self, run: TrainingRun, parameters: Mapping[str, Tensor], parts: Mapping[str, bytes]) -> None:
        self._run = run
        self._parts = dict(parts)
        self._frozen: dict[str, Version] = {n: version_of(p) for n, p in parameters.items() if not p.requires_grad}
        self._last_hash = ""
        self._last_checksums: dict[str, int] | None = None  # of the parameters that were read for that hash

    def may_have_changed(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """Return the names of the parameters that may have changed, or all names if those are half the model."""
        names = [
            name
            for name, parameter in parameters.items()
            if parameter.requires_grad
            or name in self._run.self_updated
            or name not in self._parts
            or self._frozen.get(name) != version_of(parameter)
        ]
        size = sum(parameters[name].numel() for name in names)
        total_size = sum(parameter.numel() for parameter in parameters.values())
        return list(parameters) if 2 * size >= total_size else names

    def hash(self, parameters: Mapping[str, Tensor], final: bool) -> str:
        """Return a hash that `find_known` recognises. `final` weights are read in full, even the frozen ones."""
        if any(map(is_sharded, parameters.values())):
            return weights_hash(parameters)
        to_read = {name: parameters[name] for name in self.may_have_changed(parameters)}
        frozen = parameters.keys() - to_read.keys()
        present = dict(zip(to_read, checksums(to_read.values()), strict=True))
        has_changed = present != self._last_checksums  # an epoch's end and its checkpoint need only one hash
        if frozen and final:
            self._last_hash, parts = hashes_of(parameters)
            for name in frozen:
                if parts[name] != self._parts[name]:  # something changed it unnoticed, as through `.data`
                    self._run.self_updated.setdefault(name, None)
            self._parts = parts
        elif frozen and has_changed:
            self._parts = {name: self._parts[name] for name in frozen} | hashes_of(to_read)[1]
            self._last_hash = _hash_of_parts(self._parts)
        elif has_changed:
            self._last_hash = weights_hash(parameters)
        self._last_checksums = present
        return self._last_hash
