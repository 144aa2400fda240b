"""Noting what a replay must know of a fit: how it began, each epoch's loaders and random state, and what steered it."""

import os
from typing import TypeVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler

from lightning_amnesia.internals import copying, fit_loop, generators, trainers
from lightning_amnesia.internals.frameworks import callback_types
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.tensors import is_compile_wrapper
from lightning_amnesia.recording.attributes import digests_of, objects_of
from lightning_amnesia.recording.callbacks import arguments_of, by_key
from lightning_amnesia.recording.changes import ChangeWatch
from lightning_amnesia.recording.description import clip_algorithm_of, frozen_in, in_eval_mode
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples.order import describe_loader
from lightning_amnesia.store.fits import FitSetup, Options, RecordedFit, Stage, When
from lightning_amnesia.store.restore_points import Generators
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.weights import parameters_of

T = TypeVar("T")
_TRAINER_OPTIONS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
    "log_every_n_steps",
)
_TUNER = "a learning rate finder"
_OWN_RATES = "a hook that sets the rate"


def platform_of(trainer: Trainer) -> dict[str, bool | int | str | None]:
    """Return the versions, hardware and switches on which a replay's bit-exactness depends."""
    module = trainer.lightning_module
    device = trainer.strategy.root_device
    return {
        "torch": str(torch.__version__),
        "device": device.type,
        "gpu": str(torch.cuda.get_device_capability(device)) if device.type == "cuda" else None,
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "processes": trainer.world_size,
        "compiled": copying.is_compiled(module) or any(map(is_compile_wrapper, module.modules())),
        "start_method": fit_loop.start_method(trainer),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "seeds_workers": os.environ.get("PL_SEED_WORKERS") == "1",
    }


def has_callback(trainer: Trainer, name: str) -> bool:
    """Return whether the Trainer has a callback of Lightning's class of this name."""
    return any(isinstance(each, callback_types(name)) for each in trainers.callbacks_of(trainer))


def _options_of(trainer: Trainer) -> Options:
    """Return the Trainer's arguments that a replay needs."""
    options = {name: getattr(trainer, name) for name in _TRAINER_OPTIONS}
    options = {name: value for name, value in options.items() if isinstance(value, (int, float, type(None)))}
    options |= {"precision": str(trainer.precision), "gradient_clip_algorithm": clip_algorithm_of(trainer)}
    if not trainers.training_source(trainer).is_module():
        options["reload_dataloaders_every_n_epochs"] = 0  # a reload would give the same loader each time
    return options


