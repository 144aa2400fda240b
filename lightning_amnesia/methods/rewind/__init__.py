"""Going back to weights that never met the samples, and replaying the recorded steps without them."""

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


class Rewind(Method):
    name = "rewind"
    description = "The model was put back to before the data was first used, and trained again without it"
    options = ()
    exact = True

    def require(self, plan: Plan, request: Request | None) -> None:
        if plan.route.obstacle:
            raise RequestError(f"{plan.route.obstacle} Use method='retrain' with a model_factory, or 'amnesiac'.")

    def erases(self, store: DeltaStore, plan: Plan) -> np.ndarray:
        """All but those before the restore point: any other may come from weights that knew the samples."""
        return np.setdiff1d(stored_updates(store), plan.route.kept)

    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        from lightning_amnesia.methods.rewind.replay import rewind

        return rewind(context)
