"""Serving a request by subtraction: which steps its options and the store call for, and what it reports."""

from dataclasses import replace
from functools import partial

from torch import nn
from tqdm.auto import tqdm

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods.amnesiac.correction import Weights
from lightning_amnesia.methods.amnesiac.plan import SubtractionDetails, SubtractionPlan
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.methods.base import Result
from lightning_amnesia.methods.session import Session
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.training.cost import Budget
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.repair import reset_followers
from lightning_amnesia.training.updates.own_rows import OwnRows, find_own_rows, not_reset, tables_of
from lightning_amnesia.training.updates.recomputed import RecomputedUpdates
from lightning_amnesia.training.updates.scrubbing import (
    Updates,
    kept_snapshots,
    recorded_visits,
    scrub,
    usable_coverage,
)
from lightning_amnesia.training.updates.stored import StoredUpdates, Sums
from lightning_amnesia.weights import parameters_of

_NO_REPAIR = Notice(
    "no-repair",
    "There was no repair: the model may be damaged, which can look like forgetting, and buffers such as BatchNorm "
    "statistics still come from all the samples.",
)
_WHOLE_STEPS = Notice(
    "whole-steps",
    "The samples' own gradients could not be recomputed, so their whole stored steps were subtracted. That takes from "
    "their batch-mates too, so the model was then trained on.",
)
_NOTHING_RECORDED = (
    "The model was adopted, so no update of these samples was recorded, and there is nothing to subtract. Leave "
    "`strength` out, and do not set `repair` to 0."
)


def serve(plan: SubtractionPlan, session: Session, repair: float | None, strength: float | None) -> Result:
    """Change the session's model as the options say. One that is None is ours to choose."""
    if repair == 0 and not plan.recomputes:
        details = session.on_first_rank(lambda job: _subtract_stored(job, session.model, plan, strength))
    elif repair == 0:
        details = session.with_passes(partial(_subtract_recomputed, plan, strength))
    elif plan.papers_formula:
        details = session.on_first_rank(lambda job: _subtract_stored(job, session.model, plan, strength))
    else:
        details, recomputed = session.with_passes(partial(_subtract_spared, plan, strength, repair))
        plan = plan if recomputed else plan.fallback or plan
        details = replace(details, steps=plan.subtracted, batch_mates=plan.batch_mates)
    notices = list(plan.notices)
    if plan.too_large and not plan.failures:
        notices.append(Notice("retrain-advised", plan.too_large))
    if repair == 0:
        notices.append(_NO_REPAIR)
    elif repair or not plan.recomputes:
        session.repair(repair)
        notices += [] if plan.recomputes or plan.papers_formula else [_WHOLE_STEPS]
    return Result(details, notices, plan.failures)


def _subtract_stored(job: Job, model: nn.Module, plan: SubtractionPlan, strength: float | None) -> SubtractionDetails:
    """Apply the paper's formula to whole stored steps. It needs no data."""
    coverage = job.changes.coverage = job.samples.stored or job.samples.coverage
    if not plan.papers_formula and (tables := tables_of(model, job.run)):
        job.changes.notices.append(not_reset(tables, "finding them takes the data, and `repair` is 0."))
    return _subtract_whole(job, model, plan, StoredUpdates(job, coverage.serials), strength, OwnRows())


def _subtract_recomputed(plan: SubtractionPlan, strength: float | None, passes: Passes) -> SubtractionDetails:
    """Apply the paper's formula to the samples' own gradients."""
    job = passes.job
    coverage = job.changes.coverage = usable_coverage(passes)
    visits = recorded_visits(job, coverage.samples, coverage.serials)
    if not len(visits[0]):
        raise RequestError(_NOTHING_RECORDED)
    updates = RecomputedUpdates(passes, visits, kept_snapshots(job), tick=lambda: None)
    return _subtract_whole(job, passes.module, plan, updates, strength, find_own_rows(passes))


