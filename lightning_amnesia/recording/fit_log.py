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
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.recording.attributes import digests_of, objects_of
from lightning_amnesia.recording.callbacks import arguments_of, by_key
from lightning_amnesia.recording.changes import ChangeWatch
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples.order import describe_loader
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage, When
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.restore_points import Generators
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.weights import parameters_of

T = TypeVar("T")
_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
    *("reload_dataloaders_every_n_epochs", "log_every_n_steps"),
)
_TUNER = "a learning rate finder"
_OWN_RATES = "a hook that sets the rate"


def platform_of(trainer: Trainer) -> dict[str, bool | int | str | None]:
    parts, device = list(trainer.lightning_module.modules()), trainer.strategy.root_device
    return {
        "torch": str(torch.__version__),
        "device": device.type,
        "gpu": str(torch.cuda.get_device_capability(device)) if device.type == "cuda" else None,
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "processes": trainer.world_size,
        "compiled": copying.is_compiled(parts[0]) or any(type(part).__name__ == "OptimizedModule" for part in parts),
        "start_method": fit_loop.start_method(trainer),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "seeds_workers": os.environ.get("PL_SEED_WORKERS") == "1",
    }


def modes_of(module: torch.nn.Module) -> tuple[list[str], list[str]]:
    """The submodules in eval mode, and the frozen parameters."""
    evaluated = [plain_name(name) for name, part in module.named_modules() if not part.training]
    return evaluated, [plain_name(name) for name, p in module.named_parameters() if not p.requires_grad]


def has_tuner(trainer: Trainer) -> bool:
    return any(isinstance(each, callback_types("LearningRateFinder")) for each in trainers.callbacks_of(trainer))


