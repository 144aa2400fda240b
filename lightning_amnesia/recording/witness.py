"""A witness for each step: digests of its batches and of the weights after it. An exact replay gives the same."""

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
from lightning_amnesia.weights import evenly_spaced, parameters_of

_SKETCH_INDICES = np.arange(SKETCH)
_BATCH_VALUES = 256  # that are read from each tensor of a batch
_READ_AT_ONCE = 32  # steps whose values wait on the device, so that reading them seldom stalls a step


class Witness(NamedTuple):
    weights: int  # a digest that also covers the buffers and the loss
    batch: int
    sketch: np.ndarray  # a few of the weights, to compare where rounding differs


class Witnesses:
    """Makes a fit's witnesses. Call `take` after each optimiser step, and `patch.undo` at the end."""

    def __init__(self, trainer: Trainer) -> None:
        self.patch = fit_loop.around_steps(trainer, self._step)
        self.first_loss: Tensor | None = None
        self._module = trainer.lightning_module
        self._parameter_probe = Probe()
        self._buffer_probe = Probe()
        self._layout: list[int] = []  # from which the next two were made
        self._parameters: dict[str, Tensor] = {}
        self._buffer_slots: list[tuple[str, dict[str, Tensor | None]]] = []  # each layer's prefix and buffers
        self._batches: list[Tensor] = []
        self._losses: list[Tensor] = []
        self._waiting: list[tuple[Tensor, list[Tensor], list[Tensor]]] = []  # weights, buffers and losses, batches
        self._ready: list[Witness] = []

    def _step(self, training_step: Callable[..., object], batch: Batch, *args: object) -> object:
        """Run `training_step`, and keep some values of its batch and its loss."""
        for leaf in leaves(batch):
            if is_plain(leaf) and not leaf.is_complex():
                values = evenly_spaced(leaf.detach().reshape(-1), _BATCH_VALUES)
                self._batches.append(values.to(torch.float32, copy=True))
        output = training_step(batch, *args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        # Under manual optimisation the loss comes too late: the batch's steps have been taken.
        if isinstance(loss, Tensor) and self._module.automatic_optimization:
            self._losses.append(loss.detach().reshape(-1)[:1].to(torch.float32, copy=True))
            if self.first_loss is None:
                self.first_loss = self._losses[0]
        return output

    def _refresh(self, layout: list[int]) -> None:
        if layout != self._layout:
            self._layout = layout
            self._parameters = parameters_of(self._module)
            layers = self._module.named_modules()
            self._buffer_slots = [(plain_name(f"{name}."), buffer_slots(layer)) for name, layer in layers]

    def weights(self) -> Tensor:
        """Return some values of each parameter that is being trained."""
        self._refresh(parameter_layout(self._module))
        found = self._parameter_probe({name: p for name, p in self._parameters.items() if p.requires_grad})
        return torch.zeros(1) if found is None else found

    def take(self, layout: list[int] | None = None, probed: Tensor | None = None) -> None:
        """Make the witness of the step that has just been taken.

        To save time, a caller may pass a fresh `parameter_layout`, and what a `Probe` has read from all parameters.
        """
        if layout is not None:
            self._refresh(layout)
        if layout is not None and probed is not None and all(p.requires_grad for p in self._parameters.values()):
            weights = probed
        else:
            weights = self.weights()
        buffers = {
            prefix + name: buffer
            for prefix, slots in self._buffer_slots
            if slots
            for name, buffer in slots.items()
            if can_probe(buffer)
        }
        buffer_values = self._buffer_probe(buffers) if buffers else None
        others = self._losses if buffer_values is None else [buffer_values, *self._losses]
        self._waiting.append((weights, others, self._batches))
        self._batches = []
        self._losses = []
        if len(self._waiting) >= _READ_AT_ONCE:
            self._read()

    def finished(self) -> list[Witness]:
        """Return the witnesses that have been taken since the last call, in order."""
        self._read()
        ready = self._ready
        self._ready = []
        return ready

    def _read(self) -> None:
        for weights, others, batches in self._waiting:
            values = weights.cpu().numpy()
            self._ready.append(Witness(checksum(values) ^ _digest(others), _digest(batches), sketch_of(values)))
        self._waiting = []


def _digest(parts: list[Tensor]) -> int:
    return checksum(torch.cat([part.to(parts[0].device) for part in parts]).cpu().numpy()) if parts else 0


def sketch_of(values: np.ndarray) -> np.ndarray:
    """Return SKETCH evenly spaced values."""
    return values[_SKETCH_INDICES * len(values) // SKETCH]
