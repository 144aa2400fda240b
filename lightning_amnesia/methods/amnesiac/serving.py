"""Running the default method: the steps that its options and the store call for.

Its scrubbing of old models also serves the other approximate methods.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tqdm.auto import tqdm

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods.amnesiac.baseline import Baseline
from lightning_amnesia.methods.amnesiac.correction import Correction
from lightning_amnesia.methods.amnesiac.evidence import try_on_stand_ins
from lightning_amnesia.methods.amnesiac.plan import StandIns, SubtractionDetails, SubtractionPlan
from lightning_amnesia.methods.amnesiac.strength import choose_strength
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.methods.base import Result
from lightning_amnesia.methods.session import Session
from lightning_amnesia.training.changes import Changes
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.training.cost import Budget
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.repair import Repair, reset_averages
from lightning_amnesia.training.updates.own_rows import OwnRows, find_own_rows, not_reset, tables_of
from lightning_amnesia.training.updates.recomputed import RecomputedUpdates
from lightning_amnesia.training.updates.scrubbing import (
    ModelChange,
    Updates,
    kept_snapshots,
    recorded_visits,
    scrub,
    usable_coverage,
)
from lightning_amnesia.training.updates.stored import StoredUpdates, Sums
from lightning_amnesia.weights import Weights, parameters_of

_UNSPARED_SCRUB = 0.5  # the share of whole stored steps to subtract from old models, which nothing repairs
_NO_REPAIR = Notice(
    "no-repair",
    "There was no repair: the model may be damaged, which can look like forgetting, and buffers such as BatchNorm "
    "statistics still come from all the samples.",
)
_WHOLE_STEPS = Notice(
    "whole-steps",
    "The samples' own gradients could not be recomputed, so their whole stored steps were subtracted. That takes from "
    "their batch-mates too, so the model was then trained on. Expect more of the samples to remain than otherwise.",
)
_NOTHING_RECORDED = (
    "The model was adopted, so the samples' updates from before that were not recorded, and there is nothing to "
    "subtract for them. Leave `strength` out, and do not set `repair` to 0."
)


@dataclass(frozen=True)
class _Outcome:
    """What the subtraction did. The first rank sends it to the others."""

    plan: SubtractionPlan  # the plan that was followed, which may be the fallback
    strength: float
    reason: str  # how the strength was chosen
    own_rows: OwnRows
    corrections: int = 0
    stand_ins: StandIns | None = None


class _RepairAfterReset(Repair):
    """Ends by resetting the samples' own embedding rows again, since weight decay has moved them."""

    def __init__(self, share: float | None, own_rows: OwnRows) -> None:
        super().__init__(share)
        self.own_rows = own_rows

    def on_end(self, fit: Fit) -> None:
        self.own_rows.reset(parameters_of(fit.module))
        super().on_end(fit)


def serve(plan: SubtractionPlan, session: Session, repair: float | None, strength: float | None) -> Result:
    """Subtract the samples from the session's model, and train afterwards if needed. None means an option's default."""
    if plan.papers_formula or (repair == 0 and not plan.recomputes):
        done = session.on_first_rank(partial(_subtract_stored, session, plan, strength))
    elif repair == 0:
        done = session.with_passes(partial(_subtract_recomputed, session, plan, strength))
    else:
        done = session.with_passes(partial(_subtract_spared, plan, strength, repair))
    plan = done.plan
    notices = list(plan.notices)
    if plan.too_large and not plan.failures:
        notices.append(Notice("retrain-advised", plan.too_large))
    if repair == 0:
        notices.append(_NO_REPAIR)
    elif repair or not plan.recomputes:
        session.train(_RepairAfterReset(repair, done.own_rows))
        if not plan.recomputes and not plan.papers_formula:
            notices.append(_WHOLE_STEPS)
    details = SubtractionDetails(
        steps=plan.subtracted,
        batch_mates=plan.batch_mates,
        strength=done.strength,
        strength_reason=done.reason,
        corrections=done.corrections,
        reset_rows=len(done.own_rows),
        stand_ins=done.stand_ins,
    )
    return Result(details, notices, plan.failures)


