"""The method "auto": which methods to try, and in which order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from lightning_amnesia.methods.amnesiac.method import Amnesiac
from lightning_amnesia.methods.base import Method, MethodPlan
from lightning_amnesia.methods.retrain import Retrain
from lightning_amnesia.methods.rewind import Rewind
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.training.doubts import start_notices

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

_MAX_COST_RATIO = 2  # an exact result may cost this many times as much as an approximate one
_MOMENT = 30  # seconds; an approximation that saves no more than this is not worth it


def is_cheap(store: DeltaStore, exact: MethodPlan, approximate: MethodPlan) -> bool:
    """Return whether the exact method costs little more than the approximate one, or is the only choice."""
    if approximate.obstacle or exact.work <= _MAX_COST_RATIO * approximate.work:
        return True
    seconds_per_step = store.manifest.training.seconds_per_step
    return seconds_per_step is not None and seconds_per_step * (exact.work - approximate.work) <= _MOMENT


def exact_methods(store: DeltaStore, samples: Footprint, retrain: Retrain) -> list[tuple[Method, MethodPlan]]:
    """Return the exact methods that the record allows, with their plans, best first.

    Rewinding is cheaper, so it comes first unless only a retraining can be verified.
    """
    rewind = Rewind(retrain.model_factory)
    rewind_plan = rewind.plan(store, samples)
    retrain_plan = retrain.plan(store, samples)
    if rewind_plan.obstacle or rewind_plan.needs:
        return [(retrain, retrain_plan)]
    avoids_doubtful_start = retrain.model_factory and start_notices(store.manifest.training)
    has_fewer_doubts = rewind_plan.doubts and not retrain_plan.doubts
    if retrain_plan.start and (avoids_doubtful_start or has_fewer_doubts):
        return [(retrain, retrain_plan), (rewind, rewind_plan)]
    return [(rewind, rewind_plan), (retrain, retrain_plan)]


@dataclass(frozen=True)
class Auto:
    """Chooses among "amnesiac", "rewind" and "retrain", and passes each the options that it takes."""

    name: ClassVar[str] = "auto"
    repair: float | None = None
    strength: float | None = None
    model_factory: "Callable[[], LightningModule] | None" = None

    def candidates(self, store: DeltaStore, samples: Footprint) -> list[Method]:
        """Return the methods to try, in order. If none can work, return "amnesiac", whose error says why."""
        amnesiac = Amnesiac(self.repair, self.strength)
        retrain = Retrain(self.model_factory)
        exact = [method for method, _ in exact_methods(store, samples, retrain)]
        if not retrain.plan(store, samples).start:
            exact.remove(retrain)
        if not exact:
            return [amnesiac]
        subtraction = amnesiac.plan(store, samples)
        if subtraction.obstacle:
            return exact
        if is_cheap(store, exact[0].plan(store, samples), subtraction):
            return [exact[0], amnesiac, *exact[1:]]
        return [amnesiac, *exact]
