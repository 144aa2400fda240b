"""The user's training data, opened in a request's Trainer so that samples can be read by their numbers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader

from lightning_amnesia.errors import Notice
from lightning_amnesia.evaluation.scorer import Scorer
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.loaders import map_samples, open_sources, recombine, whole_batches
from lightning_amnesia.samples.source import Source
from lightning_amnesia.samples.split import put_back_split, subsets_in
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.changes import Changes, RequestOptions
from lightning_amnesia.training.curves import Curves
from lightning_amnesia.training.data import as_combined
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.request_data import RequestData
from lightning_amnesia.weights import parameters_of


@dataclass(eq=False, repr=False)
class OpenData:
    """A request's Trainer and the retained samples. A `Fit` trains on them, and `Passes` only reads them."""

    trainer: RequestTrainer
    record: Record
    data: RequestData
    options: RequestOptions
    changes: Changes
    curves: Curves

    def __post_init__(self) -> None:
        self.patches = ExitStack()  # undone at the end
        self.sources: list[Source] = []  # one for each training loader
        self.datasets: list[object] = []  # each of those loaders' dataset

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self.record.run

    @property
    def excluded(self) -> set[int]:
        """The numbers of this request's samples and of all earlier requests'."""
        return self.data.excluded.numbers

    def new_scorer(self) -> Scorer:
        self_updated = [p for name, p in parameters_of(self.module).items() if name in self.run.self_updated]
        return Scorer(self.module, Setup(self.trainer, trainers.datamodule_of(self.trainer)), self_updated)

    def open_data(self, loaders: Data, before_use: Callable[[], None] | None = None) -> None:
        """Make `sources` from the user's loaders. `before_use` is called once `datasets` is set, before any is read."""
        self.combined: CombinedLoader = as_combined(loaders, self.module)
        flattened = self.combined.flattened
        self.datasets = [getattr(loader, "dataset", None) for loader in flattened]
        if before_use:
            before_use()
        data, samples = self.data, None
        selection = data.selection(self.record)
        if data.ids.ids_from_batch is None:
            samples = map_samples(flattened, selection)
            owners = trainers.datamodule_of(self.trainer), self.module, data.validation, data.last_validation
            if count := put_back_split(samples, subsets_in(owners), self.record.seen, self.patches):
                text = f"`data` was split anew, with {count:,} trained samples held out. The request put them back."
                self.changes.notices.append(Notice("new-split", text))
                samples = map_samples(flattened, selection)
        self.sources = open_sources(self.combined, selection, samples)

    def combine(self, loaders: list[Iterable[Batch]]) -> Iterable[Batch]:
        """Put one loader for each source into the structure that the user's loaders had."""
        return recombine(self.combined, self.sources, loaders)

    def draw(self, count: int, seed: int) -> Iterator[Batch]:
        """Yield `count` retained batches, drawn as the user's loaders draw them."""
        loaders = [source.loader(count, 0, 1, seed) for source in self.sources]
        return (batch for batch in islice(whole_batches(self.combine(loaders)), count) if batch is not None)

    def every_retained_batch(self) -> Iterator[Batch]:
        """Yield one pass over all retained samples, whatever the user's sampler would draw."""
        recorded = int(self.record.samples.steps["batches"].sum())
        count = max(source.pass_length() or recorded for source in self.sources)
        batches = whole_batches(self.combine([source.whole_pass(count) for source in self.sources]))
        return (batch for batch in batches if batch is not None)

    def log_curves(self, step: int, steps: float) -> None:
        """Log the user's ForgettingMetrics if they are due before this one of a fit's or a correction's `steps`."""
        self.curves.log_if_due(self.module, self.changes.progress.logger_step, step, steps)
