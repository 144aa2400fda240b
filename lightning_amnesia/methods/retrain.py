"""The method "retrain": training a new model without the samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.base import Method, MethodPlan, Result
from lightning_amnesia.methods.options import check_factory
from lightning_amnesia.store.fits import Order
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.manifest import Effect, RestorePoint, ServedRequest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.training.cost import control_steps
from lightning_amnesia.training.doubts import NOTHING_COMPARED, History, doubt

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.methods.session import Session


@dataclass(frozen=True, kw_only=True)
class RetrainPlan(MethodPlan):
    start: "RestorePoint | Callable[[], LightningModule] | None"  # None if it needs a `model_factory`


@dataclass(frozen=True)
class RetrainDetails:
    skipped_samples: int


@dataclass(frozen=True)
class Retrain(Method[RetrainPlan]):
    """Runs every recorded fit again from the start, without the samples and in a new order."""

    name = "retrain"
    description = "The model was trained again from the start, without the data"
    effect = Effect.EXACT
    from_scratch = True
    model_factory: "Callable[[], LightningModule] | None" = None  # makes the untrained model; by default it's restored

    def __post_init__(self) -> None:
        check_factory(self.model_factory)

    @property
    def needs_weights(self) -> bool:
        return self.model_factory is None

    def adds_to(self, earlier: ServedRequest) -> bool:
        """Run again even after a rewind, since a rewind repeats choices that were made with the samples."""
        return earlier.method != self.name

    def plan(self, store: DeltaStore, samples: Footprint) -> RetrainPlan:
        history = History(store.manifest, store.index, samples)
        point = None if self.model_factory else samples.first_point
        if point and history.missing_parameters(point):
            point = None
        doubts = history.doubts(point, redraws=True)
        if point and not doubts:
            first_fit, _ = history.fits[0]
            if Order.STREAM in history.orders(first_fit):
                doubts = [doubt(NOTHING_COMPARED)]
        return RetrainPlan(
            steps=samples.training_steps,
            overhead=control_steps(int(samples.training_steps)) if point else 0,
            doubts=doubts,
            start=self.model_factory or point,
        )

    def run(self, plan: RetrainPlan, session: "Session") -> Result:
        if plan.start is None:
            raise RequestError(
                "This store has no restore point from before its first step, so the method 'retrain' needs "
                "`model_factory` (--model): a function that makes the untrained model."
            )
        skipped = session.restart(plan.start)
        return Result(RetrainDetails(skipped))
