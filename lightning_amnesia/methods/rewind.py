"""The method "rewind": restoring weights that never saw the samples, and replaying the later steps without them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.base import Method, MethodPlan, Result
from lightning_amnesia.methods.options import check_factory
from lightning_amnesia.store.fits import Order
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Effect, RestorePoint
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.training.cost import control_steps
from lightning_amnesia.training.doubts import History

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.methods.session import Session

_NOTHING_TO_REPLAY = Notice(
    "never-trained",
    "None of the recorded steps that led to these weights held the samples, so there was nothing to replay.",
)
_STREAM = Notice(
    "needs-dataset",
    "Training read a stream, and a rewind must fetch single samples. It needs a DataLoader over a map-style dataset of "
    "the same samples as `data`.",
)


@dataclass(frozen=True, kw_only=True)
class RewindPlan(MethodPlan):
    point: RestorePoint | None  # to restore; None if the weights never saw the samples
    lineage: np.ndarray  # the serials of all steps that led to the given weights
    replayed: np.ndarray  # the serials of the training steps after `point`
    needs: Notice | None  # says what `data` must be, if the run's own loader cannot be replayed


@dataclass(frozen=True)
class RewindDetails:
    rewound_to: int
    skipped_samples: int


@dataclass(frozen=True)
class Rewind(Method[RewindPlan]):
    """Restores weights from before the samples' first use, and replays the later steps without the samples."""

    name = "rewind"
    description = "The model was put back to before the data was first used, and trained again without it"
    effect = Effect.EXACT
    model_factory: "Callable[[], LightningModule] | None" = None  # makes a new module, if its class alone cannot

    def __post_init__(self) -> None:
        check_factory(self.model_factory)

    def plan(self, store: DeltaStore, samples: Footprint) -> RewindPlan:
        history = History(store.manifest, store.index, samples)
        point = None
        cause = None
        if samples.first_use is not None or history.first_redrawn:
            point = next(reversed(history.points()), None)
            cause = _why_not_restorable(history, point, samples.adopted)
        if point:
            fits = [fit for fit, _ in history.after(point)]
            replayed = samples.training[samples.training > point.serial]
            doubts = history.doubts(point)
        else:
            fits = []
            replayed = samples.lineage[:0]
            doubts = history.unreplayed_doubts()
        stages = [store.manifest.stages[stage] for fit in fits if fit.complete for stage in fit.stages]
        if len({len(stage.loaders) for stage in stages}) > 1:
            cause = "The fits to replay drew from different numbers of loaders, and `data` can have only one form."
        return RewindPlan(
            steps=len(replayed) / samples.optimizers,
            overhead=control_steps(len(replayed) // samples.optimizers),
            obstacle=cause and f"{cause} Use the method 'retrain' with `model_factory` (--model), or 'amnesiac'.",
            doubts=doubts,
            point=point,
            lineage=samples.lineage,
            replayed=replayed,
            needs=_STREAM if any(Order.STREAM in history.orders(fit) for fit in fits) else None,
        )

    def run(self, plan: RewindPlan, session: "Session") -> Result:
        point, skipped = session.replay(plan.point, self.model_factory)
        if point is None:
            return Result(RewindDetails(len(plan.lineage), skipped), [_NOTHING_TO_REPLAY])
        kept_steps = int((plan.lineage <= point.serial).sum())
        return Result(RewindDetails(kept_steps, skipped))


def _why_not_restorable(history: History, point: RestorePoint | None, adopted: bool) -> str | None:
    """Return why the weights from before the samples cannot be restored, or None if they can."""
    if point is None and adopted:
        return "A rewind cannot cross the adoption, before which the samples were used."
    if point is None:
        return "The store has no restore point from before the samples: it was recorded without them."
    if missing := history.missing_parameters(point):
        return f"{listed(missing)} began to train while restore points were turned off."
    return None
