"""The options of "amnesiac". Its other code is imported only when it runs, since that needs torch."""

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
    """Subtracts the samples' updates in a way that spares other samples, then corrects what is left."""

    name = "amnesiac"
    description = "The data's recorded contribution was subtracted from the model"
    effect = Effect.SUBTRACTED
    repair: float | None = None  # a fraction of the run's steps to train for afterwards; 0 is the paper's formula
    strength: float | None = None  # how many times the samples' spared update to subtract, with no correction

    def __post_init__(self) -> None:
        check_repair(self.repair, may_be_zero=True)
        check_share("strength", self.strength)
        if self.strength == 0:
            raise RequestError(
                "A `strength` of 0 would erase the samples' updates and subtract nothing. Use the method 'finetune'."
            )

    @property
    def trains(self) -> bool:
        return self.repair != 0

    @property
    def obeys_checks(self) -> bool:
        """False for `repair=0`, which asks for the paper's formula whatever its result."""
        return self.trains

    def plan(self, store: DeltaStore, samples: Footprint) -> SubtractionPlan:
        coverage = samples.coverage
        if not self.trains and samples.stored:
            coverage = samples.stored
        return plan_subtraction(store, samples, coverage, self.repair)

    def run(self, plan: SubtractionPlan, session: "Session") -> Result:
        from lightning_amnesia.methods.amnesiac.serving import serve

        return serve(plan, session, self.repair, self.strength)
