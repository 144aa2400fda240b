"""The options and the plan of subtraction."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.amnesiac.plan import SubtractionPlan, plan_subtraction
from lightning_amnesia.methods.base import Method, Result
from lightning_amnesia.methods.options import check_repair, check_share
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.manifest import Effect
from lightning_amnesia.store.reader import DeltaStore

if TYPE_CHECKING:
    from lightning_amnesia.methods.session import Session


@dataclass(frozen=True)
class Amnesiac(Method[SubtractionPlan]):
    """Subtracts the samples' share and repairs. An option that is left out is ours to choose."""

    name = "amnesiac"
    description = "The data's recorded contribution was subtracted, and the model was repaired without it"
    effect = Effect.SUBTRACTED
    repair: float | None = None  # the share of the training steps to train on for; 0 only subtracts
    strength: float | None = None  # the share of the recorded sum to subtract
    fade: float | None = (
        None  # how far to pull the weights towards the anchor, an early model; 0 if `strength` is given
    )

    def __post_init__(self) -> None:
        check_repair(self.repair, may_be_zero=True)
        check_share("strength", self.strength)
        check_share("fade", self.fade, below=1)
        if self.strength == 0:
            raise RequestError(
                "A `strength` of 0 would erase the samples' updates and subtract nothing. Use the method 'finetune'."
            )
        if self.fade and self.repair == 0:
            raise RequestError("Only the repair after a subtraction pulls towards the anchor. Leave `fade` out.")

    @property
    def trains(self) -> bool:
        return self.repair != 0

    @property
    def obeys_checks(self) -> bool:
        """Without a repair it is the paper's formula, which is taken as it comes."""
        return self.trains

    def plan(self, store: DeltaStore, samples: Footprint) -> SubtractionPlan:
        return plan_subtraction(store, samples, samples.coverage if self.trains else samples.stored or samples.coverage)

    def run(self, plan: SubtractionPlan, session: "Session") -> Result:
        from lightning_amnesia.methods.amnesiac.repair import SubtractingRepair, subtract_without_data

        if self.trains or plan.recomputes:
            return session.train(SubtractingRepair(plan, self.repair, self.strength, self.fade))
        return subtract_without_data(plan, session, self.strength)
