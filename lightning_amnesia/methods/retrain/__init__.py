"""Training a new model without the samples."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.base import Method, stored_updates

if TYPE_CHECKING:
    from lightning_amnesia.internals.request_trainer import RequestTrainer
    from lightning_amnesia.requests.context import Context, Outcome
    from lightning_amnesia.requests.plan import Plan
    from lightning_amnesia.requests.request import Request
    from lightning_amnesia.store.reader import DeltaStore


class Retrain(Method):
    name = "retrain"
    description = "The model was trained again from the start, without the data"
    options = ("model_factory",)
    from_scratch = exact = True

    def check(self, request: Request) -> None:
        super().check(request)
        if request.model_factory is not None and not callable(request.model_factory):
            raise RequestError("model_factory must be a function that makes the untrained model.")

    def require(self, plan: Plan, request: Request | None) -> None:
        if request and request.model_factory is None and not plan.can_restart:
            raise RequestError(
                "This store has no restore point from before its first step, so method='retrain' needs "
                "model_factory=..., a function that makes the untrained model."
            )

    def adds_to(self, earlier: Method) -> bool:
        """It may follow a rewind, which repeats choices that were made with the samples."""
        return earlier != self

    def erases(self, store: DeltaStore, plan: Plan) -> np.ndarray:
        """Everything: no old update has anything to do with the new weights."""
        return stored_updates(store)

    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        from lightning_amnesia.methods.retrain.restart import retrain

        return retrain(context, trainer)
