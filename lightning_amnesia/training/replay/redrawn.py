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
from lightning_amnesia.samples.order import ReplaySampler, class_weights_without, describe_loader, drawn_rows
from lightning_amnesia.samples.source import NOTHING_LEFT, Source, draws_lists
from lightning_amnesia.store.fits import LoaderSettings, Options, Order
from lightning_amnesia.store.format import SAMPLE_MASK
from lightning_amnesia.training.doubts import order_doubt
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.batches import RecordedBatches
from lightning_amnesia.training.replay.rerun import FitStart, Rerun, log_of
from lightning_amnesia.training.start import check_start
from lightning_amnesia.weights import tensors_of

_UNKNOWN_WEIGHTS = (
    "A WeightedRandomSampler chose the batches, and its weights could not be worked out without the samples. That "
    "takes the run's own loader as `data`, with weights that divide by a class's size."
)
_UNKNOWN_ROWS = (
    "The run's length or its shuffles decided which rows it drew, and the samples may have influenced both. Pass the "
    "run's own loader as `data`."
)


class _NewSampler(ReplaySampler):
    """Yields this rank's share of `keys` in full batches. An epoch's last batch is filled with repeated samples."""

    def __init__(
        self, fit: Fit, keys: list[Hashable], settings: LoaderSettings, seed: list[int], yields_lists: bool
    ) -> None:
        self.fit = fit
        self.keys = keys
        self.settings = settings
        self.seed = seed
        self.yields_lists = yields_lists
        self.weights: np.ndarray | None = None  # one for each key, to draw as a WeightedRandomSampler does
        self.batch_size = (settings.batch_size or fit.record.batch_size) if yields_lists else 1
        if not fit.record.fixed_batches:
            self.batch_size = min(self.batch_size, len(keys))
        batches = len(keys) / self.batch_size / fit.trainer.world_size
        self.length = max(1, math.floor(batches) if settings.drop_last else math.ceil(batches))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[object]:
        rank, world_size = self.fit.place
        rng = np.random.default_rng([*self.seed, self.fit.trainer.current_epoch])
        shape = (self.length * world_size, self.batch_size)
        if self.weights is not None:
            places = rng.choice(len(self.keys), shape, p=self.weights / self.weights.sum())
        elif self.settings.order == Order.SEQUENTIAL:
            places = np.resize(np.arange(len(self.keys)), shape)
        else:
            places = np.resize(rng.permutation(len(self.keys)), shape)
        for batch in places[rank::world_size].tolist():
            yield [self.keys[place] for place in batch] if self.yields_lists else self.keys[batch[0]]


