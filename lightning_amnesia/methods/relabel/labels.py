"""A repair that shows the samples with random wrong labels."""

import copy
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.evaluation.batches import Predict, default_predict, labels_of
from lightning_amnesia.evaluation.terms import IGNORED
from lightning_amnesia.internals.frameworks import evaluating
from lightning_amnesia.methods.base import Result
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.repair import Repair

_COPIES_IGNORED = Notice(
    "ignored-option",
    "`copies` was ignored: with `ids_from_batch`, each sample is relabelled as often as the loader gives it.",
    loud=True,
)


class Relabelling(Repair):
    """Gives a sample another wrong label at each visit. The user's batch is copied, never changed."""

    title = "Relabelling"
    changes_batches = trains_on_samples = True

    def __init__(self, share: float | None, copies: int | None, predict: Predict | None) -> None:
        super().__init__(share)
        self.copies, self.predict, self._classes = copies, predict, 0

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        if len(fit.sources) > 1:
            raise RequestError("The method 'relabel' needs a single loader. Use 'amnesiac' or 'retrain'.")
        self._numbers, self._waiting = np.array(list(fit.samples)), set(fit.samples)
        fit.sources[0].admit(self._numbers, self.copies)
        return super().loaders(fit)

    def on_end(self, fit: Fit) -> Result:
        if waiting := set.intersection(*fit.ranks.gather(self._waiting)):
            raise RequestError(
                f"Training never drew samples {listed(map(fit.samples.get, sorted(waiting)))}, so they were not "
                "relabelled. Raise `repair`, or put them back in the data."
            )
        super().on_end(fit)
        return Result(notices=[_COPIES_IGNORED] if self.copies and fit.sources[0].pass_length() is None else [])

    def on_batch(self, fit: Fit, batch: Batch, numbers: np.ndarray) -> Batch:
        labels = labels_of(batch)
        if not self._classes:
            if labels.is_floating_point():
                raise RequestError("The method 'relabel' needs integer class labels. Use 'amnesiac' or 'retrain'.")
            with torch.no_grad(), evaluating(fit.module):
                predict = self.predict or (fit.metrics and fit.metrics.predict) or default_predict
                outputs = predict(fit.module, batch)[0]
            self._classes = max(2, outputs.shape[1] if outputs.ndim > 1 else 1)
        if len(labels) != len(numbers):
            raise RequestError(
                f"A batch of {len(numbers)} samples has {len(labels)} labels, so relabelling cannot tell whose "
                "they are. Use 'amnesiac' or 'retrain'."
            )
        places = np.isin(numbers, self._numbers)
        self._waiting -= set(numbers[places].tolist())
        chosen = torch.from_numpy(places).to(labels.device).view(-1, *[1] * (labels.ndim - 1)) & (labels != IGNORED)
        wrong = (labels + torch.randint_like(labels, 1, self._classes, dtype=torch.long)) % self._classes
        labels = torch.where(chosen, wrong.to(labels.dtype), labels)
        if isinstance(batch, Mapping):
            changed: Batch = copy.copy(batch)
            changed["labels" if "labels" in batch else "label"] = labels
            return changed
        parts = [batch[0], labels, *batch[2:]]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
