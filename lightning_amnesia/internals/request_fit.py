"""The patches that turn a plain fit into a request's. Each patch ends with its context manager."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.internals.patch import MethodPatch, do_nothing
from lightning_amnesia.internals.trainers import training_source, validation_source

Patch = AbstractContextManager[None]
T = TypeVar("T")


def _then(change: Callable[[T], T], original: Callable[[], T]) -> T:
    return change(original())


def changing_loaders(trainer: Trainer, change: Callable[[Any], Any]) -> Patch:
    """Make the fit train on `change(loaders)`."""
    return MethodPatch(training_source(trainer), "dataloader", partial(_then, change))


def changing_validation(trainer: Trainer, change: Callable[[Any], Any]) -> Patch:
    return MethodPatch(validation_source(trainer), "dataloader", partial(_then, change))


def changing_own_callbacks(module: LightningModule, change: Callable[[Any], list[Callback]]) -> Patch:
    """Make `configure_callbacks` return `change(callbacks)`, for one call.

    A callback may copy the module afterwards, and a patch that stayed would take the whole request along.
    """
    patch = MethodPatch(module, "configure_callbacks", do_nothing)
    patch.replacement = partial(_once, patch, change)
    return patch


def _once(patch: MethodPatch, change: Callable[[T], T], original: Callable[[], T]) -> T:
    patch.undo()
    return change(original())


def changing_batches(trainer: Trainer, change: Callable[[Any], Any]) -> Patch:
    """Make `training_step` get `change(batch)`."""
    return MethodPatch(trainer.strategy, "training_step", lambda step, batch, *args: step(change(batch), *args))


def before_strategy_setup(trainer: Trainer, action: Callable[[], None]) -> Patch:
    """Call `action` after the module's `setup`, and before it is wrapped for DDP and asked for its optimisers."""

    def setup(original: Callable[[Trainer], None], trainer: Trainer) -> None:
        action()
        original(trainer)

    return MethodPatch(trainer.strategy, "setup", setup)


def adding_only_new_parameters(optimizer: Optimizer) -> Patch:
    """Make `add_param_group` skip the parameters that the optimiser already has."""

    def add(original: Callable[[dict], None], group: dict) -> None:
        held = {id(parameter) for each in optimizer.param_groups for parameter in each["params"]}
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        if new := [parameter for parameter in given if id(parameter) not in held]:
            original(group | {"params": new})

    return MethodPatch(optimizer, "add_param_group", add)


def skipping_setup(datamodule: LightningDataModule) -> Patch:
    return MethodPatch(datamodule, "setup", do_nothing)


@contextmanager
def making_optimizers(module: LightningModule, make: "partial[list[Optimizer]]") -> Iterator[None]:
    """Give a module a `configure_optimizers` that calls `make`. Lightning counts a partial as an overridden hook."""
    vars(module)["configure_optimizers"] = make
    try:
        yield
    finally:
        del vars(module)["configure_optimizers"]


@contextmanager
def holding_schedulers(configs: Iterable[LRSchedulerConfig]) -> Iterator[None]:
    """Make the schedulers' `step` do nothing. Some would fail past their last step."""
    with ExitStack() as stack:
        for config in configs:
            config.strict = False
            stack.enter_context(MethodPatch(config.scheduler, "step", do_nothing))
            stack.enter_context(MethodPatch(config.scheduler, "state_dict", _without_patches))
        yield


def _without_patches(state_dict: Callable[[], dict[str, object]]) -> dict[str, object]:
    return {key: value for key, value in state_dict().items() if key not in ("step", "state_dict")}


@contextmanager
def without_steps(module: LightningModule, backward: Callable[..., None], step: Callable[..., None]) -> Iterator[None]:
    """Under manual optimisation, call `backward(loss)` and `step(number, closure)` in place of the real ones."""

    def stepping(number: int, _: object, closure: Callable[[], object] | None = None, **__: object) -> None:
        step(number, closure)

    with ExitStack() as stack:
        if not module.automatic_optimization:
            stack.enter_context(MethodPatch(module, "manual_backward", lambda _, *args, **kw: backward(*args, **kw)))
            wrapped: Any = module.optimizers()
            for number, optimizer in enumerate(wrapped if isinstance(wrapped, list) else [wrapped]):
                for owner in (optimizer, optimizer.optimizer):
                    stack.enter_context(MethodPatch(owner, "step", partial(stepping, number)))
            stack.enter_context(holding_schedulers(module.trainer.lr_scheduler_configs))
        yield


@contextmanager
def capturing_logs(module: LightningModule) -> Iterator[dict[str, object]]:
    """Yield a dict that gets all that the module logs. No logger gets any of it."""
    logged: dict[str, object] = {}

    def log(_: object, name: str, value: object, *__: object, **___: object) -> None:
        logged[name] = value

    def log_dict(_: object, dictionary: Mapping[str, object], *__: object, **___: object) -> None:
        logged.update(dictionary)

    with MethodPatch(module, "log", log), MethodPatch(module, "log_dict", log_dict):
        yield logged


def is_single_device(trainer: Trainer) -> bool:
    return type(trainer.strategy).__name__ == "SingleDeviceStrategy"


def start_ranks(trainer: Trainer) -> None:
    """Start the other ranks and join their process group, as `fit` does first."""
    launcher = trainer.strategy.launcher
    if launcher:
        launcher.launch(trainer.strategy.setup_environment, trainer=trainer)
    else:
        trainer.strategy.setup_environment()


def spawns(trainer: Trainer) -> bool:
    """Return whether the Trainer trains in new processes, to which its model and callbacks are pickled."""
    return "MultiProcessing" in type(trainer.strategy.launcher).__name__
