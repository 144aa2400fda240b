"""Running one recorded fit again, with a real Trainer and fresh objects. Subclasses choose the batches."""

import os
from collections.abc import Iterable, Iterator, Mapping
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
from lightning_amnesia.recording.fit_log import platform_of
from lightning_amnesia.recording.forecast import schedule_of
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.source import Source
from lightning_amnesia.store.fits import LoaderSettings, Options, When
from lightning_amnesia.store.format import NUMBER, TRAINING
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training.fit import Fit, Hooks
from lightning_amnesia.training.held_out import samples_in
from lightning_amnesia.training.replay.rates import RecordedRates
from lightning_amnesia.training.replay.script import Script, Window
from lightning_amnesia.weights import load_tensors, tensors_of

_SEED_WORKERS = "PL_SEED_WORKERS"  # set by `seed_everything(workers=True)`
_NO_VALIDATION = "the record, as a request lacked the validation data that had steered them"
_OTHER_RATES = "the record, as the module chose other ones"
_OTHER_ROWS = (
    "Training reloaded its data, and a reloaded loader does not have the rows that it had then, so the samples may "
    "have chosen those. Pass the run's DataModule as `data`."
)


@dataclass
class Entry:
    """How a fit begins."""

    point: State | None = None  # what it takes over before its first batch
    serial: int = -1  # that point's
    carried: State | None = None  # what the fit before it left, if it resumes from that
    later: dict[str, Tensor] = field(default_factory=dict)  # the values of layers that its hooks have yet to make
    own_settings: bool = False  # the module is from a factory, so its rates stand too
    doubts: tuple[str, ...] = ()  # that the new record inherits


@dataclass
class Outcome:
    """What one fit has found."""

    missing: set[int] = field(default_factory=set)  # the samples that the data lacked
    doubts: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # callbacks
    validates_on_samples: bool = False
    changed: dict[str, list[When]] = field(default_factory=dict)  # as for RecordedFit
    platform: dict[str, bool | int | str | None] = field(default_factory=dict)
    same_rates: bool = False  # as recorded, at its first step
    state: State | None = None  # for a fit that resumes from it


