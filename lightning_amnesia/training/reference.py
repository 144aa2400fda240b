"""A model that never saw the samples, trained briefly from the run's start. It says how hard a sample is."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.request_fit import without_steps
from lightning_amnesia.store import restore_points
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.cost import reference_steps
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.loss import LossScale, keeping_tensors, training_loss
from lightning_amnesia.training.repair import rate_factor
from lightning_amnesia.training.restoring import tensors_at
from lightning_amnesia.weights import borrowing, parameters_of, tensors_of


def train_reference(fit: Fit) -> dict[str, Tensor]:
    """Its tensors. It borrows the module, with optimisers of its own, and is neither recorded nor kept."""
    job, module, point = fit.job, fit.module, fit.job.samples.first_point
    if job.samples.adoption:
        first = restore_points.read(job.transaction.folder, job.samples.adoption.start)["state_dict"]
    elif point:
        first = tensors_at(job, point)
    else:
        raise RequestError("the store has no restore point from before its first step")
    replayed = job.changes.steps + fit.steps if fit.log else math.inf
    start, steps = job.original | first, reference_steps(job.samples.training_steps, replayed)
    own, scale = _optimizers(fit), LossScale(fit.trainer)
    for group in (group for optimizer in own for group in optimizer.param_groups if "foreach" in group):
        group["foreach"] = False  # which would take another copy of the weights on the device
    peaks = [(group, group["lr"]) for optimizer in own for group in optimizer.param_groups]

    def step(number: int, closure: Callable[[], object] | None = None) -> None:
        if closure:
            closure()
        parameters = [parameter for group in own[number].param_groups for parameter in group["params"]]
        if scale.unscale(parameter.grad for parameter in parameters):
            if job.run.gradient_clip_val:
                torch.nn.utils.clip_grad_norm_(parameters, job.run.gradient_clip_val)
            own[number].step()
        own[number].zero_grad()

    with isolate_rng(0), keeping_tensors(module, job.run), borrowing(module, start), muted(module):
        module.zero_grad()
        with keeping_attributes(module), without_steps(module, scale.backward, step):
            for number, batch in enumerate(fit.draw(steps, 0, 1, seed=2)):
                for group, peak in peaks:
                    group["lr"] = peak * rate_factor(number, steps)
                loss = training_loss(module, batch)
                if module.automatic_optimization and loss is not None and math.isfinite(float(loss.detach())):
                    scale.backward(loss)
                    step(0)
        module.zero_grad()
        return {name: t.detach().to("cpu", copy=True) for name, t in tensors_of(module).items() if name in start}


def _optimizers(fit: Fit) -> list[Optimizer]:
    """The run's, if we can build them. Any would do to rank the samples, so otherwise Adam."""
    with suppress(RequestError):
        built = optimizers.from_the_record(fit.module, fit.run)
        if not any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in built):
            return built
    parameters = parameters_of(fit.module)
    return [torch.optim.Adam([parameters[name] for name in rates]) for rates in fit.run.rates.values()]
