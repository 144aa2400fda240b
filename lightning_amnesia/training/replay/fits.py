"""Replaying the recorded fits, one Trainer each."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import cycle, islice

import numpy as np
from torch.utils.data import DataLoader

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.frameworks import seed_generators
from lightning_amnesia.internals.request_trainer import Timeline
from lightning_amnesia.internals.tensors import is_batch_norm
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.positions import fetch_batch
from lightning_amnesia.samples.source import Source, draws_lists, filled, loader_like
from lightning_amnesia.store import restore_points
from lightning_amnesia.store.format import TRAINING, Starts
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.hooks import Hooks
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.repair import keep_validation_whole, timeline_at
from lightning_amnesia.training.replay.script import Epoch, RankSplitter, Window, read_fits
from lightning_amnesia.training.replay.stages import StepSettings, run_at
from lightning_amnesia.training.restoring import missing_notices

_VALIDATION_BATCHES = 2  # each epoch: the validation loop only runs for the hooks' sake


def recorded_fits(job: Job, serials: np.ndarray) -> list["Replay"]:
    """The hooks for each fit that took these steps. Without steps, one of no length, which only validates."""
    fits = read_fits(job.index, serials) or [[]]
    notices = job.changes.notices
    if len(serials) and (job.start.averaged or np.isin(job.manifest.averaged, serials).any()):
        notices.append(Notice("not-carried-over", "Training averaged its weights, and the replay did not."))
    if len(serials) and (job.start.altered or np.isin(job.manifest.altered, serials).any()):
        text = (
            "Something other than the optimiser changed the weights in training. If that was a callback, pass it in "
            "`trainer_kwargs`, so that the replay does the same."
        )
        notices.append(Notice("not-carried-over", text))
    return [Replay(windows, number, len(fits)) for number, windows in enumerate(fits)]


class _Draws:
    """One loader's part of the epoch that is being replayed."""

    def __init__(self, replay: "Replay", loader: int, original: DataLoader) -> None:
        self.replay, self.loader, self.lists = replay, loader, draws_lists(original)

    def __len__(self) -> int:
        return sum(self.loader in batch for batch in self.replay.epoch.batches)

    def __iter__(self) -> Iterator[object]:
        for batch in self.replay.epoch.batches:
            if self.loader in batch:
                keys = self.replay.keys(self.loader, batch[self.loader])
                if not self.lists and len(keys) > 1:
                    raise RequestError("These batches cannot be merged. Replay on as many devices as trained.")
                yield keys if self.lists else keys[0]


