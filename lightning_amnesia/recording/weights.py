"""Recognising a model's weights, and noticing when something other than an optimiser changes them."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_amnesia.recording.internals import local_part, plain_name
from lightning_amnesia.store.disk import checksum

_PROBES = 64  # values per tensor that the guard compares around every step


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters by plain name. Tied weights appear once, and lazy ones only after their first batch."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters() if not is_lazy(parameter)}


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """All of a tensor. For a sharded one, every rank must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def shard_start(tensor: Any) -> int:
    """Where this rank's shard begins in the flattened parameter."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    axis = next(axis for axis, placement in enumerate(tensor.placements) if placement.is_shard())
    rows = min(-(-tensor.shape[0] // mesh.size(axis)) * mesh.get_local_rank(axis), tensor.shape[0])
    return rows * math.prod(tensor.shape[1:])


def is_first_copy(tensor: Any, rank: int) -> bool:
    """Whether this rank, of all that hold the same values, is the one to write them."""
    if not is_sharded(tensor):
        return rank == 0
    placements = enumerate(tensor.placements)
    return all(placement.is_shard() or tensor.device_mesh.get_local_rank(axis) == 0 for axis, placement in placements)


def weights_hash(parameters: Mapping[str, Tensor]) -> str:
    """SHA-256 of names and float32 values, so that a change of device or a widening cast does not show."""
    digest = hashlib.sha256()
    for name in sorted(parameters):
        tensor = whole(parameters[name])
        digest.update(f"{name}{list(tensor.shape)}".encode())
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        digest.update(values.to("cpu", torch.float32).contiguous().view(-1).numpy().data)
    return digest.hexdigest()


class Guard:
    """Compares a spread of values from every tensor, which is cheap enough for every step.

    On an accelerator the answer is read one call late, so that it does not stall the step.
    """

    def __init__(self) -> None:
        self._key: list[tuple[int, int]] = []
        self._views: list[Tensor] = []
        self._scattered = False  # over several devices
        self._seen: Tensor | None = None
        self._late: tuple[Tensor, Any] | None = None
        self._pinned: list[int] | None = None

    def remember(self, parameters: Iterable[Tensor]) -> None:
        self._follow(parameters)
        self._seen, self._pinned = self._probe(), None

    def pin(self, parameters: Iterable[Tensor]) -> None:
        """Until the next `remember`, compare every value. For the ends of epochs, where one-off edits happen."""
        self._pinned = checksums(parameters)

    def changed(self, parameters: Collection[Tensor], *, wait: bool = True) -> bool:
        """Whether the values differ from the remembered ones. New or removed parameters are not its concern."""
        self._follow(parameters)
        now = self._probe()
        if self._seen is None or now is None or now.shape != self._seen.shape:
            return False
        if self._pinned and self._pinned != checksums(parameters):
            return True
        now = now.to(self._seen.device)
        if not now.is_cuda:
            return not torch.equal(now, self._seen)
        differs = (now != self._seen).any()
        late, self._late = self._late, None
        earlier = False
        if late:
            late[1].synchronize()
            earlier = bool(late[0])
        if wait:
            return earlier or bool(differs)
        self._late = differs.to("cpu", non_blocking=True), torch.cuda.current_stream(now.device).record_event()
        return earlier

    def _follow(self, parameters: Iterable[Tensor]) -> None:
        tensors = [p if type(p) is nn.Parameter else local_part(p) for p in parameters]
        key = [(tensor.data_ptr(), tensor.numel()) for tensor in tensors]
        if key != self._key:
            self._key, self._views = key, [_spread(tensor.detach()) for tensor in tensors]
            self._scattered = len({tensor.device for tensor in tensors}) > 1

    def _probe(self) -> Tensor | None:
        if not self._views:
            return None
        views = [view.to(self._views[0].device) for view in self._views] if self._scattered else self._views
        return torch.cat(views).float().view(torch.int32)  # NaN equals NaN


def checksums(parameters: Iterable[Tensor]) -> list[int]:
    return [checksum(local_part(p).to("cpu", torch.float32).contiguous().view(-1).numpy()) for p in parameters]


def _spread(tensor: Tensor) -> Tensor:
    """A view of about _PROBES of a tensor's values."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat[:: tensor.numel() // _PROBES | 1]
