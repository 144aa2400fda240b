"""The paper's other method: training on with random wrong labels for the samples."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_amnesia.errors import RequestError
from lightning_amnesia.evaluation.batches import IGNORED, Predict, default_predict, labels_of
from lightning_amnesia.frameworks import evaluating

_COPIES = 4
_MOST_OF_A_BATCH = 0.25


def copies_for(samples: int, drawn: int, dataset: int) -> int:
    """How often each sample is inserted: as often as any other is drawn, and a few times if there is room."""
    return max(1, round(drawn / dataset), min(_COPIES, int(_MOST_OF_A_BATCH * drawn / samples)))


class Relabeller:
    """Gives a sample another wrong label at each visit. The user's batch is copied, never changed."""

    def __init__(self, numbers: np.ndarray, predict: Predict | None) -> None:
        self.numbers, self.predict = numbers, predict or default_predict
        self.unmet = set(numbers.tolist())
        self._classes = 0

    def __call__(self, module: Any, batch: Any, held: np.ndarray) -> Any:
        labels = labels_of(batch)
        if not self._classes:
            if labels.is_floating_point():
                raise RequestError("method='relabel' needs integer class labels. Use 'amnesiac' or 'retrain'.")
            with torch.no_grad(), evaluating(module):
                outputs = self.predict(module, batch)[0]
            self._classes = max(2, outputs.shape[1] if outputs.ndim > 1 else 1)
        if len(labels) != len(held):
            raise RequestError(
                f"A batch of {len(held)} samples has {len(labels)} labels, so method='relabel' cannot tell whose "
                "they are. Use 'amnesiac' or 'retrain'."
            )
        rows = np.isin(held, self.numbers)
        self.unmet -= set(held[rows].tolist())
        chosen = torch.from_numpy(rows).to(labels.device).view(-1, *[1] * (labels.ndim - 1)) & (labels != IGNORED)
        wrong = (labels + torch.randint_like(labels, 1, self._classes, dtype=torch.long)) % self._classes
        labels = torch.where(chosen, wrong.to(labels.dtype), labels)
        if isinstance(batch, Mapping):
            changed: Any = copy.copy(batch)
            changed["labels" if "labels" in batch else "label"] = labels
            return changed
        parts = [batch[0], labels, *batch[2:]]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
