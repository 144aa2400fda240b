"""The options of "relabel". Its training code is imported only when it runs, since that needs torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.base import Method, MethodPlan, Result
from lightning_amnesia.methods.options import check_repair

if TYPE_CHECKING:
    from lightning_amnesia.evaluation.batches import Predict
    from lightning_amnesia.methods.session import Session


@dataclass(frozen=True)
class Relabel(Method[MethodPlan]):
    """Continues training, with random wrong labels for the samples."""

    name = "relabel"
    description = "The model was trained on with wrong labels for the data"
    repair: float | None = None  # how long to train, as a fraction of the run's steps
    copies: int | None = None  # how often each sample is shown with a wrong label
    predict: "Predict | None" = None  # `predict(model, batch)` gives (logits, labels) if the model's forward does not

    def __post_init__(self) -> None:
        check_repair(self.repair)
        if self.copies is not None and self.copies < 1:
            raise RequestError(f"`copies` is {self.copies}, which would relabel nothing. Pass 1 or more.")

    def run(self, plan: MethodPlan, session: "Session") -> Result:
        from lightning_amnesia.methods.relabel.labels import Relabelling

        return session.train(Relabelling(self.repair, self.copies, self.predict))
