"""A history that stands in for the unrecorded one, so that requests can treat it as any other.

It has as many steps as the training took. A few of them hold every sample, each for its share of all visits, and have a
snapshot on the way from the start to the weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.request_fit import without_steps
from lightning_amnesia.samples.batches import Batch, copy_tensors
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.transaction import Term, Transaction
from lightning_amnesia.training.adoption.evidence import Checkpoint, Tensors
from lightning_amnesia.training.loss import LossScale, fitting_batch_norm, probe_loss, training_loss
from lightning_amnesia.weights import buffers_of, load_tensors, parameters_of

_MOST_STOPS = 6


@dataclass
class Slot:
    """One trained parameter."""

    name: str
    optimizer: int
    group: dict
    rate: float  # its mean over the training
    late_rate: float  # and over the part that a repair goes by

    @property
    def is_adaptive(self) -> bool:
        return "eps" in self.group


def stops(start: Tensors, end: Tensors, checkpoints: list[Checkpoint], steps: int) -> Iterator[tuple[int, Tensors]]:
    """After so many steps, these weights: the checkpoints' if there are enough, and else some between those."""
    between = list({each.step: each for each in checkpoints if 0 < each.step < steps}.values())
    if len(between) >= len(defaults.WAYS):
        chosen = np.unique(np.linspace(0, len(between) - 1, _MOST_STOPS).round().astype(int))
        yield from ((between[at].step, between[at].tensors()) for at in chosen.tolist())
        return
    known = [0, *(each.step for each in between), steps]
    for step in sorted({max(1, round(way * steps)) for way in defaults.WAYS}):
        at = int(np.searchsorted(known, step))
        first = start if at == 1 else between[at - 2].tensors()
        last = end if at == len(known) - 1 else between[at - 1].tensors()
        way = (step - known[at - 1]) / (known[at] - known[at - 1])
        yield (
            step,
            {name: first.get(name, now).float().lerp(last.get(name, now).float(), way) for name, now in end.items()},
        )


def snapshot_at(
    trainer: Trainer, transaction: Transaction, slots: list[Slot], weights: Tensors, batches: list[Batch]
) -> snapshots.State:
    """With BatchNorm's statistics and Adam's denominators as some batches give them there."""
    module, run = trainer.lightning_module, transaction.manifest.training
    parameters, squares = parameters_of(module), dict[int, Tensor]()
    load_tensors(module, weights)
    scale = LossScale(trainer)
    for batch in batches if any(slot.is_adaptive for slot in slots) else ():
        with keeping_attributes(module), muted(module), without_steps(module, scale.backward, lambda *_: None):
            loss = training_loss(module, trainers.prepare_batch(trainer, copy_tensors(batch)))
            if module.automatic_optimization and loss is not None:
                scale.backward(loss)
        finite = scale.unscale(parameter.grad for parameter in parameters.values())
        for number, slot in enumerate(slots if finite else ()):
            if slot.is_adaptive and (gradient := parameters[slot.name].grad) is not None:
                squares[number] = gradient.to_dense().float().square() / len(batches) + squares.get(number, 0)
        module.zero_grad()
    with fitting_batch_norm(module, run) as needed:
        if needed:
            probe_loss(module, trainers.prepare_batch(trainer, copy_tensors(batches[0])))
    return snapshots.State(
        {slot.name: weights[slot.name] for slot in slots},
        {name: buffer for name, buffer in buffers_of(module).items() if buffer.is_floating_point()},
        {n: (each + defaults.FLOOR * each.mean() + 1e-20).sqrt().to(torch.bfloat16) for n, each in squares.items()},
    )


def add_steps(
    transaction: Transaction, slots: list[Slot], samples: np.ndarray, at: list[int], steps: int, size: int
) -> None:
    """`at` counts the steps up to each snapshot, and `size` is a step's."""
    bounds = np.array([0, *((np.array(at[:-1]) + at[1:]) / 2), steps])
    lengths, nobody = dict(zip(at, np.diff(bounds).tolist(), strict=True)), samples[:0]
    for step in range(1, steps + 1):
        if step in lengths or step in (1, steps):
            terms = [_term(number, slot, lengths.get(step, 0)) for number, slot in enumerate(slots)]
            held = samples if step in lengths or step == 1 else nobody
            transaction.add_step(held, math.ceil(len(held) / size), TRAINING, terms)
        else:
            transaction.add_step(nobody, 0, TRAINING, ())


def _term(number: int, slot: Slot, steps: float) -> Term:
    """Of one step on all samples that goes as far as so many on a batch."""
    momentum = 0 if slot.is_adaptive else min(float(slot.group.get("momentum") or 0), 0.999)
    return number, 1, 0.0, 1.0, 0.0, -slot.rate * steps / (1 - momentum), slot.late_rate, 0.0, 0.0
