"""Going back to a restore point, and noticing data that is missing."""

from collections.abc import Iterator

from torch import Tensor, nn

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name
from lightning_amnesia.store import restore_points
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.training.job import Job
from lightning_amnesia.weights import buffers_of, load_tensors, parameters_of

_MOST_MISSING = 0.1  # of the samples; more than that is seldom meant


def missing_notices(job: Job, missing: int, needed: int, what: str) -> Iterator[Notice]:
    """The last Trainer's data may be only that of the last fit, so we refuse to take it for all."""
    if missing <= _MOST_MISSING * needed:
        return
    lack = f"lacks {missing:,} of the {needed:,} samples of {what}"
    if job.settings.data is None:
        raise RequestError(
            f"The model's own data {lack}. Pass `data`: a loader of all samples that you still have, from every fit."
        )
    text = f"`data` {lack}, so the model is without them too. It should hold the samples of every fit."
    yield Notice("many-skipped", text, loud=True)


def tensors_at(job: Job, point: RestorePoint) -> dict[str, Tensor]:
    """A parameter that only began to train later stood at its first value."""
    found: dict[str, Tensor] = {}
    for file in (*reversed(job.manifest.first_values), point):
        if file is point or not set(file.parameters) <= set(point.parameters):
            found |= restore_points.read(job.transaction.folder, file).tensors
    return found


def restore(job: Job, model: nn.Module, point: RestorePoint) -> None:
    """Make the point the model's weights and the store's head. What cannot be put back becomes a doubt."""
    values = tensors_at(job, point)
    load_tensors(model, values)
    parameters, followers = parameters_of(model), job.run.self_updated.items()
    load_tensors(model, {name: parameters[leader] for name, leader in followers if leader and name not in values})
    lost = {name for name, now in buffers_of(model).items() if name not in values or values[name].shape != now.shape}
    for prefix, layer in model.named_modules():
        own = {plain_name(name) for name, _ in layer.named_buffers(prefix, recurse=False)}
        if is_batch_norm(layer) and own & lost:  # it was lazy
            layer.reset_running_stats()  # type: ignore[operator]
            lost -= own
    job.transaction.go_back_to(point)
    if lost:
        text = (
            f"The buffers {listed(sorted(lost))} were made or resized after the restore point, so they may still hold "
            "the samples. Training a new model from `model_factory` (--model) renews them."
        )
        job.changes.doubts.append(Notice("not-exact", text))
