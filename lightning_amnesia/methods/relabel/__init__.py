"""The paper's other method: training on with random wrong labels for the samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.base import Method

if TYPE_CHECKING:
    from lightning_amnesia.internals.request_trainer import RequestTrainer
    from lightning_amnesia.requests.context import Context, Outcome
    from lightning_amnesia.requests.request import Request
    from lightning_amnesia.store.manifest import Manifest


class Relabel(Method):
    name = "relabel"
    description = "The model was trained on with wrong labels for the data"
    options = ("repair", "copies", "predict")
    blocks_subtraction = True

    def ignored(self, request: Request, manifest: Manifest) -> Iterator[Notice]:
        yield from super().ignored(request, manifest)
        if request.copies is not None and request.ids.ids_from_batch is not None:
            yield Notice(
                "ignored-option",
                "copies= was ignored: with ids_from_batch, each sample is relabelled as often as the loader gives it.",
            )

    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        from lightning_amnesia.methods.relabel.labels import Relabelling
        from lightning_amnesia.training.fit import fit

        return fit(trainer, context.request.model, Relabelling(context))
