"""How large a store will be, before the first step."""

import math
import shutil
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch.nn.parameter import is_lazy

from lightning_amnesia.internals.trainers import training_loaders
from lightning_amnesia.recording import restore_points
from lightning_amnesia.recording.attribution import moves_only_looked_up_rows
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.recording.sparse import sparse_tables
from lightning_amnesia.store.format import (
    BATCH,
    BLOCK,
    RATE,
    SAMPLE,
    SETTINGS,
    SMALLEST_PACKED,
    STEP,
    TERM,
    WITNESS,
    readable,
    update_bytes,
)
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.text import printable
from lightning_amnesia.weights import buffers_of

_LARGE = 10**9
_GENERATORS, _IN_A_POINT = 9_000, 20_000  # bytes: their packed states of one epoch, and those and the counters


def schedule_of(trainer: Trainer) -> SnapshotSchedule:
    """The steps that this fit has left, and the length of an epoch."""
    total = trainer.estimated_stepping_batches
    left = math.inf if total < 0 else max(0, total - trainer.global_step // max(1, len(trainer.optimizers)))
    return SnapshotSchedule(left, trainer.num_training_batches / trainer.accumulate_grad_batches)


@dataclass(frozen=True)
class Forecast:
    message: str
    problem: str | None


def _sparse_tables(trainer: Trainer) -> set[int]:
    """The ids of the tables whose updates hold only the rows that moved."""
    groups = (g for each in trainer.optimizers for g in each.param_groups if moves_only_looked_up_rows(each, g))
    return sparse_tables(trainer.lightning_module).intersection(id(p) for group in groups for p in group["params"])


def forecast(trainer: Trainer, transaction: Transaction, watched: int | None) -> Forecast:
    manifest, schedule = transaction.manifest, schedule_of(trainer)
    parameters = [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]
    trained = [p for p in parameters if p.requires_grad and not is_lazy(p)]
    counts = [p.numel() for p in trained]
    batchers = (getattr(loader, "batch_sampler", loader) for loader in training_loaders(trainer))
    per_batch = sum(getattr(batcher, "batch_size", None) or 1 for batcher in batchers)
    per_step = per_batch * trainer.accumulate_grad_batches * trainer.world_size
    kept = 1.0 if watched is None else 1 - (1 - watched / max(transaction.registry.size, watched, 1)) ** per_step
    index: float = per_step * SAMPLE.itemsize + STEP.itemsize + TERM.itemsize + RATE.itemsize + SETTINGS.itemsize
    index += BATCH.itemsize * trainer.accumulate_grad_batches * trainer.world_size
    sparse = _sparse_tables(trainer)
    moved = (min(p.numel(), 2 * per_step * (p.shape[1] + 1)) if id(p) in sparse else p.numel() for p in trained)
    update = update_bytes(moved, manifest.codec)
    weights = sum(count * (2 + 4 / BLOCK if count >= SMALLEST_PACKED else 4) for count in counts)  # in an old model
    large, small = (sum(count for count in counts if (count >= SMALLEST_PACKED) == side) for side in (True, False))
    snapshot = weights + (1 + 8 / BLOCK) * large + 2 * small
    free = shutil.disk_usage(transaction.folder).free
    start = f"Amnesia: the store {printable(transaction.folder)} will"
    end = f"; {readable(free)} is free."
    if any(map(is_lazy, parameters)):
        end += " Lazy modules will add to it."
    if sparse and manifest.keep == "steps":
        end += " That assumes that a sample looks up a row or two of each sparse table."
    most = manifest.training.restore_points
    point = (
        _IN_A_POINT + 4 * sum(counts) + sum(buffer.nbytes for buffer in buffers_of(trainer.lightning_module).values())
    )
    kept_moments = restore_points.moments_of(trainer)
    moments = 4 * kept_moments * sum(counts)  # on top of that, in mid-fit
    snapshots, rows = manifest.keeps_snapshots, manifest.keep == "steps"
    if math.isinf(schedule.total):
        rate = " and ".join(
            [f"{readable(kept * update + index)} a step"] * rows + [f"{readable(snapshot)} a snapshot"] * snapshots
        )
        if most:
            rate += f", and up to {readable(most * point)} of restore points"
        return Forecast(f"{start} grow by about {rate}, for a run of unknown length{end}", None)

    count = restore_points.count(schedule, most, kept_moments)
    points = count * point + max(count - 1, 0) * moments
    index += bool(most) * (WITNESS.itemsize + _GENERATORS / max(schedule.per_epoch, 1))
    as_snapshots = schedule.count() * snapshot + schedule.total * index + points
    size = schedule.total * (rows * kept * update + index) + snapshots * schedule.count() * snapshot + points
    part = f", {readable(points)} of it restore points" if points else ""
    message = f"{start} take about {readable(size)} for {schedule.total:,} steps{part}{end}"
    hint = f"keep='snapshots' would take {readable(as_snapshots)}"
    if size > max(_LARGE, 2 * as_snapshots):
        message += f" With every sample forgettable, {hint}."
    if size <= free:
        return Forecast(message, None)
    smaller = f"{hint}; watch=... keeps fewer steps; codec='int8' or 'int4' makes smaller updates; "
    return Forecast(
        message,
        f"The store needs about {readable(size)}, but its disk has {readable(free)} free. Remedies: "
        f"{smaller if manifest.keep == 'steps' else ''}put it on a larger disk; or, if the run will stop early, "
        "pass check_disk=False.",
    )
