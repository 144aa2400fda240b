"""A fit that draws its batches anew from the retained samples, and decides its own length if the recorded one did."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import fit_loop
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.order import Scripted, class_weights_without, describe_loader, drawn_rows
from lightning_amnesia.samples.source import NOTHING_LEFT, Source, draws_lists
from lightning_amnesia.store.fits import LoaderSettings, Options, Order
from lightning_amnesia.store.format import NUMBER
from lightning_amnesia.training.doubts import order_doubt
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.rerun import Entry, Rerun
from lightning_amnesia.training.replay.script import Script
from lightning_amnesia.training.start import check_start
from lightning_amnesia.weights import tensors_of

_UNKNOWN_WEIGHTS = (
    "A WeightedRandomSampler chose the batches, and its weights could not be worked out without the samples. That "
    "takes the run's own loader as `data`, with weights that divide by a class's size."
)
_UNKNOWN_ROWS = (
    "The run's length or its shuffles decided which rows it drew, and the samples may have decided those. Pass the "
    "run's own loader as `data`."
)


class _Draws(Scripted):
    """Every batch is full: the last one of an epoch takes some samples once more."""

    def __init__(self, fit: Fit, keys: list[Hashable], settings: LoaderSettings, seed: list[int], lists: bool) -> None:
        self.fit, self.keys, self.settings, self.seed, self.lists = fit, keys, settings, seed, lists
        size = (settings.batch_size or fit.record.batch_size) if lists else 1
        self.size = size if fit.record.fixed_batches else min(size, len(keys))
        share = len(keys) / self.size / fit.trainer.world_size
        self.length = max(1, math.floor(share) if settings.drop_last else math.ceil(share))
        self.weights: np.ndarray | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[object]:
        rank, world = self.fit.place
        chance, shape = (
            np.random.default_rng([*self.seed, self.fit.trainer.current_epoch]),
            (self.length * world, self.size),
        )
        if self.weights is not None:
            places = chance.choice(len(self.keys), shape, p=self.weights / self.weights.sum())
        else:
            in_order = self.settings.order == Order.SEQUENTIAL
            places = np.resize(np.arange(len(self.keys)) if in_order else chance.permutation(len(self.keys)), shape)
        for batch in places[rank::world].tolist():
            yield [self.keys[place] for place in batch] if self.lists else self.keys[batch[0]]


class Redraw(Rerun):
    """`seen` are the recorded fit's samples, which the forgotten ones may have `chosen` through its shuffles.

    With `limits` it stands for all fits, and is that long.
    """

    title = "Retraining"

    def __init__(
        self, script: Script, entry: Entry, seen: np.ndarray, chosen: bool, limits: Options | None = None
    ) -> None:
        super().__init__(script, entry)
        self.seen, self.chosen, self.limits = seen, chosen, limits
        self.stage = script.stages[script.fit.stages[0]]
        self.resumes = self.resumes and limits is None
        self.stops_itself = "EarlyStopping" in script.fit.steering and script.fit.complete and not entry.doubts
        self._most, self._begun = math.inf, False

    def trainer_options(self) -> Options:
        options = super().trainer_options()
        if self.limits is None:
            return options
        return {name: value for name, value in options.items() if not name.startswith(("max_", "min_"))} | self.limits

    def imposes_rates(self) -> bool | None:
        """A schedule of another length may begin at another rate, so only constant rates are compared."""
        return False if self.limits is not None or self._has_schedule else super().imposes_rates()

    def setup(self, fit: Fit) -> None:
        super().setup(fit)
        windows = self.script.windows
        if self.limits is None and windows:
            fit_loop.set_position(fit.trainer, windows[0].epoch, windows[0].global_step)
            self._most = math.inf if self.stops_itself and not self._lacks_validation else len(windows)
        for callback in fit.trainer.early_stopping_callbacks if self.limits is not None else ():
            fit.patches.enter_context(fit_loop.without_early_stop(callback))

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        wanted = np.setdiff1d(self.seen, list(fit.excluded))
        if not len(wanted):
            if not len(np.setdiff1d(fit.record.seen.nonzero()[0], list(fit.excluded))):
                raise RequestError(NOTHING_LEFT)
            self.steps = 0
            return [source.original for source in fit.sources]
        found: set[int] = set()
        loaders = [self._loader(fit, number, source, wanted, found) for number, source in enumerate(fit.sources)]
        if found and not fit_loop.reloads_every(fit.trainer):
            self.outcome.missing = set(wanted.tolist()) - found
        fit.report_missing(len(self.outcome.missing), len(wanted), "a recorded fit")
        return loaders

    def _loader(self, fit: Fit, number: int, source: Source, wanted: np.ndarray, found: set[int]) -> Iterable[Batch]:
        given, seed, loaders = (
            describe_loader(source.original),
            [fit.options.seed, self.seed_offset, number],
            self.stage.loaders,
        )
        recorded = loaders[number] if self.script.fit.complete and number < len(loaders) else given
        if given.order == Order.STREAM:
            return source.loader(None, *fit.place, fit.options.seed + number)
        assert isinstance(source.original, DataLoader)
        if not self.script.fit.complete and loaders[0].order == Order.WEIGHTED:
            recorded = replace(recorded, order=Order.WEIGHTED)
        keys = dict(source.keys_of(wanted))
        found.update(item & NUMBER for item in keys)
        keys = self._all_rows(fit, source, recorded, keys)
        windows = [window for window in self.script.windows if window.epoch == fit.trainer.current_epoch]
        if fit_loop.reloads_every(fit.trainer) and windows and self.limits is None:
            self.compare_reloaded(fit, number, source, windows)
        if not keys:
            raise RequestError("`data` has none of the samples of a recorded fit. Pass a loader of those of every fit.")
        if given.order == Order.CUSTOM and recorded.order == Order.CUSTOM and isinstance(source, Indexed):
            self._doubt(fit, order_doubt(given.sampler))
            source.allowed &= np.isin(source.numbers, np.array(list(keys)) & NUMBER)
            return source.loader(None, *fit.place, fit.options.seed + 100 * self.seed_offset + number)
        order = recorded.order if recorded.order != Order.STREAM else Order.RANDOM
        settings = replace(recorded, order=order, rows=len(keys))
        draws = _Draws(fit, [keys[n] for n in sorted(keys)], settings, seed, draws_lists(source.original))
        if recorded.order == Order.WEIGHTED:
            draws.weights = self._weights(fit, source, [item & NUMBER for item in sorted(keys)], draws.keys)
        if self.limits is None and self.stage.batches and len(fit.sources) == 1:
            limited = not fit_loop.reloads_every(fit.trainer)
            draws.length = (
                self.stage.batches
                if draws.weights is not None
                else min(draws.length, self.stage.batches if limited else draws.length)
            )
        return self.loader_for(fit, source, draws, settings)

    def _all_rows(
        self, fit: Fit, source: Source, recorded: LoaderSettings, keys: dict[int, Hashable]
    ) -> dict[int, Hashable]:
        """Where the samples could steer which rows were drawn, all that the fit's loader had to choose from."""
        reloads = fit_loop.reloads_every(fit.trainer)
        steered = (
            recorded.order == Order.WEIGHTED
            or self.chosen
            or self.stops_itself
            or (self.limits is not None and self.script.fit.steering)
        )
        if not reloads and (not steered or len(self.seen) >= (recorded.rows or 0)):
            return keys
        if isinstance(source, Indexed):
            rows = drawn_rows(source.original)
            rows = rows[source.allowed[rows]]
            if reloads or len(rows) <= (recorded.rows or 0):
                return dict(zip(source.samples.items_of(source.place, rows).tolist(), rows.tolist(), strict=True))
        self._doubt(fit, _UNKNOWN_ROWS)
        return keys

    def _weights(self, fit: Fit, source: Source, numbers: list[int], keys: list[Hashable]) -> np.ndarray:
        """Without the samples if we can work them out. Otherwise as often as the record drew each."""
        if isinstance(source, Indexed):
            kept = np.isin(source.numbers, numbers)
            if (weights := class_weights_without(source.original, kept)) is not None:
                return weights[np.array(keys)]
        self._doubt(fit, _UNKNOWN_WEIGHTS)
        drawn = np.concatenate([np.array(numbers), *(window.numbers() for window in self.script.windows)])
        return np.bincount(drawn)[numbers] - 0.5

    def _doubt(self, fit: Fit, text: str) -> None:
        assert fit.log
        self.outcome.doubts.append(text)
        fit.log.record.doubts += [text] * (text not in fit.log.record.doubts)

    def on_start(self, fit: Fit) -> None:
        self._has_schedule = bool(fit.trainer.lr_scheduler_configs)
        super().on_start(fit)
        self.steps = self.steps and min(self._most, self.snapshot_schedule(fit).total)

    def before_fetch(self, fit: Fit) -> None:
        if not self._begun:
            self._begun = True
            self.take_over(fit, with_optimizers=self.resumes)
            if (
                fit.record.manifest.head < 0
                and self.entry.own_settings
                and not any(map(is_lazy, fit.module.parameters()))
            ):
                check_start(fit, {name: t.detach().to("cpu", copy=True) for name, t in tensors_of(fit.module).items()})
            self._seed(fit)
        serials = [window.serial for window in self.script.windows[fit.steps : fit.steps + 1]]
        self.rates.serial = serials[0] if serials else int(self.script.serials[-1])

    def after_step(self, fit: Fit) -> None:
        super().after_step(fit)
        if fit.steps >= self._most:
            fit_loop.stop_after_this_batch(fit.trainer)
