"""Taking the samples' summed update out of the store's old models, and handing it over for the model itself."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor, nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.recording.schedule import nearest_anchor
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.coverage import LOW, Coverage
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.updates import stored
from lightning_amnesia.training.updates.cap import capped, limit_for
from lightning_amnesia.training.updates.own_rows import OwnRows
from lightning_amnesia.training.updates.recomputed import RecomputedUpdates, why_not_recomputable
from lightning_amnesia.training.updates.stored import Sums
from lightning_amnesia.weights import parameters_of

_REPAIR_SNAPSHOTS = 12  # the latest are kept, so that a request's cost stops growing
_UNVISITED = 1e-8  # Adam's denominator for a row that never had a gradient


@dataclass
class Removal:
    """How much of the samples' summed update goes."""

    strength: float
    cautious: bool  # single directions are capped, and old models lose less
    own: OwnRows = field(default_factory=OwnRows)  # these rows are reset instead
    limits: dict[str, float | None] = field(default_factory=dict)  # of the cap, once they are worked out

    @classmethod
    def at(cls, strength: float | None, plain_diffs: bool) -> "Removal":
        """A given strength is taken literally, and so are plain diffs, as in the paper."""
        if strength is None and not plain_diffs:
            return cls(defaults.STRENGTH, cautious=True)
        return cls(float(strength or 1), cautious=False)

    def amount(self, name: str, update: Tensor, weights: Tensor, factor: float = 1) -> Tensor:
        if not update.isfinite().all():
            raise RequestError(
                f"The samples' updates of {name} are not finite: training diverged. Use a checkpoint from before "
                "that, or an exact method."
            )
        if name in self.own.rows:
            self.own.reset({name: (update := update.clone())}, to=0)
        if self.cautious and not self.limits.get(name):
            self.limits[name] = limit_for(weights, update, defaults.CAP)
        return capped(update, self.strength * factor, self.limits.get(name))


@dataclass
class Updates:
    amounts: Sums  # to subtract from the model
    coverage: Coverage  # of what was summed
    sums: Sums  # before strength and cap, if they are estimated
    anchor: Sums  # the anchor's flat weights without the samples' part; empty if there is none


def take_updates(fit: Fit, removal: Removal, with_anchor: bool) -> Updates:
    """One pass over the old models both sums the samples' updates and scrubs them."""
    return _take(fit.job, fit.module, fit, removal, with_anchor)


def take_stored_updates(job: Job, model: nn.Module, removal: Removal) -> Updates:
    """As `take_updates`, for a store of updates. It needs no Trainer and no data."""
    return _take(job, model, None, removal, False)


def scrub_old_models(job: Job, model: nn.Module, fit: Fit | None) -> None:
    """Unless the request has done that already. The receipt says so if it cannot be done."""
    if job.changes.scrubbed is not None or not job.settings.commit:
        return
    cause, job.changes.scrubbed = job.samples.coverage.obstacle, True
    if job.manifest.snapshots and not cause:
        try:
            with isolate_rng():
                _take(job, model, fit, Removal.at(None, job.samples.coverage.plain_diffs), False)
        except RequestError as error:
            cause = str(error)
    if cause and any(snapshot.serial >= job.samples.coverage.first_serial for snapshot in job.manifest.snapshots):
        text = f"The old models in the store are as they were, and still hold the samples. {cause}"
        job.changes.notices.append(Notice("old-models-untouched", text))
        job.changes.scrubbed = False


