"""A fit on the recorded batches. Until it meets a forgotten sample it repeats the record, and is compared with it."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import fit_loop, generators
from lightning_amnesia.internals.tensors import is_batch_norm, step_was_skipped, stepping_optimizers
from lightning_amnesia.recording.witness import Witnesses, sketch_of
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.order import Scripted, describe_loader
from lightning_amnesia.samples.source import draws_lists, filled
from lightning_amnesia.store.fits import LoaderSettings, Options, Order
from lightning_amnesia.store.format import NUMBER
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.rerun import Entry, Outcome, Rerun
from lightning_amnesia.training.replay.script import Epoch, RankSplitter, Script, Turn, Window


@dataclass
class Replayed(Outcome):
    comparison: Comparison = field(default_factory=lambda: Comparison(-1))
    needs_full_batches: bool = False


class _Draws(Scripted):
    """One loader's part of the epoch that is being replayed."""

    def __init__(self, replay: "Replay", fit: Fit, number: int, original: DataLoader) -> None:
        self.replay, self.fit, self.number, self.original, self.lists = (
            replay,
            fit,
            number,
            original,
            draws_lists(original),
        )

    @property
    def settings(self) -> LoaderSettings:  # type: ignore[override]
        return self.replay.settings_of(self.fit, self.number, self.original)

    def __len__(self) -> int:
        epoch = self.replay.epoch(self.fit)
        return max(epoch.expected, epoch.length)

    def __iter__(self) -> Iterator[object]:
        epoch, loads_here = self.replay.epoch(self.fit), not self.replay.workers
        first = self.replay.resumed_at(epoch) if loads_here else 0
        for place, turn in enumerate(epoch.turns[first:], epoch.first_batch + first):
            if self.number in turn.numbers:
                keys = self.replay.keys(self.number, turn.numbers[self.number])
                if not self.lists and len(keys) > 1:
                    raise RequestError("These batches cannot be merged. Replay on as many devices as trained.")
                if loads_here:
                    self.replay.follow(self.fit, epoch.number, place, str(self.number))
                yield keys if self.lists else keys[0]


