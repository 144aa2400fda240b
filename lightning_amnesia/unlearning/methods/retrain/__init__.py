"""Training a new model without the samples."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.unlearning.methods.base import Method

if TYPE_CHECKING:
    from lightning_amnesia.internals.request_trainer import RequestTrainer
    from lightning_amnesia.store.reader import DeltaStore
    from lightning_amnesia.unlearning.context import Context, Outcome
    from lightning_amnesia.unlearning.plan import Plan
    from lightning_amnesia.unlearning.request import Request


class Retrain(Method):
    name = "retrain"
    options = ("model_factory",)
    from_scratch = True

    def check(self, request: Request) -> None:
        super().check(request)
        if not callable(request.model_factory):
            raise RequestError("method='retrain' needs model_factory=..., a function that makes the untrained model.")

    def erases(self, store: DeltaStore, plan: Plan) -> np.ndarray:
        """Everything: no old update has anything to do with the new weights."""
        return np.setdiff1d(store.index.updates(np.arange(store.manifest.steps))["serial"], store.manifest.erased)

    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        from lightning_amnesia.unlearning.methods.retrain.restart import retrain

        return retrain(context, trainer)
