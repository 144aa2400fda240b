"""A witness for each step: digests of what it saw and of the weights that it left. A replay must give the same."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia.internals import fit_loop
from lightning_amnesia.internals.tensors import buffer_slots, is_plain, parameter_layout, plain_name
from lightning_amnesia.recording.guard import Probe, can_probe
from lightning_amnesia.samples.batches import Batch, leaves
from lightning_amnesia.store.disk import checksum
from lightning_amnesia.store.format import SKETCH
from lightning_amnesia.weights import parameters_of

_PLACES = np.arange(SKETCH)
_OF_A_BATCH = 256  # values of each tensor
_AT_ONCE = 32  # witnesses that wait on the device, so that reading them seldom stalls a step


class Witness(NamedTuple):
    weights: int  # with the buffers and the loss
    batch: int
    sketch: np.ndarray  # a few of the weights, to compare where rounding differs


class Witnesses:
    """Call `take` after each optimiser step."""

    def __init__(self, trainer: Trainer) -> None:
        self.module, self.patch = trainer.lightning_module, fit_loop.around_steps(trainer, self._step)
        self._probes, self._layout = (Probe(), Probe()), list[int]()
        self._batches: list[Tensor] = []
        self._losses: list[Tensor] = []
        self._waiting: list[tuple[Tensor, list[Tensor], list[Tensor]]] = []
        self._ready: list[Witness] = []
        self.first_loss: Tensor | None = None

    def _step(self, original: Callable[..., object], batch: Batch, *args: object) -> object:
        for leaf in leaves(batch):
            if is_plain(leaf) and not leaf.is_complex():
                self._batches.append(
                    leaf.detach().reshape(-1)[:: leaf.numel() // _OF_A_BATCH | 1].to(torch.float32, copy=True)
                )
        output = original(batch, *args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and self.module.automatic_optimization:  # otherwise its steps are over
            self._losses.append(loss.detach().reshape(-1)[:1].to(torch.float32, copy=True))
            self.first_loss = self._losses[0] if self.first_loss is None else self.first_loss
        return output

    def _refresh(self, layout: list[int]) -> None:
        if layout != self._layout:
            self._layout, self._parameters = layout, parameters_of(self.module)
            slots = ((plain_name(f"{name}."), buffer_slots(part)) for name, part in self.module.named_modules())
            self._buffers = list(slots)

    def weights(self) -> Tensor:
        """Some values of each parameter that is being trained."""
        self._refresh(parameter_layout(self.module))
        found = self._probes[0]({name: p for name, p in self._parameters.items() if p.requires_grad})
        return torch.zeros(1) if found is None else found

    def take(self, layout: list[int] | None = None, probed: Tensor | None = None) -> None:
        """A caller that has just taken the module's `layout`, and `probed` all of its parameters, may pass those."""
        if layout is not None:
            self._refresh(layout)
        is_same = layout is not None and all(p.requires_grad for p in self._parameters.values())
        weights = probed if is_same and probed is not None else self.weights()
        buffers = {
            owner + name: b for owner, slots in self._buffers if slots for name, b in slots.items() if can_probe(b)
        }
        others = [found] if buffers and (found := self._probes[1](buffers)) is not None else []
        self._waiting.append((weights, others + self._losses, self._batches))
        self._batches, self._losses = [], []
        if len(self._waiting) >= _AT_ONCE:
            self._read()

    def finished(self) -> list[Witness]:
        """Those that have been taken since the last call, in order."""
        self._read()
        ready, self._ready = self._ready, []
        return ready

    def _read(self) -> None:
        for weights, others, batches in self._waiting:
            values = weights.cpu().numpy()
            self._ready.append(Witness(checksum(values) ^ _digest(others), _digest(batches), sketch_of(values)))
        self._waiting = []


def _digest(parts: list[Tensor]) -> int:
    return checksum(torch.cat([part.to(parts[0].device) for part in parts]).cpu().numpy()) if parts else 0


def sketch_of(values: np.ndarray) -> np.ndarray:
    return values[_PLACES * len(values) // SKETCH]
