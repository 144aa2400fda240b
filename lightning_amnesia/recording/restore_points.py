"""Keeping weights from just before new samples arrive, so that a rewind need not go back to the start."""

import math
from collections.abc import Mapping

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import SGD, Optimizer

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
from lightning_amnesia.weights import buffers_of, checksums, for_writing, parameters_of, trained_names

_PER_PASS = 4
_SMALLEST_SAVING = 1 / 8  # of the fit; over many epochs, a point in the first saves next to nothing
_SHORTEST_GAP = 20  # steps; writing a point takes as long as several


def moments_of(trainer: Trainer) -> int:
    """Return how many values the Trainer's optimisers keep for each weight, at most."""
    return max(map(_moments_in, trainer.optimizers), default=0)


def _moments_in(optimizer: Optimizer) -> int:
    if "betas" in optimizer.defaults:
        return 2
    return 0 if isinstance(optimizer, SGD) and not optimizer.defaults["momentum"] else 1


def _affordable(most: int, moments: int) -> int:
    """Return how many points fit in `most` copies of the weights. A fit's first point holds no moments."""
    return 1 + (most - 1) // (1 + moments)


def _gap(schedule: SnapshotSchedule, steps: int, most: int, moments: int) -> float:
    """Return the number of steps from a restore point, taken after `steps` of a fit, to the next one."""
    per_pass = min(_PER_PASS, _affordable(most, moments))
    if per_pass == 1:
        return math.inf
    known = list(filter(math.isfinite, (schedule.per_epoch / per_pass, schedule.total * _SMALLEST_SAVING)))
    return max(*known, _SHORTEST_GAP) if known else max(steps / per_pass, _SHORTEST_GAP)


def expected_count(schedule: SnapshotSchedule, most: int, moments: int) -> int:
    """Return how many restore points a fit of known length takes, if all samples of its first pass are new."""
    if not most:
        return 0
    gap = _gap(schedule, 0, most, moments)
    if math.isinf(gap):
        return 1
    wanted = math.ceil(min(schedule.per_epoch, schedule.total) / math.ceil(gap))
    return max(1, min(_affordable(most, moments), wanted))


def _least_useful(ages: list[int], served: list[float]) -> int:
    """Return the index of the restore point whose removal adds least replay time.

    `ages` are in steps, oldest first. `served` counts the samples for which each point is the one to go back to,
    divided by the point's size.
    """
    cheap = 1 + _SMALLEST_SAVING * ages[0]  # differences among rewinds as short as this do not matter

    def loss(index: int) -> float:
        return served[index] * math.log((ages[index - 1] + cheap) / (ages[index] + cheap))

    return min(range(1, len(ages) - 1), key=loss, default=len(ages) - 1)


