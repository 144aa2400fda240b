"""Scoring a request's model on held batches, through its own step, hooks and precision."""

import math
import statistics
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from torch import Tensor

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import prediction
from lightning_amnesia.evaluation.harm import Measurement
from lightning_amnesia.evaluation.predictions import LossReader, Pair, Predictions
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.attributes import keeping_attributes
from lightning_amnesia.samples.batches import Batch, copy_tensors
from lightning_amnesia.samples.rebatching import Held
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.loss import training_loss
from lightning_amnesia.training.validation import measuring

_SAME_LOSS = 0.25  # the share by which a loss from `forward` may differ from the step's


class Scorer:
    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._uses_forward: bool | None = None  # for a loss that is written by hand

    def each(self, batches: Iterable[Held]) -> Iterator[Measurement]:
        with measuring(self.fit.trainer, self.fit.job):
            for held in batches:
                loss, pairs = self._step(held.batch)
                parts = [Predictions.of(*pair)[: held.own] for pair in pairs]
                yield Measurement(loss, Predictions.joined(parts) if parts else None)

    def measure(self, batches: Iterable[Held]) -> Measurement:
        return joined(list(self.each(batches)))

    def _step(self, batch: Batch) -> tuple[float, list[Pair]]:
        trainer, module = self.fit.trainer, self.fit.module
        batch = trainers.prepare_batch(trainer, copy_tensors(batch))
        with keeping_attributes(module), LossReader() as reader:
            found = training_loss(module, copy_tensors(batch), gradients=False)
        loss = math.nan if found is None else float(found.detach())
        if reader.pairs or self._uses_forward is False:
            return loss, reader.pairs
        with suppress(AmnesiaError, RuntimeError, ValueError, IndexError), trainer.precision_plugin.forward_context():
            pair = prediction(module, batch, None)
            if self._uses_forward is None and not isinstance(pair, Tensor):
                self._uses_forward = math.isclose(np.mean(Predictions.of(*pair).loss), loss, rel_tol=_SAME_LOSS)
            if self._uses_forward and not isinstance(pair, Tensor):
                return loss, [pair]
        self._uses_forward = False
        return loss, []


def joined(parts: list[Measurement]) -> Measurement:
    losses = [part.loss for part in parts if not math.isnan(part.loss)]
    found = [part.predictions for part in parts if part.predictions is not None]
    return Measurement(statistics.fmean(losses) if losses else math.nan, Predictions.joined(found) if found else None)
