"""What a subtraction would take, and what it reports."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.base import MethodPlan
from lightning_amnesia.store.coverage import Coverage
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.training.cost import Budget, repair_steps

_STEPS_PER_UPDATE = 0.25  # reading and summing a stored one
_MOST_STEPS = 0.9  # beyond this share of the steps, subtraction is little more than starting again
_ADOPTED = Notice(
    "estimated",
    "The model was adopted, so the samples' updates from before that were not recorded and cannot be subtracted. "
    "Their margins are only corrected to what we estimate for unseen samples. Expect more of them to remain than with "
    "a record.",
)


@dataclass(frozen=True, kw_only=True)
class SubtractionPlan(MethodPlan):
    subtracted: list[int]  # the steps, counted along the weights' history
    batch_mates: int
    bytes_to_read: int
    recomputes: bool  # the samples' gradients, at snapshots
    papers_formula: bool  # the user asked for plain diffs, so no direction is spared and no row is reset
    too_large: str | None
    notices: list[Notice]
    fallback: "SubtractionPlan | None"  # with whole stored steps, in case the samples have left the data
    failures: list[Notice]


@dataclass(frozen=True)
class StandIns:
    """Some retained samples' advantage over unseen ones, before and after the subtraction of their own updates."""

    count: int
    before: float  # in standard deviations of the unseen samples' margins
    after: float
    interval: float  # either way, for each of them


@dataclass(frozen=True)
class SubtractionDetails:
    steps: list[int]
    batch_mates: int
    strength: float
    strength_reason: str
    corrections: int  # steps
    reset_rows: int
    stand_ins: StandIns | None


def plan_subtraction(
    store: DeltaStore, samples: Footprint, coverage: Coverage, repair: float | None
) -> SubtractionPlan:
    manifest, steps, recomputes, hit = store.manifest, samples.steps, coverage.recomputes, coverage.serials
    budget, notices = Budget.for_run(samples.training_steps), list(coverage.notices)
    if recomputes:
        work = budget.method_work(math.ceil(len(samples.numbers) / samples.batch_size))
        size, share_of_steps = sum(snapshot.size for snapshot in samples.snapshots), 0.0
    else:
        work, share_of_steps = budget.curvature + _STEPS_PER_UPDATE * len(hit), len(hit) / max(len(steps), 1)
        size = sum(manifest.segments[number].update_bytes for number in store.index.updates(hit)["segment"].tolist())
    if coverage.plain_diffs:
        notices.append(_plain_diffs(manifest))
    if samples.adopted:
        notices.append(_ADOPTED)
    return SubtractionPlan(
        steps=0 if recomputes and not repair else repair_steps(samples.training_steps, repair),
        overhead=work,
        obstacle=coverage.obstacle and f"{coverage.obstacle} {_other_methods(samples)}",
        subtracted=np.searchsorted(samples.lineage, hit).tolist(),
        batch_mates=0 if recomputes else _batch_mates(store, hit, samples.numbers),
        bytes_to_read=size,
        recomputes=recomputes,
        papers_formula=not recomputes and manifest.attribution == "step",
        too_large=_why_too_large(share_of_steps, len(samples.numbers) / store.registry.size),
        notices=notices,
        fallback=plan_subtraction(store, samples, samples.stored, repair) if recomputes and samples.stored else None,
        failures=[coverage.shortfall] if coverage.shortfall else [],
    )


def _other_methods(samples: Footprint) -> str:
    exact = "'rewind' and 'retrain' are" if samples.points or samples.first_use is None else "'retrain' is"
    return f"Methods that subtract nothing still work: {exact} exact, 'relabel' and 'finetune' are weaker."


def _plain_diffs(manifest: Manifest) -> Notice:
    kinds = [settings.kind.rpartition(".")[2] for settings in manifest.training.optimizers if settings.kind]
    unreadable = f"we cannot read {' or '.join(kinds) or 'the optimiser'}"
    cause = "attribution='step'" if manifest.attribution == "step" else unreadable
    return Notice(
        "plain-diffs",
        f"The steps are stored as plain diffs ({cause}), as in the paper. Under momentum or Adam, they hold only a "
        "small part of each sample.",
    )


def _why_too_large(share_of_steps: float, share_of_samples: float) -> str | None:
    if share_of_steps <= _MOST_STEPS and share_of_samples <= defaults.LARGE_REQUEST:
        return None
    size = (
        f"{share_of_steps:.0%} of the steps" if share_of_steps > _MOST_STEPS else f"{share_of_samples:.0%} of the data"
    )
    return f"At {size}, this request is too large for subtraction to spare the other samples."


def _batch_mates(store: DeltaStore, hit: np.ndarray, numbers: np.ndarray) -> int:
    shared = np.zeros(store.registry.size, dtype=bool)
    for chunk in store.index:
        is_hit = np.isin(chunk.first + np.arange(len(chunk.steps)), hit)
        shared[chunk.samples[np.repeat(is_hit, chunk.steps["samples"])]] = True
    shared[numbers] = False
    return int(shared.sum())
