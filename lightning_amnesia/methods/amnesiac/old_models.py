"""Taking the samples out of the store's old models, for a method that subtracts nothing from the model itself."""

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.methods.amnesiac.own_rows import OwnRows
from lightning_amnesia.methods.amnesiac.recomputed import RecomputedUpdates
from lightning_amnesia.methods.amnesiac.sources import StoredUpdates, UpdateSource
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.repair import Repair


def source_for(loop: RequestLoop) -> UpdateSource:
    if loop.context.transaction.manifest.keep == "snapshots":
        return RecomputedUpdates(loop.module, loop.context, loop.sources[0])
    return StoredUpdates(loop.context)


class ScrubbingRepair(Repair):
    def on_start(self, loop: RequestLoop) -> None:
        super().on_start(loop)
        context = self.context
        if not context.request.commit or not context.transaction.manifest.snapshots:
            return
        cause = context.plan.obstacle
        try:
            if not cause:
                with isolate_rng():
                    Subtraction(context, loop.module, source_for(loop), OwnRows(), loop.ranks.rank)
        except RequestError as error:
            cause = str(error)
        if cause and any(
            snapshot.serial >= context.plan.first_serial for snapshot in context.transaction.manifest.snapshots
        ):
            text = f"The old models in the store are as they were, and still hold the samples. {cause}"
            self.notices.append(Notice("old-models-untouched", text))