class FitLog:
    """Made in a callback's `setup`, before the module's own hooks run. It enters nothing until `begin`."""

    def __init__(self, trainer: Trainer, *, tuned: bool = False, replays: bool = False) -> None:
        self.trainer, self._replays = trainer, replays
        options = {name: getattr(trainer, name) for name in _OPTIONS}
        options = {name: value for name, value in options.items() if isinstance(value, (int, float, type(None)))}
        algorithm = trainer.gradient_clip_algorithm
        options |= {
            "precision": str(trainer.precision),
            "gradient_clip_algorithm": algorithm and getattr(algorithm, "value", algorithm),
        }
        if not trainers.training_source(trainer).is_module():
            options["reload_dataloaders_every_n_epochs"] = 0  # it would get the same loader each time
        callbacks = {key: arguments_of(each) for key, each in by_key(trainers.callbacks_of(trainer)).items()}
        modes, digests = modes_of(trainer.lightning_module), digests_of(objects_of(trainer))
        self._setup = FitSetup(options, callbacks, digests, *modes, platform_of(trainer))
        self.watch = ChangeWatch(trainer)
        self.record = RecordedFit(0, -1, 0, ended=replays, dates_changes=True, rates_from=_TUNER if tuned else None)
        self.stage = 0
        self.expected_batches: int | None = None  # that the schedules count on, if a replay has shortened the epoch
        self._transaction: Transaction | None = None
        self._epoch: int | None = None
        self._start: Generators | None = None  # of an epoch whose first batch is being loaded
        self._last: Generators = {}
        self._shuffled_from: Tensor | None = None  # the state of torch's generator as the epoch began
        self._rates: list[float] = []  # at that time

    def close(self) -> None:
        self.watch.patches.close()

    def begin(self, transaction: Transaction, resumes: bool, continues: bool) -> None:
        """Before the first batch is loaded. If it `continues`, it is the rest of the manifest's last fit."""
        trainer, manifest, self._transaction = self.trainer, transaction.manifest, transaction
        self._note_edits_between_fits(manifest)
        own = self.record
        if continues:
            self.record = manifest.fits[-1]
            self.record.rates_from = self.record.rates_from or own.rates_from
            self.record.doubts = list(dict.fromkeys([*self.record.doubts, *own.doubts]))
            return
        own.first, own.last = transaction.next_serial, transaction.next_serial - 1
        own.setup = _place(manifest.setups, self._setup)
        own.resumes, own.first_batch, own.validated = resumes, fit_loop.next_batch(trainer), trainer.enable_validation
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
            own.steering.append("ReduceLROnPlateau")
        if trainer.early_stopping_callbacks:
            own.steering.append("EarlyStopping")
        own.picks_best = any(getattr(saver, "monitor", None) for saver in trainer.checkpoint_callbacks)
        manifest.fits.append(own)
        self.update()

    def _note_edits_between_fits(self, manifest: Manifest) -> None:
        """The user's code may have filled a buffer since the last fit."""
        if manifest.head >= 0 and not self._replays:
            self.watch.note(manifest.edited_buffers(manifest.head, self.watch.given), When.START)

    def before_fetch(self) -> None:
        trainer = self.trainer
        if trainer.current_epoch != self._epoch and self._transaction:
            self._note_epoch()
            self._epoch, self._start = trainer.current_epoch, generators.capture(trainer.strategy.root_device)
            batches, loaders = (
                self.expected_batches or trainer.num_training_batches,
                list(map(describe_loader, trainers.training_loaders(trainer))),
            )
            stage = Stage(trainer.accumulate_grad_batches, batches if isinstance(batches, int) else None, loaders)
            self.stage = _place(self._transaction.manifest.stages, stage)
            _place(self.record.stages, self.stage)

    def _note_epoch(self) -> None:
        """Note whether the last epoch's steps or hooks moved the generator that shuffles, or set the rate by hand."""
        trainer, record, state = self.trainer, self.record, torch.get_rng_state()
        rates = [float(group.get("lr") or 0) for each in trainer.optimizers for group in each.param_groups]
        if self._shuffled_from is not None:
            if not self._replays:  # whose samplers do not use this generator
                record.draws = record.draws or not generators.only_seeds_were_drawn(self._shuffled_from, state)
            if rates != self._rates and not trainer.lr_scheduler_configs and _OWN_RATES not in record.steering:
                record.steering.append(_OWN_RATES)
        self._shuffled_from, self._rates = state, rates

    def note_seeding(self) -> None:
        """The generators have been seeded between two batches."""
        self._start, self._last = generators.capture(self.trainer.strategy.root_device), {}

    def after_fetch(self, batch_idx: int, hook: LoaderHook, ranks: Ranks) -> None:
        """The random states with which an epoch, or a loader's pass, begins. Other samplers would leave other ones."""
        start, self._start = self._start, None
        if self._transaction is None or (start is None and (ranks.together or not hook.passes)):
            return
        loaders = enumerate(trainers.training_loaders(self.trainer))
        passes = {n: hook.passes[each] for n, each in loaders if isinstance(each, DataLoader) and each in hook.passes}
        hook.passes.clear()
        if start is None and not passes:
            return
        if not all(map(_shuffles_apart, trainers.training_loaders(self.trainer))):
            self.record.last_shuffle = self._transaction.next_serial
        own = {"start": self._news(start) if start else {}}
        own |= {str(number): state if "workers" in state else self._news(state) for number, state in passes.items()}
        everyone = ranks.gather(own)
        if not ranks.rank:
            self._transaction.add_generators(
                generators.pack({"epoch": self._epoch, "batch": batch_idx, "ranks": everyone})
            )

    def _news(self, states: Generators) -> Generators:
        found, self._last = generators.changed(states, self._last), states
        return found

    def update(self) -> None:
        """Bring the record up to date with what has changed so far."""
        if self._transaction is None:
            return
        manifest, watch, module = self._transaction.manifest, self.watch, self.trainer.lightning_module
        run, before, now = manifest.training, self._setup.digests, digests_of(objects_of(self.trainer))
        run.changing = sorted({*run.changing, *(path for path in now | before if now.get(path) != before.get(path))})
        self.record.last = self._transaction.next_serial - 1
        for name, times in watch.found.items():
            earlier = set(self.record.changed.get(name, ())) - {When.AFTER}  # the watch knows whether a step followed
            self.record.changed[name] = sorted(times | earlier)
        for name in watch.found.keys() & parameters_of(module).keys():
            if watch.found[name] != {When.START} and (name not in run.trained() or When.STEP in watch.found[name]):
                run.self_updated.setdefault(name, None)
        run.self_updated |= watch.averages.leaders
        if watch.is_current:
            saved = watch.saved & watch.digests.keys()
            run.buffers, run.buffers_at = {name: watch.digests[name] for name in sorted(saved)}, manifest.head

    def end_training(self) -> None:
        """Call this in `on_train_end`."""
        self._note_epoch()
        self.watch.end_training()

    def note_stop(self) -> None:
        """At the end of the user's own fit."""
        trainer, callbacks = self.trainer, trainers.callbacks_of(self.trainer)
        timed = any(isinstance(each, callback_types("Timer")) for each in callbacks)
        self.record.ended = True
        self.record.stopped_by_hook = trainer.should_stop and not timed and not trainer.early_stopping_callbacks


def _shuffles_apart(loader: object) -> bool:
    """Return whether its order comes from a generator that no step draws from."""
    sampler = getattr(loader, "sampler", None)
    own = getattr(sampler, "generator", None) not in (None, torch.default_generator)
    return own or type(sampler) is DistributedSampler


def _place(known: list[T], item: T) -> int:
    if item not in known:
        known.append(item)
    return known.index(item)
