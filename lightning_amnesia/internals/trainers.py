"""Reading and setting the private parts of Lightning's Trainer."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from inspect import signature
from typing import Any, Protocol, TypeVar, cast

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.connectors import accelerator_connector
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn

from lightning_amnesia.internals.frameworks import is_lightning_module, namespace_of, overrides
from lightning_amnesia.internals.patch import MethodPatch, private, set_private
from lightning_amnesia.internals.tensors import uncompiled

_Sampler = TypeVar("_Sampler")
TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"

Data = Iterable[Any] | LightningDataModule  # a loader, several of them, or what makes them


class _DataLoaderSource(Protocol):
    """What Lightning keeps of a loop's data: the loaders themselves, or the module or DataModule that makes them."""

    instance: Data | LightningModule | None

    def dataloader(self) -> Data: ...
    def is_defined(self) -> bool: ...
    def is_module(self) -> bool: ...


def attached_trainer(model: nn.Module) -> Trainer | None:
    """Return the model's last Trainer, if any. The public `trainer` raises without one."""
    module = uncompiled(model)
    return private(module, "_trainer") if is_lightning_module(module) else None


def is_interactive() -> bool:
    """Return whether Lightning takes this process for a notebook."""
    return bool(private(accelerator_connector, "_IS_INTERACTIVE"))


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(private(trainer, "fast_dev_run"))


def training_loaders(trainer: Trainer) -> list[Iterable[object]]:
    """Return the current epoch's training loaders as a flat list."""
    combined = private(trainer.fit_loop, "_combined_loader")
    return [] if combined is None else combined.flattened


def training_source(trainer: Trainer) -> _DataLoaderSource:
    """Return the object whose `dataloader()` gives a fit its training loaders."""
    return private(trainer.fit_loop, "_data_source")


def validation_source(trainer: Trainer) -> _DataLoaderSource:
    return private(trainer.fit_loop.epoch_loop.val_loop, "_data_source")


def remember_data(trainer: Trainer) -> None:
    """Keep the data that `fit` was given on the Trainer, which drops it at a later `validate()` or `test()`."""
    validation = validation_source(trainer)
    vars(trainer)["_amnesia_data"] = given_training_data(trainer)
    vars(trainer)["_amnesia_validation"] = None if validation.is_module() else validation.instance


def given_training_data(trainer: Trainer) -> Data | LightningModule | None:
    """Return the loader or DataModule that a Trainer's last `fit` was given, or the module if it brings its own."""
    source = training_source(trainer)
    return source.instance if source.is_defined() else vars(trainer).get("_amnesia_data")


def given_validation_loaders(trainer: Trainer) -> Data | None:
    """Return the validation loaders that a Trainer's last `fit` was given directly, and not through a module."""
    source = validation_source(trainer)
    return vars(trainer).get("_amnesia_validation") if source.is_module() else cast(Data, source.instance)


def own_sampler(sampler: _Sampler) -> _Sampler:
    """Return the user's sampler, without the wrapper that Lightning adds to split a custom one among ranks."""
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        return private(private(sampler, "dataset"), "_sampler")
    return sampler


def ddp_options(trainer: Trainer) -> dict[str, object]:
    """Return what the strategy passes to DistributedDataParallel, and its communication hook."""
    if not isinstance(trainer.strategy, namespace_of(trainer).strategies.DDPStrategy):
        return {}
    options = dict(private(trainer.strategy, "_ddp_kwargs"))
    if hook := private(trainer.strategy, "_ddp_comm_hook"):
        options["ddp_comm_hook"] = hook
    return options


def syncs_batch_norm(trainer: Trainer) -> bool:
    is_parallel = isinstance(trainer.strategy, namespace_of(trainer).strategies.ParallelStrategy)
    return is_parallel and private(trainer.strategy, "_layer_sync") is not None


def set_root_folder(trainer: Trainer, folder: str) -> None:
    """Change the Trainer's root folder, where under SLURM `fit` would resume any `hpc_ckpt_*.ckpt`.

    Its loggers keep the folder that they have.
    """
    set_private(trainer, "_default_root_dir", folder)


def continue_curves_from(trainer: Trainer, step: int) -> None:
    """Make a new Trainer log its first step under this number."""
    set_private(trainer.fit_loop.epoch_loop, "_batches_that_stepped", step)


def keep_first_iterator(trainer: Trainer) -> None:
    """Make a fit that starts past epoch 0 use its first data iterator, and not start the workers a second time."""
    vars(trainer.fit_loop)["_resuming_from_checkpoint"] = True  # older releases lack it, and only lose some time


def finished_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """Return `callback_metrics` as they stand. Reading that property may compute epoch metrics, across ranks."""
    return private(private(trainer, "_logger_connector"), "_callback_metrics")


