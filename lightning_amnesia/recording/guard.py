"""Noticing when something other than an optimiser changes a tensor."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from lightning_amnesia.internals.tensors import PLAIN_TYPES, is_plain, stored_part
from lightning_amnesia.weights import checksums

_PROBES = 64  # values per tensor that are compared around every step


class Change(NamedTuple):
    """Some tensors differ between two checks."""

    names: list[str]
    inside_step: bool


def can_probe(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return is_plain(tensor) and not tensor.is_complex() and tensor.is_contiguous()


class Probe:
    """Gives evenly spaced values from every tensor, end to end."""

    def __init__(self) -> None:
        self._key: list[int] = []
        self.views: dict[str, Tensor] = {}
        self._scattered = False  # over several devices
        self._types: list[type] = []
        self._are_plain = False  # none is sharded or quantised

    def __call__(self, parameters: Mapping[str, Tensor]) -> Tensor | None:
        tensors = list(parameters.values())
        if not self._are_plain or list(map(type, tensors)) != self._types:
            self._types = list(map(type, tensors))
            self._are_plain = all(type(p) in PLAIN_TYPES and p.element_size() > 1 for p in tensors)
            tensors = [p if type(p) in PLAIN_TYPES and p.element_size() > 1 else stored_part(p) for p in tensors]
        key = [tensor.data_ptr() for tensor in tensors]
        if key != self._key:
            self._key = key
            self.views = {name: _spread(tensor.detach()) for name, tensor in zip(parameters, tensors, strict=True)}
            self._scattered = len({tensor.device for tensor in tensors}) > 1
        views = list(self.views.values())
        if not views:
            return None
        return torch.cat([view.to(views[0].device) for view in views] if self._scattered else views).float()


class Guard:
    """Compares evenly spaced values from every tensor, which is cheap enough for every step.

    On an accelerator the values are read one call late, so that they do not stall the step.
    """

    def __init__(self) -> None:
        self._probe = Probe()
        self.seen: Tensor | None = None  # the values at the last look
        self._pending: list[tuple[Tensor, Tensor, bool, torch.cuda.Event | None]] = []
        self._checksums: dict[str, int] | None = None

    def remember(self, parameters: Mapping[str, Tensor]) -> None:
        self.seen, self._checksums = self._probe(parameters), None

    def compare_fully(self, parameters: Mapping[str, Tensor], names: Iterable[str]) -> None:
        """Until the next `remember`, compare every value of these. For the ends of epochs, where edits happen."""
        names = [name for name in names if name in parameters]
        self._checksums = dict(zip(names, checksums(parameters[name] for name in names), strict=True))

    def changes(
        self, parameters: Mapping[str, Tensor], *, inside_step: bool = False, wait: bool = True
    ) -> list[Change]:
        """What has changed since the last call. New or removed parameters are ignored."""
        before, now = self.seen, self._probe(parameters)
        self.seen = now
        if before is None or now is None or now.shape != before.shape:
            self._pending = []
            return []
        pairs, self._pending = self._pending, []
        if now.is_cuda and not wait:
            pair = (values.to("cpu", non_blocking=True) for values in (before, now))
            self._pending = [
                (next(pair), next(pair), inside_step, torch.cuda.current_stream(now.device).record_event())
            ]
        else:
            pairs.append((before.cpu(), now.cpu(), inside_step, None))
        found = []
        for first, second, inside, copied in pairs:
            if copied:
                copied.synchronize()
            if first.numpy().tobytes() != second.numpy().tobytes():  # as bits, NaN equals NaN
                found.append(self._describe(first, second, inside))
        if self._checksums:
            earlier = self._checksums
            self.compare_fully(parameters, earlier)
            if names := [name for name, value in self._checksums.items() if value != earlier[name]]:
                found.append(Change(names, inside_step))
        return found

    def _describe(self, first: Tensor, second: Tensor, inside_step: bool) -> Change:
        sizes = [len(view) for view in self._probe.views.values()]
        before, after = (dict(zip(self._probe.views, values.split(sizes), strict=True)) for values in (first, second))
        names = [
            name for name in before if not torch.equal(before[name].view(torch.int32), after[name].view(torch.int32))
        ]
        return Change(names, inside_step)


def _spread(tensor: Tensor) -> Tensor:
    """A view of about _PROBES of a tensor's values."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat[:: tensor.numel() // _PROBES | 1]
