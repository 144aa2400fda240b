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
from lightning_amnesia.training.cost import repair_steps

_PROBES = 20  # steps' worth of forward passes, to choose the pull
_STEPS_PER_UPDATE = 0.25  # reading and summing a stored one
_MOST_STEPS = 0.9  # beyond this share of the steps, subtraction is little more than starting again
ESTIMATED = Notice(
    "estimated",
    "The model was adopted, so the samples' updates from before that were not recorded, and are estimated. Expect more "
    "of them to remain than with a record.",
)


@dataclass(frozen=True, kw_only=True)
class SubtractionPlan(MethodPlan):
    subtracted: list[int]  # the steps, counted along the weights' history
    batch_mates: int
    bytes_to_read: int
    recomputes: bool  # the samples' gradients, at snapshots
    plain_diffs: bool
    papers_formula: bool  # the user asked for plain diffs, so there is no pull and no row is reset
    guessed_anchor: bool  # it lies on the way from a start that was not the model's, and a pull would only add noise
    too_large: str | None
    notices: list[Notice]
    fallback: "SubtractionPlan | None"  # with whole stored steps, in case the samples have left the data
    failures: list[Notice]


@dataclass(frozen=True)
class SubtractionDetails:
    steps: list[int]
    batch_mates: int
    strength: float
    strength_reason: str
    fade: float
    reset_rows: int


def plan_subtraction(store: DeltaStore, samples: Footprint, coverage: Coverage) -> SubtractionPlan:
    manifest, steps, recomputes, hit = store.manifest, samples.steps, coverage.recomputes, coverage.serials
    if recomputes:  # each snapshot runs the samples' batches for the visits on either side of it
        batches = math.ceil(len(samples.numbers) * max(1, steps["batches"].sum()) / max(1, steps["samples"].sum()))
        reading: float = len(manifest.snapshots) * (2 * batches + 1)
        size, share_of_steps = sum(snapshot.size for snapshot in manifest.snapshots), 0.0
    else:
        reading, share_of_steps = _STEPS_PER_UPDATE * len(hit), len(hit) / max(len(steps), 1)
        size = sum(manifest.segments[number].update_bytes for number in store.index.updates(hit)["segment"].tolist())
    return SubtractionPlan(
        steps=repair_steps(samples.training_steps, None),
        overhead=_PROBES + reading,
        obstacle=coverage.obstacle and f"{coverage.obstacle} {_other_methods(samples)}",
        subtracted=np.searchsorted(samples.lineage, hit).tolist(),
        batch_mates=0 if recomputes else _batch_mates(store, hit, samples.numbers),
        bytes_to_read=size,
        recomputes=recomputes,
        plain_diffs=coverage.plain_diffs,
        papers_formula=not recomputes and manifest.attribution == "step",
        guessed_anchor=samples.adoption is not None and samples.adoption.checkpoints < len(defaults.WAYS),
        too_large=_why_too_large(share_of_steps, len(samples.numbers) / store.registry.size),
        notices=[*coverage.notices, *[_plain_diffs(manifest)] * coverage.plain_diffs, *[ESTIMATED] * samples.estimated],
        fallback=plan_subtraction(store, samples, samples.stored) if recomputes and samples.stored else None,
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
        f"The steps are stored as plain diffs ({cause}), and subtracted in full as in the paper. Under momentum or "
        "Adam, they hold only a small part of each sample.",
    )


def _why_too_large(share_of_steps: float, share_of_samples: float) -> str | None:
    if share_of_steps <= _MOST_STEPS and share_of_samples <= defaults.LARGE_REQUEST:
        return None
    size = (
        f"{share_of_steps:.0%} of the steps" if share_of_steps > _MOST_STEPS else f"{share_of_samples:.0%} of the data"
    )
    return (
        f"At {size}, this request is too large for subtraction with a short repair. "
        "For a whole class, the method 'relabel' is a cheaper way out."
    )


def _batch_mates(store: DeltaStore, hit: np.ndarray, numbers: np.ndarray) -> int:
    shared = np.zeros(store.registry.size, dtype=bool)
    for chunk in store.index:
        is_hit = np.isin(chunk.first + np.arange(len(chunk.steps)), hit)
        shared[chunk.samples[np.repeat(is_hit, chunk.steps["samples"])]] = True
    shared[numbers] = False
    return int(shared.sum())
