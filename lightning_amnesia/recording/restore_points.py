"""Keeping weights from just before new samples arrive, so that a rewind need not go back to the start."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.store.history import Index, lineage_of
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.restore_points import State, StateValue
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.weights import buffers_of, checksums, parameters_of, whole

_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_PER_PASS = 4
_SMALLEST_SAVING = 1 / 8  # of the fit; over many epochs, a point in the first saves next to nothing
_SHORTEST_GAP = 20  # steps; writing a point takes as long as several


def gap(schedule: SnapshotSchedule, steps: int) -> float:
    """The steps from a restore point, taken after `steps` of a fit, to the next one."""
    known = [
        length for length in (schedule.per_epoch / _PER_PASS, schedule.total * _SMALLEST_SAVING) if length < math.inf
    ]
    return max(*known, _SHORTEST_GAP) if known else max(steps / _PER_PASS, _SHORTEST_GAP)


def count(schedule: SnapshotSchedule, most: int) -> int:
    """How many a fit of known length takes, if its first pass is all new samples."""
    return min(most, math.ceil(min(schedule.per_epoch, schedule.total) / gap(schedule, 0)))


def least_useful(ages: list[int], served: list[int]) -> int:
    """Index of the restore point whose removal adds least replay time.

    `ages` are in steps, oldest first. `served` counts the samples for which each point is the one to go back to.
    """
    cheap = 1 + _SMALLEST_SAVING * ages[0]  # differences among rewinds as short as this do not matter

    def loss(at: int) -> float:
        return served[at] * math.log((ages[at - 1] + cheap) / (ages[at] + cheap))

    return min(range(1, len(ages) - 1), key=loss, default=len(ages) - 1)


class RestorePoints:
    """Every rank makes the same calls, since sharded tensors are gathered. Only the first writes."""

    def __init__(self, trainer: Trainer, transaction: Transaction, ranks: Ranks, schedule: SnapshotSchedule) -> None:
        self.trainer, self.transaction, self.ranks, self.schedule = trainer, transaction, ranks, schedule
        manifest = transaction.manifest
        self.most = manifest.training.restore_points
        if self.most and transaction.seen is None:
            index = Index(transaction.folder, manifest)
            transaction.seen = ranks.from_first(lambda: index.seen(self._lineage(), transaction.registry.size))
        self._due = 0.0
        self._opening: RestorePoint | None = None  # this fit's first, until it proves useful
        self._covered = manifest.training.trained() | {name for _, name in manifest.slots}
        self._buffers = self._copy_buffers() if self.most else None  # from before any hook saw the next batch
        is_overridden = namespace_of(trainer).utilities.model_helpers.is_overridden
        owners = trainer.lightning_module, trainers.datamodule_of(trainer)
        self._hooks_see_batches = any(owner and is_overridden(hook, owner) for owner in owners for hook in _TRANSFER)

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in buffers_of(self.trainer.lightning_module).items()}

    def after_start_hooks(self) -> None:
        """A buffer that the module's `on_train_start` has set may be a statistic of all its data."""
        if self._buffers and not self._due:
            run, now = self.transaction.manifest.training, buffers_of(self.trainer.lightning_module)
            moved = (name for name, old in self._buffers.items() if name in now and _differ(old, now[name]))
            run.start_buffers = sorted({*run.start_buffers, *moved})

    def after_batch(self, steps: int) -> None:
        self._buffers = self._copy_buffers() if self.most and self._hooks_see_batches and steps >= self._due else None

    def before_batch(self, numbers: np.ndarray, steps: int, between_steps: bool, resumes: bool) -> None:
        if not self.most:
            return
        seen = self.transaction.seen
        assert seen is not None
        if len(seen) < self.transaction.registry.size:
            seen = self.transaction.seen = np.concatenate(
                [seen, np.zeros(max(len(seen), self.transaction.registry.size), bool)]
            )
        new = int((~seen[numbers]).sum())
        if not self._due:
            self._opening = self._take(steps, with_optimizers=resumes)
        elif new and between_steps and steps >= self._due:
            self.finish()
            self._take(steps, with_optimizers=True)
        if new:
            self._opening, seen[numbers] = None, True
            self.transaction.manifest.restore_points[-1].served += new
            self._thin()

    def before_update(self, parameters: Mapping[str, Tensor]) -> None:
        """A parameter that is about to take its first step, after it was frozen or lazy, is kept as it began."""
        fresh = {name: whole(p) for name, p in parameters.items() if name not in self._covered} if self.most else {}
        self._covered |= fresh.keys()
        if fresh and self.transaction.manifest.restore_points:
            self.transaction.manifest.first_values.append(self._write(State(fresh), -1))

    def finish(self) -> None:
        if self._opening and self._opening.serial >= 0:
            self._drop(self._opening)
        self._opening = None

    def _take(self, steps: int, with_optimizers: bool) -> RestorePoint:
        self._due = steps + gap(self.schedule, steps)
        module, manifest = self.trainer.lightning_module, self.transaction.manifest
        for older in [point for point in manifest.restore_points if point.serial == manifest.head]:
            older.served = 0  # its samples will be counted again
            self._drop(older)
        held = {id(p) for each in self.trainer.optimizers for group in each.param_groups for p in group["params"]}
        parameters = parameters_of(module)
        if not manifest.restore_points:  # otherwise an earlier point lacks them too
            self._covered |= {name for name, p in parameters.items() if id(p) in held and p.requires_grad}
        changing = self._covered | manifest.training.self_updated.keys()
        tensors = {name: whole(p) for name, p in parameters.items() if name in changing}
        tensors |= buffers_of(module) if self._buffers is None else self._buffers
        optimizers = list(self._optimizer_states(parameters)) if with_optimizers else []
        manifest.restore_points.append(self._write(State(tensors, optimizers), manifest.head))
        return manifest.restore_points[-1]

    def _write(self, state: State, serial: int) -> RestorePoint:
        return (
            RestorePoint("", 0, 0, serial=serial)
            if self.ranks.rank
            else self.transaction.write_restore_point(state, serial)
        )

    def _optimizer_states(self, parameters: Mapping[str, Tensor]) -> Iterator[dict[str, dict[str, StateValue]]]:
        for optimizer in self.trainer.optimizers:
            states = {name: optimizer.state[p] for name, p in parameters.items() if p in optimizer.state}
            values = (value for state in states.values() for value in state.values())
            plain = all(value is None or isinstance(value, (Tensor, int, float)) for value in values)
            yield {
                name: {key: whole(value) if isinstance(value, Tensor) else value for key, value in states[name].items()}
                for name in states
                if plain
            }

    def _lineage(self) -> np.ndarray:
        return lineage_of(self.transaction.manifest, self.transaction.manifest.head)

    def _thin(self) -> None:
        """Recent points stay close together, and old ones ever further apart."""
        points = self.transaction.manifest.restore_points
        while len(points) > self.most:
            lineage = self._lineage()
            abandoned = [point for point in points if point.serial >= 0 and point.serial not in lineage]
            ages = [int((lineage > point.serial).sum()) for point in points]
            self._drop(abandoned[0] if abandoned else points[least_useful(ages, [point.served for point in points])])

    def _drop(self, point: RestorePoint) -> None:
        points = self.transaction.manifest.restore_points
        points[max(points.index(point) - 1, 0)].served += point.served
        points.remove(point)
        self.transaction.dropped.append(point.name)


def _differ(old: Tensor, new: Tensor) -> bool:
    return old.layout == torch.strided and checksums([old]) != checksums([new])