class RestorePoints:
    """Takes a fit's restore points, and drops the least useful ones when they exceed the store's limit.

    Every rank makes the same calls, since sharded tensors are gathered. Only rank 0 writes.
    """

    def __init__(self, log: FitLog, transaction: Transaction, ranks: Ranks, schedule: SnapshotSchedule) -> None:
        manifest = transaction.manifest
        self._log = log
        self._trainer = log.trainer
        self._transaction = transaction
        self._ranks = ranks
        self._schedule = schedule
        self._most = manifest.training.restore_points  # copies of the trained weights
        self._due = 0.0  # the step count from which the next point may be taken
        self._unused: RestorePoint | None = None  # the newest point, until a new sample follows it
        self._new_samples_arrive = False  # the last batch held some
        self._covered = manifest.training.trained() | {name for _, name in manifest.slots}  # what points must hold
        if self._most and transaction.seen is None:
            index = Index(transaction.folder, manifest)
            transaction.seen = ranks.from_first(lambda: index.seen(self._lineage(), transaction.registry.size))

    def before_fetch(self, steps: int) -> None:
        """Take a point if one is due. Call this between two steps, before it is known what the next batch holds."""
        if not self._most or steps < self._due:
            return
        is_first = not self._due
        if is_first or (self._expects_new_samples() and self._has_room()):
            self.drop_unused()
            self._unused = self._take(steps)

    def _expects_new_samples(self) -> bool:
        may_reload = fit_loop.reloads_every(self._trainer) and not fit_loop.next_batch(self._trainer)
        return self._new_samples_arrive or bool(may_reload)

    def _has_room(self) -> bool:
        """Return whether a point with the optimiser's moments would fit, without pushing out small ones."""
        moments = moments_of(self._trainer)
        small_points = sum(point.copies == 1 for point in self._transaction.manifest.restore_points)
        return not moments or small_points + 1 + moments <= self._most

    def after_fetch(self, numbers: np.ndarray) -> None:
        """Count the batch's new samples towards the newest point."""
        if not self._most:
            return
        seen = self._transaction.seen
        assert seen is not None
        known = self._transaction.registry.size
        if len(seen) < known:  # with room to spare, since a stream brings new samples in every batch
            seen = self._transaction.seen = np.concatenate([seen, np.zeros(known, bool)])
        new = int((~seen[numbers]).sum())
        self._new_samples_arrive = new > 0
        if new:
            seen[numbers] = True
            self._unused = None
            self._transaction.manifest.restore_points[-1].served += new
            self._thin_out()

    def keep_first_values(self, parameters: Mapping[str, Tensor]) -> None:
        """Store the parameters that no point holds, since they were frozen or lazy, before they take a first step."""
        if not self._most:
            return
        fresh = {name: for_writing(parameter) for name, parameter in parameters.items() if name not in self._covered}
        self._covered |= fresh.keys()
        if fresh and self._transaction.manifest.restore_points:
            self._transaction.manifest.first_values.append(self._write(State(state_dict=fresh), -1))

    def drop_unused(self) -> None:
        """Drop the newest point if no new sample has followed it, unless it has the run's first weights."""
        if self._unused and self._unused.serial >= 0:
            self._drop(self._unused)
        self._unused = None

    def _take(self, steps: int) -> RestorePoint:
        self._due = steps + _gap(self._schedule, steps, self._most, moments_of(self._trainer))
        module = self._trainer.lightning_module
        manifest = self._transaction.manifest
        for older in [point for point in manifest.restore_points if point.serial == manifest.head]:
            older.served = 0  # its samples will be counted again
            self._drop(older)
        self._log.update()
        parameters = parameters_of(module)
        buffers = buffers_of(module)
        large = {name: buffer for name, buffer in buffers.items() if buffer.numel() >= SMALLEST_PACKED}
        large_checksums = dict(zip(large, checksums(large.values()), strict=True))
        is_first = not manifest.restore_points
        if is_first:  # for a later point this is too late: `keep_first_values` must add what the first one lacks
            self._covered |= trained_names(parameters, self._trainer.optimizers)
        trained_size = sum(parameter.numel() for name, parameter in parameters.items() if name in self._covered)

        names = set(buffers)
        if not is_first:
            in_first = manifest.restore_points[0].buffers
            names -= {name for name in large if in_first.get(name) == large_checksums[name]}
        elif sum(parameter.numel() for parameter in parameters.values()) <= 2 * trained_size:
            # Frozen parameters that are no larger than the trained ones may be a teacher, which hooks will update.
            names |= {name for name, parameter in parameters.items() if not is_quantised(parameter)}
        state = fit_state.capture(self._trainer, names | self._covered | manifest.training.self_updated.keys())
        state["generators"] = self._ranks.gather(generators.capture(self._trainer.strategy.root_device))

        point = self._write(state, manifest.head)
        others = leaves([state["optimizer_states"], state["average"], state["callbacks"]], parts_of)
        others_size = sum(leaf.numel() for leaf in others if isinstance(leaf, Tensor))
        point.copies = self._ranks.gather(1 + round(others_size / max(trained_size, 1)))[0]
        point.fit = self._log.record.first
        point.buffers = large_checksums if is_first else {}
        manifest.restore_points.append(point)
        return point

    def _write(self, state: State, serial: int) -> RestorePoint:
        if self._ranks.rank:
            return RestorePoint(name="", size=0, checksum=0, serial=serial)
        return self._transaction.write_restore_point(state, serial)

    def _lineage(self) -> np.ndarray:
        return lineage_of(self._transaction.manifest, self._transaction.manifest.head)

    def _thin_out(self) -> None:
        """Drop points until the rest fit the limit. Recent ones stay close together, and old ones further apart."""
        points = self._transaction.manifest.restore_points
        while len(points) > 1 and sum(point.copies for point in points) > self._most:
            lineage = self._lineage()
            if abandoned := [point for point in points if point.serial >= 0 and point.serial not in lineage]:
                self._drop(abandoned[0])
            else:
                ages = [int((lineage > point.serial).sum()) for point in points]
                self._drop(points[_least_useful(ages, [point.served / point.copies for point in points])])

    def _drop(self, point: RestorePoint) -> None:
        """Remove a point. The one before it will serve its samples."""
        points = self._transaction.manifest.restore_points
        points[max(points.index(point) - 1, 0)].served += point.served
        points.remove(point)
        self._transaction.dropped.append(point.name)
