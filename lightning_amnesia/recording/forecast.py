"""How large a store will be, before the first step."""

import math
import shutil
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch.nn.parameter import is_lazy

from lightning_amnesia.internals.trainers import is_fast_dev_run, training_loaders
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

_MOST_BYTES, _MOST_OF_THE_DISK = 2 * 10**9, 0.1  # beyond either, keep="auto" takes snapshots
_ASSUMED_STEPS = 10_000  # for that choice, where the run's length is unknown
_GENERATORS, _IN_A_POINT = 9_000, 20_000  # bytes: their packed states of one epoch, and those and the counters


def schedule_of(trainer: Trainer) -> SnapshotSchedule:
    """The steps that this fit has left, and the length of an epoch."""
    total = trainer.estimated_stepping_batches
    left = math.inf if total < 0 else max(0, total - trainer.global_step // max(1, len(trainer.optimizers)))
    return SnapshotSchedule(left, trainer.num_training_batches / trainer.accumulate_grad_batches)


@dataclass(frozen=True)
class Forecast:
    keep: str
    message: str
    problem: str | None


def _sparse_tables(trainer: Trainer) -> set[int]:
    """The ids of the tables whose updates hold only the rows that moved."""
    groups = (g for each in trainer.optimizers for g in each.param_groups if moves_only_looked_up_rows(each, g))
    return sparse_tables(trainer.lightning_module).intersection(id(p) for group in groups for p in group["params"])


def forecast(trainer: Trainer, transaction: Transaction, watched: int | None, may_choose: bool) -> Forecast:
    """Return the store's mode and expected size. If it `may_choose`, large steps give way to snapshots."""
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
    most, kept_moments = manifest.training.restore_points, restore_points.moments_of(trainer)
    point = _IN_A_POINT + 4 * sum(counts) + sum(each.nbytes for each in buffers_of(trainer.lightning_module).values())
    free, is_known = shutil.disk_usage(transaction.folder).free, math.isfinite(schedule.total)
    count = restore_points.count(schedule, most, kept_moments) if is_known else most
    points = count * point + is_known * max(count - 1, 0) * 4 * kept_moments * sum(counts)  # with moments, in mid-fit
    index += bool(most) * (WITNESS.itemsize + _GENERATORS / max(schedule.per_epoch, 1))
    steps = schedule.total if is_known and not is_fast_dev_run(trainer) else _ASSUMED_STEPS
    without_updates = manifest.keeps_snapshots * schedule.count() * snapshot + steps * index + points
    with_updates = without_updates + steps * kept * update
    too_large = with_updates > min(_MOST_BYTES, _MOST_OF_THE_DISK * free)
    keep = "snapshots" if may_choose and too_large else manifest.keep

    size = with_updates if keep == "steps" else without_updates
    if steps == schedule.total:
        growth = f"take about {readable(size)} for {schedule.total:,} steps"
        growth += f", {readable(points)} of it restore points" if points else ""
    else:
        rates = [f"{readable(kept * update + index)} a step"] if keep == "steps" else []
        rates += [f"{readable(snapshot)} a snapshot"] if manifest.keeps_snapshots else []
        growth = f"grow by about {' and '.join(rates)}"
        growth += f", and up to {readable(points)} of restore points" if most else ""
        growth += ", for a run of unknown length"
    message = f"Amnesia: the store {printable(transaction.folder)} will {growth}; {readable(free)} is free."
    if any(map(is_lazy, parameters)):
        message += " Lazy modules will add to it."
    if sparse and keep == "steps":
        message += " That assumes that a sample looks up a row or two of each sparse table."
    hint = f"keep='snapshots' would take {readable(without_updates)}"
    if keep != manifest.keep:
        message += (
            " It keeps snapshots, since every step's update would be too large. So requests will need the rows: "
            "unlearn first, and delete them afterwards."
        )
    elif keep == "steps" and is_known and size > max(_MOST_BYTES, 2 * without_updates):
        message += f" With every sample forgettable, {hint}."
    if size <= free or steps != schedule.total:
        return Forecast(keep, message, None)
    smaller = f"{hint}; watch=... keeps fewer steps; codec='int8' or 'int4' makes smaller updates; "
    problem = (
        f"The store needs about {readable(size)}, but its disk has {readable(free)} free. Remedies: "
        f"{smaller if keep == 'steps' else ''}put it on a larger disk; or, if the run will stop early, "
        "pass check_disk=False."
    )
    return Forecast(keep, message, problem)
