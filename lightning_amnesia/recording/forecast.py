"""How large a store will be, before the first step."""

import math
import shutil
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch.nn.parameter import is_lazy

from lightning_amnesia.internals.trainers import training_loaders
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.store.format import RATE, SAMPLE, STEP, TERM, readable, update_bytes
from lightning_amnesia.store.transaction import Transaction

_LARGE = 10**9
_SNAPSHOT_BYTES = 6  # per value: float32 weights and a bfloat16 denominator


def schedule_of(trainer: Trainer) -> SnapshotSchedule:
    """The steps that this fit has left, and the length of an epoch."""
    total = trainer.estimated_stepping_batches
    left = math.inf if total < 0 else max(0, total - trainer.global_step // max(1, len(trainer.optimizers)))
    return SnapshotSchedule(left, trainer.num_training_batches / trainer.accumulate_grad_batches)


@dataclass(frozen=True)
class Forecast:
    message: str
    problem: str | None


def forecast(trainer: Trainer, transaction: Transaction, watched: int | None) -> Forecast:
    manifest, schedule = transaction.manifest, schedule_of(trainer)
    parameters = [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]
    counts = [p.numel() for p in parameters if p.requires_grad and not is_lazy(p)]
    batchers = (getattr(loader, "batch_sampler", loader) for loader in training_loaders(trainer))
    per_batch = sum(getattr(batcher, "batch_size", None) or 1 for batcher in batchers)
    per_step = per_batch * trainer.accumulate_grad_batches * trainer.world_size
    kept = 1.0 if watched is None else 1 - (1 - watched / max(transaction.registry.size, watched, 1)) ** per_step
    index = per_step * SAMPLE.itemsize + STEP.itemsize + TERM.itemsize + RATE.itemsize
    update, snapshot = update_bytes(counts, manifest.codec), sum(counts) * _SNAPSHOT_BYTES
    free = shutil.disk_usage(transaction.folder).free
    start = f"Amnesia: the store {transaction.folder} will"
    end = f"; {readable(free)} is free." + (" Lazy modules will add to it." if any(map(is_lazy, parameters)) else "")
    if math.isinf(schedule.total):
        rate = (
            f"{readable(kept * update + index)} a step"
            if manifest.keep == "steps"
            else f"{readable(snapshot)} a snapshot"
        )
        return Forecast(f"{start} grow by about {rate}, for a run of unknown length{end}", None)

    anchor = 4 * sum(counts) * (manifest.attribution != "step" and not manifest.snapshots)
    as_snapshots = schedule.count() * snapshot + schedule.total * index
    size = as_snapshots if manifest.keep == "snapshots" else schedule.total * (kept * update + index) + anchor
    message = f"{start} take about {readable(size)} for {schedule.total:,} steps{end}"
    hint = f"keep='snapshots' would take {readable(as_snapshots)}"
    if size > max(_LARGE, 2 * as_snapshots):
        message += f" With every sample forgettable, {hint}."
    if size <= free:
        return Forecast(message, None)
    smaller = f"{hint}; watch=... keeps fewer steps; codec='int8' or 'int4' makes smaller rows; "
    return Forecast(
        message,
        f"The store needs about {readable(size)}, but its disk has {readable(free)} free. Remedies: "
        f"{smaller if manifest.keep == 'steps' else ''}put it on a larger disk; or, if the run will stop early, "
        "pass check_disk=False.",
    )
