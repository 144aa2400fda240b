"""Choosing how far to pull the weights towards the anchor, from what that does to the model's own losses."""

import math
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.loss import fitting_batch_norm, keeping_tensors, probe_loss
from lightning_amnesia.weights import load_tensors, parameters_of

_DEPTHS = 4  # that are tried, in equal steps up to the deepest
_BATCHES = 8  # for each loss; the same ones every time, so that their noise cancels


class PullProbe:
    """Measures the model at points on the line from its weights, at depth 0, to the anchor, at depth 1."""

    def __init__(self, fit: Fit, anchor: Mapping[str, Tensor]) -> None:
        self.fit, self.anchor = fit, anchor
        self._batches = fit.retained_batches(_BATCHES)

    @contextmanager
    def _at(self, depth: float) -> Iterator[None]:
        module, original = self.fit.module, self.fit.original
        parameters = parameters_of(module)
        try:
            with torch.no_grad():
                for name, anchor in self.anchor.items():
                    parameters[name].copy_(original[name].float().lerp(anchor.view(original[name].shape), depth))
            with keeping_tensors(module, self.fit.run):
                yield
        finally:
            load_tensors(module, {name: original[name] for name in self.anchor})

    def training_loss(self, depth: float) -> float:
        """On retained samples, in training mode, as the repair's own losses are. NaN if the module gives none."""
        with self._at(depth):
            losses = [probe_loss(self.fit.module, batch) for batch in self._batches]
        found = [loss for part in self.fit.ranks.gather(losses) for loss in part if not math.isnan(loss)]
        return statistics.fmean(found) if found else math.nan

    def _validation_loss(self, depth: float) -> float:
        module, run = self.fit.module, self.fit.run
        assert self.fit.validator
        with self._at(depth):
            with fitting_batch_norm(module, run) as needed:  # other weights need other statistics
                if needed:
                    probe_loss(module, self._batches[0])
            return self.fit.validator.loss(_BATCHES)

    def _overfitting(self) -> float:
        """How far earlier repairs have lowered the retained loss since training. The pull may take that back."""
        checks = [each.change.checks["retained"] for each in self.fit.job.since_training if each.change.checks]
        losses = [loss for check in checks for loss in (check.before, check.after) if loss is not None]
        return max(losses[0] - losses[-1], 0) if losses else 0

    def choose(self) -> tuple[float, str]:
        """The deepest pull that the model can afford, and the reason.

        Forgetting everybody can lower the validation loss, so the loss on retained samples limits it too.
        """
        step, validates = defaults.DEEPEST_PULL / _DEPTHS, self.fit.validator is not None
        retained, unseen = self.training_loss(0), self._validation_loss(0) if validates else 0
        most_retained = retained + defaults.HARMLESS * max(self.training_loss(1) - retained, 0) + self._overfitting()
        for count in range(_DEPTHS):
            if self.training_loss((count + 1) * step) > most_retained:
                return count * step, "a deeper pull would cost the retained samples too much"
            if validates and not self._validation_loss((count + 1) * step) <= unseen + defaults.LOSS_COST * abs(unseen):
                return count * step, "a deeper pull would cost too much validation loss"
        return defaults.DEEPEST_PULL, "the losses allow the deepest pull"