class Replay(Rerun):
    """One recorded fit, or what is left of it after the restore point."""

    title = "Replaying"
    outcome: Replayed

    def __init__(self, script: Script, entry: Entry, comparison: Comparison, fills: bool) -> None:
        """With `fills`, a batch that loses samples repeats its others."""
        super().__init__(script, entry)
        self.comparison, self.fills, self.outcome = comparison, fills, Replayed(comparison=comparison)
        self._pending = deque(windows for windows in script.epochs() if windows[-1].serial > entry.serial)
        self._first = next(window for window in script.windows if window.serial > entry.serial)
        self._epochs: list[Epoch] = []
        self._turn = -1  # the next one's place in its epoch, once that has begun
        self._depth = 0  # an optimiser that calls super().step() runs its hooks twice
        self._compared = int(np.searchsorted(script.witnesses["serial"], entry.serial, "right"))
        self.workers = any(loader.workers for loader in script.stages[self._first.stage].loaders)

    def left_out(self, fit: Fit) -> set[int]:
        return fit.excluded

    def trainer_options(self) -> Options:
        """It must be able to reach the last recorded epoch, which a resumed fit of an earlier release had raised."""
        options = super().trainer_options()
        return options if self.script.fit.complete else options | self._long_enough(options)

    def _long_enough(self, options: Options) -> Options:
        last = self.script.windows[-1]
        needed = {"max_epochs": last.epoch + 1, "max_steps": last.global_step + 1}
        return {
            name: max(limit, needed[name])
            for name in needed
            if isinstance(limit := options.get(name), int) and limit > 0
        }

    def configure(self, fit: Fit) -> None:
        self._excluded = np.array(list(self.left_out(fit)), np.int64)
        self.steps = sum(window.serial > self.entry.serial for window in self.script.windows)
        mixes = fit.record.manifest.dataset.mixes
        self._with_partners = set(
            fit.record.index.visits(self._excluded)[0].tolist() if mixes else ()
        )  # that are left out

    def setup(self, fit: Fit) -> None:
        super().setup(fit)
        self._generators = {} if self.comparison.over else self.script.generators(fit.trainer.global_rank)
        fit_loop.set_position(fit.trainer, self._first.epoch, self._first.global_step)

    def epoch(self, fit: Fit) -> Epoch:
        return self._epochs[min(fit.trainer.current_epoch - self._first.epoch, len(self._epochs) - 1)]

    def resumed_at(self, epoch: Epoch) -> int:
        """How many of its turns came before the restore point."""
        return sum(turn.window.serial <= self.entry.serial for turn in epoch.turns) if epoch is self._epochs[0] else 0

    def keys(self, loader: int, numbers: np.ndarray) -> list[Hashable]:
        """The dataset's indices of those that are left."""
        known = self._keys[loader]
        kept = [known[number] for number in numbers.tolist() if number in known]
        return filled(kept, (number in known for number in numbers.tolist())) if self.fills and kept else kept

    def settings_of(self, fit: Fit, number: int, original: DataLoader) -> LoaderSettings:
        recorded = self.epoch(fit).stage.loaders
        if number < len(recorded) and self.script.fit.complete and recorded[number].order != Order.STREAM:
            return recorded[number]
        return LoaderSettings(recorded[0].order, batch_size=describe_loader(original).batch_size)

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        """Lightning asks again whenever it reloads the data."""
        every = fit_loop.reloads_every(fit.trainer)
        coming = [self._pending.popleft() for _ in range(min(every or len(self._pending), len(self._pending)))]
        if coming:
            self._find_samples(fit, [window for windows in coming for window in windows], bool(every))
            self._add_epochs(fit, coming)
        if not self._epochs:
            self.steps = 0
            return [source.original for source in fit.sources]
        if not every:
            self.steps = sum(turn.opens for each in self._epochs for turn in each.turns[self.resumed_at(each) :])
        self._loaders = []
        for number, source in enumerate(fit.sources):
            assert isinstance(source.original, DataLoader)
            draws = _Draws(self, fit, number, source.original)
            self._loaders.append(self.loader_for(fit, source, draws, draws.settings))
        self._seed_workers(fit)
        return list(self._loaders)

    def _find_samples(self, fit: Fit, windows: list[Window], reloads: bool) -> None:
        batches, sources = [batch for window in windows for batch in window.batches], fit.sources
        if (count := 1 + max(map(max, batches))) != len(sources):
            raise RequestError(
                f"A fit to replay drew from {count} loaders, and `data` has {len(sources)}. Pass data of the same "
                "form, or use the exact method that trains from the start."
            )
        self._keys: list[Mapping[int, Hashable]] = []
        needed, missing = set[int](), set[int]()
        for loader, source in enumerate(sources):
            items = np.unique(np.concatenate([b[loader] for b in batches if loader in b]))
            items = items[~np.isin(items & NUMBER, self._excluded)]
            known = source.keys_of(np.unique(items & NUMBER))
            found = ((item, known.get(item, known.get(item & NUMBER))) for item in items.tolist())
            self._keys.append({item: key for item, key in found if key is not None})
            later = [b[loader] for w in windows if w.serial > self.entry.serial for b in w.batches if loader in b]
            own = set((np.concatenate([np.arange(0), *later]) & NUMBER).tolist()) - fit.excluded
            needed, missing = needed | own, missing | (own - known.keys())
            if reloads:
                self.compare_reloaded(fit, loader, source, windows)
        self.outcome.missing |= missing
        if not reloads:
            fit.report_missing(len(missing), len(needed), "a fit to replay")

    def _add_epochs(self, fit: Fit, coming: list[list[Window]]) -> None:
        fewest = 1 + any(is_batch_norm(part) and part.training for part in fit.module.modules())

        def usable(loader: int, numbers: np.ndarray) -> bool:
            return len(self.keys(loader, numbers)) >= max(1, min(fewest, len(numbers)))

        splitter, last = RankSplitter(*fit.place, fit.module.automatic_optimization, usable), self.script.windows[-1]
        for windows in coming:
            first_batch = self.script.fit.first_batch if windows[0] is self.script.windows[0] else 0
            epoch = splitter.epoch(windows, self.script.stages[windows[0].stage], first_batch, windows[-1] is last)
            if any(turn.window.serial > self.entry.serial for turn in epoch.turns):
                self._epochs.append(epoch)
        self.comparison.over |= not self._epochs

    def follow(self, fit: Fit, epoch: int, batch: int, which: str) -> None:
        """Take a recorded random state, while that cannot depend on the samples. Our samplers draw none."""
        if not self.comparison.over and (states := self._generators.get((epoch, batch), {}).get(which)):
            generators.restore(states, fit.trainer.strategy.root_device)

    def _seed_workers(self, fit: Fit) -> None:
        epoch = self.epoch(fit)
        recorded = {} if self.comparison.over else self._generators.get((epoch.number, epoch.first_batch), {})
        for number, loader in enumerate(self._loaders):
            if "workers" in recorded.get(str(number), {}) and loader.generator:
                loader.generator.set_state(recorded[str(number)]["workers"].clone())

    def on_start(self, fit: Fit) -> None:
        super().on_start(fit)
        assert fit.log
        fit.log.record.draws = self.script.fit.draws  # its order is still the recorded one
        self._witnesses = Witnesses(fit.trainer)
        fit.patches.enter_context(self._witnesses.patch)
        for optimizer in stepping_optimizers(fit.trainer):
            fit.patches.callback(optimizer.register_step_pre_hook(self._enter).remove)
            fit.patches.callback(optimizer.register_step_post_hook(self._witness).remove)

    def _enter(self, *_: object) -> None:
        self._depth += 1

    def _witness(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if not self._depth and not self.comparison.over and not step_was_skipped(optimizer):
            self._witnesses.take()

    def before_epoch(self, fit: Fit) -> None:
        if fit.trainer.current_epoch - self._first.epoch >= len(self._epochs):
            raise RequestError("The reloaded data has none of an epoch's samples. Pass the run's DataModule as `data`.")
        self._compare(fit)
        epoch, self._turn = self.epoch(fit), -1
        self._seed_workers(fit)
        assert fit.log
        fit.log.expected_batches = epoch.expected
        fit_loop.set_epoch_length(fit.trainer, epoch.length if self.comparison.over else epoch.expected)

    def before_fetch(self, fit: Fit) -> None:
        epoch = self.epoch(fit)
        if self._turn < 0:
            self._begin(fit, epoch)
        if self._turn >= len(epoch.turns):
            return
        turn = epoch.turns[self._turn]
        if turn.opens:
            self._compare(fit)
            if not self.comparison.over and not self._is_as_recorded(epoch, turn):
                self.comparison.over = True
            if self.comparison.over and not self._left:
                self._leave(fit, epoch)
            if turn.skipped or not self.comparison.over or fit.module.automatic_optimization:
                self._catch_up(fit, turn.window)
            self.rates.serial = turn.window.serial
        self.follow(fit, epoch.number, epoch.first_batch + self._turn, "start")
        self._turn += 1

    def _catch_up(self, fit: Fit, window: Window) -> None:
        """Schedules pass over the steps that this request, or an earlier one, has left with no sample."""
        if (gap := window.global_step - fit.trainer.global_step) > 0:
            for _ in range(gap):
                fit_loop.step_schedulers(fit.trainer)
            fit_loop.set_global_step(fit.trainer, window.global_step)

    def _begin(self, fit: Fit, epoch: Epoch) -> None:
        """An epoch's first hooks have run."""
        trainer, self._turn = fit.trainer, self.resumed_at(epoch)
        if epoch is self._epochs[0]:
            self._left = self.comparison.over
            if index := epoch.first_batch + self._turn:
                total = (self.entry.point or self.entry.carried or {}).get("total_batches", index)
                for _ in range(self._turn if self.workers else 0):  # which moves the workers' generators on
                    fit_loop.drop_batch(trainer)
                    fit.skip_batch()
                fit_loop.set_batch(trainer, index, total)
            self.take_over(fit, with_optimizers=True)
            if not self.comparison.own:
                self.comparison.own.append(sketch_of(self._witnesses.weights().cpu().numpy()))
        if epoch.accumulate != epoch.stage.accumulate or not self.script.fit.complete:
            trainer.accumulate_grad_batches = epoch.accumulate

    def _is_as_recorded(self, epoch: Epoch, turn: Turn) -> bool:
        window, witnesses = turn.window, self.script.witnesses["serial"]
        if turn.skipped or window.serial > self.comparison.last or (self._compared >= len(witnesses)):
            return False
        if window.serial in self._with_partners:
            return False
        if epoch.length != epoch.expected and window is epoch.turns[-1].window:
            return False
        return all(
            n in self._keys[loader] for batch in window.batches for loader, part in batch.items() for n in part.tolist()
        )

    def _leave(self, fit: Fit, epoch: Epoch) -> None:
        """From here on it is a run of its own."""
        self._left = True
        self._witnesses.patch.undo()
        fit_loop.set_epoch_length(fit.trainer, epoch.length)
        self._seed(fit)
        assert fit.log
        fit.log.note_seeding()

    def _compare(self, fit: Fit) -> None:
        """Rank 0's witnesses count, as only those are recorded."""
        if self.comparison.over:
            return
        if self.comparison.first_loss is None and self._witnesses.first_loss is not None:
            self.comparison.first_loss = float(self._witnesses.first_loss)
        for own in fit.ranks.gather(self._witnesses.finished())[0]:
            if self._compared < len(self.script.witnesses) and self.comparison.compares:
                recorded, ranks = self.script.witnesses[self._compared], self._first.ranks
                if own.batch != recorded["batch"] and self._holds_the_samples(fit, int(recorded["serial"])):
                    self.comparison.over |= ranks == fit.trainer.world_size  # their rows have been overwritten
                if not self.comparison.over:
                    self.comparison.add(recorded, own, ranks == fit.trainer.world_size)
            self._compared += 1

    def _holds_the_samples(self, fit: Fit, serial: int) -> bool:
        windows = (window for window in self.script.windows if window.serial == serial)
        return any(np.isin(window.numbers(), fit.record.samples.numbers).any() for window in windows)

    def after_batch(self, fit: Fit) -> None:
        epoch = self.epoch(fit)
        if not self._pending and epoch is self._epochs[-1] and self._turn == len(epoch.turns):
            fit_loop.stop_after_this_batch(fit.trainer)

    def on_end(self, fit: Fit) -> Outcome:
        self._compare(fit)
        self.comparison.over |= self._compared < len(self.script.witnesses)
        return super().on_end(fit)
