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
from lightning_amnesia.samples.rebatching import Held, concatenated, pool_of
from lightning_amnesia.training import unmeasurable
from lightning_amnesia.training.cost import Budget
from lightning_amnesia.training.open_data import OpenData
from lightning_amnesia.weights import borrowing, parameters_of

Group = list[Held]  # one batch's worth of samples; several small batches if a batch has only one margin
_SMALL_GROUP = 16  # the most samples in a group, if each needs a batch of its own
_FEWEST_TARGETS = 400  # that a check reads, however small the budget
_BATCH_EFFECT = 0.05  # a margin that moves by less than this share of the margins' deviation is only rounded


class _Padding(Enum):
    """How a batch that is shorter than the run's is brought to full size."""

    NONE = auto()
    RETAINED = auto()  # with retained samples, as in-batch negatives need
    REPEATS = auto()  # with its own samples, if the step needs a full batch and its targets are not one to a sample


class Part(NamedTuple):
    """A batch, and the number of chosen samples in it."""

    size: int
    held: Held


@dataclass(eq=False, repr=False)
class Passes(OpenData):
    """The scorer and the batches that the default method and the checks share. `attach.py` makes one ready.

    It serves three kinds of samples: retained ones, the request's own, and validation samples, which are the "probes".
    """

    original: dict[str, Tensor]  # the given model's tensors, as far as the request may change them
    scorer: Scorer = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget = Budget.for_run(self.record.samples.training_steps)
        self.validation: Iterable[Batch] | None = None  # without the samples that must not judge a request
        self.validation_was_trained = False  # if all of it was, it shows nothing of unseen samples
        self.failure: Exception | None = None  # why the training data cannot be scored, in a request that needs none
        self._targets_per_batch = self.record.batch_size
        self._training_form: object = None  # the structure of a batch that `training_step` is known to take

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
        predictions = self.measure(group).predictions
        if predictions is None:
            raise CannotMeasure("`training_step` gave no loss for some of the samples")
        return predictions

    def _predict(self, batch: Batch) -> Predictions | None:
        return self.scorer.measure(Held(batch)).predictions

    def given_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the module has the weights that the request began with."""
        return borrowing(self.module, self.original)

    def early_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the module has the early model's weights."""
        return borrowing(self.module, self.early)

    @cached_property
    def early(self) -> dict[str, Tensor]:
        """The early model's tensors. Parameters that began to train later have their initial values."""
        samples = self.record.samples
        if samples.early is None:
            raise CannotMeasure(unmeasurable.NO_EARLY_MODEL)
        state = self.record.read_snapshot(samples.early)
        began_later = self.trained.keys() - state.weights.keys()
        initial = {}
        if began_later and samples.points:
            first = self.record.tensors_at(samples.points[0])
            initial = {name: first[name] for name in began_later if name in first}
        return initial | state.weights | state.buffers

    def choose_source(self, batch: Batch) -> None:
        """Find out how the module gives margins. If its targets change with its weights, only its loss is used."""
        self.scorer.choose_source(batch)
        self._training_form = form_of(batch)
        predictions = self._predict(batch)
        if (
            predictions is not None
            and self.scorer.source is Source.LOSS_FUNCTIONS
            and self._targets_depend_on_weights(batch, predictions)
        ):
            self.scorer.source = Source.BATCH
        if predictions is None or self._one_margin_per_batch:
            self._targets_per_batch = self.group_size
        else:
            self._targets_per_batch = max(len(predictions), 1)

    def _targets_depend_on_weights(self, batch: Batch, predictions: Predictions) -> bool:
        """Return whether other weights give other targets, as a detector's proposals do."""

        @torch.no_grad()
        def reverse_rows() -> None:
            for parameter in self.trained.values():
                parameter.copy_(parameter.flip(0))

        try:
            reverse_rows()
            other = self._predict(batch)
        except Exception:  # not every module can run with such weights, and this one has just run with its own
            return False
        finally:
            reverse_rows()
        if other is None or len(other) != len(predictions):
            return True
        return bool(predictions.classes.any() and (other.target != predictions.target).any())

    @property
    def _one_margin_per_batch(self) -> bool:
        """Whether the module gives only a batch's loss, so that each sample needs a batch of its own."""
        return self.scorer.source is Source.BATCH

    @property
    def group_size(self) -> int:
        """The number of samples in a group."""
        size = self.record.batch_size
        return min(size, _SMALL_GROUP) if self._one_margin_per_batch else size

    @property
    def check_batches(self) -> int:
        """How many groups of each kind the checks read."""
        needed = math.ceil(_FEWEST_TARGETS / self._targets_per_batch)
        return min(max(self.budget.checks, needed), defaults.CHECK_BATCHES)

    def retained(self, count: int, seed: int) -> Iterator[Group]:
        """Yield `count` groups of retained samples."""
        if self.failure:
            raise self.failure
        if self._one_margin_per_batch and len(self.sources) == 1:
            wanted = count * self.group_size
            numbers = self.retained_samples(wanted, seed)
            if len(numbers):
                return iter(self.groups_of(np.resize(numbers, wanted).tolist()))
        return ([Held(batch)] for batch in self.draw(count, seed))

    def retained_samples(self, count: int, seed: int, but: Iterable[int] = ()) -> np.ndarray:
        """Choose at most `count` retained samples that were trained on, and get them ready for `parts_of`."""
        source = self.sources[0]
        seen = self.record.seen
        usable = np.zeros(self.record.transaction.registry.size + 1, bool)
        usable[source.present()] = True
        usable[[*self.excluded, *but]] = False
        pool = np.flatnonzero(usable[: len(seen)] & seen)
        chosen = np.random.default_rng(seed).choice(pool, min(count, len(pool)), replace=False)
        return chosen[~np.isin(chosen, self._gather(chosen))]

    @cached_property
    def missing(self) -> np.ndarray:
        """The request's samples that were trained on, and are no longer in the data. Asking gets the others ready."""
        return self._gather(self.trained_samples)

    def _gather(self, numbers: np.ndarray) -> np.ndarray:
        """Get these samples ready for `parts_of`, and return those that the data no longer has."""
        source = self.sources[0]
        with isolate_rng(None, source.original):
            return source.gather(numbers)

    @property
    def trained_samples(self) -> np.ndarray:
        """The request's samples, without those that the weights never saw."""
        numbers = self.record.samples.numbers
        return numbers[self.record.seen[numbers]]

    def forgotten(self) -> list[int]:
        """Return those of the request's samples that can be scored, in a fixed random order. Raise if none can."""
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
        """Yield batches of these samples, in order, padded to the run's batch size if the module needs that."""
        size = 1 if self._one_margin_per_batch else self.group_size
        for start in range(0, len(numbers), size):
            own = list(numbers[start : start + size])
            if len(own) == self.record.batch_size or self._padding is _Padding.NONE:
                for count, batch in self._batches_of(own):
                    yield Part(count, Held(batch))
            elif self._padding is _Padding.RETAINED:
                others = [number for number in self._padding_samples if number not in own]
                yield Part(len(own), Held(self._full_batch_of(own + others), own=len(own)))
            else:
                yield Part(len(own), Held(self._full_batch_of(own)))

    def _batches_of(self, numbers: list[int]) -> list[tuple[int, Batch]]:
        """Return (size, batch) pairs. A stream gives single samples, which are joined if they have the same shapes."""
        parts = list(self.sources[0].batches_of(numbers))
        whole = concatenated([batch for _, batch in parts])
        return parts if whole is None else [(len(numbers), whole)]

    def batch_of(self, numbers: list[int]) -> Batch:
        """Return one batch of these samples, or of the first few if the data cannot join them."""
        _, batch = self._batches_of(numbers)[0]
        return batch

    def _full_batch_of(self, numbers: list[int]) -> Batch:
        """Return a batch of the run's size, for which these samples are repeated or cut short."""
        return self.batch_of(np.resize(numbers, self.record.batch_size).tolist())

    @property
    def takes_short_batches(self) -> bool:
        return self._padding is _Padding.NONE

    @cached_property
    def _padding_samples(self) -> list[int]:
        return self.retained_samples(self.record.batch_size, seed=0).tolist()

    @cached_property
    def _padding(self) -> _Padding:
        """The padding that the module needs, found by scoring a retained sample alone and in a full batch."""
        size = self.record.batch_size
        if size == 1 or len(self.sources) != 1 or not self._padding_samples:
            return _Padding.NONE
        together = self._predict(self._full_batch_of(self._padding_samples))
        one_target_each = together is not None and len(together) == size and not self._one_margin_per_batch
        try:
            alone = self._predict(self.batch_of(self._padding_samples[:1]))
        except Exception:  # the step needs a full batch, as with a state that is carried from batch to batch
            return _Padding.RETAINED if one_target_each else _Padding.REPEATS
        if together is None or alone is None or not len(alone):
            return _Padding.NONE
        margin_differs = abs(alone.margin[0] - together.margin[0]) > _BATCH_EFFECT * together.margin.std()
        has_in_batch_negatives = alone.classes.max() != together.classes.max()
        if has_in_batch_negatives or (one_target_each and margin_differs):
            return _Padding.RETAINED
        return _Padding.NONE

    @cached_property
    def probes(self) -> list[Group]:
        """Groups of validation samples. The method reads the even ones, and the check `forgetting` the odd ones."""
        if self.validation is None:
            raise CannotMeasure(unmeasurable.NO_VALIDATION)
        with isolate_rng(0, self.validation):
            batches = (batch for batch in self.validation if batch is not None)
            groups = self._rebatched(self.validation)
            if not groups:
                groups = [[Held(batch)] for batch in islice(batches, self.check_batches)]
        if not groups:
            raise CannotMeasure(unmeasurable.NO_VALIDATION)
        return groups

    def _rebatched(self, loader: Iterable[Batch]) -> list[Group]:
        """Return random samples of the loader in groups like the forgotten ones', or [] if they cannot be joined."""
        pool = pool_of(loader, self.check_batches * self.group_size)
        if pool is None:
            return []
        if self._padding is _Padding.RETAINED:
            return [[held] for held in pool.batches(self.record.batch_size)]
        if self._padding is _Padding.REPEATS:  # the padding cannot be told from the rest, so it counts too
            return [[Held(held.batch)] for held in pool.batches(self.record.batch_size)]

        # No batch is larger than the loader's own: its samples may be too large for that, or differ in shape.
        loader_size = getattr(loader, "batch_size", None) or self.group_size
        batch_size = 1 if self._one_margin_per_batch else loader_size
        group_count = min(pool.count, max(2, math.ceil(pool.count / self.group_size)))
        groups = []
        for chunk in np.array_split(np.arange(pool.count), group_count):
            parts = np.array_split(chunk, math.ceil(len(chunk) / batch_size))
            groups.append([Held(pool.batch_of(part.tolist())) for part in parts])
        return groups

    def renew_batch_norm(self, seed: int) -> None:
        """Replace the statistics of the BatchNorm layers that training updated with those of retained samples."""
        frozen = set(self.run.eval_mode)
        modules = self.module.named_modules()
        layers = [layer for name, layer in modules if is_batch_norm(layer) and plain_name(name) not in frozen]
        if layers:
            self.scorer.renew_statistics(layers, self.draw(self.budget.statistics, seed))

    @cached_property
    def scores_validation(self) -> bool:
        """Whether there is validation data on which `training_step` gives a loss.

        The step may fail only on batches whose structure differs from the training batches'.
        """
        try:
            group = self.probes[0]
        except CannotMeasure:
            return False
        try:
            return self.measure(group).predictions is not None
        except (MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception:
            if form_of(group[0].batch) == self._training_form:
                raise
            return False
