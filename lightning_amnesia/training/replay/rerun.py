"""Running recorded fits again, each with a real Trainer, on fresh objects. Subclasses of `Rerun` choose the batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_amnesia.internals import fit_loop, generators, request_fit, trainers
from lightning_amnesia.internals.frameworks import seed_device, seed_generators
from lightning_amnesia.internals.kernels import using_kernels
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.callbacks import by_key
from lightning_amnesia.recording.fit_log import FitLog, platform_of
from lightning_amnesia.recording.forecast import schedule_of
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.source import Source
from lightning_amnesia.store.fits import LoaderSettings, Options, When
from lightning_amnesia.store.format import SAMPLE_MASK, TRAINING
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training.fit import Fit, Hooks
from lightning_amnesia.training.held_out import samples_in
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.replay.batches import RecordedBatches, Window, items_from
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.rates import RecordedRates
from lightning_amnesia.training.replay.recipe import FreshObjects, Recipe
from lightning_amnesia.weights import load_tensors, tensors_of

_SEED_WORKERS = "PL_SEED_WORKERS"  # set by `seed_everything(workers=True)`
_NO_VALIDATION = "the record, as a request lacked the validation data that had steered them"
_OTHER_RATES = "the record, as the module chose other ones"
_RATES_REMEDIES = {_NO_VALIDATION: "Pass `validation`.", _OTHER_RATES: "Pass the model as it was trained."}
_OTHER_ROWS = (
    "Training reloaded its data, and a reloaded loader does not have the rows that it had then, so the samples may "
    "have influenced which rows were used. Pass the run's DataModule as `data`."
)


@dataclass
class FitStart:
    """The state from which a fit is run again."""

    restored: State | None = None  # a restore point's state, which is loaded before the first batch
    serial: int = -1  # of that restore point
    carried: State | None = None  # the state that the previous fit left, if this one resumes from it
    late_parameters: dict[str, Tensor] = field(default_factory=dict)  # of layers that `setup` has yet to make
    from_factory: bool = False  # the module is the user's new one, so it chooses its own learning rates
    inherited_doubts: tuple[str, ...] = ()  # which go into the new fit's record


@dataclass
class Outcome:
    """What a fit that was run again has found."""

    missing: set[int] = field(default_factory=set)  # the samples that the data lacked
    doubts: list[str] = field(default_factory=list)
    missing_callbacks: list[str] = field(default_factory=list)  # which the recorded fit had
    validates_on_samples: bool = False
    changed: dict[str, list[When]] = field(default_factory=dict)  # as in RecordedFit
    platform: dict[str, bool | int | str | None] = field(default_factory=dict)
    same_rates: bool = False  # its first step had the recorded learning rates
    state: State | None = None  # for the next fit, if that resumes from this one


@dataclass
class ReplayOutcome(Outcome):
    """What a fit on the recorded batches has found."""

    comparison: Comparison = field(default_factory=lambda: Comparison(-1))
    needs_full_batches: bool = False  # only a control finds that out


def missing_callbacks(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(name for outcome in outcomes for name in outcome.missing_callbacks))


def log_of(fit: Fit) -> FitLog:
    assert fit.log, "every fit of the kind TRAINING has one"
    return fit.log


class Rerun(Hooks[Outcome]):
    """Runs one recorded fit again, with its Trainer's options, its platform's switches and its starting state."""

    kind = TRAINING
    next_fit_resumes = False
    seed_offset = 0  # so that no two fits draw the same random numbers

    def __init__(self, recorded: RecordedBatches, start: FitStart) -> None:
        self.recorded = recorded
        self.start = start
        self.outcome = Outcome()
        self.continues = start.restored is not None and start.serial >= recorded.fit.first
        self.resumes = self.continues or recorded.fit.resumes

    def trainer_options(self) -> Options:
        options = dict(self.recorded.setup.trainer)
        if not self.recorded.fit.validated:
            options["limit_val_batches"] = 0
        return options

    def setup(self, fit: Fit) -> None:
        setup = self.recorded.setup
        present = by_key(trainers.callbacks_of(fit.trainer))
        self.outcome.missing_callbacks = [key.partition("#")[0] for key in setup.callbacks if key not in present]
        self._lacks_validation = self.recorded.fit.validated and not fit.trainer.enable_validation
        fit.patches.enter_context(_using_platform(setup.platform, fit.trainer))
        self.outcome.platform = platform_of(fit.trainer)
        self._seed(fit)

    def _seed(self, fit: Fit) -> None:
        rank, world_size = fit.place
        seed = fit.options.seed + self.seed_offset * world_size + rank
        seed_generators(seed)
        seed_device(fit.trainer.strategy.root_device, seed)

    def before_optimizers(self, fit: Fit) -> None:
        load_tensors(fit.module, self.start.late_parameters)
        log_of(fit).watch.after_setup()

    def loader_for(self, fit: Fit, source: Source, sampler: Iterable[object], settings: LoaderSettings) -> DataLoader:
        """Return a loader with our sampler, and as many workers as in training, since each has its own generators."""
        rng = np.random.default_rng([fit.options.seed, self.seed_offset, *fit.place, fit.trainer.current_epoch])
        options: dict[str, object] = {"generator": torch.Generator().manual_seed(int(rng.integers(2**62)))}
        if self.recorded.fit.complete:
            options |= {"num_workers": settings.workers, "persistent_workers": settings.persistent}
        return source.with_draws(sampler, **options)

    def check_reloaded(self, fit: Fit, loader: int, windows: list[Window]) -> None:
        """Add a doubt unless a reloaded loader has the rows from which these recorded steps drew, and no more."""
        excluded = list(fit.excluded)
        present = fit.sources[loader].present()
        missing = np.setdiff1d(items_from(loader, windows) & SAMPLE_MASK, [*excluded, *present])
        recorded_rows = self.recorded.stages[windows[0].stage].loaders[loader].rows or np.inf
        if len(missing) or len(np.setdiff1d(present, excluded)) > recorded_rows:
            self.outcome.doubts.append(_OTHER_ROWS)

    def on_start(self, fit: Fit) -> None:
        start, recorded_fit = self.start, self.recorded.fit
        if start.carried:
            _load(fit, start.carried, with_optimizers=True)
        if start.restored and not self.steps:
            _load(fit, start.restored, with_optimizers=False)

        self._rates_from = None if start.from_factory else recorded_fit.rates_from
        if self._lacks_validation:
            _do_without_validation(fit)
            if recorded_fit.steering and not self._rates_from:
                self._rates_from = _NO_VALIDATION
        self.rates = RecordedRates(fit, self.recorded.settings, True if self._rates_from else self.imposes_rates())
        self.outcome.validates_on_samples = _validates_on_samples(fit)

        new_fit = log_of(fit).record
        new_fit.doubts += start.inherited_doubts
        if not start.from_factory:  # a hook that sets what the restore point already has would go unnoticed
            changed = {name: set(times) - {When.AFTER} for name, times in recorded_fit.changed.items()}
            new_fit.changed = {name: sorted(times) for name, times in changed.items() if times}

    def imposes_rates(self) -> bool | None:
        """Return None to impose the recorded rates if the first step's differ, or False never to impose them.

        New optimisers should start at the recorded rates, unless the loss scaler skipped the first step.
        """
        windows = self.recorded.windows
        skipped_first_step = len(windows) > 1 and windows[0].serial == windows[1].serial
        return False if self.resumes or skipped_first_step or self.start.from_factory else None

    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        schedule = schedule_of(fit.trainer)
        return replace(schedule, total=min(self.steps, schedule.total or self.steps))

    def load_restore_point(self, fit: Fit, with_optimizers: bool) -> None:
        """Load the restore point's state, if there is one. Subclasses call it before the first batch is fetched."""
        if state := self.start.restored:
            _load(fit, state, with_optimizers)
            if with_optimizers and (by_rank := state.get("generators")):
                generators.restore(by_rank[fit.trainer.global_rank % len(by_rank)], fit.trainer.strategy.root_device)

    def after_step(self, fit: Fit) -> None:
        if fit.steps == 1:
            self.outcome.same_rates = not self.rates.differed

    def on_end(self, fit: Fit) -> Outcome:
        outcome, log = self.outcome, log_of(fit)
        changed = log.watch.found
        outcome.changed = {name: sorted(changed[name]) for name in changed.keys() - log.watch.averages.leaders}
        if self.next_fit_resumes:
            tensors = tensors_of(fit.module)
            outcome.state = fit_state.capture(fit.trainer, tensors)
            outcome.state["state_dict"] = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
        if self.rates.imposed:
            source = self._rates_from or _OTHER_RATES
            log.record.rates_from = source
            if source in _RATES_REMEDIES:
                outcome.doubts.append(f"The rates come from {source}. {_RATES_REMEDIES[source]}")
        return outcome


