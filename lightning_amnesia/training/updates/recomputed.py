"""Recomputing, at the snapshots, what each visit of a sample put into the weights."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch

from lightning_amnesia import defaults
from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import select_samples
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.store.reach import reach_of
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.updates.stored import OldModel, Sums
from lightning_amnesia.weights import borrowing, load_tensors

_VANISHED = 1e-30  # float32 holds no smaller sums
_BEFORE, _AFTER = range(2)  # a visit's side of the snapshot that is nearest to it


class RecomputedUpdates:
    """The samples' own gradients, each weighted by how far the optimiser carried it. Batch-mates lose nothing."""

    def __init__(
        self, passes: Passes, visits: tuple[np.ndarray, np.ndarray], at: list[Snapshot], tick: Callable[[], object]
    ) -> None:
        """`visits` has serials and sample numbers, and `at` the snapshots to use. `tick` is called for each."""
        self.passes = passes
        self.record = record = passes.record
        self.at = at
        self.tick = tick
        serials, samples = visits
        self.numbers, sample_places = np.unique(samples, return_inverse=True)
        taken = np.array([snapshot.serial for snapshot in at])
        nearest = np.searchsorted((taken[1:] + taken[:-1]) / 2, serials)
        places = nearest, (serials > taken[nearest]).astype(int), sample_places

        reach = reach_of(record.index, record.samples.lineage, serials, record.start.averaged)
        rows, steps = np.searchsorted(reach.serials, serials), record.samples.steps
        sizes = steps["batches" if self._loss_is_a_sum else "samples"][np.searchsorted(record.samples.lineage, serials)]
        self.runs, self.step_size = reach.runs, float(sizes.mean())
        # By snapshot, side and sample: the number of visits, and their summed weight for each run of slots.
        self.counts = np.zeros((len(at), 2, len(self.numbers)))
        self.weights = np.zeros((*self.counts.shape, reach.reach.shape[1]))
        np.add.at(self.counts, places, 1)
        np.add.at(self.weights, places, (reach.reach * reach.intake)[rows] / sizes[:, None])

    def total(self) -> Sums:
        """Return the sum of the updates, as far as it is left in the request's weights."""
        total: Sums = {}
        with borrowing(self.passes.module, self.passes.original):
            for place, snapshot in enumerate(self.at):
                if self.counts[place].any():
                    self._add(place, self.record.read_snapshot(snapshot), total, total)
                self.tick()
        if not all(each.isfinite().all() for each in total.values()):
            raise RequestError("The recomputed gradients are not finite. Use an exact method.")
        if not total:
            raise RequestError("training_step gave no gradient for these samples. Use an exact method.")
        return total

    def old_models(self, kept: list[Snapshot]) -> Iterator[OldModel]:
        """Yield each snapshot with the sum as it stood then, before weight decay shrank it."""
        record, total = self.record, Sums()
        left = reach_of(record.index, record.samples.lineage, np.array([each.serial for each in kept]), averaged=None)
        with borrowing(self.passes.module, self.passes.original):
            for snapshot, survival in zip(kept, left.survival, strict=True):
                state, later = self.record.read_snapshot(snapshot), Sums()
                if snapshot in self.at and self.counts[self.at.index(snapshot)].any():
                    self._add(self.at.index(snapshot), state, total, later)
                shares = {
                    name: float(survival[run]) for (_, name), run in zip(record.manifest.slots, left.runs, strict=True)
                }
                updates = {name: each / shares[name] for name, each in total.items() if abs(shares[name]) > _VANISHED}
                yield OldModel(snapshot, state, updates)
                for name, update in later.items():
                    _accumulate(total, name, update, 1)

    def _add(self, place: int, state: snapshots.State, before: Sums, after: Sums) -> None:
        """Add the updates of the visits on either side of a snapshot. Samples with about as many share their passes."""
        load_tensors(self.passes.module, state.weights | state.buffers)
        counts = self.counts[place].sum(0)
        sizes = np.floor(np.log2(counts.clip(min=0.5) / counts.max()) + 1 - 1e-9)  # within a factor of two
        with isolate_rng(self.passes.options.seed + place):
            for size in np.unique(sizes[counts > 0]):
                members, start = np.flatnonzero((sizes == size) & (counts > 0)), 0
                for count, held in self.passes.parts_of(self.numbers[members].tolist()):
                    weights = self.weights[place][:, members[start : start + count]].mean(1)
                    start += count
                    self._add_batch(self.passes.scorer.loss_gradients(held), count, weights, state, (before, after))

    def _add_batch(
        self, gradients: Sums, count: int, weights: np.ndarray, state: snapshots.State, sums: tuple[Sums, Sums]
    ) -> None:
        factor = 1 if self._loss_is_a_sum else count  # from the batch's gradient to the sum of its samples'
        for slot, (_, name) in enumerate(self.record.manifest.slots):
            if name not in gradients or not weights[:, self.runs[slot]].any():
                continue
            update = gradients[name].cpu()
            if slot in state.denominators:
                floor = update * (factor * math.sqrt(defaults.FLOOR / count) / self.step_size)
                update = update / torch.hypot(state.denominators[slot].to(floor).view_as(floor), floor, out=floor)
            for side in (_BEFORE, _AFTER):
                if weight := float(weights[side, self.runs[slot]]):
                    _accumulate(sums[side], name, update, weight * factor)

    @cached_property
    def _loss_is_a_sum(self) -> bool:
        """A sample given twice has the same loss under a mean, and twice the loss under a sum."""
        passes, number = self.passes, int(self.numbers[0])
        if not passes.takes_short_batches:
            return False
        with isolate_rng(0):
            once = passes.batch_of([number])
            copies = select_samples(once, [0, 0], 1)  # with the very same augmentation
            twice = passes.batch_of([number, number]) if copies is None else copies
        with passes.early_weights():  # the trained model's loss may have rounded to zero
            return abs(passes.scorer.loss(twice)) > 1.5 * abs(passes.scorer.loss(once))


def _accumulate(total: Sums, name: str, update: torch.Tensor, weight: float) -> None:
    total[name] = total[name].add_(update, alpha=weight) if name in total else update * weight
