"""Measuring a request: how much of the samples is left, and what it did to everybody else."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.errors import AmnesiaError, Check, RequestError
from lightning_amnesia.evaluation.gauge import Gauge, Reading
from lightning_amnesia.evaluation.harm import Measurement, harm_check, still_taught
from lightning_amnesia.evaluation.predictions import Predictions
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.recording.attributes import tensor_digest
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.rebatching import Held, pool_of
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.reference import train_reference
from lightning_amnesia.training.scoring import Scorer, joined
from lightning_amnesia.weights import borrowing

# Each set is cut to these sizes, which bounds the cost of the checks.
_MOST_BATCHES, _MOST_TARGETS, _MOST_FORGOTTEN = 48, 4000, 512
_FEWEST_PROBES = 20


class Checker:
    """Every measurement is of a model on the same held batches. A check that cannot be made says why."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.job, self.scorer = fit, fit.job, Scorer(fit)
        self._retained: Predictions | None = None  # under the given weights
        self._last_retained: tuple[object, Check] | None = None
        self._retrained = fit.log is not None

    def prepare(self) -> None:
        """Train the reference while the repair's optimiser has no state yet: the device may not hold both."""
        _ = self._reference

    def steering(self) -> Reading | None:
        """The gauge on the half of the probes that the check does not read. None if it cannot tell."""
        reading = None
        try:
            gauge, probes = self._gauges[0], self._probes[0][::2]
            if not gauge.obstacle:
                reading = gauge.read(*self._gauge_inputs(probes))
        except Exception:  # the check will say why
            pass
        return self.fit.ranks.gather(reading)[0]

    def checks(self) -> dict[str, Check]:
        """On the module's present weights."""
        validation = self.job.changes.validation
        found = {"forgetting": _or_why_not(self._forgetting), "retained": _or_why_not(self._retained_check)}
        found["validation"] = Check.unknown("there is no validation data")
        if validation:
            found["validation"] = self._validation_check(validation["before"], validation["after"])
        return self.fit.ranks.gather(found)[0]

    def is_harmed(self) -> bool:
        """Whether the retained samples have lost enough to be worth a longer repair."""
        check = _or_why_not(self._retained_check)
        harmed = check.passed is False or (check.points or 0) > defaults.MOST_POINTS / 2
        return self.fit.ranks.gather(harmed)[0]

    def _forgetting(self) -> Check:
        gauge = self._gauges[1]
        return gauge.check(*self._gauge_inputs(self._probes[0][1::2]))

    def _retained_check(self) -> Check:
        """A repair asks after its planned steps, and again at its end, which is often the same moment."""
        state = self.fit.steps, self.job.checksums(self.fit.module), list(map(tensor_digest, self.fit.module.buffers()))
        if self._last_retained is None or self._last_retained[0] != state:
            self._last_retained = state, self._measure_retained()
        return self._last_retained[1]

    def _measure_retained(self) -> Check:
        with self.fit.given_weights():
            batches, parts = self._hold(map(Held, self._retained_batches()))
        before, after = joined(parts), self.scorer.measure(batches)
        self._retained = before.predictions
        return harm_check(before, after, self._reference_loss(batches), retrained=self._retrained)

    def _validation_check(self, loss_before: float, loss_after: float) -> Check:
        try:
            batches, before = self._probes[0], joined(self._probes[1])
            old, new, counted = before.predictions, self.scorer.measure(batches).predictions, None
            far = self._reference_loss(batches)
            far = None if far is None else far + loss_before - before.loss  # `validation_step` may have another loss
        except Exception:  # `training_step` does not take these batches
            old = new = far = counted = None
        if old is not None and new is not None and len(old) == len(new):
            seen = self.job.seen
            share = seen[self.job.samples.numbers].sum() / max(seen.sum(), 1)
            counted = still_taught(old, new, self._forgotten_before(), self._retained, share)
        check = harm_check(
            Measurement(loss_before, old),
            Measurement(loss_after, new),
            far,
            counted,
            self._lost_earlier(),
            self._retrained,
        )
        if (tolerance := self.job.settings.tolerance) is None:
            return check
        limit = loss_before + tolerance * abs(loss_before)
        return replace(check, limit=limit, passed=loss_after <= limit, reason=f"by a `tolerance` of {tolerance}")

    def _lost_earlier(self) -> float:
        """Points on the same validation data, since the model was trained or a loss was last accepted."""
        lost = 0.0
        for receipt in self.job.since_training:
            check = receipt.change.checks.get("validation")
            lost = 0 if check is None or check.passed is False else lost + (check.points or 0)
        return lost

    def _forgotten_before(self) -> Predictions | None:
        try:
            return self._forgotten[1].predictions
        except Exception:
            return None

    def _reference_weights(self) -> AbstractContextManager[None]:
        if isinstance(self._reference, Exception):
            raise self._reference
        return borrowing(self.fit.module, self._reference)

    @cached_property
    def _reference(self) -> dict[str, Tensor] | Exception:
        try:
            return train_reference(self.fit)
        except Exception as error:  # it is tried once
            return error

    def _reference_loss(self, batches: list[Held]) -> float | None:
        if isinstance(self._reference, Exception):
            return self.job.run.first_loss
        with self._reference_weights():
            return self.scorer.measure(batches[: _MOST_BATCHES // 6]).loss

    @cached_property
    def _gauges(self) -> tuple[Gauge, Gauge]:
        """One for steering and one for the check, each with every other batch of probes."""
        (probes, scored), (forgotten, before, count) = self._probes, self._forgotten
        if before.predictions is None:
            raise RequestError("the module's loss does not come from one of torch's loss functions, or from `forward`")
        with self._reference_weights():
            own, parts = self.scorer.measure(forgotten), list(self.scorer.each(probes))

        def gauge(half: slice) -> Gauge:
            if not parts[half] or len(_predictions(joined(parts[half]))) < _FEWEST_PROBES // 2:
                raise RequestError(f"it takes at least two batches of validation data, with {_FEWEST_PROBES} samples")
            models = (own, joined(parts[half])), (before, joined(scored[half]))
            reference, trained = ((_predictions(first), _predictions(second)) for first, second in models)
            if reference[0].classes.max() != reference[1].classes.max():
                raise RequestError("the loss depends on the size of a batch, and the validation batches have another")
            return Gauge(reference, trained, count)

        return gauge(slice(0, None, 2)), gauge(slice(1, None, 2))

    def _gauge_inputs(self, probes: list[Held]) -> tuple[Predictions, Predictions]:
        return _predictions(self.scorer.measure(self._forgotten[0])), _predictions(self.scorer.measure(probes))

    def _hold(self, batches: Iterable[Held]) -> tuple[list[Held], list[Measurement]]:
        """As many of the batches as are needed, and how the module does on each."""
        held: list[Held] = []
        parts: list[Measurement] = []

        def noted() -> Iterator[Held]:
            for batch in islice((each for each in batches if each.batch is not None), _MOST_BATCHES):
                held.append(batch)
                yield held[-1]

        with closing(self.scorer.each(noted())) as measurements:  # type: ignore[type-var]
            for part in measurements:
                parts.append(part)
                if len(parts) > 1 and sum(len(each.predictions or ()) for each in parts) >= _MOST_TARGETS:
                    break
        return held, parts

    @cached_property
    def _probes(self) -> tuple[list[Held], list[Measurement]]:
        """Validation batches of the run's size, and how the given weights do on each."""
        if self.fit.validator is None:
            raise RequestError("there is no validation data to compare the samples with")
        loader = self.fit.validator.loader
        with isolate_rng(0, loader), self.fit.given_weights():
            size = self.job.batch_size
            if (pool := pool_of(loader, _MOST_BATCHES * size)) is None:
                return self._hold(map(Held, loader))
            return self._hold(pool.batches(size))

    @cached_property
    def _forgotten(self) -> tuple[list[Held], Measurement, int]:
        """Their batches, how the given weights do on those, and their number."""
        (source, *others), size, chance = self.fit.sources, self.job.batch_size, np.random.default_rng(0)
        if others:
            raise RequestError("a batch combines several loaders")
        numbers = self.job.samples.numbers[self.job.seen[self.job.samples.numbers]]
        with isolate_rng(0, source.original), self.fit.given_weights():
            numbers = np.sort(chance.permutation(numbers)[:_MOST_FORGOTTEN])
            present = np.setdiff1d(numbers, source.gather(numbers)).tolist()
            if not present:
                raise RequestError("the samples have left the data" if len(numbers) else "they were never trained on")
            sample = self._probes[1][0].predictions if self.fit.validator else None
            in_batch_negatives = sample is not None and sample.classes.max() == size > 2
            if isinstance(source, Indexed) and in_batch_negatives:
                filling = chance.permutation(source.numbers[source.allowed])[:size]
                source.gather(np.concatenate([present, filling]))
                parts = (present[start : start + size] for start in range(0, len(present), size))
                held = [
                    Held(next(source.batches_of([*part, *filling.tolist()][:size]))[1], len(part)) for part in parts
                ]
            elif self.fit.smallest_batch(partial(source.repeated, present[0])) > 1:
                held = [Held(source.repeated(number, size)) for number in present[:_MOST_BATCHES]]
            else:
                held = [Held(batch) for _, batch in source.batches_of(present)]
            return held, self.scorer.measure(held), len(present)

    def _retained_batches(self) -> Iterator[Batch]:
        """Of the samples that the repair saw longest ago, or not at all, if we can choose."""
        (source, *others), size = self.fit.sources, self.job.batch_size
        if others or not isinstance(source, Indexed):
            one_pass = max(1, int(self.job.seen.sum()) // size)  # a repeated sample is no further evidence
            yield from self.fit.draw(min(_MOST_BATCHES, one_pass), 0, 1, seed=3, prepared=False)
            return
        numbers = np.random.default_rng(0).permutation(np.unique(source.numbers[source.allowed]))
        last = np.array([self.fit.last_seen.get(number, -1) for number in numbers[: 100 * _MOST_TARGETS].tolist()])
        count = min(_MOST_BATCHES * size, max(size, math.ceil(len(numbers) / 2)))
        chosen = np.resize(numbers[np.argsort(last, kind="stable")], count - count % size)
        source.gather(chosen)
        yield from (batch for _, batch in source.batches_of(chosen.tolist()))


def _predictions(found: Measurement) -> Predictions:
    if found.predictions is None:
        raise RequestError("the module's step gave no loss for some of the batches")
    return found.predictions


def _or_why_not(measure: Callable[[], Check]) -> Check:
    try:
        return measure()
    except Exception as error:
        return Check.unknown(str(error) if isinstance(error, AmnesiaError) else f"measuring it failed with {error!r}")
