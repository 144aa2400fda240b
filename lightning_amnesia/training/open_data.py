"""The user's training data, opened by sample number for a request."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader

from lightning_amnesia.errors import Notice
from lightning_amnesia.evaluation.scorer import Scorer
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.loaders import map_samples, open_sources, recombine, whole_batches
from lightning_amnesia.samples.source import Source
from lightning_amnesia.samples.split import put_back_split, subsets_in
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.job import Data, Job
from lightning_amnesia.weights import parameters_of


class OpenData:
    """A request's Trainer and the retained samples. A `Fit` trains on them, and `Passes` only reads them."""

    def __init__(self, trainer: RequestTrainer, job: Job) -> None:
        self.trainer, self.job = trainer, job
        self.patches = ExitStack()  # undone at the end
        self.sources: list[Source] = []  # one for each training loader
        self.datasets: list[object] = []  # and its dataset

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self.job.run

    def new_scorer(self) -> Scorer:
        self_updated = [p for name, p in parameters_of(self.module).items() if name in self.run.self_updated]
        return Scorer(self.module, Setup(self.trainer, trainers.datamodule_of(self.trainer)), self_updated)

    def open_data(self, given: Data, before_use: Callable[[], None] | None = None) -> None:
        combine = namespace_of(self.trainer).utilities.CombinedLoader
        self.combined: CombinedLoader = given if isinstance(given, combine) else combine(given, "max_size_cycle")
        self.datasets = [getattr(loader, "dataset", None) for loader in self.combined.flattened]
        if before_use:
            before_use()
        job, samples, loaders = self.job, None, self.combined.flattened
        if job.settings.ids.ids_from_batch is None:
            samples = map_samples(loaders, job.selection)
            owners = trainers.datamodule_of(self.trainer), self.module, job.settings.validation, job.last_validation
            if count := put_back_split(samples, subsets_in(owners), job.seen, self.patches):
                text = f"`data` was split anew, with {count:,} trained samples held out. The request put them back."
                job.changes.notices.append(Notice("new-split", text))
                samples = map_samples(loaders, job.selection)
        self.sources = open_sources(self.combined, job.selection, samples)

    def combine(self, loaders: list[Iterable[Batch]]) -> Iterable[Batch]:
        """Put one loader for each source into the structure that the user's loaders had."""
        return recombine(self.combined, self.sources, loaders)

    def draw(self, count: int, seed: int) -> Iterator[Batch]:
        """Yield `count` retained batches, drawn as the user's loaders draw them."""
        loaders = [source.loader(count, 0, 1, seed) for source in self.sources]
        return (batch for batch in islice(whole_batches(self.combine(loaders)), count) if batch is not None)

    def every_retained_batch(self) -> Iterator[Batch]:
        """Yield one pass over all retained samples, whatever the user's sampler would draw."""
        recorded = int(self.job.samples.steps["batches"].sum())
        count = max(source.pass_length() or recorded for source in self.sources)
        batches = whole_batches(self.combine([source.whole_pass(count) for source in self.sources]))
        return (batch for batch in batches if batch is not None)