class Rerun(Hooks[Outcome]):
    kind = TRAINING
    hands_on = False  # whether the next fit resumes from it
    seed_offset = 0  # so that no two fits draw the same numbers

    def __init__(self, script: Script, entry: Entry) -> None:
        self.script, self.entry, self.outcome = script, entry, Outcome()
        self.continues = entry.point is not None and entry.serial >= script.fit.first
        self.resumes = self.continues or script.fit.resumes

    def trainer_options(self) -> Options:
        options = dict(self.script.setup.trainer)
        if not self.script.fit.validated:
            options["limit_val_batches"] = 0
        return options

    def setup(self, fit: Fit) -> None:
        setup, present = self.script.setup, by_key(trainers.callbacks_of(fit.trainer))
        self.outcome.left_out = [key.partition("#")[0] for key in setup.callbacks if key not in present]
        self._lacks_validation = self.script.fit.validated and not fit.trainer.enable_validation
        fit.patches.enter_context(_platform(setup.platform, fit.trainer))
        self.outcome.platform = platform_of(fit.trainer)
        self._seed(fit)

    def _seed(self, fit: Fit) -> None:
        seed = fit.options.seed + self.seed_offset * fit.trainer.world_size + fit.trainer.global_rank
        seed_generators(seed)
        seed_device(fit.trainer.strategy.root_device, seed)

    def before_optimizers(self, fit: Fit) -> None:
        assert fit.log
        load_tensors(fit.module, self.entry.later)
        fit.log.watch.after_setup()

    def loader_for(self, fit: Fit, source: Source, draws: Iterable[object], recorded: LoaderSettings) -> DataLoader:
        """With as many workers as in training, since each has random numbers of its own."""
        seed = np.random.default_rng(
            [fit.options.seed, self.seed_offset, *fit.place, fit.trainer.current_epoch]
        ).integers(2**62)
        own: dict[str, object] = {"generator": torch.Generator().manual_seed(int(seed))}
        if self.script.fit.complete:
            own |= {"num_workers": recorded.workers, "persistent_workers": recorded.persistent}
        return source.with_draws(draws, **own)

    def compare_reloaded(self, fit: Fit, number: int, source: Source, windows: list[Window]) -> None:
        """Doubt the result unless a reloaded loader has the rows from which these recorded steps drew, and no more."""
        drawn = [batch[number] for window in windows for batch in window.batches if number in batch]
        excluded, present = list(fit.excluded), source.present()
        missing = np.setdiff1d(np.concatenate([np.arange(0), *drawn]) & NUMBER, [*excluded, *present])
        rows = self.script.stages[windows[0].stage].loaders[number].rows or np.inf
        if len(missing) or len(np.setdiff1d(present, excluded)) > rows:
            self.outcome.doubts.append(_OTHER_ROWS)

    def on_start(self, fit: Fit) -> None:
        recorded = self.script.fit
        if self.entry.carried:
            _load(fit, self.entry.carried, with_optimizers=True)
        if not self.steps and self.entry.point:
            _load(fit, self.entry.point, with_optimizers=False)
        source = None if self.entry.own_settings else recorded.rates_from
        if self._lacks_validation:
            self._do_without_validation(fit)
            source = source or (_NO_VALIDATION if recorded.steering else None)
        self._rates_from = source
        self.rates = RecordedRates(fit, self.script.settings, True if source else self.imposes_rates())
        self.outcome.validates_on_samples = _validates_on_samples(fit)
        assert fit.log
        fit.log.record.doubts += self.entry.doubts
        if not self.entry.own_settings:  # a hook that sets what the restore point already has would go unnoticed
            kept = ((name, set(times) - {When.AFTER}) for name, times in recorded.changed.items())
            fit.log.record.changed = {name: sorted(times) for name, times in kept if times}

    def imposes_rates(self) -> bool | None:
        """As for RecordedRates. New optimisers start at the recorded rates, unless the loss scale skipped a step."""
        windows = self.script.windows
        skipped = len(windows) > 1 and windows[0].serial == windows[1].serial
        return False if self.resumes or skipped or self.entry.own_settings else None

    def _do_without_validation(self, fit: Fit) -> None:
        trainer = fit.trainer
        waiting = [each for each in trainer.lr_scheduler_configs if isinstance(each.scheduler, ReduceLROnPlateau)]
        fit.patches.enter_context(request_fit.holding_schedulers(waiting))
        for callback in trainer.early_stopping_callbacks:
            fit.patches.enter_context(fit_loop.without_early_stop(callback))
        trainers.set_default_metrics(trainer, dict.fromkeys(fit.run.metrics, 1.0))

    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        return replace(schedule_of(fit.trainer), total=min(self.steps, schedule_of(fit.trainer).total or self.steps))

    def take_over(self, fit: Fit, with_optimizers: bool) -> None:
        """Before the first batch is loaded."""
        if point := self.entry.point:
            _load(fit, point, with_optimizers)
            if with_optimizers and (states := point.get("generators")):
                generators.restore(states[fit.trainer.global_rank % len(states)], fit.trainer.strategy.root_device)

    def after_step(self, fit: Fit) -> None:
        if fit.steps == 1:
            self.outcome.same_rates = not self.rates.differed

    def on_end(self, fit: Fit) -> Outcome:
        assert fit.log
        outcome, tensors = self.outcome, tensors_of(fit.module)
        watch = fit.log.watch
        outcome.changed = {name: sorted(watch.found[name]) for name in watch.found.keys() - watch.averages.leaders}
        if self.hands_on:
            outcome.state = fit_state.capture(fit.trainer, tensors)
            outcome.state["state_dict"] = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
        if self.rates.imposed:
            fit.log.record.rates_from = source = self._rates_from or _OTHER_RATES
            if source in (_NO_VALIDATION, _OTHER_RATES):
                remedy = "Pass `validation`." if source == _NO_VALIDATION else "Pass the model as it was trained."
                outcome.doubts.append(f"The rates come from {source}. {remedy}")
        return outcome


def _load(fit: Fit, state: State, with_optimizers: bool) -> None:
    assert fit.log
    with fit.log.watch.ignoring():
        fit_state.load(fit.trainer, state, with_optimizers)


def _validates_on_samples(fit: Fit) -> bool:
    """As far as ids and positions tell."""
    given = fit.trainer.val_dataloaders
    loaders = (
        list(given.values()) if isinstance(given, dict) else given if isinstance(given, (list, tuple)) else [given]
    )
    return any(np.isin(samples_in(loader, fit.sources[0])[1], fit.record.samples.numbers).any() for loader in loaders)


@contextmanager
def _platform(recorded: Mapping[str, object], trainer: Trainer) -> Iterator[None]:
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
            _set_worker_seeding(str(int(bool(recorded["seeds_workers"]))))
        yield


def _set_worker_seeding(value: str | None) -> None:
    if value is None:
        os.environ.pop(_SEED_WORKERS, None)
    else:
        os.environ[_SEED_WORKERS] = value
