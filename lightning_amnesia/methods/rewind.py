"""Going back to weights that never saw the samples, and replaying the recorded steps without them."""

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
    point: RestorePoint | None  # to go back to; None if the weights never saw the samples
    lineage: np.ndarray  # the serials of all steps
    replayed: np.ndarray  # and of the training steps after the point
    needs: Notice | None  # what the training's own data cannot give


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
    model_factory: "Callable[[], LightningModule] | None" = None  # makes a new module, if its class alone cannot

    def __post_init__(self) -> None:
        check_factory(self.model_factory)

    def plan(self, store: DeltaStore, samples: Footprint) -> RewindPlan:
        history, point, cause = History(store.manifest, store.index, samples), None, None
        if samples.first_use is not None or history.first_redrawn:
            if (point := next(reversed(history.points()), None)) is None:
                cause = "The store has no restore point from before the samples: it was recorded without them."
                cause = (
                    "A rewind cannot cross the adoption, before which the samples were used."
                    if samples.adopted
                    else cause
                )
            elif missing := history.missing_parameters(point):
                cause = f"{listed(missing)} began to train while restore points were turned off."
        fits = [fit for fit, _ in history.after(point)] if point else []
        if len({len(store.manifest.stages[stage].loaders) for fit in fits if fit.complete for stage in fit.stages}) > 1:
            cause = "The fits to replay drew from different numbers of loaders, and `data` can have only one form."
        replayed = samples.training[samples.training > point.serial] if point else samples.lineage[:0]
        doubts = history.doubts(point) if point else history.unreplayed_doubts()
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
        kept = int((plan.lineage <= point.serial).sum()) if point else len(plan.lineage)
        return Result(RewindDetails(kept, skipped), [] if point else [_NOTHING_TO_REPLAY])
