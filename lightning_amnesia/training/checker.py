"""Measuring a request: how much of the samples is left, and what it did to everybody else."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import AmnesiaError, CannotMeasure, Check, Notice, RequestError
from lightning_amnesia.evaluation.advantage import advantage_of, forgetting_check
from lightning_amnesia.evaluation.expectation import of_lost_classes
from lightning_amnesia.evaluation.harm import Points, harm_check, still_taught
from lightning_amnesia.evaluation.predictions import Measurement, Predictions
from lightning_amnesia.samples.rebatching import Held
from lightning_amnesia.training import unmeasurable
from lightning_amnesia.training.comparison import Comparison
from lightning_amnesia.training.cost import requests_before
from lightning_amnesia.training.passes import Group, Passes, rows_in

_MOST_FORGOTTEN = 512  # samples that are scored
_FAR_GROUPS = 2  # on which the early model's loss is measured


@contextmanager
def checking(passes: Passes, name: str) -> Iterator[None]:
    """Enter the check `name` as unknown if it cannot be made. If it breaks, refuse the request."""
    try:
        yield
    except CannotMeasure as error:
        passes.changes.checks[name] = Check.unknown(str(error).rstrip("."))
    except AmnesiaError:  # it names its own remedy
        raise
    except Exception as error:
        text = f"The check {name!r} broke: {type(error).__name__}: {error}"
        if "broken-check" not in passes.options.accept:
            remedy = "Mend the cause, which the traceback shows. To go on without the check, name 'broken-check' in"
            raise RequestError(f"{text}\nNothing was changed. {remedy} `accept`.") from error
        passes.changes.notices.append(Notice("broken-check", text))
        passes.changes.checks[name] = Check.unknown("the check broke")


class Checker:
    """Compares the module's present weights with the given ones, on the same batches.

    Making one tries the validation data, so that a request which cannot be checked is refused before its work.
    """

    def __init__(self, passes: Passes, exact: bool = False) -> None:
        self.passes = passes
        self._exact = exact
        self._retrained = exact and self.passes.changes.steps > 0
        self._retained: Predictions | None = None  # under the given weights
        self._before: dict[int, tuple[Held, Measurement]] = {}  # by the batch's id
        self._uses_validation_step = False
        changes = self.passes.changes
        if "validation" not in changes.checks:  # or its data could not be opened
            with checking(self.passes, "validation"):
                self._choose_validation_step()
        self._no_validation = changes.checks.pop("validation", None)
        if self._no_validation:
            passes.validation = None
        if self._no_validation and self.passes.options.tolerance is not None:
            raise RequestError(
                f"`tolerance` needs a loss on validation data, but {self._no_validation.reason}. Pass a loader of "
                "unseen samples as `validation`."
            )

    def check(self) -> dict[str, Check]:
        """Make every check, and enter them and the validation loss in the request's changes."""
        changes = self.passes.changes
        changes.checks = dict.fromkeys(("forgetting", "retained", "validation"), Check.unknown(""))
        for name, measure in (
            ("retained", self._retained_check),
            ("forgetting", self._forgetting_check),
            ("validation", self._validation_check),
        ):
            with checking(self.passes, name):
                changes.checks[name] = measure()
        return changes.checks

    def comparison_if_any(self) -> Comparison | None:
        """Return the comparison of the check `forgetting`, so that a method can show it further old models."""
        with suppress(CannotMeasure):
            return self._comparison
        return None

    @cached_property
    def probes(self) -> Group:
        """The half of the validation samples from which no method takes its goals."""
        passes = self.passes
        if self._no_validation:
            raise CannotMeasure(self._no_validation.reason)
        if passes.validation_was_trained:
            raise CannotMeasure(unmeasurable.VALIDATION_WAS_TRAINED)
        if not passes.scores_validation:
            raise CannotMeasure("`training_step` does not take the validation batches")
        probes = list(chain(*passes.probes[1::2]))
        if len(self.before(probes).margin) < defaults.FEWEST_TARGETS // 2:
            raise CannotMeasure(unmeasurable.TOO_LITTLE_VALIDATION)
        return probes

    def before(self, batches: Group) -> Measurement:
        """Return how the given weights do on these batches."""
        if new := [held for held in batches if id(held) not in self._before]:
            with self.passes.given_weights():
                self._before |= {id(held): (held, self.passes.scorer.measure(held)) for held in new}
        return Measurement.joined(self._before[id(held)][1] for held in batches)

    @cached_property
    def _own(self) -> tuple[Group, int]:
        """The batches of the samples that are scored, and their number."""
        numbers = self.passes.forgotten()[:_MOST_FORGOTTEN]
        return list(chain(*self.passes.groups_of(numbers))), len(numbers)

    @cached_property
    def _comparison(self) -> Comparison:
        (own, count), changes = self._own, self.passes.changes
        comparison = Comparison(self.passes, own, self.probes, count)
        shapes = [each.shape for each in comparison.hardness[0]]
        if changes.hardness and [each.shape for each in changes.hardness[0]] == shapes:
            comparison.hardness = changes.hardness  # from before a repair
        changes.hardness = comparison.hardness
        return comparison

    def _choose_validation_step(self) -> None:
        """Take `validation_step` if it gives a loss, or else `training_step`. Raises CannotMeasure if neither does."""
        passes, batch = self.passes, self.passes.probes[0][0].batch
        with passes.given_weights():
            loss = passes.scorer.validation_loss(batch)
            self._uses_validation_step = loss is not None and math.isfinite(loss)
            if passes.scores_validation or self._uses_validation_step:
                return
        if loss is None and passes.data.validation is not None:
            raise RequestError(
                "Cannot measure a loss on `validation`: the module has no validation_step, and its training_step does "
                "not take these batches."
            )
        raise CannotMeasure("`validation_step` gives no loss, and `training_step` does not take the validation batches")

    def _forgetting_check(self) -> Check:
        passes, comparison = self.passes, self._comparison
        own, probes = self.before(comparison.own).predictions, self.before(comparison.probes).predictions
        assert own and probes
        if own.classes.max() != probes.classes.max():
            raise CannotMeasure("the loss depends on the size of a batch, and the validation batches have another")
        matching, lost = comparison.matching(), np.zeros(len(own), bool)
        if self._retained is not None and len(own) == comparison.samples:
            lost = of_lost_classes(own, self._retained, len(self._retained) / self.passes.record.seen.sum())
        before = advantage_of(own, probes, matching, lost)
        after = advantage_of(passes.predictions(comparison.own), passes.predictions(comparison.probes), matching, lost)
        return forgetting_check(before, after, self._why_lower(lost))

    def _why_lower(self, lost: np.ndarray) -> str | None:
        """Return why a model that never saw the samples may well score them below the probes."""
        if self._exact:
            return "the model was trained again without them"
        return "their whole class was removed" if lost.any() else None

    def _retained_check(self) -> Check:
        passes = self.passes
        one_pass = max(
            1, int(self.passes.record.seen.sum()) // self.passes.record.batch_size
        )  # a repeated sample is no further evidence
        groups = list(passes.retained(min(passes.check_batches, one_pass), seed=3))
        with passes.given_weights():
            before = passes.measure(chain(*groups))
        self._retained = before.predictions
        return harm_check(before, passes.measure(chain(*groups)), self._far_loss(groups), retrained=self._retrained)

    def _far_loss(self, groups: list[Group]) -> float | None:
        """Return the loss of a model that has learnt little: the early model's, or else the run's first."""
        with suppress(CannotMeasure), self.passes.early_weights():
            return self.passes.measure(chain(*groups[:_FAR_GROUPS])).loss
        return self.passes.record.run.first_loss

    def _validation_loss(self, batches: Group, parts: list[Measurement]) -> float:
        """Return the loss of `validation_step`, or else the mean of these measurements by `training_step`."""
        if self._uses_validation_step:
            losses = np.array([self.passes.scorer.validation_loss(held.batch) for held in batches], float)
        else:
            losses = np.array([part.loss for part in parts])
        sizes, counted = np.array([rows_in(held) for held in batches]), ~np.isnan(losses)
        return float(np.average(losses[counted], weights=sizes[counted])) if counted.any() else math.nan

    def _validation_check(self) -> Check:
        if self._no_validation:
            return self._no_validation
        record, batches = self.passes.record, list(chain(*self.passes.probes))
        scored = batches if self.passes.scores_validation else []
        before, parts = self.before(scored), [self.passes.scorer.measure(held) for held in scored]
        after, loss_after = Measurement.joined(parts), self._validation_loss(batches, parts)
        with self.passes.given_weights():
            loss_before = self._validation_loss(batches, [self.before([held]) for held in scored])
        self.passes.changes.validation = {"before": loss_before, "after": loss_after}
        old, new = before.predictions, after.predictions
        far = self._far_loss(self.passes.probes) if scored else None
        if far is not None:
            far += loss_before - before.loss  # `validation_step` may have another loss
        counted = None
        if old is not None and new is not None and len(old) == len(new):
            share = record.seen[record.samples.numbers].sum() / max(record.seen.sum(), 1)
            counted = still_taught(old, new, self._forgotten(), self._retained, share)
        pair = Measurement(loss_before, old), Measurement(loss_after, new)
        check = harm_check(*pair, far, counted, self._lost_earlier(), self._retrained)
        if (tolerance := self.passes.options.tolerance) is not None:
            limit = loss_before + tolerance * abs(loss_before)
            check = replace(check, limit=limit, passed=loss_after <= limit, reason=f"by a `tolerance` of {tolerance}")
        if self.passes.validation_was_trained:  # harm to such data is still harm, but a pass says nothing of new data
            reason = f"{unmeasurable.VALIDATION_WAS_TRAINED}, so this says nothing of unseen samples: {check.reason}"
            check = replace(check, passed=False if check.passed is False else None, reason=reason)
        return check

    def _forgotten(self) -> Predictions | None:
        with suppress(CannotMeasure):
            return self.before(self._own[0]).predictions
        return None

    def _lost_earlier(self) -> Points:
        """Return the points lost on the same validation data since the model was trained, or a loss was accepted."""
        lost = Points()
        for receipt in requests_before(self.passes.changes.validation["before"], self.passes.record.receipts):
            check = receipt.change.checks.get("validation")
            if check is None or check.passed is False:
                lost = Points()
            else:
                lost = Points(lost.points + (check.points or 0), lost.auc_points + (check.auc_points or 0))
        return lost
