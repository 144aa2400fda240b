"""Noting what a replay must know of a fit: how it began, each epoch's loaders and random state, and what steered it."""

import os
from dataclasses import replace
from typing import TypeVar

import torch
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_amnesia.internals import copying, fit_loop, generators, trainers
from lightning_amnesia.internals.frameworks import callback_types
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.recording import values
from lightning_amnesia.recording.attributes import CARRIED, Attributes, by_key, objects_of
from lightning_amnesia.recording.hook_watch import HookWatch
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples.order import describe_loader
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage, Value
from lightning_amnesia.store.restore_points import Generators
from lightning_amnesia.store.transaction import Transaction

T = TypeVar("T")
_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
    *("reload_dataloaders_every_n_epochs", "log_every_n_steps"),
)
_TUNER = "a learning rate finder"


def platform_of(trainer: Trainer) -> dict[str, bool | int | str | None]:
    parts = list(trainer.lightning_module.modules())
    return {
        "torch": str(torch.__version__),
        "device": trainer.strategy.root_device.type,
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

    def __init__(self, trainer: Trainer, *, tuned: bool = False, traces: bool = False) -> None:
        self.trainer, view = trainer, Attributes(objects_of(trainer))
        options = {name: getattr(trainer, name) for name in _OPTIONS}
        options = {name: value for name, value in options.items() if isinstance(value, (int, float, type(None)))}
        algorithm = trainer.gradient_clip_algorithm
        options |= {
            "precision": str(trainer.precision),
            "gradient_clip_algorithm": algorithm and getattr(algorithm, "value", algorithm),
        }
        if not trainers.training_source(trainer).is_module():
            options["reload_dataloaders_every_n_epochs"] = 0  # it would get the same loader each time
        classes = [values.name_of(type(each)) for each in by_key(trainers.callbacks_of(trainer)).values()]
        self._setup = FitSetup(
            options, classes, view.settings(), *modes_of(trainer.lightning_module), platform_of(trainer)
        )
        self._at_setup = self._at_first_batch = view.digests()
        self.watch = HookWatch(trainer, traces)
        self.record = RecordedFit(0, -1, 0, rates_from=_TUNER if tuned else None)
        self.stage = 0
        self.expected_batches: int | None = None  # that the schedules count on, if a replay has shortened the epoch
        self._transaction: Transaction | None = None
        self._epoch: int | None = None
        self._start: Generators | None = None  # of an epoch whose first batch is being loaded
        self._last: Generators = {}

    def close(self) -> None:
        self.watch.patch.undo()

    def begin(self, transaction: Transaction, resumes: bool, continues: bool) -> None:
        """Before the first batch is loaded. If it `continues`, it is the rest of the manifest's last fit."""
        trainer, manifest, self._transaction = self.trainer, transaction.manifest, transaction
        self._at_first_batch = Attributes(objects_of(trainer)).digests()
        own = self.record
        if continues:
            self.record = manifest.fits[-1]
            self.record.rates_from = self.record.rates_from or own.rates_from
            self.record.doubts = list(dict.fromkeys([*self.record.doubts, *own.doubts]))
            return
        setup = replace(self._setup, attributes=self._without_carried())
        own.first, own.last, own.setup = (
            transaction.next_serial,
            transaction.next_serial - 1,
            _place(manifest.setups, setup),
        )
        own.resumes, own.first_batch, own.validated = resumes, fit_loop.next_batch(trainer), trainer.enable_validation
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
            own.steering.append("ReduceLROnPlateau")
        if trainer.early_stopping_callbacks:
            own.steering.append("EarlyStopping")
        own.picks_best = any(getattr(saver, "monitor", None) for saver in trainer.checkpoint_callbacks)
        manifest.fits.append(own)
        self.update()

    def _without_carried(self) -> dict[str, Value]:
        """What an earlier fit has changed may hold its samples, unless it is back where some fit began."""
        assert self._transaction
        manifest = self._transaction.manifest
        earlier = [manifest.setups[number].attributes for number in {fit.setup for fit in manifest.fits}]
        changing = set(manifest.training.changing)

        def is_new(path: str, value: Value) -> bool:
            copies_weights = any("same_as" in node for node in values.nodes(value))
            return (
                path not in changing
                or not earlier
                or copies_weights
                or any(value == each.get(path, CARRIED) for each in earlier)
            )

        return {path: value if is_new(path, value) else CARRIED for path, value in self._setup.attributes.items()}

    def before_fetch(self) -> None:
        trainer = self.trainer
        if trainer.current_epoch != self._epoch and self._transaction:
            self._epoch, self._start = trainer.current_epoch, generators.capture(trainer.strategy.root_device)
            batches, loaders = (
                self.expected_batches or trainer.num_training_batches,
                list(map(describe_loader, trainers.training_loaders(trainer))),
            )
            stage = Stage(trainer.accumulate_grad_batches, batches if isinstance(batches, int) else None, loaders)
            self.stage = _place(self._transaction.manifest.stages, stage)
            _place(self.record.stages, self.stage)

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
        run, now = self._transaction.manifest.training, Attributes(objects_of(self.trainer)).digests()
        for name, earlier in (("changing", self._at_setup), ("learnt", self._at_first_batch)):
            changed = (path for path in now.keys() | earlier.keys() if now.get(path) != earlier.get(path))
            setattr(run, name, sorted({*getattr(run, name), *changed}))
        run.changing = sorted({*run.changing, *run.learnt})
        self.record.last = self._transaction.next_serial - 1
        self.record.occasional = self.watch.occasional()
        for own, found in ((self.record.edits, self.watch.edits), (self.record.made, self.watch.made)):
            own |= {hook: list(dict.fromkeys([*own.get(hook, ()), *paths])) for hook, paths in found.items()}

    def note_stop(self) -> None:
        """At the end of the user's own fit."""
        trainer, callbacks = self.trainer, trainers.callbacks_of(self.trainer)
        timed = any(isinstance(each, callback_types("Timer")) for each in callbacks)
        self.record.stopped_by_hook = trainer.should_stop and not timed and not trainer.early_stopping_callbacks


def _place(known: list[T], item: T) -> int:
    if item not in known:
        known.append(item)
    return known.index(item)
