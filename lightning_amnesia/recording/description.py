"""Reading a Trainer's settings into the store's record of the run."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.kernels import kernel_settings
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.store import saved
from lightning_amnesia.store.run import OptimizerSettings, ParameterGroup, TrainingRun

# We set the rate, and the way in which a step is computed may differ between devices.
_NOT_CARRIED = {"params", "param_names", "lr", "initial_lr", "max_lr", "min_lr", "fused", "foreach", "capturable"}


def describe_setup(trainer: Trainer, run: TrainingRun) -> TrainingRun:
    """`run`, with the options that this Trainer was made with."""
    algorithm = trainer.gradient_clip_algorithm
    return replace(
        run,
        precision=str(trainer.precision),
        precision_plugin=type(trainer.precision_plugin).__name__,
        device=trainer.strategy.root_device.type,
        device_index=trainer.strategy.root_device.index,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        gradient_clip_val=trainer.gradient_clip_val,
        gradient_clip_algorithm=algorithm and getattr(algorithm, "value", algorithm),
        nodes=trainer.num_nodes,
        processes=trainer.world_size,
        ddp_options={
            name: value if isinstance(value, (bool, int, float)) else None  # an object cannot be stored
            for name, value in trainers.ddp_options(trainer).items()
            if value is not None
        },
        sync_batchnorm=trainers.syncs_batch_norm(trainer),
    )


def describe_fit(trainer: Trainer, run: TrainingRun) -> TrainingRun:
    """`run`, with all that is known when a fit starts."""
    boards = [logger for logger in trainer.loggers if type(logger).__name__ == "TensorBoardLogger"]
    estimate, datamodule = trainer.estimated_stepping_batches, trainers.datamodule_of(trainer)
    return replace(
        describe_setup(trainer, run),
        devices=list(trainer.device_ids),
        kernels=kernel_settings(),
        eval_mode=[plain_name(name) for name, part in trainer.lightning_module.named_modules() if not part.training],
        tensorboard=saved.absolute(str(boards[0].log_dir)) if boards else None,
        max_epochs=-1 if trainer.max_epochs is None else trainer.max_epochs,
        max_steps=trainer.max_steps,
        estimated_steps=int(estimate) if 0 < estimate < math.inf else 0,
        loggers=[type(logger).__name__ for logger in trainer.loggers],
        validated=trainer.enable_validation,
        data_hooks=[f"{type(datamodule).__name__}.{hook}" for hook in trainers.transfer_hooks(datamodule)],
    )


def note_progress(trainer: Trainer, run: TrainingRun) -> None:
    """Bring up to date what hooks and callbacks change during a fit."""
    run.accumulate_grad_batches = trainer.accumulate_grad_batches
    run.schedulers = len(trainer.lr_scheduler_configs)
    run.metrics |= _metrics(trainer)
    saver = trainer.checkpoint_callback
    if saver is None:
        run.checkpointing = None
        return
    run.checkpointing = {
        "monitor": getattr(saver, "monitor", None),
        "mode": getattr(saver, "mode", "min"),
        "best_model_score": _rounded(getattr(saver, "best_model_score", None)),
    }


def note_new_metrics(trainer: Trainer, run: TrainingRun) -> None:
    """After a request has trained the model anew. Hooks of later requests may read these."""
    run.metrics |= _metrics(trainer)
    if run.checkpointing:
        run.checkpointing["best_model_score"] = run.metrics.get(run.checkpointing["monitor"])


def _metrics(trainer: Trainer) -> dict[str, float]:
    found = trainers.finished_metrics(trainer).items()
    return {name: rounded for name, value in found if (rounded := _rounded(value)) is not None}


def _rounded(value: object) -> float | None:
    """To three digits: a batch's exact loss could confirm a guess of one of its samples."""
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.isfinite():
        return None
    return float(f"{float(value.detach()):.3g}")


def describe_optimizer(optimizer: Optimizer, names: Mapping[int, str]) -> OptimizerSettings:
    """`names` is by the id of the parameter."""
    groups = [
        ParameterGroup(
            [names[id(parameter)] for parameter in group["params"] if id(parameter) in names],
            {key: value for key, value in group.items() if key not in _NOT_CARRIED and _is_plain(value)},
        )
        for group in optimizer.param_groups
    ]
    return OptimizerSettings(kind_of(optimizer), groups)


def kind_of(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


def _is_plain(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