def set_default_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Put these into `callback_metrics` where it lacks them. Hooks may read a metric before anything has logged it."""
    for name, value in metrics.items():
        finished_metrics(trainer).setdefault(name, torch.tensor(value))


def attach(trainer: Trainer, model: LightningModule, data: Data | None, datamodule: LightningDataModule | None) -> None:
    """Connect a Trainer with a module and its data as `fit` does, without running anything."""
    trainer.state.fn = namespace_of(trainer).trainer.states.TrainerFn.FITTING
    trainer.strategy.connect(model)
    private(trainer, "_data_connector").attach_data(model, train_dataloaders=data, datamodule=datamodule)
    trainer.accelerator.setup_device(trainer.strategy.root_device)


def show_loaders(trainer: Trainer, combined: CombinedLoader) -> None:
    """Let steps read `train_dataloader` and `num_training_batches`. Loading them as `fit` does would start workers."""
    lengths = [sized_len(loader) or math.inf for loader in combined.flattened]
    set_private(trainer.fit_loop, "_combined_loader", combined)
    trainer.fit_loop.max_batches = max(lengths)


def patch_clipping(trainer: Trainer, replacement: Callable[..., None]) -> MethodPatch:
    """Wrap the module's `configure_gradient_clipping`, or under manual optimisation its `clip_gradients`."""
    name = "_clip_gradients" if trainer.lightning_module.automatic_optimization else "clip_gradients"
    return MethodPatch(trainer.precision_plugin, name, replacement)


def hyperparameter_entries(owner: LightningModule) -> dict[str, object]:
    """Return what Lightning puts in a checkpoint so that `load_from_checkpoint` can rebuild a module."""
    if not owner.hparams:
        return {}
    entries: dict[str, object] = {}
    if hasattr(owner, "_hparams_name"):  # set by `save_hyperparameters`
        entries[owner.CHECKPOINT_HYPER_PARAMS_NAME] = private(owner, "_hparams_name")
    return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}


def training_state(trainer: Trainer) -> dict[str, Any]:
    """Return the entries that a checkpoint has for resuming."""
    return {
        "loops": private(private(trainer, "_checkpoint_connector"), "_get_loops_state_dict")(),
        "callbacks": {
            callback.state_key: state for callback in callbacks_of(trainer) if (state := callback.state_dict())
        },
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    }


def no_training_state() -> dict[str, object]:
    """Return the entries with which `fit(ckpt_path=...)` begins a new fit, if the checkpoint has no "loops"."""
    return {"optimizer_states": [], "lr_schedulers": []}


def weights_checkpoint(trainer: Trainer) -> dict[str, object]:
    """Return a checkpoint of the weights, from which a new fit can begin. Every rank must call this."""
    saved = private(trainer, "_checkpoint_connector").dump_checkpoint(weights_only=True)
    return {key: value for key, value in saved.items() if key != "loops"} | no_training_state()


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return private(trainer, "callbacks")


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return private(trainer, "datamodule")


def transfer_hooks(datamodule: object) -> list[str]:
    """Return the hooks with which a DataModule changes each batch. Lightning prefers them to the module's."""
    return [hook for hook in TRANSFER_HOOKS if overrides(datamodule, hook)]


def prepare_batch(trainer: Trainer, batch: Any) -> Any:
    """Convert and move a batch as the training loop does before `training_step` sees it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = private(trainer.lightning_module, "_on_before_batch_transfer")(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def batch_size_of(trainer: Trainer) -> int | None:
    """Return the batch size of the Trainer's first training loader, if that has one."""
    loader = next(iter(training_loaders(trainer)), given_training_data(trainer))
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)


def precision_context(trainer: Trainer, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return the Trainer's context for a forward pass, unless weights of a "true" precision are now float32."""
    if dtype == torch.float32 and str(trainer.precision).endswith("true"):
        return nullcontext()
    return trainer.precision_plugin.forward_context()


@contextmanager
def validating(trainer: Trainer, model: nn.Module, datamodule: LightningDataModule | None) -> Iterator[None]:
    """Attach the model and the DataModule to this Trainer, which says that it is validating, so no hook augments."""
    with ExitStack() as stack:
        if is_lightning_module(model):
            stack.callback(setattr, model, "trainer", attached_trainer(model))
            model.trainer = trainer
            stack.callback(setattr, trainer.strategy, "model", private(trainer.strategy, "_model"))
            trainer.strategy.model = model  # which the base class's hooks put into eval mode
        if datamodule is not None:
            stack.callback(setattr, datamodule, "trainer", datamodule.trainer)
            datamodule.trainer = trainer
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.validating = True
        yield


def takes_batch_idx(step: Callable[..., object]) -> bool:
    """Return whether a `training_step` has an argument after the batch."""
    function = getattr(step, "__func__", None)
    arguments = len(signature(step).parameters) if function is None else _arguments_of(function) - 1
    return arguments > 1


@lru_cache(16)
def _arguments_of(function: Callable[..., object]) -> int:
    return len(signature(function).parameters)
