"""How far training has moved each parameter from where it began, which tells learnt layers from pretrained ones."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_amnesia.internals.tensors import local_part

_PROBES = 1024


class Drift:
    """Keeps a spread of each tensor's first values, in memory only: stored, they would help to undo an erasure."""

    def __init__(self, earlier: Mapping[str, float]) -> None:
        """A resumed fit sees only its own part, so the `earlier` fits' figures stand where they are larger."""
        self._earlier = dict(earlier)
        self._first: dict[str, Tensor] = {}

    def meet(self, parameters: Mapping[str, Tensor]) -> None:
        self._first |= {name: _probe(parameter) for name, parameter in parameters.items() if name not in self._first}

    def moved(self, parameters: Mapping[str, Tensor]) -> dict[str, float]:
        """The length of each parameter's change, as a share of its norm. Those that stood still are left out."""
        probes = {name: _probe(parameter) for name, parameter in parameters.items()}
        shares = {name: float((now - self._first[name]).norm() / now.norm()) for name, now in probes.items()}
        shares = {name: round(share, 2) for name, share in shares.items() if 0 < share < math.inf}
        return self._earlier | {name: max(share, self._earlier.get(name, 0)) for name, share in shares.items()}


def _probe(parameter: Tensor) -> Tensor:
    flat = local_part(parameter).detach().reshape(-1)
    return flat[:: len(flat) // _PROBES | 1].to("cpu", torch.float32, copy=True)
