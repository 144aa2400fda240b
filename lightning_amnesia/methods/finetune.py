"""The method "finetune": more training, on the retained data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.base import Method, MethodPlan, Result
from lightning_amnesia.methods.options import check_repair
from lightning_amnesia.store.manifest import Effect, ServedRequest

if TYPE_CHECKING:
    from lightning_amnesia.methods.session import Session


@dataclass(frozen=True)
class Finetune(Method[MethodPlan]):
    """Continues training without the samples. That removes little of them."""

    name = "finetune"
    description = "The model was trained on without the data"
    effect = Effect.WEAK
    repair: float | None = None  # how long to train, as a fraction of the run's steps

    def __post_init__(self) -> None:
        check_repair(self.repair)

    def adds_to(self, earlier: ServedRequest) -> bool:
        return False

    def run(self, plan: MethodPlan, session: "Session") -> Result:
        session.repair(self.repair)
        text = "Fine-tuning alone removes little of a sample. The method 'amnesiac' or 'retrain' can follow."
        return Result(notices=[Notice("weak-method", text)])
