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

_WORTH_IT = 2  # an exact result may cost this many times an approximate one
_MOMENT = 30  # seconds; nobody wants an approximation to save so little


def is_cheap(store: DeltaStore, exact: MethodPlan, approximate: MethodPlan) -> bool:
    each = store.manifest.training.seconds_per_step
    quick = each is not None and each * (exact.work - approximate.work) <= _MOMENT
    return quick or bool(approximate.obstacle) or exact.work <= _WORTH_IT * approximate.work


def exact_methods(store: DeltaStore, samples: Footprint, retrain: Retrain) -> list[tuple[Method, MethodPlan]]:
    """Those that the record does not rule out. The cheaper one comes first, unless only the other can be verified."""
    method = Rewind(retrain.model_factory)
    rewind, again = method.plan(store, samples), retrain.plan(store, samples)
    if rewind.obstacle or rewind.needs:
        return [(retrain, again)]
    escapes_the_start = retrain.model_factory and start_notices(store.manifest.training)
    found: list[tuple[Method, MethodPlan]] = [(method, rewind), (retrain, again)]
    return found[::-1] if again.start and (escapes_the_start or (rewind.doubts and not again.doubts)) else found


@dataclass(frozen=True)
class Auto:
    """Chooses among "amnesiac", "rewind" and "retrain", and hands each its own options."""

    name: ClassVar[str] = "auto"
    repair: float | None = None
    strength: float | None = None
    model_factory: "Callable[[], LightningModule] | None" = None

    def candidates(self, store: DeltaStore, samples: Footprint) -> list[Method]:
        """If nothing can serve the samples, subtraction is left to say why."""
        amnesiac, retrain = Amnesiac(self.repair, self.strength), Retrain(self.model_factory)
        exact = [
            method
            for method, _ in exact_methods(store, samples, retrain)
            if method is not retrain or retrain.plan(store, samples).start
        ]
        subtraction = amnesiac.plan(store, samples)
        approximate: list[Method] = [] if subtraction.obstacle and exact else [amnesiac]
        if exact and is_cheap(store, exact[0].plan(store, samples), subtraction):
            return [exact[0], *approximate, *exact[1:]]
        return [*approximate, *exact]