def _subtract_stored(session: Session, plan: SubtractionPlan, strength: float | None) -> _Outcome:
    """Apply the paper's formula to whole stored steps. It needs no data."""
    record = session.record
    changes = session.changes
    coverage = changes.coverage = record.samples.stored or record.samples.coverage
    if not plan.papers_formula and (tables := tables_of(session.model, record.run)):
        changes.notices.append(not_reset(tables, "finding them takes the data, and `repair` is 0."))
    updates = StoredUpdates(record, coverage.serials, session.options.progress)
    return _subtract_unspared(session, plan, updates, strength, OwnRows())


def _subtract_recomputed(session: Session, plan: SubtractionPlan, strength: float | None, passes: Passes) -> _Outcome:
    """Apply the paper's formula to the samples' own gradients."""
    record = passes.record
    coverage = passes.changes.coverage = usable_coverage(passes)
    visits = recorded_visits(record, coverage.samples, coverage.serials)
    if record.samples.adopted or not len(visits[0]):
        raise RequestError(_NOTHING_RECORDED)
    updates = RecomputedUpdates(passes, visits, kept_snapshots(record), tick=lambda: None)
    return _subtract_unspared(session, plan, updates, strength, find_own_rows(passes))


def _subtract_unspared(
    session: Session, plan: SubtractionPlan, updates: Updates, strength: float | None, own_rows: OwnRows
) -> _Outcome:
    """Subtract the updates as they are, in all directions, from the model and the old models."""
    total = updates.total()
    parameters = parameters_of(session.model)
    factor = float(strength or 1)
    if gone := total.keys() - parameters.keys():
        raise RequestError(f"The recorded steps changed {min(gone)}, which this model no longer has. Train it again.")
    scrub(session.record, updates, partial(_times, factor), own_rows, session.options.commit)
    session.changes.scrubbed = True
    Weights({name: parameters[name] for name in total}).subtract(total, factor)
    own_rows.reset(parameters)
    reset_averages(session.model, session.run)
    return _Outcome(plan, factor, "as asked" if strength else "the paper's formula", own_rows)


def _times(factor: float, sums: Sums) -> Sums:
    return {name: factor * each for name, each in sums.items()}


def _subtract_spared(plan: SubtractionPlan, strength: float | None, repair: float | None, passes: Passes) -> _Outcome:
    """Subtract in the spared directions, and correct the rest unless the strength is given."""
    adopted = passes.record.samples.adopted
    passes.changes.scrubbed = True  # every branch below scrubs the old models
    checker = Checker(passes)  # it refuses validation data that cannot be scored, before any work is done
    with _progress_bar(passes) as tick:
        own_rows = find_own_rows(passes)
        passes.renew_batch_norm(passes.options.seed)
        subtraction = Subtraction(passes, own_rows, tick)
        if not subtraction.coverage.recomputes and plan.fallback:
            plan = plan.fallback
        if strength and adopted:
            raise RequestError(_NOTHING_RECORDED)
        baseline = None
        reason = "as asked"
        if strength is None:
            baseline = Baseline(subtraction, checker)
            strength, reason = choose_strength(subtraction, baseline)

        if baseline is None or not baseline.can_correct:
            subtraction.scrub(strength)
            Weights(passes.trained).subtract(subtraction.update, strength)
            own_rows.reset(passes.trained)
            reset_averages(passes.module, passes.run)
            return _Outcome(plan, strength, reason, own_rows)

        stand_ins = None
        if not adopted:
            stand_ins = try_on_stand_ins(subtraction, checker, strength)
            subtraction.scrub(strength, baseline.note_hardness)
        own_rows.reset(passes.trained)
        is_final = plan.recomputes and not repair
        corrections = _correct(subtraction, baseline, strength, checker if is_final else None)
        if adopted:
            _scrub_by_model_change(passes, own_rows, passes.options.commit)
    progress = passes.changes.progress
    passes.changes.progress = progress._replace(logger_step=progress.logger_step + corrections)
    return _Outcome(plan, strength, reason, own_rows, corrections, stand_ins)


