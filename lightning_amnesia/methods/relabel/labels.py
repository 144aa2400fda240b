"""A repair that trains on the forgotten samples too, with random wrong labels."""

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
    """Gives each forgotten sample a new wrong label whenever it is drawn."""

    title = "Relabelling"
    changes_batches = True
    trains_on_samples = True

    def __init__(self, share: float | None, copies: int | None, predict: Predict | None) -> None:
        super().__init__(share)
        self.copies = copies
        self.predict = predict
        self._class_count = 0  # found at the first batch

    def loaders(self, fit: Fit) -> list[Iterable[Batch]]:
        if len(fit.sources) > 1:
            raise RequestError("The method 'relabel' needs a single loader. Use 'amnesiac' or 'retrain'.")
        self._numbers = np.array(list(fit.samples))
        self._not_yet_drawn = set(fit.samples)
        fit.sources[0].admit(self._numbers, self.copies)
        return super().loaders(fit)

    def on_end(self, fit: Fit) -> Result:
        if never_drawn := set.intersection(*fit.ranks.gather(self._not_yet_drawn)):
            raise RequestError(
                f"Training never drew samples {listed(map(fit.samples.get, sorted(never_drawn)))}, so they were not "
                "relabelled. Raise `repair`, or put them back in the data."
            )
        super().on_end(fit)
        if self.copies and fit.sources[0].pass_length() is None:
            return Result(notices=[_COPIES_IGNORED])
        return Result()

    def on_batch(self, fit: Fit, batch: Batch, numbers: np.ndarray) -> Batch:
        labels = labels_of(batch)
        if not self._class_count:
            if labels.is_floating_point():
                raise RequestError("The method 'relabel' needs integer class labels. Use 'amnesiac' or 'retrain'.")
            self._class_count = self._count_classes(fit, batch)
        if len(labels) != len(numbers):
            raise RequestError(
                f"A batch of {len(numbers)} samples has {len(labels)} labels, so relabelling cannot tell whose "
                "they are. Use 'amnesiac' or 'retrain'."
            )
        is_forgotten = np.isin(numbers, self._numbers)
        self._not_yet_drawn -= set(numbers[is_forgotten].tolist())
        row_mask = torch.from_numpy(is_forgotten).to(labels.device).view(-1, *[1] * (labels.ndim - 1))
        shifts = torch.randint_like(labels, 1, self._class_count, dtype=torch.long)
        wrong = ((labels + shifts) % self._class_count).to(labels.dtype)
        return _with_labels(batch, torch.where(row_mask & (labels != IGNORED), wrong, labels))

    def _count_classes(self, fit: Fit, batch: Batch) -> int:
        """Return the number of the model's logits. A single logit stands for two classes."""
        predict = self.predict or (fit.metrics and fit.metrics.predict) or default_predict
        with torch.no_grad(), evaluating(fit.module):
            logits = predict(fit.module, batch)[0]
        return max(2, logits.shape[1]) if logits.ndim > 1 else 2


def _with_labels(batch: Batch, labels: torch.Tensor) -> Batch:
    """Return a copy of the batch with other labels. The user's batch stays as it is."""
    if isinstance(batch, Mapping):
        changed: Batch = copy.copy(batch)
        changed["labels" if "labels" in batch else "label"] = labels
        return changed
    parts = [batch[0], labels, *batch[2:]]
    is_named_tuple = hasattr(batch, "_fields")
    return type(batch)(*parts) if is_named_tuple else type(batch)(parts)
