"""Reading a Trainer's settings into the store's record of the run."""

import json
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.kernels import kernel_settings
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.store import saved
from lightning_amnesia.store.run import OptimizerSettings, ParameterGroup, TrainingRun

# Left out of a group's options: a repair sets its own rate, and may compute its steps on another device.
_NOT_STORED = {"params", "param_names", "lr", "initial_lr", "max_lr", "min_lr", "fused", "foreach", "capturable"}


def clip_algorithm_of(trainer: Trainer) -> str | None:
    algorithm = trainer.gradient_clip_algorithm
    return algorithm and getattr(algorithm, "value", algorithm)


def in_eval_mode(module: nn.Module) -> list[str]:
    """Return the names of the submodules that are in eval mode."""
    return [plain_name(name) for name, part in module.named_modules() if not part.training]


def frozen_in(module: nn.Module) -> list[str]:
    """Return the names of the frozen parameters."""
    return [plain_name(name) for name, parameter in module.named_parameters() if not parameter.requires_grad]


def describe_setup(trainer: Trainer, run: TrainingRun) -> TrainingRun:
    """Return a copy of `run` with the options that this Trainer was made with."""
    return replace(
        run,
        precision=str(trainer.precision),
        precision_plugin=type(trainer.precision_plugin).__name__,
        device=trainer.strategy.root_device.type,
        device_index=trainer.strategy.root_device.index,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        gradient_clip_val=trainer.gradient_clip_val,
        gradient_clip_algorithm=clip_algorithm_of(trainer),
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
    """Return a copy of `run` with all that is known of the Trainer when its fit starts."""
    boards = [logger for logger in trainer.loggers if type(logger).__name__ == "TensorBoardLogger"]
    estimate = trainer.estimated_stepping_batches
    datamodule = trainers.datamodule_of(trainer)
    return replace(
        describe_setup(trainer, run),
        devices=list(trainer.device_ids),
        kernels=kernel_settings(),
        eval_mode=in_eval_mode(trainer.lightning_module),
        tensorboard=saved.absolute(str(boards[0].log_dir)) if boards else None,
        max_epochs=-1 if trainer.max_epochs is None else trainer.max_epochs,
        max_steps=trainer.max_steps,
        estimated_steps=int(estimate) if 0 < estimate < math.inf else 0,
        loggers=[type(logger).__name__ for logger in trainer.loggers],
        validated=trainer.enable_validation,
        data_hooks=[f"{type(datamodule).__name__}.{hook}" for hook in trainers.transfer_hooks(datamodule)],
    )


def describe_project(trainer: Trainer) -> dict[str, str]:
    """Return the paths of the run's config and classes, from which the `amnesia` command can build its model again.

    The result is empty unless LightningCLI made the Trainer and saved its config. Every rank must call this.
    """
    savers = [each for each in trainers.callbacks_of(trainer) if hasattr(each, "config_filename")]
    if not savers or not getattr(savers[0], "save_to_log_dir", True):
        return {}
    folder = str(trainer.log_dir)
    if "://" in folder:
        return {}
    datamodule = trainers.datamodule_of(trainer)
    found = {
        "config": os.path.abspath(os.path.join(folder, vars(savers[0])["config_filename"])),
        "model": _import_path(type(trainer.lightning_module)),
        "data": None if datamodule is None else _import_path(type(datamodule)),
    }
    return {key: value for key, value in found.items() if value}


def _import_path(kind: type) -> str | None:
    """Return "module:Class", or None if another process could not import the class."""
    module = _script_name() if kind.__module__ in ("__main__", "__mp_main__") else kind.__module__
    is_local = "<" in kind.__qualname__
    return f"{module}:{kind.__qualname__}" if module and not is_local else None


def _script_name() -> str | None:
    """Return the name under which the running script can be imported, if there is one."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return spec.name
    if not (file := getattr(main, "__file__", None)):
        return None
    parts = Path(os.path.relpath(file)).with_suffix("").parts
    return ".".join(parts) if all(map(str.isidentifier, parts)) else None


def note_progress(trainer: Trainer, run: TrainingRun) -> None:
    """Update the fields of `run` that hooks and callbacks change during a fit."""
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
    """Update the logged metrics after a request has trained the model anew. Hooks in later requests may read them."""
    run.metrics |= _metrics(trainer)
    if run.checkpointing:
        run.checkpointing["best_model_score"] = run.metrics.get(run.checkpointing["monitor"])


def _metrics(trainer: Trainer) -> dict[str, float]:
    found = trainers.finished_metrics(trainer).items()
    return {name: rounded for name, value in found if (rounded := _rounded(value)) is not None}


def _rounded(value: object) -> float | None:
    """Return a finite scalar tensor to three digits, or else None. An exact loss could confirm a guessed sample."""
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.isfinite():
        return None
    return float(f"{float(value.detach()):.3g}")


def describe_optimizer(optimizer: Optimizer, names: Mapping[int, str]) -> OptimizerSettings:
    """Return the optimiser's class, and each group's parameters and options. `names` is by a parameter's id."""
    groups = [
        ParameterGroup(
            [names[id(parameter)] for parameter in group["params"] if id(parameter) in names],
            {key: value for key, value in group.items() if key not in _NOT_STORED and _is_json(value)},
        )
        for group in optimizer.param_groups
    ]
    return OptimizerSettings(kind_of(optimizer), groups)


def kind_of(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
