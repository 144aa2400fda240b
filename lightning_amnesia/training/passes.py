"""Reading a request's model on batches of its data, outside any fit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.errors import CannotMeasure
from lightning_amnesia.evaluation.predictions import Measurement, Predictions
from lightning_amnesia.evaluation.scorer import Scorer, Source
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name
from lightning_amnesia.samples.batches import Batch, form_of
from lightning_amnesia.samples.rebatching import Held, concatenated, pool_of, size_of
from lightning_amnesia.training import unmeasurable
from lightning_amnesia.training.cost import Budget
from lightning_amnesia.training.open_data import OpenData
from lightning_amnesia.weights import borrowing, parameters_of

Group = list[Held]  # one batch's worth of samples; several small batches if a batch has only one margin
_SMALL_GROUP = 16  # samples in such a group
_FEWEST_TARGETS = 400  # that a check reads, however small the budget
_BATCH_EFFECT = 0.05  # of the margins' deviation; less is rounding


class Filling(Enum):
    """What fills up a batch that is shorter than the run's."""

    NOTHING = auto()
    OTHERS = auto()  # retained samples, as in-batch negatives need
    REPEATS = auto()  # its own samples, where the step needs a full batch and we cannot tell whose a target is


class Part(NamedTuple):
    """A batch of chosen samples."""

    size: int
    held: Held


