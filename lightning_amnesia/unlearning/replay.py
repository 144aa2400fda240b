"""Snapshot stores: recomputing what each visit of a sample put into the weights."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia.errors import RequestError
from lightning_amnesia.frameworks import evaluating, isolate_rng
from lightning_amnesia.recording import internals
from lightning_amnesia.recording.weights import parameters_of
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.store.registry import listed
from lightning_amnesia.unlearning.context import Context
from lightning_amnesia.unlearning.loss import mute, training_loss
from lightning_amnesia.unlearning.retained import Source

_FLOOR = 0.01  # of the gradient's own square, added to Adam's second moment: keeps a share finite where that is tiny
_DAMPING = 0.8  # a power below 1, because a batch's gradient grows faster than that of one sample in it
_WORN = 0.5


class Replay:
    """Runs inside a Trainer, so that `training_step` finds everything that it expects."""

    def __init__(self, module: Any, context: Context, source: Source) -> None:
        transaction, plan = context.transaction, context.plan
        self.trainer, self.module, self.source = module.trainer, module, source
        self.transaction, self.plan, self.original = transaction, plan, context.original
        self.context, self._damping = context, 1.0
        self._retained: Any = None
        self.worn = False
        self.total: dict[str, Tensor] = {}
        self.parameters = parameters_of(self.module)
        self.buffers = {internals.plain_name(name): buffer for name, buffer in self.module.named_buffers()}
        on_lineage = set(plan.lineage.tolist())
        self.snapshots = [snapshot for snapshot in transaction.manifest.snapshots if snapshot.serial in on_lineage]
        self._gradients: dict[int, dict[str, Tensor]] = {}  # by optimiser
        missing = source.gather(np.unique(plan.visits[1]))
        if len(missing):
            raise RequestError(
                f"Samples {listed(transaction.registry.ids(missing.tolist()))} are gone from the data, and a snapshot store "
                "needs them once more: unlearn first and delete afterwards. Put them back, or use method='retrain'."
            )

    def run(self, on_snapshot: Callable[[Snapshot, snapshots.State], None], progress: bool) -> None:
        """Sum the shares into `total`. `on_snapshot` is called when it holds those of the steps up to a snapshot."""
        work = list(zip(self.snapshots, self._visits(), strict=True))
        summed = None
        with self._borrowed():
            for snapshot, (before, after) in tqdm(work, "Recomputing", unit="snapshot", delay=1, disable=not progress):
                state = snapshots.read(self.transaction.folder, self.transaction.manifest, snapshot)
                self._load(state)
                self._damping = 1.0
                if snapshot.gradient and before + after:
                    self._damping = min(1.0, snapshot.gradient / (self._settle() or snapshot.gradient)) ** _DAMPING
                    self.worn |= self._damping < _WORN
                elif snapshot.gradient is None and self.context.commit and (self.total or before):
                    snapshot.gradient = self._settle()
                    self._load(snapshots.State({}, state.buffers, {}))
                if summed is None and before + after:
                    summed = self._loss_is_a_sum((before + after)[0][0])
                self._add_updates(before, state, bool(summed))
                on_snapshot(snapshot, state)
                self._add_updates(after, state, bool(summed))
                del state

    def _settle(self) -> float:
        """Fit BatchNorm's statistics to the loaded weights, and return a retained batch's gradient norm.

        A snapshot that earlier requests have changed fits every sample worse, and so gives gradients that are too
        large. Left alone, each request would feed on the damage of the one before.
        """
        frozen = set(self.transaction.manifest.training.get("eval_mode", ()))
        norms = {
            part: part.momentum
            for name, part in self.module.named_modules()
            if internals.is_batch_norm(part) and internals.plain_name(name) not in frozen
        }
        with isolate_rng(self.context.seed):
            if self._retained is None:
                self._retained = next(iter(self.source.loader(1, 0, 1, self.context.seed)))
            try:
                for part in norms:
                    part.training, part.momentum = True, 1.0
                self._backward(copy.deepcopy(self._retained))
            finally:
                for part, momentum in norms.items():
                    part.training, part.momentum = False, momentum
        return math.hypot(*(float(g.to_dense().norm()) for each in self._gradients.values() for g in each.values()))

    def _visits(self) -> list[tuple[list[Any], list[Any]]]:
        """For each snapshot, the visits nearest to it, before and after: (sample, step, weight by slot)."""
        index = Index(self.transaction.folder, self.transaction.manifest)
        steps, (serials, samples) = index.steps(), index.visits(np.unique(self.plan.visits[1]))
        by_serial = defaultdict(list)
        for serial, sample in zip(serials.tolist(), samples.tolist(), strict=True):
            by_serial[serial].append(sample)
        taken = np.array([snapshot.serial for snapshot in self.snapshots])
        visits: list[tuple[list[Any], list[Any]]] = [([], []) for _ in taken]
        for serial, reach, intake in index.reaches(self.plan.lineage, np.unique(self.plan.visits[0])):
            place = int(np.abs(taken - serial).argmin())
            visits[place][int(serial > taken[place])].extend(
                (sample, steps[serial], reach * intake) for sample in by_serial[serial]
            )
        return visits

    def _add_updates(self, visits: list[Any], state: snapshots.State, summed: bool) -> None:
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
            for size, batch in self.source.batches_of(samples):
                weight = np.mean([np.sum(weights[sample], 0) for sample in samples[start : start + size]], 0)
                start, count = start + size, 1 if summed else size
                self._backward(batch)
                for slot, (optimizer, name) in enumerate(self.transaction.manifest.slots[: len(weight)]):
                    gradient = self._gradients.get(optimizer, {}).get(name)
                    if gradient is None or not weight[slot]:
                        continue
                    share = gradient.to_dense().float().reshape(-1)
                    if slot in state.denominators:
                        own = share * (_FLOOR**0.5 * count / size**0.5 / float(np.mean(sizes)))
                        share = share / torch.hypot(state.denominators[slot].to(own), own, out=own)
                    if name not in self.total:
                        self.total[name] = torch.zeros(gradient.shape, dtype=torch.float32, device=share.device)
                    self.total[name].view(-1).add_(share, alpha=float(weight[slot]) * count * self._damping)

    def _loss_is_a_sum(self, sample: int) -> bool:
        """A sample given twice has the same loss under a mean, and twice the loss under a sum."""
        batch, doubled = self.source.once_and_twice(sample)
        losses = []
        for repeats in (1, 2):
            self._backward(batch if repeats == 1 else doubled, loss_only=True)
            losses.append(self._loss)
        return abs(losses[1]) > 1.5 * abs(losses[0])

    def _backward(self, batch: Any, loss_only: bool = False) -> None:
        trainer, module = self.trainer, self.module
        self._gradients, self._loss = {}, 0.0
        loss = training_loss(module, internals.prepare_batch(trainer, batch))
        if module.automatic_optimization and loss is not None:
            self._loss = float(loss.detach())
            if not loss_only:
                loss.backward()
                self._take_gradients(0)
        module.zero_grad()

    def _take_gradients(self, optimizer: int) -> None:
        self._gradients[optimizer] = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def _manual_backward(self, _: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._loss += float(loss.detach())
        loss.backward(*args, **kwargs)

    def _manual_step(self, number: int, closure: Any = None) -> None:
        if closure:
            closure()
        self._take_gradients(number)
        for group in self.trainer.optimizers[number].param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _load(self, state: snapshots.State) -> None:
        with torch.no_grad():
            for targets, values in ((self.parameters, state.weights), (self.buffers, state.buffers)):
                for name in targets.keys() & values.keys():
                    if targets[name].numel() == values[name].numel():
                        targets[name].copy_(values[name].view(targets[name].shape))

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """The module in eval mode, with no logging and optimisers that only hand us their gradients."""
        module = self.module
        own = snapshots.State(self.original, self.original, {})
        with ExitStack() as stack:
            stack.enter_context(evaluating(module))
            for part in module.modules():
                part.training = isinstance(part, torch.nn.RNNBase)  # cuDNN's have no backward pass in eval mode
            stack.callback(self._load, own)
            mute(module, stack)
            patches = []
            if not module.automatic_optimization:
                patches.append(internals.MethodPatch(module, "manual_backward", self._manual_backward))
                wrapped = module.optimizers()
                for number, optimizer in enumerate(wrapped if isinstance(wrapped, list) else [wrapped]):
                    step = lambda _, closure=None, number=number, **__: self._manual_step(number, closure)  # noqa: E731
                    patches += [
                        internals.MethodPatch(owner, "step", step) for owner in (optimizer, optimizer.optimizer)
                    ]
                schedulers = (config.scheduler for config in self.trainer.lr_scheduler_configs)
                patches += [internals.MethodPatch(scheduler, "step", lambda *_, **__: None) for scheduler in schedulers]
            for patch in patches:
                stack.callback(patch.undo)
            yield