def _correct(subtraction: Subtraction, baseline: Baseline, strength: float, checker: Checker | None) -> int:
    """Subtract the update and correct the margins. Return the number of correction steps.

    If the budget was reduced and one of the `checker`'s checks fails, continue up to the full budget.
    """
    passes = subtraction.passes
    group_count = len(baseline.forgotten)
    correction = Correction(subtraction, baseline, strength)
    correction.run(passes.budget.corrections(group_count))
    reset_averages(passes.module, passes.run)
    if checker and passes.budget.share < 1 and any(check.passed is False for check in checker.check().values()):
        correction.run(Budget(1).corrections(group_count))
        reset_averages(passes.module, passes.run)
        passes.changes.checks = {}
    return correction.steps


def _scrub_by_model_change(passes: Passes, own_rows: OwnRows, write: bool) -> None:
    """Scrub an adopted model's old models by the request's change to the model, since no updates were recorded."""
    scrub(passes.record, ModelChange(passes), partial(_times, 1), own_rows, write)


@contextmanager
def _progress_bar(passes: Passes) -> Iterator[Callable[[], None]]:
    """Yield a function that advances the bar by one round. The bar's total is an estimate, and grows if needed."""
    budget = passes.budget
    hidden = not passes.options.progress
    own_batches = math.ceil(len(passes.trained_samples) / passes.group_size)
    total = budget.curvature + 3 * budget.snapshots + budget.corrections(own_batches)
    with tqdm(total=total, desc="Forgetting", unit="round", leave=False, disable=hidden) as bar:

        def tick() -> None:
            bar.total = max(bar.total, bar.n + 1)
            bar.update()

        yield tick


def scrub_for_another_method(record: Record, changes: Changes, checker: Checker | None, write: bool) -> None:
    """Take the samples out of the store's old models as the default method would, or add a notice that it failed.

    `checker` is None if the request has no data.
    """
    samples = record.samples
    cause = samples.coverage.obstacle
    changes.scrubbed = True
    if samples.snapshots and not cause:
        try:
            _scrub_as_by_default(record, checker, write)
        except RequestError as error:
            cause = str(error)
    if cause and any(snapshot.serial >= samples.coverage.first_serial for snapshot in samples.snapshots):
        text = f"The old models in the store are as they were, and still hold the samples. {cause}"
        changes.notices.append(Notice("old-models-untouched", text))
        changes.scrubbed = False


def _scrub_as_by_default(record: Record, checker: Checker | None, write: bool) -> None:
    stored = record.samples.stored
    if checker and record.samples.adopted:
        _scrub_by_model_change(checker.passes, OwnRows(), write)
    elif checker and not checker.passes.failure:
        _subtract_from_old_models(checker, write)
    elif stored and not stored.obstacle:  # without data, the directions to spare cannot be found
        scrub(record, StoredUpdates(record, stored.serials), partial(_times, _UNSPARED_SCRUB), OwnRows(), write)
    else:
        raise RequestError("Snapshots need `data`.")


def measure_hardness(checker: Checker) -> None:
    """Measure the samples' hardness for the check `forgetting`, under old models that are scrubbed in memory only.

    Those tell it far better than the early model does.
    """
    passes = checker.passes
    samples = passes.record.samples
    has_gradients = samples.coverage.recomputes and not samples.coverage.obstacle and not samples.adopted
    if has_gradients and checker.comparison_if_any() and not len(passes.missing):
        coverage = passes.changes.coverage
        _subtract_from_old_models(checker, write=False)
        passes.changes.coverage = coverage


def _subtract_from_old_models(checker: Checker, write: bool) -> None:
    with checker.passes.given_weights():
        subtraction = Subtraction(checker.passes, OwnRows(), tick=lambda: None)
        baseline = Baseline(subtraction, checker)
        strength, _ = choose_strength(subtraction, baseline)
        subtraction.scrub(strength, baseline.note_hardness, write)
