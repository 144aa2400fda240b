"""A fit on the recorded batches. Until it meets a forgotten sample it repeats the record, and is compared with it."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import fit_loop, generators
from lightning_amnesia.internals.tensors import is_batch_norm, step_was_skipped, stepping_optimizers
from lightning_amnesia.recording.witness import Witness, Witnesses, sketch_of
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.order import ReplaySampler, describe_loader
from lightning_amnesia.samples.source import Source, draws_lists, filled
from lightning_amnesia.store.fits import LoaderSettings, Options, Order
from lightning_amnesia.store.format import SAMPLE_MASK
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.batches import (
    Epoch,
    RankBatch,
    RankSplitter,
    RecordedBatches,
    Window,
    items_from,
)
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.rerun import FitStart, Outcome, ReplayOutcome, Rerun, log_of


class _RecordedSampler(ReplaySampler):
    """Yields the dataset's indices for one loader's part of the epoch that is being replayed."""

    def __init__(self, replay: "Replay", fit: Fit, number: int, original: DataLoader) -> None:
        self.replay = replay
        self.fit = fit
        self.number = number  # of the loader
        self.original = original
        self.yields_lists = draws_lists(original)

    @property
    def settings(self) -> LoaderSettings:  # type: ignore[override]
        recorded = self.replay.current_epoch(self.fit).stage.loaders
        is_described = self.number < len(recorded) and self.replay.recorded.fit.complete
        if is_described and recorded[self.number].order != Order.STREAM:
            return recorded[self.number]
        return LoaderSettings(recorded[0].order, batch_size=describe_loader(self.original).batch_size)

    def __len__(self) -> int:
        epoch = self.replay.current_epoch(self.fit)
        return max(epoch.recorded_length, epoch.length)

    def __iter__(self) -> Iterator[object]:
        replay = self.replay
        epoch = replay.current_epoch(self.fit)
        first = 0 if replay.has_workers else replay.batches_done(epoch)
        for batch_idx, batch in enumerate(epoch.batches[first:], epoch.first_batch + first):
            if self.number not in batch.items:
                continue
            keys = replay.retained_keys(self.number, batch.items[self.number])
            if not self.yields_lists and len(keys) > 1:
                raise RequestError(
                    "The loader yields whole batches, so several ranks' batches cannot be merged. Replay on as many "
                    "devices as trained."
                )
            if not replay.has_workers:
                replay.restore_generators(self.fit, epoch.number, batch_idx, str(self.number))
            yield keys if self.yields_lists else keys[0]


class Replay(Rerun):
    """Trains on a recorded fit's batches after the restore point, without the forgotten samples."""

    title = "Replaying"
    outcome: ReplayOutcome

    def __init__(self, recorded: RecordedBatches, start: FitStart, comparison: Comparison, fills_batches: bool) -> None:
        """With `fills_batches`, a batch that loses samples keeps its size by repeating its other samples."""
        super().__init__(recorded, start)
        self.comparison = comparison
        self.fills_batches = fills_batches
        self.outcome = ReplayOutcome(comparison=comparison)
        self._first_window = recorded.windows_after(start.serial)[0]
        self.has_workers = any(loader.workers for loader in recorded.stages[self._first_window.stage].loaders)
        self._unloaded_epochs = deque(windows for windows in recorded.epochs() if windows[-1].serial > start.serial)
        self._epochs: list[Epoch] = []
        self._next_batch = -1  # its place in the epoch's batches; -1 until the epoch has begun
        self._next_witness = int(np.searchsorted(recorded.witnesses["serial"], start.serial, "right"))
        self._step_depth = 0  # an optimiser that calls super().step() runs its hooks twice

    def samples_to_drop(self, fit: Fit) -> set[int]:
        return fit.excluded

    def trainer_options(self) -> Options:
        """Raise the limits to the last recorded step, if an earlier release recorded the fit and did not note them."""
        options = super().trainer_options()
        if not self.recorded.fit.complete:
            last = self.recorded.windows[-1]
            for name, needed in {"max_epochs": last.epoch + 1, "max_steps": last.global_step + 1}.items():
                limit = options.get(name)
                if isinstance(limit, int) and limit > 0:
                    options[name] = max(limit, needed)
        return options

    def configure(self, fit: Fit) -> None:
        self._dropped = np.array(list(self.samples_to_drop(fit)), np.int64)
        self.steps = len(self.recorded.windows_after(self.start.serial))
        self._mixed_steps: set[int] = set()  # serials of steps whose items may have had a dropped sample mixed in
        if fit.record.manifest.dataset.mixes:
            self._mixed_steps = set(fit.record.index.visits(self._dropped)[0].tolist())

    def setup(self, fit: Fit) -> None:
        super().setup(fit)
        self._generators = {} if self.comparison.ended else self.recorded.generator_states(fit.trainer.global_rank)
        fit_loop.set_position(fit.trainer, self._first_window.epoch, self._first_window.global_step)

    def current_epoch(self, fit: Fit) -> Epoch:
        return self._epochs[min(self._epochs_done(fit), len(self._epochs) - 1)]

    def _epochs_done(self, fit: Fit) -> int:
        return fit.trainer.current_epoch - self._first_window.epoch

    def batches_done(self, epoch: Epoch) -> int:
        """Return how many of an epoch's batches came before the restore point."""
        if epoch is not self._epochs[0]:
            return 0
        return sum(batch.window.serial <= self.start.serial for batch in epoch.batches)

    def steps_to_replay(self, epoch: Epoch) -> int:
        return sum(batch.starts_window for batch in epoch.batches[self.batches_done(epoch) :])

    def retained_keys(self, loader: int, items: np.ndarray) -> list[Hashable]:
        """Return the dataset's indices for those of a batch's items that are retained."""
        keys = self._keys[loader]
        retained = [keys[item] for item in items.tolist() if item in keys]
        if self.fills_batches and retained:
            return filled(retained, (item in keys for item in items.tolist()))
        return retained

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        """Return loaders for the epochs until Lightning next reloads the data, when it calls this again."""
        reloads_every = fit_loop.reloads_every(fit.trainer)
        count = len(self._unloaded_epochs)
        if reloads_every:
            count = min(count, reloads_every)
        if epochs := [self._unloaded_epochs.popleft() for _ in range(count)]:
            self._find_samples(fit, [window for windows in epochs for window in windows], bool(reloads_every))
            self._add_epochs(fit, epochs)
        if not self._epochs:
            self.steps = 0
            return [source.original for source in fit.sources]
        if not reloads_every:
            self.steps = sum(map(self.steps_to_replay, self._epochs))
        self._loaders = []
        for number, source in enumerate(fit.sources):
            assert isinstance(source.original, DataLoader)
            sampler = _RecordedSampler(self, fit, number, source.original)
            self._loaders.append(self.loader_for(fit, source, sampler, sampler.settings))
        self._seed_workers(fit)
        return list(self._loaders)

    def _find_samples(self, fit: Fit, windows: list[Window], reloads: bool) -> None:
        """Look up the windows' items in the user's data, and report the samples that it lacks."""
        loader_count = 1 + max(loader for window in windows for batch in window.batches for loader in batch)
        if loader_count != len(fit.sources):
            raise RequestError(
                f"A fit to replay drew from {loader_count} loaders, and `data` has {len(fit.sources)}. Pass data of "
                "the same form, or use the exact method that trains from the start."
            )
        to_replay = [window for window in windows if window.serial > self.start.serial]
        self._keys: list[dict[int, Hashable]] = []  # for each loader, the dataset's index of each retained item
        needed: set[int] = set()
        missing: set[int] = set()
        for loader, source in enumerate(fit.sources):
            keys, present = self._look_up(source, items_from(loader, windows))
            self._keys.append(keys)
            wanted = set((items_from(loader, to_replay) & SAMPLE_MASK).tolist()) - fit.excluded
            needed |= wanted
            missing |= wanted - present
            if reloads:
                self.check_reloaded(fit, loader, windows)
        self.outcome.missing |= missing
        if not reloads:
            fit.report_missing(len(missing), len(needed), "a fit to replay")

    def _look_up(self, source: Source, items: np.ndarray) -> tuple[dict[int, Hashable], set[int]]:
        """Return the dataset's index for each retained item, and all items of their samples that the source has.

        An item that the source lacks is read from its sample's first row.
        """
        items = np.unique(items)
        items = items[~np.isin(items & SAMPLE_MASK, self._dropped)]
        present = source.keys_of(np.unique(items & SAMPLE_MASK))
        keys = {item: present.get(item, present.get(item & SAMPLE_MASK)) for item in items.tolist()}
        return {item: key for item, key in keys.items() if key is not None}, set(present)

    def _add_epochs(self, fit: Fit, epochs: list[list[Window]]) -> None:
        trains_batch_norm = any(is_batch_norm(layer) and layer.training for layer in fit.module.modules())

        def is_usable(loader: int, items: np.ndarray) -> bool:
            fewest = 2 if trains_batch_norm and len(items) > 1 else 1
            return len(self.retained_keys(loader, items)) >= fewest

        rank, world_size = fit.place
        splitter = RankSplitter(rank, world_size, fit.module.automatic_optimization, is_usable)
        recorded = self.recorded
        for windows in epochs:
            first_batch = recorded.fit.first_batch if windows[0] is recorded.windows[0] else 0
            is_last = windows[-1] is recorded.windows[-1]
            epoch = splitter.epoch(windows, recorded.stages[windows[0].stage], first_batch, may_be_cut=is_last)
            if any(batch.window.serial > self.start.serial for batch in epoch.batches):
                self._epochs.append(epoch)
        if not self._epochs:
            self.comparison.ended = True

    def restore_generators(self, fit: Fit, epoch: int, batch_idx: int, key: str) -> None:
        """Restore a recorded random state, as long as that cannot depend on the samples.

        The recorded sampler drew random numbers and ours does not, so the states would otherwise drift apart.
        """
        if not self.comparison.ended and (states := self._generators.get((epoch, batch_idx), {}).get(key)):
            generators.restore(states, fit.trainer.strategy.root_device)

    def _seed_workers(self, fit: Fit) -> None:
        if self.comparison.ended:
            return
        epoch = self.current_epoch(fit)
        recorded = self._generators.get((epoch.number, epoch.first_batch), {})
        for number, loader in enumerate(self._loaders):
            if "workers" in recorded.get(str(number), {}) and loader.generator:
                loader.generator.set_state(recorded[str(number)]["workers"].clone())

    def on_start(self, fit: Fit) -> None:
        super().on_start(fit)
        log_of(fit).record.draws = self.recorded.fit.draws  # the new fit's order is still the recorded one
        self._witnesses = Witnesses(fit.trainer)
        fit.patches.enter_context(self._witnesses.patch)
        for optimizer in stepping_optimizers(fit.trainer):
            fit.patches.callback(optimizer.register_step_pre_hook(self._before_optimizer_step).remove)
            fit.patches.callback(optimizer.register_step_post_hook(self._after_optimizer_step).remove)

    def _before_optimizer_step(self, *_: object) -> None:
        self._step_depth += 1

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        self._step_depth -= 1
        if not self._step_depth and not self.comparison.ended and not step_was_skipped(optimizer):
            self._witnesses.take()

    def before_epoch(self, fit: Fit) -> None:
        if self._epochs_done(fit) >= len(self._epochs):
            raise RequestError("The reloaded data has none of an epoch's samples. Pass the run's DataModule as `data`.")
        self._compare_finished_steps(fit)
        epoch = self.current_epoch(fit)
        self._next_batch = -1
        self._seed_workers(fit)
        log_of(fit).expected_batches = epoch.recorded_length
        fit_loop.set_epoch_length(fit.trainer, epoch.length if self.comparison.ended else epoch.recorded_length)

    def before_fetch(self, fit: Fit) -> None:
        epoch = self.current_epoch(fit)
        if self._next_batch < 0:
            self._begin_epoch(fit, epoch)
        if self._next_batch >= len(epoch.batches):
            return
        batch = epoch.batches[self._next_batch]
        if batch.starts_window:
            self._begin_window(fit, epoch, batch)
        self.restore_generators(fit, epoch.number, epoch.first_batch + self._next_batch, "start")
        self._next_batch += 1

    def _begin_epoch(self, fit: Fit, epoch: Epoch) -> None:
        """Prepare the Trainer for an epoch's first batch, after all `on_train_epoch_start` hooks have run."""
        self._next_batch = self.batches_done(epoch)
        if epoch is self._epochs[0]:
            self._has_left_record = self.comparison.ended
            self._skip_to_next_batch(fit, epoch)
            self.load_restore_point(fit, with_optimizers=True)
            if not self.comparison.sketches:
                self.comparison.sketches.append(sketch_of(self._witnesses.weights().cpu().numpy()))
        if epoch.accumulate != epoch.stage.accumulate or not self.recorded.fit.complete:
            fit.trainer.accumulate_grad_batches = epoch.accumulate

    def _skip_to_next_batch(self, fit: Fit, epoch: Epoch) -> None:
        """Move the Trainer to the middle of an epoch, if the replay begins there."""
        batch_idx = epoch.first_batch + self._next_batch
        if not batch_idx:
            return
        if self.has_workers:  # loading the earlier batches moves the workers' generators on
            for _ in range(self._next_batch):
                fit_loop.drop_batch(fit.trainer)
                fit.skip_batch()
        state = self.start.restored or self.start.carried or {}
        fit_loop.set_batch(fit.trainer, batch_idx, state.get("total_batches", batch_idx))

    def _begin_window(self, fit: Fit, epoch: Epoch, batch: RankBatch) -> None:
        comparison = self.comparison
        self._compare_finished_steps(fit)
        if not comparison.ended and not self._repeats_record(epoch, batch):
            comparison.ended = True
        if comparison.ended and not self._has_left_record:
            self._leave_record(fit, epoch)
        if batch.skipped_windows or not comparison.ended or fit.module.automatic_optimization:
            _step_schedulers_to(fit, batch.window.global_step)
        self.rates.serial = batch.window.serial

    def _repeats_record(self, epoch: Epoch, batch: RankBatch) -> bool:
        """Return whether the step that this batch starts is as it was recorded, and has a witness to compare with."""
        window = batch.window
        if batch.skipped_windows or window.serial in self._mixed_steps:
            return False
        if window.serial > self.comparison.last_repeatable or self._next_witness >= len(self.recorded.witnesses):
            return False
        if epoch.length != epoch.recorded_length and window is epoch.batches[-1].window:
            return False
        parts = (part for each in window.batches for part in each.items())
        return all(item in self._keys[loader] for loader, items in parts for item in items.tolist())

    def _leave_record(self, fit: Fit, epoch: Epoch) -> None:
        """Stop taking witnesses, and go on with random numbers that owe nothing to the samples."""
        self._has_left_record = True
        self._witnesses.patch.undo()
        fit_loop.set_epoch_length(fit.trainer, epoch.length)
        self._seed(fit)
        log_of(fit).note_seeding()

    def _compare_finished_steps(self, fit: Fit) -> None:
        if self.comparison.ended:
            return
        if self.comparison.first_loss is None and self._witnesses.first_loss is not None:
            self.comparison.first_loss = float(self._witnesses.first_loss)
        for witness in fit.ranks.gather(self._witnesses.finished())[0]:  # only rank 0's were recorded
            if self._next_witness < len(self.recorded.witnesses) and self.comparison.enabled:
                self._compare_step(fit, self.recorded.witnesses[self._next_witness], witness)
            self._next_witness += 1

    def _compare_step(self, fit: Fit, recorded: np.void, replayed: Witness) -> None:
        same_ranks = self._first_window.ranks == fit.trainer.world_size
        if same_ranks and replayed.batch != recorded["batch"] and self._held_samples(fit, int(recorded["serial"])):
            self.comparison.ended = True  # the user has overwritten the samples' rows
        if not self.comparison.ended:
            self.comparison.add(recorded, replayed, compare_batches=same_ranks)

    def _held_samples(self, fit: Fit, serial: int) -> bool:
        """Return whether a recorded step held any of the request's samples."""
        windows = (window for window in self.recorded.windows if window.serial == serial)
        return any(np.isin(window.numbers(), fit.record.samples.numbers).any() for window in windows)

    def after_batch(self, fit: Fit) -> None:
        epoch = self.current_epoch(fit)
        if not self._unloaded_epochs and epoch is self._epochs[-1] and self._next_batch == len(epoch.batches):
            fit_loop.stop_after_this_batch(fit.trainer)

    def on_end(self, fit: Fit) -> Outcome:
        self._compare_finished_steps(fit)
        if self._next_witness < len(self.recorded.witnesses):
            self.comparison.ended = True
        return super().on_end(fit)


def _step_schedulers_to(fit: Fit, global_step: int) -> None:
    """Move the schedulers and the Trainer past the steps that this request, or an earlier one, left with no sample."""
    if (gap := global_step - fit.trainer.global_step) > 0:
        for _ in range(gap):
            fit_loop.step_schedulers(fit.trainer)
        fit_loop.set_global_step(fit.trainer, global_step)
