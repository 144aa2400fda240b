"""The repair during which the sum is subtracted."""

import statistics
from collections.abc import Callable

import torch

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.unlearning.context import Context, Outcome
from lightning_amnesia.unlearning.methods.amnesiac.recomputed import RecomputedUpdates
from lightning_amnesia.unlearning.methods.amnesiac.sources import StoredUpdates
from lightning_amnesia.unlearning.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.unlearning.training.fit import fit
from lightning_amnesia.unlearning.training.loop import RequestLoop
from lightning_amnesia.unlearning.training.repair import Repair, reset_followers

_WRECKED = 3  # times the first batch's loss, which is noisy


def subtract(context: Context, trainer: RequestTrainer | None) -> Outcome:
    model = context.request.model
    if trainer:
        return fit(trainer, model, SubtractingRepair(context))
    subtraction = Subtraction(context, model, StoredUpdates(context), 0)
    subtraction.all_at_once()
    reset_followers(model, context.run)
    return Outcome(context.transaction, context.progress, 0, subtraction.notices(), subtraction.details())


class SubtractingRepair(Repair):
    def on_start(self, loop: RequestLoop) -> None:
        super().on_start(loop)
        context = self.context
        recomputed = context.transaction.manifest.keep == "snapshots"
        source = RecomputedUpdates(loop.module, context, loop.sources[0]) if recomputed else StoredUpdates(context)
        self._subtraction = Subtraction(context, loop.module, source, int(self.steps), loop.ranks.rank)
        if not self.steps:
            self._subtraction.all_at_once()

    def before_step(self, loop: RequestLoop, step: int, probe_loss: Callable[[], float]) -> None:
        subtraction = self._subtraction
        if not step:
            subtraction.begin(probe_loss, isinstance(loop.trainer.optimizers[0], (torch.optim.Adam, torch.optim.AdamW)))
        subtracting = not subtraction.done
        subtraction.before_step(step, probe_loss)
        if subtracting:  # a teacher that still knew the samples would teach them again
            reset_followers(loop.module, self.context.run)
        self.rates.scale(self.rate_factor(step) * subtraction.pace)

    def on_end(self, loop: RequestLoop) -> None:
        if not self._subtraction.done:
            raise RequestError(
                f"The repair stopped after {loop.steps} of {self.steps} steps, before all was subtracted. "
                "Remove whatever ends it early."
            )
        if self._subtraction.auto_strength:
            self._refuse_a_wreck(loop)
        super().on_end(loop)
        self.notices += self._subtraction.notices()
        self.details |= self._subtraction.details()

    def _refuse_a_wreck(self, loop: RequestLoop) -> None:
        """A commit cannot be undone, so our own strength must not commit a model far worse than an untrained one."""
        untrained = self.context.run.first_loss or 0
        losses = [loss for part in loop.ranks.gather([float(loss) for loss in loop.losses]) for loss in part]
        if untrained > 0 and losses and (final := statistics.median(losses)) > _WRECKED * untrained:
            raise RequestError(
                f"The repair ended at a training loss of {final:.3g}, against {untrained:.3g} before any training, so "
                "the request was undone. Pass a lower strength or a longer repair, or use method='retrain'."
            )