class Replay(Hooks[set[int]]):
    """One recorded fit, or what is left of it after the restore point. Reports the samples that it lacked."""

    kind = TRAINING

    def __init__(self, windows: list[Window], number: int, count: int) -> None:
        self.windows, self.number, self.validates = windows, number, number == count - 1
        self.title = f"Replaying fit {number + 1} of {count}" if count > 1 else "Replaying"
        self.resumes = bool(windows) and windows[0].starts < Starts.FIT
        self._epochs: list[Epoch] = []
        self._begun = 0  # epochs
        self._fills = False  # a batch that lost samples repeats its others
        self._states_due = self.resumes
        self._missing: set[int] = set()

    @property
    def epoch(self) -> Epoch:
        return self._epochs[max(self._begun - 1, 0)]

    def keys(self, loader: int, numbers: np.ndarray) -> list[Hashable]:
        """The dataset's indices of those that are left."""
        known = self._keys[loader]
        kept = [known[number] for number in numbers.tolist() if number in known]
        return filled(kept, (number in known for number in numbers.tolist())) if self._fills else kept

    def recorded_run(self, job: Job) -> TrainingRun:
        return run_at(job.manifest, self.windows[0].stage) if self.windows else job.run

    def configure(self, fit: Fit) -> None:
        job, trainer = fit.job, fit.trainer
        self.runs = {stage: run_at(job.manifest, stage) for stage in {window.stage for window in self.windows}}
        trainer.timeline = self._timeline(self.windows[0]) if self.windows else timeline_at(job, 0)
        trainer.steered_by = sorted({name for run in self.runs.values() for name in run.adaptive})
        if "limit_val_batches" not in job.settings.trainer_kwargs:
            trainer.limit_val_batches = _VALIDATION_BATCHES if self.recorded_run(job).validated else 0

    def _timeline(self, window: Window, own_steps: int = 0) -> Timeline:
        run = self.runs[window.stage]
        lengths = run.max_epochs or -1, run.max_steps, run.estimated_steps or len(self.windows)
        return Timeline(window.epoch, window.global_step - own_steps, *lengths)

    def before_optimizers(self, fit: Fit) -> None:
        optimizers.unfreeze_trained(fit.module, self.recorded_run(fit.job))
        keep_validation_whole(fit)

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        sources, module = fit.sources, fit.module
        if self.windows:
            self._find_samples(fit.job, sources)
            fewest = 1 + any(is_batch_norm(part) and part.training for part in module.modules())

            def usable(loader: int, numbers: np.ndarray) -> bool:
                return len(self.keys(loader, numbers)) >= max(1, min(fewest, len(numbers)))

            accumulate = {stage: run.accumulate_grad_batches for stage, run in self.runs.items()}
            splitter = RankSplitter(*fit.place, module.automatic_optimization, accumulate.__getitem__, usable)
            self._epochs = list(splitter.epochs(self.windows))
        self.steps = sum(len(epoch.windows) for epoch in self._epochs)
        if not self.steps:
            return [source.original for source in sources]
        self._originals = [source.original for source in sources if isinstance(source.original, DataLoader)]
        self._draws = [_Draws(self, number, original) for number, original in enumerate(self._originals)]
        return list(map(loader_like, self._originals, self._draws))

    def _find_samples(self, job: Job, sources: list[Source]) -> None:
        batches = [batch for window in self.windows for batch in window.batches]
        if (count := 1 + max(map(max, batches))) != len(sources):
            raise RequestError(
                f"A fit to replay drew from {count} loaders, and `data` has {len(sources)}. Pass data of the same "
                "form, or use the exact method that trains from the start."
            )
        self._keys: list[Mapping[int, Hashable]] = []
        needed, missing = 0, set[int]()
        for loader, source in enumerate(sources):
            held = np.concatenate([batch[loader] for batch in batches if loader in batch])
            numbers = np.setdiff1d(held, list(job.excluded))
            self._keys.append(source.keys_of(numbers))
            needed, missing = needed + len(numbers), missing | (set(numbers.tolist()) - self._keys[-1].keys())
        self._missing = missing
        job.changes.notices += missing_notices(job, len(missing), needed, "a fit to replay")

    def on_start(self, fit: Fit) -> None:
        if not self.steps:
            return
        request_fit.set_epochs(fit.trainer, len(self._epochs), len(self._epochs))
        self._fills = fit.job.fixed_batches and self._needs_full_batches(fit)
        self._settings = StepSettings(fit, self.runs)
        seed_generators(fit.job.seed + self.number * fit.trainer.world_size + fit.trainer.global_rank)

    def _needs_full_batches(self, fit: Fit) -> bool:
        """If the user has asked for that with `drop_last`, or the module fails on a shorter one."""
        loader = self._originals[0]
        if len(fit.sources) > 1 or getattr(loader.batch_sampler or loader.sampler, "drop_last", False):
            return True
        size, keys = fit.job.batch_size, cycle(self._keys[0].values())
        return 1 < size <= fit.smallest_batch(lambda count: fetch_batch(loader, list(islice(keys, count))))

    def snapshot_schedule(self, fit: Fit) -> SnapshotSchedule:
        return SnapshotSchedule(self.steps, max(len(epoch.windows) for epoch in self._epochs))

    def before_epoch(self, fit: Fit) -> None:
        self._begun += 1
        trainer = fit.trainer
        trainer.timeline = self._timeline(self.epoch.windows[0], request_fit.steps_taken(trainer))
        trainer.accumulate_grad_batches = self.epoch.accumulate
        trainers.begin_epoch(trainer, [len(draws) for draws in self._draws])

    def before_batch(self, fit: Fit, batch: Batch, batch_idx: int) -> None:
        self._settings.before(self.epoch.windows[batch_idx // self.epoch.accumulate])
        if self._states_due and fit.job.samples.points:
            self._states_due = False
            self._settings.load(restore_points.read(fit.job.transaction.folder, fit.job.samples.points[-1]).optimizers)

    def on_end(self, fit: Fit) -> set[int]:
        if self._begun < len(self._epochs):
            raise RequestError("The replay stopped before its last epoch. Remove whatever ends it early.")
        return self._missing
