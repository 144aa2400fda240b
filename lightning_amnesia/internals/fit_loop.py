"""Watching Lightning's fit loop, and moving it to a recorded place."""

from collections.abc import Callable
from contextlib import suppress

from lightning.pytorch import Trainer

from lightning_amnesia.internals.patch import MethodPatch, do_nothing, private, set_private


class StopFit(Exception):
    """Leaves the loop at once, without the hooks that end an epoch and the training. See `after_training`."""


def before_fetch(trainer: Trainer, action: Callable[[], None]) -> MethodPatch:
    """Call `action` between two batches: all hooks of the last one have run, and the next is not loaded yet."""

    def advance(original: Callable[..., None], *args: object) -> None:
        action()
        original(*args)

    return MethodPatch(trainer.fit_loop.epoch_loop, "advance", advance)


def after_training(trainer: Trainer, action: Callable[[], None]) -> MethodPatch:
    """Call `action` after the last `on_train_end`, or after `StopFit`, while the module is still on its device."""

    def run(original: Callable[[], None]) -> None:
        with suppress(StopFit):
            original()
        action()

    return MethodPatch(trainer.fit_loop, "run", run)


def around_steps(trainer: Trainer, replacement: Callable[..., object]) -> MethodPatch:
    """Make the loop call `replacement(training_step, batch, ...)`. Other callers of the step are not affected."""
    return MethodPatch(trainer.strategy, "training_step", replacement)


def before_configure_model(trainer: Trainer, action: Callable[[], None]) -> MethodPatch:
    """Call `action` after the `setup` hooks, if the module has a `configure_model` to follow them."""

    def context(original: Callable[[], object]) -> object:
        action()
        return original()

    return MethodPatch(trainer.strategy, "model_sharded_context", context)


def without_early_stop(callback: object) -> MethodPatch:
    return MethodPatch(callback, "_run_early_stopping_check", do_nothing)


def reloads_every(trainer: Trainer) -> int:
    """Return after how many epochs the Trainer reloads its data; 0 is never."""
    return private(trainer, "reload_dataloaders_every_n_epochs")


def next_batch(trainer: Trainer) -> int:
    """Return the next batch's index in the epoch."""
    return trainer.fit_loop.epoch_loop.batch_idx + 1


def total_batches(trainer: Trainer) -> int:
    return trainer.fit_loop.total_batch_idx + 1


def set_position(trainer: Trainer, epoch: int, step: int) -> None:
    """Set `current_epoch` and `global_step` of a Trainer that has not started."""
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.total, progress.current):
        vars(tracker).update(dict.fromkeys(vars(tracker), epoch))
    set_global_step(trainer, step)


def set_limits(trainer: Trainer, max_epochs: int, max_steps: int) -> None:
    trainer.fit_loop.max_epochs = max_epochs
    trainer.fit_loop.epoch_loop.max_steps = max_steps


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    for progress in (
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    ):
        progress.total.ready = progress.total.completed = step


def drop_batch(trainer: Trainer) -> None:
    """Load the next batch, and do nothing with it."""
    next(private(trainer.fit_loop, "_data_fetcher"))


def set_batch(trainer: Trainer, index: int, total: int) -> None:
    """Set the next batch's index in an epoch that has begun, and the count of all batches so far."""
    set_private(private(trainer.fit_loop, "_data_fetcher"), "fetched", index)
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for tracker, count in ((progress.current, index), (progress.total, total)):
        vars(tracker).update(dict.fromkeys(vars(tracker), count))


def set_epoch_length(trainer: Trainer, batches: int) -> None:
    """Change the number of batches in the epoch, by which Lightning validates and steps its schedulers."""
    loop, interval = trainer.fit_loop, trainer.val_check_interval
    private(loop, "_combined_loader").limits = batches
    set_private(private(loop, "_data_fetcher"), "length", batches)
    loop.max_batches = batches
    if isinstance(interval, float):
        trainer.val_check_batch = max(1, int(batches * interval))
    elif isinstance(interval, int) and trainer.check_val_every_n_epoch is not None:
        trainer.val_check_batch = min(interval, batches)


def step_schedulers(trainer: Trainer) -> None:
    """Step the schedulers that follow each optimiser step."""
    private(trainer.fit_loop.epoch_loop, "_update_learning_rates")("step", update_plateau_schedulers=False)


def stop_after_this_batch(trainer: Trainer) -> None:
    """End the fit with its usual end hooks, whatever its minimum length."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = 0
    trainer.fit_loop.epoch_loop.min_steps = None


def start_method(trainer: Trainer) -> str | None:
    """Return "popen", "spawn" or "fork" under DDP: how the Trainer starts further processes."""
    return getattr(trainer.strategy, "_start_method", None)
