"""Naming and recognising a model's weights."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeGuard

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric
from xxhash import xxh3_128_digest

from lightning_amnesia.internals.tensors import (
    is_plain,
    keeps_statistics,
    local_part,
    plain_name,
    plain_values,
    unsaved_buffers,
)
from lightning_amnesia.store.disk import checksum
from lightning_amnesia.store.manifest import KnownWeights, Manifest

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

EXTRA_STATE, _BY_PARTS = "_extra_state", "parts:"
_READ_VALUES, _SUMMED_AT_ONCE = 256, 1 << 20  # for a tensor's digest


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters by plain name. Tied weights appear once, and lazy ones only after their first batch."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters() if not is_lazy(parameter)}


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one, every rank must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def for_writing(tensor: Tensor) -> Tensor:
    """As `whole`, but no device keeps what was gathered: the first rank has it on the host, and the rest its shape."""
    if not is_sharded(tensor):
        return tensor.detach()
    return whole(tensor).to("meta" if torch.distributed.get_rank() else "cpu")


def shard_start(tensor: Tensor) -> int:
    """Where this rank's shard begins in the flattened parameter."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    axis = next(axis for axis, placement in enumerate(tensor.placements) if placement.is_shard())
    rows = min(-(-tensor.shape[0] // mesh.size(axis)) * mesh.get_local_rank(axis), tensor.shape[0])
    return rows * math.prod(tensor.shape[1:])


def is_first_copy(tensor: Tensor, rank: int) -> bool:
    """Whether this rank, of all that hold the same values, is the one to write them."""
    if not is_sharded(tensor):
        return rank == 0
    placements = enumerate(tensor.placements)
    return all(placement.is_shard() or tensor.device_mesh.get_local_rank(axis) == 0 for axis, placement in placements)


def weights_hash(parameters: Mapping[str, Tensor]) -> str:
    """SHA-256 of names and float32 values, so that a change of device or a widening cast does not show."""
    return hashes_of(parameters)[0]


def hashes_of(parameters: Mapping[str, Tensor]) -> tuple[str, dict[str, bytes]]:
    """`weights_hash` and each parameter's own digest, in one pass over the weights."""
    digest, parts = hashlib.sha256(), {}
    for name in sorted(parameters):
        tensor = plain_values(whole(parameters[name]))
        title = f"{name}{list(tensor.shape)}".encode()
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        data = values.to("cpu", torch.float32).contiguous().view(-1).numpy().data
        digest.update(title)
        digest.update(data)
        parts[name] = title + xxh3_128_digest(data)
    return digest.hexdigest(), parts


def hash_of_parts(parts: Mapping[str, bytes]) -> str:
    return _BY_PARTS + hashlib.sha256(b"".join(parts[name] for name in sorted(parts))).hexdigest()


def find_known(
    manifest: Manifest, parameters: Mapping[str, Tensor], hashed: str, parts: Mapping[str, bytes] | None = None
) -> KnownWeights | None:
    """The store's entry for these weights, whose `weights_hash` is `hashed`."""
    known = manifest.find_weights(hashed)
    if known is None and any(each.weights_hash.startswith(_BY_PARTS) for each in manifest.known_weights):
        known = manifest.find_weights(hash_of_parts(parts or hashes_of(parameters)[1]))
    return known and replace(known, weights_hash=hashed)


def _is_dense(buffer: Tensor) -> bool:
    return not is_lazy(buffer) and buffer.layout == torch.strided and not buffer.is_nested


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers by plain name, without lazy and sparse ones."""
    return {plain_name(name): buffer for name, buffer in model.named_buffers() if _is_dense(buffer)}


def statistics_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the running statistics of its normalisation layers."""
    own = {id(each) for part in model.modules() if keeps_statistics(part) for each in part.buffers(False)}
    return {name: buffer for name, buffer in buffers_of(model).items() if id(buffer) in own}


def other_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that could hold anything: all but a normalisation's statistics and integer counters."""
    statistics = statistics_of(model)
    found = ((name, buffer) for name, buffer in buffers_of(model).items() if name not in statistics)
    return {name: buffer for name, buffer in found if buffer.is_floating_point() or buffer.numel() > 1}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return those that a `state_dict` holds, and its other tensors: extra states, and persistent metrics' states."""
    unsaved = set(unsaved_buffers(model))
    found = {name: buffer for name, buffer in other_buffers(model).items() if name not in unsaved and is_plain(buffer)}
    for path, part in model.named_modules():
        states = part.state_dict() if isinstance(part, Metric) else {}
        if type(part).get_extra_state is not nn.Module.get_extra_state:
            states[EXTRA_STATE] = part.get_extra_state()
        for key, state in states.items():
            tensors: list[Tensor] = []
            apply_to_collection(state, Tensor, tensors.append)
            name = plain_name(f"{path}.{key}".lstrip("."))
            found |= {
                name if each is state else f"{name}.{at}": each for at, each in enumerate(filter(is_plain, tensors))
            }
    return found


def is_blank(tensor: Tensor) -> bool:
    """Return whether it can hold no data: zeros, ones or infinities, either all alike or as in an attention mask."""
    values = tensor.detach()
    if values.is_complex() or not ((values == 0) | (values == 1) | values.isinf()).all():
        return False
    if values.ndim > 1 and min(values.shape[-2:]) > 1:
        return torch.equal(values[..., 1:, 1:], values[..., :-1, :-1])
    return len(values.unique()) < 2


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return parameters_of(model) | buffers_of(model)


@torch.no_grad()
def load_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy `values`, flat or shaped, into the parameters and buffers of the same names and sizes."""
    for name, tensor in tensors_of(model).items():
        if name in values and values[name].numel() == tensor.numel():
            new = values[name] if values[name].shape == tensor.shape else values[name].reshape(tensor.shape)
            is_expanded = is_plain(tensor) and 0 in tensor.stride()  # several of its places share one value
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
    """Moves the trained parameters. Half precision would round small moves away, so they add up in float32."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = {name: parameter.detach() for name, parameter in parameters.items()}
        self._wide = {name: each.float() for name, each in self.parameters.items() if each.element_size() < 4}

    def subtract(self, update: Mapping[str, Tensor], amount: float) -> None:
        for name, each in update.items():
            parameter = self.parameters[name]
            wide = self._wide.get(name, parameter)
            wide.sub_(each.to(wide.device, wide.dtype), alpha=amount)
            if wide is not parameter:
                parameter.copy_(wide)

    @contextmanager
    def trying(self, update: Mapping[str, Tensor], amount: float) -> Iterator[None]:
        """Subtract the update for a while."""
        self.subtract(update, amount)
        try:
            yield
        finally:
            self.subtract(update, -amount)


def checksums(parameters: Iterable[Tensor]) -> list[int]:
    return [
        checksum(plain_values(local_part(p)).to("cpu", torch.float32).contiguous().view(-1).numpy()) for p in parameters
    ]


def tensor_digest(tensor: Tensor, cast: torch.dtype | None = None) -> int:
    """Return a checksum of its values, as they would be after a `cast`. It is the same on every device.

    A large tensor stays on its device: only some of its values are read, with the sum of all their bit patterns.
    """
    if not is_plain(tensor):
        return 0
    values = tensor.detach().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)

    def bits(part: Tensor) -> Tensor:
        return part.to(cast or part.dtype).float().view(torch.int32) if part.is_floating_point() else part.int()

    sums = [bits(part).sum(0, keepdim=True, dtype=torch.int32) for part in values.split(_SUMMED_AT_ONCE)]
    return checksum(torch.cat([bits(values[:: len(values) // _READ_VALUES | 1].contiguous()), *sums]).cpu().numpy())
