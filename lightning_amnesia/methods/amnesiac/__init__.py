"""Subtracting the samples' updates, and repairing the model meanwhile."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods.base import Method

if TYPE_CHECKING:
    from lightning_amnesia.internals.request_trainer import RequestTrainer
    from lightning_amnesia.requests.context import Context, Outcome
    from lightning_amnesia.requests.plan import Plan
    from lightning_amnesia.requests.request import Request
    from lightning_amnesia.store.manifest import Manifest


class Amnesiac(Method):
    name = "amnesiac"
    description = "The data's recorded contribution was subtracted, and the model was repaired without it"
    options = ("repair", "strength", "fade")
    subtracts = True

    def check(self, request: Request) -> None:
        super().check(request)
        if request.strength == 0:
            raise RequestError("strength=0 would erase the samples' rows and subtract nothing. Use method='finetune'.")

    def require(self, plan: Plan, request: Request | None) -> None:
        plan.require_subtraction()

    def trains(self, request: Request, manifest: Manifest) -> bool:
        """Gradients are recomputed inside a Trainer even without a repair."""
        return request.repair != 0 or manifest.keep == "snapshots"

    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        from lightning_amnesia.methods.amnesiac.repair import subtract

        plan = context.plan
        outcome = subtract(context, trainer)
        notices = plan.subtraction_notices
        if plan.too_large and all(notice.code != "low-coverage" for notice in notices):
            notices = [*notices, Notice("retrain-advised", plan.advice)]
        outcome.notices[:0] = notices
        outcome.details |= {"steps": plan.steps, "batch_mates": plan.batch_mates}
        return outcome