@dataclass
class FitSequence:
    """Recorded fits that run one after another on the same fresh objects."""

    recipe: Recipe
    objects: FreshObjects
    fits: Sequence[RecordedBatches]
    start: FitStart  # of the first fit

    def run(self, launcher: Launcher, make_hooks: Callable[[RecordedBatches, FitStart], Rerun]) -> Iterator[Outcome]:
        """Run each fit with a Trainer of its own, and yield its outcome before the next fit's hooks are made."""
        objects, start = self.objects, self.start
        for number, recorded in enumerate(self.fits):
            is_last = number == len(self.fits) - 1
            if number:
                self.recipe.reset_between_fits(objects, recorded.setup)
            fit_state.set_modes(objects.module, recorded.setup.eval_mode, recorded.setup.frozen)

            hooks = make_hooks(recorded, start)
            hooks.seed_offset = number
            if not is_last:
                hooks.next_fit_resumes = self.fits[number + 1].fit.resumes
                hooks.gives_result = False
            if len(self.fits) > 1:
                hooks.title += f" fit {number + 1} of {len(self.fits)}"

            setup = replace(recorded.setup, trainer=hooks.trainer_options())
            callbacks = self.recipe.callbacks(objects, recorded.setup)
            trainer = launcher.trainers.for_replay(objects.module, launcher.record.run, setup, callbacks)
            outcome = launcher.fit(trainer, objects.module, objects.data, hooks)
            start = FitStart(carried=outcome.state, from_factory=start.from_factory)
            outcome.state = None
            yield outcome


