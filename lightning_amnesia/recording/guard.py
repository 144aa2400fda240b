"""Noticing when something other than an optimiser changes a tensor."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from lightning_amnesia.internals.tensors import PLAIN_TYPES, is_plain, stored_part
from lightning_amnesia.weights import checksums, evenly_spaced

_PROBES = 64  # values per tensor that are compared around every step


class Change(NamedTuple):
    """The tensors that differ between two checks."""

    names: list[str]
    inside_step: bool


class _Comparison(NamedTuple):
    """The probed values of two checks, on the host."""

    before: Tensor
    after: Tensor
    inside_step: bool
    copied: torch.cuda.Event | None = None  # if the values are still on their way from the GPU


def can_probe(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return is_plain(tensor) and not tensor.is_complex() and tensor.is_contiguous()


class Probe:
    """Reads evenly spaced values from every tensor, through views that it keeps while the tensors stay in place."""

    def __init__(self) -> None:
        self._views: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._types: list[type] = []
        self._are_plain = False  # none is sharded or quantised
        self._on_several_devices = False

    def __call__(self, named: Mapping[str, Tensor]) -> Tensor | None:
        """Return the values as one float32 vector, or None if there are no tensors."""
        tensors = list(named.values())
        if not self._are_plain or list(map(type, tensors)) != self._types:
            self._types = list(map(type, tensors))
            self._are_plain = all(type(p) in PLAIN_TYPES and p.element_size() > 1 for p in tensors)
            tensors = [p if type(p) in PLAIN_TYPES and p.element_size() > 1 else stored_part(p) for p in tensors]
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            self._addresses = addresses
            in_memory_order = (tensor.detach().as_strided((tensor.numel(),), (1,)) for tensor in tensors)
            self._views = {name: evenly_spaced(t, _PROBES) for name, t in zip(named, in_memory_order, strict=True)}
            self._on_several_devices = len({tensor.device for tensor in tensors}) > 1
        views = list(self._views.values())
        if not views:
            return None
        if self._on_several_devices:
            views = [view.to(views[0].device) for view in views]
        return torch.cat(views).float()

    def split(self, values: Tensor) -> dict[str, Tensor]:
        """Return each tensor's part of a vector that this probe has read."""
        sizes = [len(view) for view in self._views.values()]
        return dict(zip(self._views, values.split(sizes), strict=True))


class Guard:
    """Finds changed tensors by comparing evenly spaced values from each, which is cheap enough for every step."""

    def __init__(self) -> None:
        self.seen: Tensor | None = None  # the probed values at the last call
        self._probe = Probe()
        self._pending: list[_Comparison] = []
        self._checksums: dict[str, int] | None = None

    def remember(self, tensors: Mapping[str, Tensor]) -> None:
        """Accept the tensors as they are now."""
        self.seen = self._probe(tensors)
        self._checksums = None

    def compare_fully(self, tensors: Mapping[str, Tensor], names: Iterable[str]) -> None:
        """Compare every value of the named tensors until the next `remember`. Edits are likeliest as an epoch ends."""
        names = [name for name in names if name in tensors]
        self._checksums = dict(zip(names, checksums(tensors[name] for name in names), strict=True))

    def changes(self, tensors: Mapping[str, Tensor], *, inside_step: bool = False, wait: bool = True) -> list[Change]:
        """Return what has changed since the last call. New or removed tensors are ignored.

        Without `wait`, a change on a GPU is reported one call late, so that reading it does not stall the step.
        """
        before = self.seen
        now = self.seen = self._probe(tensors)
        comparisons = self._pending
        self._pending = []
        if before is None or now is None or now.shape != before.shape:
            return []
        if now.is_cuda and not wait:
            before_on_host = before.to("cpu", non_blocking=True)
            now_on_host = now.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(now.device).record_event()
            self._pending.append(_Comparison(before_on_host, now_on_host, inside_step, copied))
        else:
            comparisons.append(_Comparison(before.cpu(), now.cpu(), inside_step))
        found = []
        for each in comparisons:
            if each.copied:
                each.copied.synchronize()
            if each.before.numpy().tobytes() != each.after.numpy().tobytes():  # as bits, NaN equals NaN
                found.append(Change(self._differing(each), each.inside_step))
        if self._checksums:
            earlier = self._checksums
            self.compare_fully(tensors, earlier)
            if names := [name for name, value in self._checksums.items() if value != earlier[name]]:
                found.append(Change(names, inside_step))
        return found

    def _differing(self, comparison: _Comparison) -> list[str]:
        before = self._probe.split(comparison.before.view(torch.int32))
        after = self._probe.split(comparison.after.view(torch.int32))
        return [name for name in before if not torch.equal(before[name], after[name])]
