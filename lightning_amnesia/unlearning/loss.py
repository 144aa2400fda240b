"""Calling a module's `training_step` beside the training loop."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_amnesia.frameworks import isolate_rng
from lightning_amnesia.recording import internals


def mute(module: Any, stack: ExitStack) -> None:
    """Until `stack` closes, the module logs nothing."""
    for name in ("log", "log_dict"):
        stack.callback(internals.MethodPatch(module, name, lambda *_, **__: None).undo)


def training_loss(module: Any, batch: Any) -> Tensor | None:
    with torch.enable_grad(), module.trainer.precision_plugin.train_step_context():
        output = module.training_step(batch, 0) if internals.takes_batch_idx(module) else module.training_step(batch)
    return output.get("loss") if isinstance(output, dict) else output


def probe_loss(module: Any, batch: Any) -> float:
    """A batch's loss, or NaN, leaving the batch, the buffers and the generators as they are. Automatic optimisation."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with ExitStack() as stack, isolate_rng():
        mute(module, stack)
        loss = training_loss(module, copy.deepcopy(batch))
    for buffer, values in buffers:
        if not torch.equal(buffer, values):
            buffer.copy_(values)
    return torch.nan if loss is None else float(loss.detach())
