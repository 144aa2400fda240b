"""One fit of a request, as its hooks see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import islice

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_amnesia.errors import Notice
from lightning_amnesia.evaluation.gauge import Reading
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng, namespace_of
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.loaders import map_samples, open_sources, recombine, whole_batches
from lightning_amnesia.samples.source import Source
from lightning_amnesia.samples.split import put_back_split, subsets_in
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.held_out import HeldOut
from lightning_amnesia.training.job import Data, Job
from lightning_amnesia.training.loss import training_loss, without_trace
from lightning_amnesia.training.validation import Validator
from lightning_amnesia.weights import borrowing, checksums, parameters_of


def _nothing() -> None:
    """Before the fit has started."""


class Fit:
    """The Trainer and the data. `job` is for `training/` alone: a method reads the rest."""

    def __init__(self, trainer: RequestTrainer, job: Job) -> None:
        self.trainer, self.job = trainer, job
        self.steps = 0  # begun so far
        self.patches = ExitStack()  # undone when the fit ends
        self.sources: list[Source] = []  # one for each training loader
        self.datasets: list[object] = []  # and its dataset
        self.ranks = Ranks(False)
        self.log: FitLog | None = None  # of a fit that runs a recorded one again
        self.pass_over: Callable[[], None] = _nothing  # a batch was loaded, and is not trained on
        self.validator: Validator | None = None
        self.last_seen: dict[int, int] = {}  # by sample: the last step of a repair that trained on it
        # The request's checks, as far as a method may steer by them.
        self.gauge: Callable[[], Reading | None] = _nothing
        self.is_harmed: Callable[[], bool | None] = _nothing
        self._smallest_batch: int | None = None

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self.job.run

    @property
    def original(self) -> Mapping[str, Tensor]:
        """The tensors that the request was given, on the CPU."""
        return self.job.original

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return self.trainer.global_rank, self.trainer.world_size

    def given_weights(self) -> AbstractContextManager[None]:
        """Inside it, the module has the weights that the request was given."""
        given = checksums(self.original[name] for name in parameters_of(self.module) if name in self.original)
        return nullcontext() if given == self.job.checksums(self.module) else borrowing(self.module, self.original)

    @property
    def samples(self) -> dict[int, Id]:
        """The request's samples: each one's id, by the number that the store and `sources` know it by."""
        return dict(zip(self.job.samples.numbers.tolist(), self.job.samples.ids, strict=True))

    @property
    def metrics(self) -> ForgettingMetrics | None:
        return self.job.settings.metrics

    def note_scaling(self, factors: Mapping[str, float]) -> None:
        """These parameters were multiplied, so later requests must subtract less of all earlier steps."""
        self.job.transaction.add_scaling(factors)

    def open_data(self, given: Data, before_use: Callable[[], None] = _nothing) -> None:
        combine = namespace_of(self.trainer).utilities.CombinedLoader
        self._combined: CombinedLoader = given if isinstance(given, combine) else combine(given, "max_size_cycle")
        self.datasets = [getattr(loader, "dataset", None) for loader in self._combined.flattened]
        before_use()
        job, samples, loaders = self.job, None, self._combined.flattened
        if job.settings.ids.ids_from_batch is None:
            samples = map_samples(loaders, job.selection)
            owners = trainers.datamodule_of(self.trainer), self.module, job.settings.validation, job.last_validation
            if count := put_back_split(samples, subsets_in(owners), job.seen, self.patches):
                text = f"`data` was split anew, with {count:,} trained samples held out. The request put them back."
                job.changes.notices.append(Notice("new-split", text))
                samples = map_samples(loaders, job.selection)
        self.sources = open_sources(self._combined, job.selection, samples)

    def validate_on(self, validator: Validator | None) -> None:
        """Without the samples that must not judge a request."""
        job, self.validator = self.job, validator
        if validator and self.sources:
            held_out = HeldOut(validator.loader, self.sources[0], job.transaction)
            job.changes.in_validation = held_out.among(job.subject)
            left = held_out.without(job.excluded, job.barred_names, job.seen, job.changes.notices)
            validator.loader, self.validator = () if left is None else left, None if left is None else validator

    def combine(self, loaders: list[Iterable[Batch]]) -> Iterable[Batch]:
        """One loader for each source, in the structure that the user's had."""
        return recombine(self._combined, self.sources, loaders)

    def retained_batches(self, count: int) -> list[Batch]:
        """Some of this rank's, ready for `training_step`, without advancing the fit's own loaders."""
        with isolate_rng(self.job.seed):
            return list(self.draw(count, *self.place, seed=self.job.seed + 1))

    def draw(self, count: int, rank: int, world: int, seed: int, prepared: bool = True) -> Iterator[Batch]:
        """Retained batches, one at a time."""
        loaders = [source.loader(count, rank, world, seed) for source in self.sources]
        for batch in islice(whole_batches(self.combine(loaders)), count):
            if batch is not None:
                yield trainers.prepare_batch(self.trainer, batch) if prepared else batch

    def every_retained_batch(self) -> Iterator[Batch]:
        """One pass over all retained samples, whatever the user's sampler would draw, as the loaders give them."""
        recorded = int(self.job.samples.steps["batches"].sum())
        count = max(source.pass_length() or recorded for source in self.sources)
        batches = whole_batches(self.combine([source.whole_pass(count) for source in self.sources]))
        return (batch for batch in batches if batch is not None)

    def smallest_batch(self, batch_of: Callable[[int], Batch]) -> int:
        """The fewest samples that the module's step takes: 1, 2, or a whole batch. `batch_of(size)` makes a batch.

        Only a module that has never seen a short batch can need more than 1. That is tried once, and remembered.
        """

        def fails(size: int) -> bool:
            try:
                with isolate_rng(), evaluating(self.module), without_trace(self.module, self.run):
                    training_loss(self.module, trainers.prepare_batch(self.trainer, batch_of(size)), gradients=False)
            except Exception:
                return True
            return False

        if self._smallest_batch is None:
            sizes = (self.job.batch_size - 1, 1) if self.job.fixed_batches and self.job.batch_size > 1 else ()
            self._smallest_batch = 1 + next(filter(fails, sizes), 0)
        return self._smallest_batch
