"""Calling a module's steps beside the training loop, without leaving a trace in it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_amnesia.frameworks import isolate_rng
from lightning_amnesia.internals.patch import MethodPatch, do_nothing
from lightning_amnesia.internals.tensors import buffer_slots, own_attributes
from lightning_amnesia.internals.trainers import takes_batch_idx
from lightning_amnesia.recording.weights import parameters_of
from lightning_amnesia.store.run import TrainingRun


@contextmanager
def muted(module: LightningModule) -> Iterator[None]:
    with MethodPatch(module, "log", do_nothing), MethodPatch(module, "log_dict", do_nothing):
        yield


@contextmanager
def keeping_attributes(module: LightningModule) -> Iterator[None]:
    """Put back what a step keeps on the module: a carried hidden state, a list of outputs, a metric's counts."""
    saved = []
    for part in module.modules():
        attributes = own_attributes(part)
        kinds = (list, dict, set, Tensor) if isinstance(part, Metric) else (list, dict, set)
        mutable = [value for value in attributes.values() if type(value) in kinds]
        saved.append((part, attributes, [(v, v.clone() if isinstance(v, Tensor) else v.copy()) for v in mutable]))
    try:
        yield
    finally:
        for part, attributes, contents in saved:
            for name in own_attributes(part).keys() - attributes.keys():
                del vars(part)[name]
            vars(part).update(attributes)
            for value, content in contents:
                if isinstance(value, Tensor):
                    value.copy_(content)
                elif isinstance(value, list):
                    value[:] = content
                else:
                    value.clear()
                    value.update(content)


@contextmanager
def keeping_tensors(module: LightningModule, run: TrainingRun) -> Iterator[None]:
    """Put back the buffers, and the parameters that the module changes by itself."""
    slots = [(buffer_slots(part), dict(buffer_slots(part))) for part in module.modules()]
    own = [p for name, p in parameters_of(module).items() if name in run.self_updated] if run.self_updated else []
    saved = [(tensor, tensor.detach().clone()) for tensor in (*module.buffers(), *own)]
    try:
        yield
    finally:
        for buffers, before in slots:
            buffers.update(before)
        for tensor, values in saved:
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)


def training_loss(module: LightningModule, batch: Any) -> Tensor | None:
    step: Any = module.training_step
    with torch.enable_grad(), module.trainer.precision_plugin.train_step_context():
        output = step(batch, 0) if takes_batch_idx(step) else step(batch)
    return output.get("loss") if isinstance(output, dict) else output


def probe_loss(module: LightningModule, batch: Any, run: TrainingRun) -> float:
    """A batch's loss, or NaN. For automatic optimisation."""
    with ExitStack() as stack:
        for manager in (isolate_rng(), keeping_attributes(module), keeping_tensors(module, run), muted(module)):
            stack.enter_context(manager)
        loss = training_loss(module, copy.deepcopy(batch))
    return torch.nan if loss is None else float(loss.detach())
