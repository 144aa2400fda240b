"""Reading a restore point, and noticing data that is missing."""

from collections.abc import Iterator

from torch import Tensor

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store import restore_points
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training.job import Job


def missing_notices(job: Job, missing: int, needed: int, what: str) -> Iterator[Notice]:
    """It refuses now, and not after the replay. The last Trainer's data may be only that of the last fit."""
    if not missing:
        return
    owner = "The model's own data" if job.settings.data is None else "`data`"
    text = f"{owner} lacks {missing:,} of the {needed:,} samples of {what}, so the model would lose them too."
    if job.settings.commit and "skipped-samples" not in job.accept:
        raise RequestError(
            f"{text} Pass `data` with the samples of every fit. If they are meant to go, name 'skipped-samples' in "
            "`accept`."
        )
    yield Notice("skipped-samples", text, loud=True)


def state_at(job: Job, point: RestorePoint) -> State:
    """With what it leaves to other files: tensors that are as at the first point, or began to train later."""
    folder, first, held = job.transaction.folder, job.samples.points[0], set(point.parameters)
    others = [file for file in reversed(job.manifest.first_values) if not set(file.parameters) <= held]
    if first.name != point.name and (first.buffers or not held >= job.run.self_updated.keys()):
        others.append(first)
    state, tensors = restore_points.read(folder, point), dict[str, Tensor]()
    for file in others:
        tensors |= restore_points.read(folder, file)["state_dict"]
    state["state_dict"] = tensors = tensors | state["state_dict"]
    followers = job.run.self_updated.items()  # a moving average starts as the parameter that it follows
    tensors |= {name: tensors[leader] for name, leader in followers if name not in tensors and leader in tensors}
    return state


def tensors_at(job: Job, point: RestorePoint) -> dict[str, Tensor]:
    return state_at(job, point)["state_dict"]