def _load(fit: Fit, state: State, with_optimizers: bool) -> None:
    with log_of(fit).watch.ignoring():
        fit_state.load(fit.trainer, state, with_optimizers)


def _do_without_validation(fit: Fit) -> None:
    """Turn off the schedulers and callbacks that would wait for a validation metric."""
    trainer = fit.trainer
    on_plateau = [config for config in trainer.lr_scheduler_configs if isinstance(config.scheduler, ReduceLROnPlateau)]
    fit.patches.enter_context(request_fit.holding_schedulers(on_plateau))
    for callback in trainer.early_stopping_callbacks:
        fit.patches.enter_context(fit_loop.without_early_stop(callback))
    trainers.set_default_metrics(trainer, dict.fromkeys(fit.run.metrics, 1.0))


def _validates_on_samples(fit: Fit) -> bool:
    """Return whether a validation loader has any of the request's samples, as far as ids and positions tell."""
    loaders = fit.trainer.val_dataloaders
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    elif not isinstance(loaders, (list, tuple)):
        loaders = [loaders]
    for loader in loaders:
        _, numbers = samples_in(loader, fit.sources[0])
        if np.isin(numbers, fit.record.samples.numbers).any():
            return True
    return False


@contextmanager
def _using_platform(recorded: Mapping[str, object], trainer: Trainer) -> Iterator[None]:
    """Set the global switches that decide how numbers are rounded and workers are seeded, as they stood in the fit."""
    threads = recorded.get("threads") if recorded.get("processes") == trainer.world_size else None
    if fit_loop.start_method(trainer) == "fork":  # OpenMP's threads can hang in a forked process
        threads = 1
    kernels: dict[str, bool | str] = {}
    if "benchmark" in recorded:
        kernels["benchmark"] = bool(recorded["benchmark"])
    if recorded.get("deterministic") and not torch.are_deterministic_algorithms_enabled():
        kernels |= {"deterministic": True, "warn_only": True}
    with ExitStack() as stack:
        stack.enter_context(using_kernels(kernels))
        if isinstance(threads, int) and threads != torch.get_num_threads() and threads <= (os.cpu_count() or 1):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if "seeds_workers" in recorded:
            stack.callback(_set_worker_seeding, os.environ.get(_SEED_WORKERS))
            _set_worker_seeding("1" if recorded["seeds_workers"] else "0")
        yield


def _set_worker_seeding(value: str | None) -> None:
    if value is None:
        os.environ.pop(_SEED_WORKERS, None)
    else:
        os.environ[_SEED_WORKERS] = value
