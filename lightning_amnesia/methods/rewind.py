"""Going back to weights that never saw the samples, and replaying the recorded steps without them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.base import Method, MethodPlan, Result
from lightning_amnesia.methods.restore_points import doubts_about, missing_parameters, steered_by
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Effect, RestorePoint
from lightning_amnesia.store.reader import DeltaStore

if TYPE_CHECKING:
    from lightning_amnesia.methods.session import Session

_NOTHING_TO_REPLAY = Notice(
    "never-trained",
    "None of the recorded steps that led to these weights held the samples, so there was nothing to replay.",
)


@dataclass(frozen=True, kw_only=True)
class RewindPlan(MethodPlan):
    point: RestorePoint | None  # to go back to; None if the weights never saw the samples
    kept: int  # the steps that lead to it
    replayed: np.ndarray  # the serials of the training steps after it


@dataclass(frozen=True)
class RewindDetails:
    rewound_to: int
    skipped_samples: int


@dataclass(frozen=True)
class Rewind(Method[RewindPlan]):
    """Replays the recorded steps from before the samples' first use."""

    name = "rewind"
    description = "The model was put back to before the data was first used, and trained again without it"
    effect = Effect.EXACT

    def plan(self, store: DeltaStore, samples: Footprint) -> RewindPlan:
        point, lineage, cause = None, samples.lineage, None
        if samples.first_use is not None and not samples.points:
            cause = "The store has no restore point from before the samples: it was recorded without them."
        elif samples.first_use is not None:
            point = samples.points[-1]
            if missing := missing_parameters(store, point):
                cause = f"{listed(missing)} began to train while restore points were turned off."
        replayed = samples.training[samples.training > point.serial] if point else lineage[:0]
        return RewindPlan(
            steps=len(replayed) / samples.optimizers,
            obstacle=cause and f"{cause} Use the method 'retrain' with `model_factory` (--model), or 'amnesiac'.",
            doubts=_steering(store, samples, replayed) + (doubts_about(store, point) if point else []),
            point=point,
            kept=int((lineage <= point.serial).sum()) if point else len(lineage),
            replayed=replayed,
        )

    def run(self, plan: RewindPlan, session: "Session") -> Result:
        skipped = session.replay(plan.point, plan.replayed)
        return Result(RewindDetails(plan.kept, skipped), [] if plan.point else [_NOTHING_TO_REPLAY])


def _steering(store: DeltaStore, samples: Footprint, replayed: np.ndarray) -> list[Notice]:
    """A sample that was never trained on may have been validated on all along."""
    steering = steered_by(store, samples.lineage)
    if steering and store.index.seen(samples.lineage, store.registry.size)[samples.numbers].all():
        steering = steered_by(store, replayed)
    text = (
        f"{' and '.join(steering)} shaped the recorded run, and may have gone by the samples. A rewind keeps those "
        "choices, so it is not exact in that respect."
    )
    return [Notice("not-exact", text)] if steering else []
