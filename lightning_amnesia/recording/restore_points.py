"""Keeping weights from just before new samples arrive, so that a rewind need not go back to the start."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import SGD

from lightning_amnesia.internals import fit_loop, generators
from lightning_amnesia.internals.tensors import is_quantised
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import leaves, parts_of
from lightning_amnesia.store.format import SMALLEST_PACKED
from lightning_amnesia.store.history import Index, lineage_of
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.weights import buffers_of, checksums, for_writing, parameters_of

_PER_PASS = 4
_SMALLEST_SAVING = 1 / 8  # of the fit; over many epochs, a point in the first saves next to nothing
_SHORTEST_GAP = 20  # steps; writing a point takes as long as several


def moments_of(trainer: Trainer) -> int:
    """How many values its optimisers keep for each weight."""
    kept = (
        2 if "betas" in each.defaults else int(not isinstance(each, SGD) or bool(each.defaults["momentum"]))
        for each in trainer.optimizers
    )
    return max(kept, default=0)


def gap(schedule: SnapshotSchedule, steps: int, most: int, moments: int) -> float:
    """The steps from a restore point, taken after `steps` of a fit, to the next one. All must fit in `most` copies."""
    per_pass = min(_PER_PASS, 1 + (most - 1) // (1 + moments))
    known = [
        length for length in (schedule.per_epoch / per_pass, schedule.total * _SMALLEST_SAVING) if length < math.inf
    ]
    if per_pass == 1:
        return math.inf
    return max(*known, _SHORTEST_GAP) if known else max(steps / per_pass, _SHORTEST_GAP)


def count(schedule: SnapshotSchedule, most: int, moments: int) -> int:
    """How many a fit of known length takes, if its first pass is all new samples."""
    if not most:
        return 0
    wanted = math.ceil(min(schedule.per_epoch, schedule.total) / math.ceil(min(gap(schedule, 0, most, moments), 1e18)))
    return max(1, min(1 + (most - 1) // (1 + moments), wanted))


def least_useful(ages: list[int], served: list[float]) -> int:
    """Index of the restore point whose removal adds least replay time.

    `ages` are in steps, oldest first. `served` counts the samples for which each point is the one to go back to,
    divided by its size.
    """
    cheap = 1 + _SMALLEST_SAVING * ages[0]  # differences among rewinds as short as this do not matter

    def loss(at: int) -> float:
        return served[at] * math.log((ages[at - 1] + cheap) / (ages[at] + cheap))

    return min(range(1, len(ages) - 1), key=loss, default=len(ages) - 1)


class RestorePoints:
    """Every rank makes the same calls, since sharded tensors are gathered. Only the first writes."""

    def __init__(self, log: FitLog, transaction: Transaction, ranks: Ranks, schedule: SnapshotSchedule) -> None:
        self.log, self.trainer = log, log.trainer
        self.transaction, self.ranks, self.schedule = transaction, ranks, schedule
        manifest = transaction.manifest
        self.most = manifest.training.restore_points
        if self.most and transaction.seen is None:
            index = Index(transaction.folder, manifest)
            transaction.seen = ranks.from_first(lambda: index.seen(self._lineage(), transaction.registry.size))
        self._due = 0.0
        self._unproven: RestorePoint | None = None  # the newest, until a new sample follows it
        self._arriving = False  # the last batch held new samples
        self._covered = manifest.training.trained() | {name for _, name in manifest.slots}

    def before_fetch(self, steps: int) -> None:
        """Between two steps. Whether the next batch holds new samples is not known yet."""
        reloads = fit_loop.reloads_every(self.trainer) and not fit_loop.next_batch(self.trainer)
        if self.most and steps >= self._due and (not self._due or ((self._arriving or reloads) and self._has_room())):
            self.finish()
            self._unproven = self._take(steps)

    def _has_room(self) -> bool:
        """A point with the optimiser's moments is large, and must not push out several without."""
        moments, points = moments_of(self.trainer), self.transaction.manifest.restore_points
        return not moments or sum(point.copies == 1 for point in points) + 1 + moments <= self.most

    def after_fetch(self, numbers: np.ndarray) -> None:
        if not self.most:
            return
        seen = self.transaction.seen
        assert seen is not None
        if len(seen) < self.transaction.registry.size:
            seen = self.transaction.seen = np.concatenate(
                [seen, np.zeros(max(len(seen), self.transaction.registry.size), bool)]
            )
        new = int((~seen[numbers]).sum())
        self._arriving = new > 0
        if new:
            self._unproven, seen[numbers] = None, True
            self.transaction.manifest.restore_points[-1].served += new
            self._thin()

    def before_update(self, parameters: Mapping[str, Tensor]) -> None:
        """A parameter that is about to take its first step, after it was frozen or lazy, is kept as it began."""
        fresh = (
            {name: for_writing(p) for name, p in parameters.items() if name not in self._covered} if self.most else {}
        )
        self._covered |= fresh.keys()
        if fresh and self.transaction.manifest.restore_points:
            self.transaction.manifest.first_values.append(self._write(State(state_dict=fresh), -1))

    def finish(self) -> None:
        if self._unproven and self._unproven.serial >= 0:
            self._drop(self._unproven)
        self._unproven = None

    def _take(self, steps: int) -> RestorePoint:
        self._due = steps + gap(self.schedule, steps, self.most, moments_of(self.trainer))
        module, manifest = self.trainer.lightning_module, self.transaction.manifest
        for older in [point for point in manifest.restore_points if point.serial == manifest.head]:
            older.served = 0  # its samples will be counted again
            self._drop(older)
        self.log.update()
        parameters, first = parameters_of(module), next(iter(manifest.restore_points), None)
        large = {
            name: b
            for name, b in buffers_of(module).items()
            if b.numel() >= SMALLEST_PACKED and b.layout == torch.strided
        }
        buffers = dict(zip(large, checksums(large.values()), strict=True))
        names = {name for name in buffers_of(module) if not first or first.buffers.get(name, -1) != buffers.get(name)}
        if not first:  # otherwise an earlier point lacks them too
            held = {id(p) for each in self.trainer.optimizers for group in each.param_groups for p in group["params"]}
            self._covered |= {name for name, p in parameters.items() if id(p) in held and p.requires_grad}
        trained = sum(p.numel() for name, p in parameters.items() if name in self._covered)
        if not first and sum(p.numel() for p in parameters.values()) <= 2 * trained:
            names |= {name for name, p in parameters.items() if not is_quantised(p)}  # a teacher's may be frozen
        names |= self._covered | manifest.training.self_updated.keys()
        state = fit_state.capture(self.trainer, names)
        state["generators"] = self.ranks.gather(generators.capture(self.trainer.strategy.root_device))
        point = self._write(state, manifest.head)
        kept = (
            leaf
            for leaf in leaves([state["optimizer_states"], state["average"], state["callbacks"]], parts_of)
            if isinstance(leaf, Tensor)
        )
        copies = self.ranks.gather(1 + round(sum(leaf.numel() for leaf in kept) / max(trained, 1)))[0]
        point.fit, point.copies, point.buffers = self.log.record.first, copies, {} if first else buffers
        manifest.restore_points.append(point)
        return point

    def _write(self, state: State, serial: int) -> RestorePoint:
        return (
            RestorePoint("", 0, 0, serial=serial)
            if self.ranks.rank
            else self.transaction.write_restore_point(state, serial)
        )

    def _lineage(self) -> np.ndarray:
        return lineage_of(self.transaction.manifest, self.transaction.manifest.head)

    def _thin(self) -> None:
        """Recent points stay close together, and old ones ever further apart."""
        points = self.transaction.manifest.restore_points
        while len(points) > 1 and sum(point.copies for point in points) > self.most:
            lineage = self._lineage()
            abandoned = [point for point in points if point.serial >= 0 and point.serial not in lineage]
            ages = [int((lineage > point.serial).sum()) for point in points]
            self._drop(
                abandoned[0]
                if abandoned
                else points[least_useful(ages, [point.served / point.copies for point in points])]
            )

    def _drop(self, point: RestorePoint) -> None:
        points = self.transaction.manifest.restore_points
        points[max(points.index(point) - 1, 0)].served += point.served
        points.remove(point)
        self.transaction.dropped.append(point.name)