@dataclass(eq=False, repr=False)
class Passes(OpenData):
    """The scorer and the batches that the default method and the checks share. `attach.py` makes one ready."""

    original: dict[str, Tensor]  # the given model's tensors, as far as the request may change them
    scorer: Scorer = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget = Budget.for_run(self.record.samples.training_steps)
        self.validation: Iterable[Batch] | None = None  # without the samples that must not judge a request
        self.validation_was_trained = False  # all of it, so it shows nothing of unseen samples
        self.failure: Exception | None = None  # why the training data cannot be scored, in a request that needs none
        self._targets_per_batch = self.record.batch_size
        self._form: object = None  # of the batches that `training_step` is known to take

    @property
    def trained(self) -> dict[str, Tensor]:
        """The parameters that the run trained."""
        names = self.run.trained()
        return {name: parameter for name, parameter in parameters_of(self.module).items() if name in names}

    def margins(self, group: Iterable[Held]) -> Tensor:
        return torch.cat([self.scorer.margins(held) for held in group])

    def measure(self, group: Iterable[Held]) -> Measurement:
        return Measurement.joined(map(self.scorer.measure, group))

    def predictions(self, group: Iterable[Held]) -> Predictions:
        if (found := self.measure(group).predictions) is None:
            raise CannotMeasure("`training_step` gave no loss for some of the samples")
        return found

    def given_weights(self) -> AbstractContextManager[None]:
        """Give the module the weights that the request began with, for a while."""
        return borrowing(self.module, self.original)

    def early_weights(self) -> AbstractContextManager[None]:
        """Give the module the early model's weights, for a while."""
        return borrowing(self.module, self.early)

    @cached_property
    def early(self) -> dict[str, Tensor]:
        """The early model's tensors."""
        record, snapshot = self.record, self.record.samples.early
        if snapshot is None:
            raise CannotMeasure(unmeasurable.NO_EARLY_MODEL)
        state = record.read_snapshot(snapshot)
        began_later = self.trained.keys() - state.weights.keys()
        first = record.tensors_at(record.samples.points[0]) if began_later and record.samples.points else {}
        return {name: first[name] for name in began_later if name in first} | state.weights | state.buffers

    def choose_source(self, batch: Batch) -> None:
        """Find out how the module gives margins. If its targets change with its weights, it has only a loss."""
        self.scorer.choose_source(batch)
        self._form = form_of(batch)
        now = self.scorer.measure(Held(batch)).predictions
        if now is not None and self.scorer.source is Source.LOSS_FUNCTIONS and self._targets_move(batch, now):
            self.scorer.source = Source.BATCH
        by_batch = now is None or self.scorer.source is Source.BATCH
        self._targets_per_batch = self.group_size if by_batch else max(len(now or ()), 1)

    def _targets_move(self, batch: Batch, now: Predictions) -> bool:
        """Return whether other weights give other targets, as a detector's proposals do."""

        @torch.no_grad()
        def reverse_rows() -> None:
            for each in self.trained.values():
                each.copy_(each.flip(0))

        try:
            reverse_rows()
            other = self.scorer.measure(Held(batch)).predictions
        except Exception:  # not every module can run with such weights
            return False
        finally:
            reverse_rows()
        return other is None or len(other) != len(now) or bool(now.classes.any() and (other.target != now.target).any())

    @property
    def group_size(self) -> int:
        """The number of samples in a group."""
        size = self.record.batch_size
        return min(size, _SMALL_GROUP) if self.scorer.source is Source.BATCH else size

    @property
    def check_batches(self) -> int:
        """How many groups of each kind the checks read."""
        needed = math.ceil(_FEWEST_TARGETS / self._targets_per_batch)
        return min(max(self.budget.checks, needed), defaults.CHECK_BATCHES)

    def retained(self, count: int, seed: int) -> Iterator[Group]:
        """Yield `count` groups of retained samples."""
        if self.failure:
            raise self.failure
        if self.scorer.source is Source.BATCH and len(self.sources) == 1:
            numbers = self.retained_samples(count * self.group_size, seed)
            if len(numbers):
                return iter(self.groups_of(np.resize(numbers, count * self.group_size).tolist()))
        return ([Held(batch)] for batch in self.draw(count, seed))

    def retained_samples(self, count: int, seed: int, but: Iterable[int] = ()) -> np.ndarray:
        """Choose at most `count` retained samples that were trained on, and get them ready for `parts_of`."""
        source = self.sources[0]
        usable = np.zeros(self.record.transaction.registry.size + 1, bool)
        usable[source.present()] = True
        usable[[*self.excluded, *but]] = False
        pool = np.flatnonzero(usable[: len(self.record.seen)] & self.record.seen)
        chosen = np.random.default_rng(seed).choice(pool, min(count, len(pool)), replace=False)
        with isolate_rng(None, source.original):
            return chosen[~np.isin(chosen, source.gather(chosen))]

    @cached_property
    def missing(self) -> np.ndarray:
        """The request's samples that were trained on, and are no longer in the data. The others are then ready."""
        with isolate_rng(None, self.sources[0].original):
            return self.sources[0].gather(self.trained_samples)

    @property
    def trained_samples(self) -> np.ndarray:
        """The request's samples, without those that the weights never saw."""
        numbers = self.record.samples.numbers
        return numbers[self.record.seen[numbers]]

    def forgotten(self) -> list[int]:
        """Return those of the request's samples that can be scored, in a fixed random order. Raises if none can."""
        if self.failure:
            raise self.failure
        if len(self.sources) > 1:
            raise CannotMeasure(unmeasurable.SEVERAL_LOADERS)
        if not len(self.trained_samples):
            raise CannotMeasure(unmeasurable.NEVER_TRAINED)
        present = np.setdiff1d(self.trained_samples, self.missing)
        if not len(present):
            raise CannotMeasure(unmeasurable.SAMPLES_GONE)
        return np.random.default_rng(0).permutation(present).tolist()

    def groups_of(self, numbers: Sequence[int]) -> list[Group]:
        """Return these samples in groups of about equal size."""
        chunks = np.array_split(numbers, math.ceil(len(numbers) / self.group_size))
        return [[part.held for part in self.parts_of(chunk.tolist())] for chunk in chunks]

    def parts_of(self, numbers: Sequence[int]) -> Iterator[Part]:
        """Yield batches of these samples, in order, filled up if the module needs that."""
        size, full = 1 if self.scorer.source is Source.BATCH else self.group_size, self.record.batch_size
        for start in range(0, len(numbers), size):
            own = list(numbers[start : start + size])
            if len(own) == full or self._filling is Filling.NOTHING:
                yield from (Part(count, Held(batch)) for count, batch in self._batches_of(own))
            elif self._filling is Filling.OTHERS:
                others = [number for number in self._fillers if number not in own]
                yield Part(len(own), Held(self.batch_of(np.resize([*own, *others], full).tolist()), len(own)))
            else:
                yield Part(len(own), Held(self.batch_of(np.resize(own, full).tolist())))

    def _batches_of(self, numbers: list[int]) -> list[tuple[int, Batch]]:
        """Return (size, batch) pairs. A stream gives single samples, which are joined if they have one form."""
        parts = list(self.sources[0].batches_of(numbers))
        whole = concatenated([batch for _, batch in parts])
        return parts if whole is None else [(len(numbers), whole)]

    def batch_of(self, numbers: list[int]) -> Batch:
        """Return one batch of these samples, or of the first few if the data cannot join them."""
        return self._batches_of(numbers)[0][1]

    @property
    def takes_short_batches(self) -> bool:
        return self._filling is Filling.NOTHING

    @cached_property
    def _fillers(self) -> list[int]:
        return self.retained_samples(self.record.batch_size, seed=0).tolist()

    @cached_property
    def _filling(self) -> Filling:
        """Compare a retained sample alone with the same sample in a full batch."""
        size = self.record.batch_size
        if size == 1 or len(self.sources) != 1 or not self._fillers:
            return Filling.NOTHING
        together = self.scorer.measure(Held(self.batch_of(np.resize(self._fillers, size).tolist()))).predictions
        has_rows = together is not None and len(together) == size and self.scorer.source is not Source.BATCH
        try:
            alone = self.scorer.measure(Held(self.batch_of(self._fillers[:1]))).predictions
        except Exception:  # as with a state that is carried from batch to batch
            return Filling.OTHERS if has_rows else Filling.REPEATS
        if together is None or alone is None or not len(alone):
            return Filling.NOTHING
        differs = abs(alone.margin[0] - together.margin[0]) > _BATCH_EFFECT * together.margin.std()
        in_batch = alone.classes.max() != together.classes.max()
        return Filling.OTHERS if in_batch or (has_rows and differs) else Filling.NOTHING

    @cached_property
    def probes(self) -> list[Group]:
        """Groups of validation samples. The method reads the even ones, and the check `forgetting` the odd ones."""
        if self.validation is None:
            raise CannotMeasure(unmeasurable.NO_VALIDATION)
        with isolate_rng(0, self.validation):
            batches = (batch for batch in self.validation if batch is not None)
            groups = self._rebatched(self.validation) or [[Held(each)] for each in islice(batches, self.check_batches)]
        if not groups:
            raise CannotMeasure(unmeasurable.NO_VALIDATION)
        return groups

    def _rebatched(self, loader: Iterable[Batch]) -> list[Group]:
        """Return a random choice of the loader's samples in groups like the forgotten ones', if they can be joined."""
        if (pool := pool_of(loader, self.check_batches * self.group_size)) is None:
            return []
        if self._filling is not Filling.NOTHING:
            batches = list(pool.batches(self.record.batch_size))
            if self._filling is Filling.REPEATS:
                batches = [Held(held.batch) for held in batches]
            return [[held] for held in batches]
        # No batch is larger than the loader's own: its samples may be too large for that, or differ in shape.
        size = 1 if self.scorer.source is Source.BATCH else getattr(loader, "batch_size", None) or self.group_size
        count = min(pool.count, max(2, math.ceil(pool.count / self.group_size)))
        return [
            [Held(pool.batch_of(part.tolist())) for part in np.array_split(chunk, math.ceil(len(chunk) / size))]
            for chunk in np.array_split(np.arange(pool.count), count)
        ]

    def renew_batch_norm(self, seed: int) -> None:
        """Replace the statistics of the BatchNorm layers that training updated with those of retained samples."""
        frozen = set(self.run.eval_mode)
        named = ((plain_name(name), part) for name, part in self.module.named_modules())
        if layers := [part for name, part in named if is_batch_norm(part) and name not in frozen]:
            self.scorer.renew_statistics(layers, self.draw(self.budget.statistics, seed))

    @cached_property
    def scores_validation(self) -> bool:
        """Whether there is validation data that `training_step` takes. It must take batches like its own."""
        try:
            group = self.probes[0]
        except CannotMeasure:
            return False
        try:
            return self.measure(group).predictions is not None
        except Exception as error:
            if form_of(group[0].batch) == self._form or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
                raise
            return False


def rows_in(held: Held) -> int:
    """Return how many samples of a batch count."""
    return held.own or size_of(held.batch) or 1
