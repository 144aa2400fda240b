"""Measuring a request: how much of the samples is left, and what it did to everybody else."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
from lightning_utilities import is_overridden

from lightning_amnesia.errors import AmnesiaError, Check, RequestError
from lightning_amnesia.evaluation.expectation import Matching, both_margins, forgetting_check
from lightning_amnesia.evaluation.harm import harm_check, still_taught
from lightning_amnesia.evaluation.predictions import Measurement, Predictions
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.samples.rebatching import Held
from lightning_amnesia.training.passes import Group, Passes, rows_in

_MOST_FORGOTTEN = 512  # samples that are scored
_FEWEST_PROBES = 20
_FAR_GROUPS = 2  # on which the early model's loss is measured


class Checker:
    """Compares the module's present weights with the given ones, on the same batches.

    A check that cannot be made says why. Making one raises if the request asked for validation that cannot be had.
    """

    def __init__(self, passes: Passes) -> None:
        self.passes, self.job = passes, passes.job
        self._retained: Predictions | None = None  # under the given weights
        self._uses_validation_step = False
        self._validates = self._choose_validation_step()

    def check(self, retrained: bool = False) -> dict[str, Check]:
        """Make every check, and enter them and the validation loss in the request's changes."""
        changes = self.job.changes
        changes.checks = {"forgetting": _or_why_not(self._forgetting)}
        changes.checks["retained"] = _or_why_not(lambda: self._retained_check(retrained))
        changes.checks["validation"] = Check.unknown("there is no validation data")
        if self._validates:
            changes.checks["validation"] = self._validation_check(retrained)
        return changes.checks

    def _choose_validation_step(self) -> bool:
        """Take `validation_step` if it gives a loss, or else `training_step`. Return False if neither does."""
        passes, settings, cause = self.passes, self.job.settings, "there is none"
        module = passes.module
        if passes.validation is not None:
            try:
                batch = passes.probes[0][0].batch
                if is_overridden("validation_step", module, namespace_of(module).LightningModule):
                    with suppress(Exception):
                        self._uses_validation_step = math.isfinite(passes.scorer.validation_loss(batch))
                with passes.given_weights():
                    if self._uses_validation_step or math.isfinite(passes.scorer.loss(batch)):
                        return True
                raise ValueError("no step gave a finite loss")
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                if settings.validation is not None:
                    raise RequestError(
                        f"Cannot measure a loss on `validation` ({cause}). Pass batches that validation_step or "
                        "training_step takes."
                    ) from error
        if settings.tolerance is not None:
            raise RequestError(
                f"`tolerance` needs a loss on validation data ({cause}). Pass a loader of unseen samples as "
                "`validation`."
            )
        return False

    def _forgetting(self) -> Check:
        passes, probes = self.passes, list(chain(*self.passes.probes[1::2]))
        own, own_before, count = self._forgotten
        if own_before.predictions is None:
            raise RequestError("the module's step gave no loss for the samples")
        with passes.given_weights():
            before = own_before.predictions, passes.measure(probes).predictions
        if before[1] is None or len(before[1]) < _FEWEST_PROBES // 2:
            raise RequestError(f"it takes at least two batches of validation data, with {_FEWEST_PROBES} samples")
        if before[0].classes.max() != before[1].classes.max():
            raise RequestError("the loss depends on the size of a batch, and the validation batches have another")
        with passes.early_weights():
            matching = Matching(passes.predictions(own).margin, both_margins(passes.predictions(probes)), count)
        return forgetting_check(matching, (before[0], before[1]), (passes.predictions(own), passes.predictions(probes)))

    @cached_property
    def _forgotten(self) -> tuple[Group, Measurement, int]:
        """The samples' batches, how the given weights do on those, and the samples' number."""
        numbers = self.passes.forgotten()[:_MOST_FORGOTTEN]
        own = list(chain(*self.passes.groups_of(numbers)))
        with self.passes.given_weights():
            return own, self.passes.measure(own), len(numbers)

    def _retained_check(self, retrained: bool) -> Check:
        passes = self.passes
        one_pass = max(1, int(self.job.seen.sum()) // self.job.batch_size)  # a repeated sample is no further evidence
        groups = list(passes.retained(min(passes.check_batches, one_pass), seed=3))
        with passes.given_weights():
            before = passes.measure(chain(*groups))
        self._retained = before.predictions
        return harm_check(before, passes.measure(chain(*groups)), self._far_loss(groups), retrained=retrained)

    def _far_loss(self, groups: list[Group]) -> float | None:
        """Return the loss of a model that has learnt little: the early model's, or else the run's first."""
        with suppress(AmnesiaError), self.passes.early_weights():
            return self.passes.measure(chain(*groups[:_FAR_GROUPS])).loss
        return self.job.run.first_loss

    def _on_validation(self, batches: list[Held]) -> tuple[float, Measurement | None]:
        """Return the validation loss, and how `training_step` does on the same batches if it takes them."""
        scorer, parts = self.passes.scorer, None
        try:
            parts = [scorer.measure(held) for held in batches]
            losses = np.array([part.loss for part in parts])
        except Exception:
            if not self._uses_validation_step:
                raise
        if self._uses_validation_step:
            losses = np.array([scorer.validation_loss(held.batch) for held in batches])
        sizes = np.array([rows_in(held) for held in batches])
        counted = ~np.isnan(losses)
        loss = float(np.average(losses[counted], weights=sizes[counted])) if counted.any() else math.nan
        return loss, None if parts is None else Measurement.joined(parts)

    def _validation_check(self, retrained: bool) -> Check:
        job, batches = self.job, list(chain(*self.passes.probes))
        with self.passes.given_weights():
            loss_before, before = self._on_validation(batches)
        loss_after, after = self._on_validation(batches)
        job.changes.validation = {"before": loss_before, "after": loss_after}
        old, new = before and before.predictions, after and after.predictions
        far = self._far_loss(self.passes.probes) if before else None
        if before and far is not None:
            far += loss_before - before.loss  # `validation_step` may have another loss
        counted = None
        if old is not None and new is not None and len(old) == len(new):
            share = job.seen[job.samples.numbers].sum() / max(job.seen.sum(), 1)
            counted = still_taught(old, new, self._forgotten_before(), self._retained, share)
        pair = Measurement(loss_before, old), Measurement(loss_after, new)
        check = harm_check(*pair, far, counted, self._lost_earlier(), retrained)
        if (tolerance := job.settings.tolerance) is None:
            return check
        limit = loss_before + tolerance * abs(loss_before)
        return replace(check, limit=limit, passed=loss_after <= limit, reason=f"by a `tolerance` of {tolerance}")

    def _lost_earlier(self) -> float:
        """Return the points lost on the same validation data since the model was trained, or a loss was accepted."""
        lost = 0.0
        for receipt in self.job.since_training:
            check = receipt.change.checks.get("validation")
            lost = 0 if check is None or check.passed is False else lost + (check.points or 0)
        return lost

    def _forgotten_before(self) -> Predictions | None:
        try:
            return self._forgotten[1].predictions
        except Exception:  # the check `forgetting` says why
            return None


def _or_why_not(measure: Callable[[], Check]) -> Check:
    try:
        return measure()
    except Exception as error:
        reason = str(error).rstrip(".") if isinstance(error, AmnesiaError) else f"measuring it failed with {error!r}"
        return Check.unknown(reason)