class FitLog:
    """Keeps a fit's record. Make it in a callback's `setup`, before the module's own hooks run.

    It enters nothing in the store until `begin`. `tuned` says that a learning rate finder has run, and `replays` that
    the fit is a request's replay of a recorded one.
    """

    def __init__(self, trainer: Trainer, *, tuned: bool = False, replays: bool = False) -> None:
        self.trainer = trainer
        self._replays = replays
        self._setup = FitSetup(
            trainer=_options_of(trainer),
            callbacks={key: arguments_of(each) for key, each in by_key(trainers.callbacks_of(trainer)).items()},
            digests=digests_of(objects_of(trainer)),
            eval_mode=in_eval_mode(trainer.lightning_module),
            frozen=frozen_in(trainer.lightning_module),
            platform=platform_of(trainer),
        )
        self.watch = ChangeWatch(trainer)
        rates_from = _TUNER if tuned else None
        self.record = RecordedFit(first=0, last=-1, setup=0, ended=replays, dates_changes=True, rates_from=rates_from)
        self.stage = 0  # the present epoch's index in the manifest's stages
        self.expected_batches: int | None = None  # that the schedules count on, if a replay has shortened the epoch
        self._transaction: Transaction | None = None
        self._epoch: int | None = None
        self._epoch_generators: Generators | None = None  # of an epoch whose first batch is being loaded
        self._stored_generators: Generators = {}  # the states that were entered last
        self._torch_state: Tensor | None = None  # of torch's generator as the epoch began
        self._rates: list[float] = []  # the learning rates at that time

    def close(self) -> None:
        self.watch.close()

    def begin(self, transaction: Transaction, resumes: bool, continues: bool) -> None:
        """Enter the fit in the manifest, before its first batch is loaded. The flags are as for `Recorder`."""
        trainer = self.trainer
        manifest = transaction.manifest
        record = self.record
        self._transaction = transaction
        if manifest.head >= 0 and not self._replays:  # the user's code may have filled a buffer since the last fit
            self.watch.note(manifest.edited_buffers(manifest.head, self.watch.start_digests), When.START)
        if continues:
            self.record = manifest.fits[-1]
            self.record.rates_from = self.record.rates_from or record.rates_from
            self.record.doubts = list(dict.fromkeys([*self.record.doubts, *record.doubts]))
            return
        record.first = transaction.next_serial
        record.setup = _index_in(manifest.setups, self._setup)
        record.resumes = resumes
        record.first_batch = fit_loop.next_batch(trainer)
        record.validated = trainer.enable_validation
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
            record.steering.append("ReduceLROnPlateau")
        if trainer.early_stopping_callbacks:
            record.steering.append("EarlyStopping")
        record.picks_best = any(getattr(saver, "monitor", None) for saver in trainer.checkpoint_callbacks)
        manifest.fits.append(record)
        self.update()

    def before_fetch(self) -> None:
        """If the next batch is an epoch's first, note the random states and the loaders' settings."""
        trainer = self.trainer
        if trainer.current_epoch == self._epoch or not self._transaction:
            return
        self._note_last_epoch()
        self._epoch = trainer.current_epoch
        self._epoch_generators = generators.capture(trainer.strategy.root_device)
        batches = self.expected_batches or trainer.num_training_batches
        loaders = [describe_loader(loader) for loader in trainers.training_loaders(trainer)]
        stage = Stage(trainer.accumulate_grad_batches, batches if isinstance(batches, int) else None, loaders)
        self.stage = _index_in(self._transaction.manifest.stages, stage)
        if self.stage not in self.record.stages:
            self.record.stages.append(self.stage)

    def _note_last_epoch(self) -> None:
        """Note whether the last epoch's steps or hooks drew from the generator that shuffles, or set the rate."""
        record = self.record
        state = torch.get_rng_state()
        rates = [float(group.get("lr") or 0) for each in self.trainer.optimizers for group in each.param_groups]
        if self._torch_state is not None:
            if not self._replays:  # a replay's samplers do not use this generator
                record.draws = record.draws or not generators.only_seeds_were_drawn(self._torch_state, state)
            if rates != self._rates and not self.trainer.lr_scheduler_configs and _OWN_RATES not in record.steering:
                record.steering.append(_OWN_RATES)
        self._torch_state = state
        self._rates = rates

    def note_seeding(self) -> None:
        """Store the generators' states with the next batch. Call this after seeding them between two batches."""
        self._epoch_generators = generators.capture(self.trainer.strategy.root_device)
        self._stored_generators = {}

    def after_fetch(self, batch_idx: int, hook: LoaderHook, ranks: Ranks) -> None:
        """Store the random states with which an epoch, or a loader's pass, began, if this batch is its first.

        A replay needs them stored, since its samplers are not the run's, and would leave other states.
        """
        at_start = self._epoch_generators
        self._epoch_generators = None
        if self._transaction is None or (at_start is None and (ranks.together or not hook.passes)):
            return
        loaders = trainers.training_loaders(self.trainer)
        passes = {
            str(number): hook.passes[loader]
            for number, loader in enumerate(loaders)
            if isinstance(loader, DataLoader) and loader in hook.passes
        }
        hook.passes.clear()
        if at_start is None and not passes:
            return
        if not all(map(_shuffles_apart, loaders)):
            self.record.last_shuffle = self._transaction.next_serial
        own = {"start": self._without_repeats(at_start) if at_start else {}}
        for key, states in passes.items():
            own[key] = states if "workers" in states else self._without_repeats(states)
        content = {"epoch": self._epoch, "batch": batch_idx, "ranks": ranks.gather(own)}
        if ranks.rank == 0:
            self._transaction.add_generators(generators.pack(content))

    def _without_repeats(self, states: Generators) -> Generators:
        """Return the states without those that need not be stored again."""
        changed = generators.changed(states, self._stored_generators)
        self._stored_generators = states
        return changed

    def update(self) -> None:
        """Bring the record up to date with the attributes and tensors that have changed so far."""
        if self._transaction is None:
            return
        manifest = self._transaction.manifest
        run = manifest.training
        watch = self.watch
        before = self._setup.digests
        now = digests_of(objects_of(self.trainer))
        changed = [path for path in now | before if now.get(path) != before.get(path)]
        run.changed_attributes = sorted({*run.changed_attributes, *changed})
        self.record.last = self._transaction.next_serial - 1
        for name, times in watch.found.items():
            earlier = set(self.record.changed.get(name, ())) - {When.AFTER}  # the watch knows whether a step followed
            self.record.changed[name] = sorted(times | earlier)
        for name in watch.found.keys() & parameters_of(self.trainer.lightning_module).keys():
            if watch.found[name] != {When.START} and (name not in run.trained() or When.STEP in watch.found[name]):
                run.self_updated.setdefault(name, None)
        run.self_updated |= watch.averages.leaders
        if watch.is_current:
            run.buffers = {name: watch.digests[name] for name in sorted(watch.persistent & watch.digests.keys())}
            run.buffers_at = manifest.head

    def end_training(self) -> None:
        """Call this in `on_train_end`."""
        self._note_last_epoch()
        self.watch.end_training()

    def note_stop(self) -> None:
        """Note that the user's own fit has ended, and whether one of the user's hooks stopped it."""
        trainer = self.trainer
        lightning_may_stop = has_callback(trainer, "Timer") or bool(trainer.early_stopping_callbacks)
        self.record.ended = True
        self.record.stopped_by_hook = trainer.should_stop and not lightning_may_stop


def _shuffles_apart(loader: object) -> bool:
    """Return whether a loader's order comes from a generator that no step draws from."""
    sampler = getattr(loader, "sampler", None)
    has_own_generator = getattr(sampler, "generator", None) not in (None, torch.default_generator)
    return has_own_generator or type(sampler) is DistributedSampler


def _index_in(known: list[T], item: T) -> int:
    """Return the item's index in the list, to which it is appended if it is new."""
    if item not in known:
        known.append(item)
    return known.index(item)
