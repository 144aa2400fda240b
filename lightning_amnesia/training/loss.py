"""Calling a module's steps beside the training loop, without leaving a trace in it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_amnesia.internals.attributes import keeping_attributes, keeping_buffers, keeping_values, muted
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.request_fit import without_steps
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name
from lightning_amnesia.internals.trainers import takes_batch_idx
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.weights import parameters_of


@contextmanager
def fitting_batch_norm(module: LightningModule, run: TrainingRun) -> Iterator[bool]:
    """Forward passes in here replace the statistics of the BatchNorm layers that training updated, if there are any."""
    frozen = set(run.eval_mode)
    layers: list[Any] = [
        part for name, part in module.named_modules() if is_batch_norm(part) and plain_name(name) not in frozen
    ]
    saved = [(layer.training, layer.momentum) for layer in layers]
    try:
        for layer in layers:
            layer.training, layer.momentum = True, 1.0
        yield bool(layers)
    finally:
        for layer, (training, momentum) in zip(layers, saved, strict=True):
            layer.training, layer.momentum = training, momentum


@contextmanager
def keeping_tensors(module: LightningModule, run: TrainingRun) -> Iterator[None]:
    """Put back the buffers, and the parameters that the module changes by itself."""
    own = [p for name, p in parameters_of(module).items() if name in run.self_updated] if run.self_updated else []
    with keeping_buffers(module), keeping_values(own):
        yield


@contextmanager
def without_trace(module: LightningModule, run: TrainingRun) -> Iterator[None]:
    with keeping_attributes(module), keeping_tensors(module, run), muted(module):
        yield


def training_loss(module: LightningModule, batch: Batch, gradients: bool = True, batch_idx: int = 0) -> Tensor | None:
    """Without `gradients`, a manually optimised module takes no step, and its loss is all that it would descend."""
    step: Callable[..., Any] = module.training_step
    manual: list[Tensor] = []
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())  # even so: some losses hold a gradient, as a penalty
        stack.enter_context(module.trainer.precision_plugin.train_step_context())
        if not gradients:
            stack.enter_context(
                without_steps(
                    module, lambda loss, *_, **__: manual.append(loss), lambda _, closure: closure and closure()
                )
            )
        output = step(batch, batch_idx) if takes_batch_idx(step) else step(batch)
    if manual:
        return torch.stack([loss.detach().float().sum() for loss in manual]).sum()
    return output.get("loss") if isinstance(output, Mapping) else output


def probe_loss(module: LightningModule, batch: Batch) -> float:
    """A batch's loss, or NaN. Only the module's tensors may change."""
    with isolate_rng(), keeping_attributes(module), muted(module):
        loss = training_loss(module, copy.deepcopy(batch), gradients=False)
    return torch.nan if loss is None else float(loss.detach())


class LossScale:
    """For backward passes beside the loop. Under float16, small gradients vanish without one."""

    def __init__(self, trainer: Trainer) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.value = float(scaler.get_scale()) if scaler is not None else 1.0

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        (loss if self.value == 1 else loss.float() * self.value).backward(*args, **kwargs)

    def unscale(self, gradients: Iterable[Tensor | None]) -> bool:
        """False if they have overflowed. The scale is then smaller, for another try."""
        if self.value == 1:
            return True
        found = [gradient.div_(self.value) for gradient in gradients if gradient is not None]
        if all(each.to_dense().isfinite().all() for each in found):
            return True
        self.value = max(1.0, self.value / 16)
        return False
