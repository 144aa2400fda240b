"""Finding the set-ups that cannot be recorded. All problems are reported together, before the first step."""

import warnings
from collections.abc import Iterator
from inspect import signature

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_amnesia.errors import AmnesiaWarning, SetupError
from lightning_amnesia.internals.averaging import averaging_callbacks
from lightning_amnesia.internals.frameworks import callback_types, namespace_of
from lightning_amnesia.internals.tensors import hooked_optimizer
from lightning_amnesia.internals.trainers import callbacks_of, training_loaders
from lightning_amnesia.recording.attribution import is_readable
from lightning_amnesia.weights import is_sharded, parameters_in, parameters_of

_WEIGHT_REWRITERS = callback_types("StochasticWeightAveraging", "ModelPruning")
_READABLE_STRATEGIES = "SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"


def refuse(problems: list[str]) -> None:
    """Raise a SetupError that lists the problems, if there are any."""
    if problems:
        lines = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
        raise SetupError(f"This run cannot be recorded, so it was stopped before its first step:{lines}")


def problems_of(trainer: Trainer, module: LightningModule, keep: str) -> Iterator[str]:
    """Yield a message, with its remedy, for each reason why this fit cannot be recorded in the mode `keep`."""
    if not _can_read_weights(trainer):
        yield (
            f"{type(trainer.strategy).__name__} keeps the weights where they cannot be recorded. Use one device, "
            "'ddp', 'ddp_spawn', or ModelParallelStrategy with fully_shard."
        )
    for callback in callbacks_of(trainer):
        if isinstance(callback, _WEIGHT_REWRITERS):
            yield (
                f"{type(callback).__name__} changes the weights outside the optimiser, so the recorded steps would "
                "not add up to the model. Average with WeightAveraging instead, and prune a copy after each request."
            )
    if len(averaging_callbacks(trainer)) > 1:
        yield "Several WeightAveraging callbacks overwrite one another's weights. Keep one."
    if "dataloader_iter" in signature(module.training_step).parameters:
        yield "training_step(dataloader_iter) fetches batches by itself, unrecorded. Take `batch` instead."
    yield from _parameter_problems(module)
    for optimizer in trainer.optimizers:
        yield from optimizer_problems(optimizer, module, keep)
    if keep == "snapshots" and len(training_loaders(trainer)) > 1:
        yield "keep='snapshots' cannot replay one sample of a batch that combines several loaders. Use keep='steps'."


def _can_read_weights(trainer: Trainer) -> bool:
    strategies = namespace_of(trainer).strategies
    readable = tuple(getattr(strategies, name) for name in _READABLE_STRATEGIES if hasattr(strategies, name))
    return isinstance(trainer.strategy, readable) and "DeepSpeed" not in type(trainer.strategy).__name__


def _parameter_problems(module: LightningModule) -> Iterator[str]:
    parameters = parameters_of(module)
    if found := [name for name, p in parameters.items() if p.is_complex() or p.layout != torch.strided]:
        yield f"{found[0]} is complex or sparse. Keep parameters as dense real tensors (see torch.view_as_real)."
    for name, parameter in parameters.items():
        if not is_sharded(parameter):
            continue
        split = [placement for placement in parameter.placements if not placement.is_replicate()]
        if len(split) != 1 or type(split[0]).__name__ != "Shard" or not split[0].is_shard(0):
            yield f"{name} is placed as {parameter.placements}. Only fully_shard's split by rows is supported."
            break


def optimizer_problems(optimizer: Optimizer, module: LightningModule, keep: str) -> Iterator[str]:
    """Yield a message, with its remedy, for each reason why this optimiser's steps cannot be recorded."""
    kind = type(optimizer).__name__
    if hooked_optimizer(optimizer) is None:
        yield f"{kind} does not run torch's step hooks. Make it a torch.optim.Optimizer that calls super().__init__."
        return
    own = {id(parameter) for parameter in module.parameters()}
    trained = parameters_in([optimizer])
    if any(id(parameter) not in own for parameter in trained):
        yield f"{kind} trains tensors that are not parameters of the module. Register them with nn.Parameter."
    if len({parameter.device for parameter in trained}) > 1:
        yield f"{kind} trains parameters on several devices. Use one optimiser per device."
    if keep == "snapshots" and not is_readable(optimizer):
        yield (
            f"keep='snapshots' cannot turn a gradient into a step of {kind}. Use SGD, Adam, AdamW, "
            "SparseAdam, Adagrad, or keep='steps'."
        )


def warn_if_unreadable(optimizer: Optimizer) -> None:
    if not is_readable(optimizer):
        warnings.warn(
            AmnesiaWarning(
                f"Momentum attribution cannot read {type(optimizer).__name__}, so its steps are recorded as "
                "plain diffs. If it has momentum, subtraction will miss part of each sample: check with audit(). "
                "attribution='step' silences this.",
                "plain-diffs",
            ),
            stacklevel=2,
        )
