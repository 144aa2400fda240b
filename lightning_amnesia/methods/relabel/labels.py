"""A repair that shows the samples with random wrong labels."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule

from lightning_amnesia.errors import RequestError
from lightning_amnesia.evaluation.batches import IGNORED, default_predict, labels_of
from lightning_amnesia.internals.frameworks import evaluating
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.methods.amnesiac.old_models import ScrubbingRepair
from lightning_amnesia.requests.context import Context
from lightning_amnesia.samples.source import Source
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.loop import RequestLoop


class Relabelling(ScrubbingRepair):
    """Gives a sample another wrong label at each visit. The user's batch is copied, never changed."""

    title = "Relabelling"
    changes_batches = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        request = context.request
        self.numbers = context.plan.numbers
        self.predict = request.predict or (request.metrics and request.metrics.predict) or default_predict
        self.admitted, self.unmet = set(self.numbers.tolist()), set(self.numbers.tolist())
        self._classes = 0

    def loaders(self, sources: list[Source], trainer: RequestTrainer) -> list[Any]:
        if len(sources) > 1:
            raise RequestError("method='relabel' needs a single loader. Use 'amnesiac' or 'retrain'.")
        sources[0].admit(self.numbers, self.context.request.copies)
        return super().loaders(sources, trainer)

    def on_end(self, loop: RequestLoop) -> None:
        if unmet := set.intersection(*loop.ranks.gather(self.unmet)):
            raise RequestError(
                f"Training did not meet samples {listed(self.context.transaction.registry.ids(sorted(unmet)))}, so "
                "they were not relabelled. Raise repair=..., or put them back in the data."
            )
        super().on_end(loop)

    def on_batch(self, module: LightningModule, batch: Any, numbers: np.ndarray) -> Any:
        labels = labels_of(batch)
        if not self._classes:
            if labels.is_floating_point():
                raise RequestError("method='relabel' needs integer class labels. Use 'amnesiac' or 'retrain'.")
            with torch.no_grad(), evaluating(module):
                outputs = self.predict(module, batch)[0]
            self._classes = max(2, outputs.shape[1] if outputs.ndim > 1 else 1)
        if len(labels) != len(numbers):
            raise RequestError(
                f"A batch of {len(numbers)} samples has {len(labels)} labels, so method='relabel' cannot tell whose "
                "they are. Use 'amnesiac' or 'retrain'."
            )
        places = np.isin(numbers, self.numbers)
        self.unmet -= set(numbers[places].tolist())
        chosen = torch.from_numpy(places).to(labels.device).view(-1, *[1] * (labels.ndim - 1)) & (labels != IGNORED)
        wrong = (labels + torch.randint_like(labels, 1, self._classes, dtype=torch.long)) % self._classes
        labels = torch.where(chosen, wrong.to(labels.dtype), labels)
        if isinstance(batch, Mapping):
            changed: Any = copy.copy(batch)
            changed["labels" if "labels" in batch else "label"] = labels
            return changed
        parts = [batch[0], labels, *batch[2:]]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
