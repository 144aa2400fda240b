"""Training on without the samples."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.base import Method

if TYPE_CHECKING:
    from lightning_amnesia.internals.request_trainer import RequestTrainer
    from lightning_amnesia.requests.context import Context, Outcome
    from lightning_amnesia.requests.plan import Plan
    from lightning_amnesia.store.reader import DeltaStore

_WEAK = Notice(
    "weak-method", "Fine-tuning alone removes little of a sample. method='amnesiac' or 'retrain' can follow."
)


class Finetune(Method):
    name = "finetune"
    description = "The model was trained on without the data"
    weak = True
    options = ("repair",)

    def adds_to(self, earlier: Method) -> bool:
        return False

    def erases(self, store: DeltaStore, plan: Plan) -> np.ndarray:
        """Nothing, so that subtraction can follow."""
        return np.arange(0)

    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        from lightning_amnesia.methods.amnesiac.old_models import ScrubbingRepair
        from lightning_amnesia.training.fit import fit

        outcome = fit(trainer, context.request.model, ScrubbingRepair(context))
        outcome.notices.append(_WEAK)
        return outcome