def _take(job: Job, model: nn.Module, fit: Fit | None, removal: Removal, with_anchor: bool) -> Updates:
    manifest, samples, parameters = job.manifest, job.samples, parameters_of(model)
    first_rank = not (fit and fit.ranks.rank)
    writes, progress = job.settings.commit and first_rank, job.settings.progress and first_rank
    anchor_file = nearest_anchor(manifest.snapshots, samples.lineage, len(samples.training)) if with_anchor else None
    anchor, kept = Sums(), list[Snapshot]()  # those of abandoned branches are not visited, and so go

    def visit(snapshot: Snapshot, state: snapshots.State, updates: Iterator[tuple[str, Tensor]]) -> None:
        changed = (writes or snapshot is anchor_file) and _scrub(job, state, updates, removal)
        if snapshot is anchor_file:
            anchor.update({name: flat.clone() for name, flat in state.weights.items() if name in parameters})
        if changed and writes:
            snapshot = replace(job.transaction.write_snapshot(snapshot.serial, state), gradient=snapshot.gradient)
        kept.append(snapshot)

    coverage = job.changes.coverage = _source(job, fit)
    if fit and coverage.recomputes:
        with fit.given_weights():
            total = RecomputedUpdates(fit).total(visit, progress)
    else:
        total = stored.total(job, coverage.serials, visit, progress)
    if gone := total.keys() - parameters.keys():
        raise RequestError(f"The recorded steps changed {min(gone)}, which this model no longer has. Train it anew.")
    repairs = [one for one in kept if samples.steps["kind"][np.searchsorted(samples.lineage, one.serial)] == REPAIR]
    manifest.snapshots = [one for one in kept if one not in repairs[:-_REPAIR_SNAPSHOTS]]
    manifest.blanking = {name: rows.tolist() for name, rows in removal.own.rows.items()}
    job.changes.scrubbed = True
    sums = {name: each.cpu() for name, each in total.items()} if samples.estimated else Sums()
    amounts = {name: removal.amount(name, total.pop(name), job.original[name]).cpu() for name in list(total)}
    return Updates(amounts, coverage, sums, anchor)


def _source(job: Job, fit: Fit | None) -> Coverage:
    """The samples' own gradients if they can be had. A whole step takes away what its other samples learnt, too."""
    best, fallback = job.samples.coverage, job.samples.stored
    cause = why_not_recomputable(fit) if fit and best.recomputes else None
    if fit and best.recomputes and not cause:
        return best
    if fallback is None or fallback.obstacle:
        causes = [fallback.obstacle] if fallback and fallback.obstacle else []
        raise RequestError(" ".join([*causes, cause or "Snapshots need `data` and a repair."]))
    return fallback


def _scrub(job: Job, state: snapshots.State, updates: Iterator[tuple[str, Tensor]], removal: Removal) -> bool:
    """Take the samples out of one old model. Returns whether it changed."""
    changed, factor = bool(removal.own), defaults.SCRUB if removal.cautious else 1
    for name, update in () if job.samples.scrubbed else updates:
        if name in state.weights and name in job.original:
            state.weights[name].sub_(removal.amount(name, update, job.original[name], factor).view(-1).cpu())
            changed = True
    removal.own.reset(state.weights)
    for slot, denominator in state.denominators.items():
        removal.own.reset({job.manifest.slots[slot][1]: denominator}, to=_UNVISITED)
    return changed


def rebuilt_anchor(fit: Fit, removal: Removal) -> Sums:
    """For a store that kept none: the weights less all later updates, if it still has most of those."""
    job, samples, anchor = fit.job, fit.job.samples, Sums()
    later = samples.lineage[max(1, round(defaults.ANCHOR * len(samples.training))) :]
    present = np.setdiff1d(job.index.updates(later)["serial"], job.manifest.erased)
    if len(present) and len(present) >= LOW * len(later):
        where = samples.lineage, job.start.averaged
        own = stored.sum_of(job, np.setdiff1d(samples.coverage.serials, later), *where)
        for name, moved in stored.sum_of(job, present, *where, job.settings.progress and not fit.ranks.rank).items():
            moved += removal.amount(name, own[name], job.original[name], defaults.SCRUB) if name in own else 0
            anchor[name] = (job.original[name] - moved).float().reshape(-1)
        removal.own.reset(anchor)
    return anchor