def _subtract_whole(
    job: Job, model: nn.Module, plan: SubtractionPlan, updates: Updates, strength: float | None, own_rows: OwnRows
) -> SubtractionDetails:
    total, parameters, amount = updates.total(), parameters_of(model), float(strength or 1)
    if gone := total.keys() - parameters.keys():
        raise RequestError(f"The recorded steps changed {min(gone)}, which this model no longer has. Train it anew.")
    scrub(job, updates, partial(_times, amount), own_rows)
    Weights({name: parameters[name] for name in total}).subtract(total, amount)
    own_rows.reset(parameters)
    reset_followers(model, job.run)
    reason = "as asked" if strength else "the paper's formula"
    return SubtractionDetails(plan.subtracted, plan.batch_mates, amount, reason, 0, len(own_rows))


def _times(factor: float, sums: Sums) -> Sums:
    return {name: factor * each for name, each in sums.items()}


def _subtract_spared(
    plan: SubtractionPlan, given_strength: float | None, repair: float | None, passes: Passes
) -> tuple[SubtractionDetails, bool]:
    """Subtract in the spared directions, and correct unless the strength is given. Also say if it recomputed."""
    job, budget = passes.job, passes.budget
    checker = Checker(passes)  # it refuses validation data that cannot be scored, before any work is done
    parts = budget.curvature + 2 * budget.snapshots + budget.corrections(1)
    with tqdm(total=parts, desc="Forgetting", unit="pass", leave=False, disable=not job.settings.progress) as bar:
        own_rows = find_own_rows(passes)
        passes.renew_batch_norm(job.seed)
        subtraction = Subtraction(passes, own_rows, bar)
        if given_strength and not subtraction.updates:
            raise RequestError(_NOTHING_RECORDED)
        strength, reason = (given_strength, "as asked") if given_strength else subtraction.choose_strength()
        subtraction.scrub(given_strength or defaults.SCRUB * strength)
        corrects = not given_strength and subtraction.can_correct
        if corrects:
            subtraction.correct(strength)
        else:
            subtraction.weights.subtract(subtraction.update, strength)
            subtraction.reset_rows()
        reset_followers(passes.module, job.run)  # a teacher that knew the samples would teach them again
        is_final = not repair and subtraction.coverage.recomputes
        if corrects and is_final and budget.share < 1 and False in (each.passed for each in checker.check().values()):
            subtraction.correct_further(Budget(1).corrections(subtraction.own_batches) - subtraction.correction.steps)
            reset_followers(passes.module, job.run)
            job.changes.checks = {}
    steps = subtraction.correction.steps
    job.changes.progress = job.changes.progress._replace(logger_step=job.changes.progress.logger_step + steps)
    details = SubtractionDetails(plan.subtracted, plan.batch_mates, strength, reason, steps, len(own_rows))
    return details, subtraction.coverage.recomputes


def scrub_for_another_method(job: Job, passes: Passes | None) -> None:
    """Take the samples out of the store's old models as a default request would. The receipt says if that fails."""
    cause = job.samples.coverage.obstacle
    job.changes.scrubbed = True
    if job.samples.snapshots and not cause:
        try:
            _scrub_as_by_default(job, passes)
        except RequestError as error:
            cause = str(error)
    if cause and any(snapshot.serial >= job.samples.coverage.first_serial for snapshot in job.samples.snapshots):
        text = f"The old models in the store are as they were, and still hold the samples. {cause}"
        job.changes.notices.append(Notice("old-models-untouched", text))
        job.changes.scrubbed = False


def _scrub_as_by_default(job: Job, passes: Passes | None) -> None:
    if passes and not passes.failure:
        with passes.given_weights():
            subtraction = Subtraction(passes, OwnRows(), tqdm(total=0, disable=True))
            subtraction.scrub(defaults.SCRUB * subtraction.choose_strength()[0])
    elif job.samples.stored and not job.samples.stored.obstacle:  # nothing shows the directions to spare
        scrub(job, StoredUpdates(job, job.samples.stored.serials), partial(_times, defaults.SCRUB), OwnRows())
    else:
        raise RequestError("Snapshots need `data`.")
