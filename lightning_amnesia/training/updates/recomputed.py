"""Recomputing, at the snapshots, what each visit of a sample put into the weights."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng
from lightning_amnesia.internals.request_fit import without_steps
from lightning_amnesia.internals.tensors import stepping_optimizers
from lightning_amnesia.internals.trainers import prepare_batch
from lightning_amnesia.samples.batches import Batch, copy_tensors
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.loss import (
    LossScale,
    fitting_batch_norm,
    training_loss,
)
from lightning_amnesia.training.updates.stored import OldModelVisitor
from lightning_amnesia.weights import load_tensors, parameters_of

_DEGRADED = 0.5  # the damping at which the receipt warns
_VANISHED = 1e-30  # float32 holds no smaller sums
_Visit = tuple[int, np.ndarray, np.ndarray]  # a sample, its step's entry, and its weight by slot


def why_not_recomputable(fit: Fit) -> str | None:
    """Gathers the samples from the data."""
    if len(fit.sources) > 1:
        return "`data` combines several loaders, so no sample has a gradient of its own. Use an exact method."
    if stepping_optimizers(fit.trainer) != fit.trainer.optimizers:
        return "The optimiser wraps another, and may change each sample's gradient. Use an exact method."
    with isolate_rng(None, fit.sources[0].original):
        missing = fit.sources[0].gather(fit.job.samples.coverage.samples)
    if not any(fit.ranks.gather(len(missing))):
        return None
    return (
        f"Samples {listed(fit.job.transaction.registry.ids(missing.tolist()))} are gone from the data, and snapshots "
        "need them once more: unlearn first and delete afterwards. Put them back, or use an exact method."
    )


class RecomputedUpdates:
    """Runs inside a Trainer, so that `training_step` finds everything that it expects."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.job, self.module, self.source = fit, fit.job, fit.module, fit.sources[0]
        self.samples, self.parameters = fit.job.samples, parameters_of(fit.module)
        self._damping = 1.0
        self._retained: Batch = None
        self._full_size = 0  # of a batch, if the module takes no shorter one
        self._total: dict[str, Tensor] = {}
        on_lineage = set(self.samples.lineage.tolist())
        self.snapshots = [snapshot for snapshot in self.job.manifest.snapshots if snapshot.serial in on_lineage]
        self._gradients: dict[int, dict[str, Tensor]] = {}  # by optimiser
        self._scale, self._overflowed = LossScale(fit.trainer), False

    def total(self, visit: OldModelVisitor, progress: bool) -> dict[str, Tensor]:
        work = list(zip(self.snapshots, self._visits(), strict=True))
        summed, serials = None, np.array([snapshot.serial for snapshot in self.snapshots])
        survivals = self.job.index.survivals(self.samples.lineage, serials)
        degraded = False
        with self._borrowed():
            for snapshot, (before, after) in tqdm(work, "Recomputing", unit="snapshot", delay=1, disable=not progress):
                state = snapshots.read(self.job.transaction.folder, self.job.manifest, snapshot)
                self._load(state)
                self._damping = 1.0
                if snapshot.gradient and before + after:
                    growth = (self._settle() or snapshot.gradient) / snapshot.gradient
                    self._damping = max(1.0, growth) ** -defaults.DAMPING
                    degraded |= self._damping < _DEGRADED
                elif snapshot.gradient is None and self.job.settings.commit and (self._total or before):
                    snapshot.gradient = self._settle()
                    self._load(snapshots.State({}, state.buffers, {}))
                if summed is None and before + after:
                    summed = self._loss_is_a_sum((before + after)[0][0])
                self._add_updates(before, state, bool(summed))
                visit(snapshot, state, self._so_far(survivals[snapshot.serial]))
                self._add_updates(after, state, bool(summed))
                del state
        if degraded:
            text = (
                "Earlier requests have changed the snapshots much, so the recomputed update is rougher. An exact "
                "method makes new ones."
            )
            self.job.changes.notices.append(Notice("worn-snapshots", text))
        self._gradients = {}
        if not all(total.isfinite().all() for total in self._total.values()):
            raise RequestError("The recomputed gradients are not finite. Use an exact method.")
        if not any(total.any() for total in self._total.values()):
            raise RequestError("training_step gave no gradient for these samples in eval mode. Use an exact method.")
        return self._total

    def _so_far(self, survival: np.ndarray) -> Iterator[tuple[str, Tensor]]:
        """The sum as it stood at a snapshot, before weight decay and later pulls shrank it to `survival`, by slot."""
        left = {name: float(value) for (_, name), value in zip(self.job.manifest.slots, survival, strict=True)}
        return ((name, total / left[name]) for name, total in self._total.items() if abs(left[name]) > _VANISHED)

    def _settle(self) -> float:
        """Fit BatchNorm's statistics to the loaded weights, and return a retained batch's gradient norm.

        A snapshot that earlier requests have changed fits every sample worse, and so gives gradients that are too
        large. Left alone, each request would feed on the damage of the one before.
        """
        with isolate_rng(self.job.seed), fitting_batch_norm(self.module, self.job.run):
            if self._retained is None:
                self._retained = next(iter(self.source.loader(1, 0, 1, self.job.seed)))
            self._backward(copy.deepcopy(self._retained))
        return math.hypot(*(float(g.to_dense().norm()) for each in self._gradients.values() for g in each.values()))

    def _visits(self) -> list[tuple[list[_Visit], list[_Visit]]]:
        """For each snapshot, the visits nearest to it, before and after."""
        index = self.job.index
        steps, (serials, samples) = index.steps(), index.open_visits(self.samples.coverage.samples)
        by_serial = defaultdict(list)
        for serial, sample in zip(serials.tolist(), samples.tolist(), strict=True):
            by_serial[serial].append(sample)
        taken = np.array([snapshot.serial for snapshot in self.snapshots])
        visits: list[tuple[list[_Visit], list[_Visit]]] = [([], []) for _ in taken]
        for serial, reach, intake in index.reaches(
            self.samples.lineage, self.samples.coverage.serials, self.job.start.averaged
        ):
            place = int(np.abs(taken - serial).argmin())
            visits[place][int(serial > taken[place])].extend(
                (sample, steps[serial], reach * intake) for sample in by_serial[serial]
            )
        return visits

    def _add_updates(self, visits: list[_Visit], state: snapshots.State, summed: bool) -> None:
        """Samples with the same number of visits have about the same weight, so they can share a backward pass."""
        weights: dict[int, list[np.ndarray]] = defaultdict(list)
        for sample, step, weight in visits:
            weights[sample].append(weight / (step["batches"] if summed else step["samples"]))
        alike = defaultdict(list)
        for sample, each in weights.items():
            alike[len(each)].append(sample)
        sizes = [step["batches"] if summed else step["samples"] for _, step, _ in visits]
        for samples in alike.values():
            start = 0
            for size, batch in self._batches_of(samples):
                weight = np.mean([np.sum(weights[sample], 0) for sample in samples[start : start + size]], 0)
                start, count = start + size, 1 if summed else size
                self._backward(batch)
                for slot, (optimizer, name) in enumerate(self.job.manifest.slots[: len(weight)]):
                    gradient = self._gradients.get(optimizer, {}).get(name)
                    if gradient is None or not weight[slot]:
                        continue
                    update = gradient.to_dense().float().reshape(-1)
                    if slot in state.denominators:
                        own = update * (defaults.FLOOR**0.5 * count / size**0.5 / float(np.mean(sizes)))
                        update = update / torch.hypot(state.denominators[slot].to(own), own, out=own)
                    if name not in self._total:
                        self._total[name] = torch.zeros(gradient.shape, dtype=torch.float32, device=update.device)
                    self._total[name].view(-1).add_(update, alpha=float(weight[slot]) * count * self._damping)

    def _batches_of(self, samples: list[int]) -> Iterator[tuple[int, Batch]]:
        if self._full_size:  # its gradient is that of the sample alone under a mean, and so it counts as a mean
            return ((1, self.source.repeated(sample, self._full_size)) for sample in samples)
        return self.source.batches_of(samples)

    def _loss_is_a_sum(self, sample: int) -> bool:
        """A sample given twice has the same loss under a mean, and twice the loss under a sum."""
        if self.fit.smallest_batch(partial(self.source.repeated, sample)) > 1:
            self._full_size = self.job.batch_size
            return False
        losses = []
        for batch in (next(self.source.batches_of([sample]))[1], self.source.repeated(sample, 2)):
            self._backward(batch, loss_only=True)
            losses.append(self._loss)
        return abs(losses[1]) > 1.5 * abs(losses[0])

    def _backward(self, batch: Batch, loss_only: bool = False) -> None:
        trainer, module = self.fit.trainer, self.module
        self._gradients, self._loss, self._overflowed = {}, 0.0, False
        with keeping_attributes(module):
            loss = training_loss(
                module, prepare_batch(trainer, batch if self._scale.value == 1 else copy_tensors(batch))
            )
        if module.automatic_optimization and loss is not None:
            self._loss = float(loss.detach())
            if not loss_only:
                self._scale.backward(loss)
                self._take_gradients(0)
        module.zero_grad()
        if self._overflowed:
            self._backward(batch)

    def _take_gradients(self, optimizer: int) -> None:
        self._gradients[optimizer] = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        groups = self.fit.trainer.optimizers[optimizer].param_groups
        self._overflowed |= not self._scale.unscale(p.grad for group in groups for p in group["params"])

    def _manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._loss += float(loss.detach())
        self._scale.backward(loss, *args, **kwargs)

    def _manual_step(self, number: int, closure: Callable[[], object] | None = None) -> None:
        if closure:
            closure()
        self._take_gradients(number)
        for group in self.fit.trainer.optimizers[number].param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _load(self, state: snapshots.State) -> None:
        load_tensors(self.module, state.weights | state.buffers)

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """The module in eval mode, with no logging and optimisers that only hand us their gradients."""
        module = self.module
        own = snapshots.State(self.job.original, self.job.original, {})
        with ExitStack() as stack:
            stack.enter_context(evaluating(module))
            for part in module.modules():
                part.training = isinstance(part, torch.nn.RNNBase)  # cuDNN's have no backward pass in eval mode
            stack.callback(self._load, own)
            stack.enter_context(muted(module))
            stack.enter_context(without_steps(module, self._manual_backward, self._manual_step))
            yield