class Redraw(Rerun):
    """Trains on a recorded fit's retained samples, in new batches."""

    title = "Retraining"

    def __init__(
        self,
        recorded: RecordedBatches,
        start: FitStart,
        seen: np.ndarray,
        shuffled_by_samples: bool,
        limits: Options | None = None,
    ) -> None:
        """`seen` has the numbers of the samples that the recorded fit trained on.

        With `shuffled_by_samples`, the forgotten samples may have influenced which those were. With `limits`, such as
        max_epochs, this one fit stands for all recorded ones.
        """
        super().__init__(recorded, start)
        self.seen = seen
        self.shuffled_by_samples = shuffled_by_samples
        self.limits = limits
        self.stage = recorded.stages[recorded.fit.stages[0]]
        self.resumes = self.resumes and limits is None
        stopped_early = "EarlyStopping" in recorded.fit.steering
        self.stops_itself = stopped_early and recorded.fit.complete and not start.inherited_doubts
        self._max_steps = math.inf
        self._has_begun = False

    def trainer_options(self) -> Options:
        options = super().trainer_options()
        if self.limits is None:
            return options
        return {name: value for name, value in options.items() if not name.startswith(("max_", "min_"))} | self.limits

    def imposes_rates(self) -> bool | None:
        """Compare only constant rates, since a schedule of another length may begin at another rate."""
        return False if self.limits is not None or self._has_scheduler else super().imposes_rates()

    def setup(self, fit: Fit) -> None:
        super().setup(fit)
        windows = self.recorded.windows
        if self.limits is not None:
            for callback in fit.trainer.early_stopping_callbacks:
                fit.patches.enter_context(fit_loop.without_early_stop(callback))
        elif windows:
            fit_loop.set_position(fit.trainer, windows[0].epoch, windows[0].global_step)
            if not self.stops_itself or self._lacks_validation:
                self._max_steps = len(windows)

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        excluded = list(fit.excluded)
        wanted = np.setdiff1d(self.seen, excluded)
        if not len(wanted):
            if not len(np.setdiff1d(np.flatnonzero(fit.record.seen), excluded)):
                raise RequestError(NOTHING_LEFT)
            self.steps = 0
            return [source.original for source in fit.sources]

        loaders = []
        found: set[int] = set()
        for number, source in enumerate(fit.sources):
            if describe_loader(source.original).order == Order.STREAM:
                loaders.append(source.loader(None, *fit.place, fit.options.seed + number))
            else:
                keys = dict(source.keys_of(wanted))
                found.update(item & SAMPLE_MASK for item in keys)
                loaders.append(self._new_loader(fit, number, keys))
        if found and not fit_loop.reloads_every(fit.trainer):
            self.outcome.missing = set(wanted.tolist()) - found
        fit.report_missing(len(self.outcome.missing), len(wanted), "a recorded fit")
        return loaders

    def _new_loader(self, fit: Fit, number: int, keys: dict[int, Hashable]) -> Iterable[Batch]:
        """Return a loader that draws as the recorded one did. `keys` has the dataset's index of each wanted item."""
        source = fit.sources[number]
        assert isinstance(source.original, DataLoader)
        reloads = bool(fit_loop.reloads_every(fit.trainer))
        given = describe_loader(source.original)
        settings = self._recorded_settings(number, given)
        if reloads or self._samples_chose_rows(settings):
            keys = self._all_rows(fit, source, settings, reloads, fallback=keys)
        if reloads and self.limits is None:
            windows = [window for window in self.recorded.windows if window.epoch == fit.trainer.current_epoch]
            if windows:
                self.check_reloaded(fit, number, windows)
        if not keys:
            raise RequestError("`data` has none of the samples of a recorded fit. Pass a loader of those of every fit.")

        items = sorted(keys)
        numbers = [item & SAMPLE_MASK for item in items]
        if given.order == settings.order == Order.CUSTOM and isinstance(source, Indexed):
            self._add_doubt(fit, order_doubt(given.sampler))
            source.allowed &= np.isin(source.numbers, numbers)
            return source.loader(None, *fit.place, fit.options.seed + 100 * self.seed_offset + number)

        order = Order.RANDOM if settings.order == Order.STREAM else settings.order
        settings = replace(settings, order=order, rows=len(keys))
        seed = [fit.options.seed, self.seed_offset, number]
        sampler = _NewSampler(fit, [keys[item] for item in items], settings, seed, draws_lists(source.original))
        if order == Order.WEIGHTED:
            sampler.weights = self._sampling_weights(fit, source, numbers, sampler.keys)
        if self.limits is None and self.stage.batches and len(fit.sources) == 1:
            if order == Order.WEIGHTED:
                sampler.length = self.stage.batches
            elif not reloads:
                sampler.length = min(sampler.length, self.stage.batches)
        return self.loader_for(fit, source, sampler, settings)

    def _recorded_settings(self, number: int, given: LoaderSettings) -> LoaderSettings:
        """Return a loader's recorded settings. Where the record lacks them, those of the `given` loader stand in."""
        recorded = self.stage.loaders
        if self.recorded.fit.complete:
            return recorded[number] if number < len(recorded) else given
        return replace(given, order=Order.WEIGHTED) if recorded[0].order == Order.WEIGHTED else given

    def _samples_chose_rows(self, settings: LoaderSettings) -> bool:
        """Return whether the recorded fit drew only some of a loader's rows, and the samples may have decided which."""
        if len(self.seen) >= (settings.rows or 0):
            return False
        has_new_length = self.stops_itself or (self.limits is not None and bool(self.recorded.fit.steering))
        return settings.order == Order.WEIGHTED or self.shuffled_by_samples or has_new_length

    def _all_rows(
        self, fit: Fit, source: Source, settings: LoaderSettings, reloads: bool, fallback: dict[int, Hashable]
    ) -> dict[int, Hashable]:
        """Return all retained rows that the recorded loader could choose from. If those are unknown, add a doubt."""
        if isinstance(source, Indexed):
            rows = drawn_rows(source.original)
            rows = rows[source.allowed[rows]]
            if reloads or len(rows) <= (settings.rows or 0):
                return dict(zip(source.samples.items_of(source.place, rows).tolist(), rows.tolist(), strict=True))
        self._add_doubt(fit, _UNKNOWN_ROWS)
        return fallback

    def _sampling_weights(self, fit: Fit, source: Source, numbers: list[int], keys: list[Hashable]) -> np.ndarray:
        """Return the sampler's weights as they would be without the samples, or else how often each row was drawn."""
        if isinstance(source, Indexed):
            retained = np.isin(source.numbers, numbers)
            if (weights := class_weights_without(source.original, retained)) is not None:
                return weights[np.array(keys)]
        self._add_doubt(fit, _UNKNOWN_WEIGHTS)
        drawn = np.concatenate([np.array(numbers), *(window.numbers() for window in self.recorded.windows)])
        return np.bincount(drawn)[numbers] - 0.5  # so a row that was never drawn counts as half a draw

    def _add_doubt(self, fit: Fit, text: str) -> None:
        self.outcome.doubts.append(text)
        recorded_doubts = log_of(fit).record.doubts
        if text not in recorded_doubts:
            recorded_doubts.append(text)

    def on_start(self, fit: Fit) -> None:
        self._has_scheduler = bool(fit.trainer.lr_scheduler_configs)
        super().on_start(fit)
        if self.steps:
            self.steps = min(self._max_steps, self.snapshot_schedule(fit).total)

    def before_fetch(self, fit: Fit) -> None:
        if not self._has_begun:
            self._begin(fit)
        windows = self.recorded.windows
        self.rates.serial = windows[fit.steps].serial if fit.steps < len(windows) else int(self.recorded.serials[-1])

    def _begin(self, fit: Fit) -> None:
        self._has_begun = True
        self.load_restore_point(fit, with_optimizers=self.resumes)
        is_new_start = self.start.from_factory and fit.record.manifest.head < 0
        if is_new_start and not any(map(is_lazy, fit.module.parameters())):
            check_start(fit, {name: t.detach().to("cpu", copy=True) for name, t in tensors_of(fit.module).items()})
        self._seed(fit)

    def after_step(self, fit: Fit) -> None:
        super().after_step(fit)
        if fit.steps >= self._max_steps:
            fit_loop.stop_after_this_batch(fit.trainer)
