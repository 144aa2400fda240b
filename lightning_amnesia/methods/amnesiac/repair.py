"""The repair during which the weights are pulled towards the anchor and the sum is subtracted."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.methods.amnesiac.old_models import source_for
from lightning_amnesia.methods.amnesiac.own_rows import OwnRows, find_own_rows, not_reset, tables_of
from lightning_amnesia.methods.amnesiac.pull import PullProbe
from lightning_amnesia.methods.amnesiac.sources import StoredUpdates
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.requests.context import Context, Outcome
from lightning_amnesia.training.fit import fit, validating
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.repair import Repair, reset_followers

_SCALINGS = 16  # entries that a pull leaves in the index for each parameter, at most
_NO_REPAIR = Notice(
    "no-repair",
    "There was no repair: the model may be damaged, which can look like forgetting, and buffers such as BatchNorm "
    "statistics still come from all the samples.",
)
_NO_ANCHOR = Notice(
    "no-anchor",
    "This store has no anchor and too few updates to rebuild one, so there was no pull. Expect more of the samples to "
    "remain, and run an audit.",
)


def subtract(context: Context, trainer: RequestTrainer | None) -> Outcome:
    model = context.request.model
    if trainer:
        return fit(trainer, model, SubtractingRepair(context))
    subtraction = Subtraction(context, model, StoredUpdates(context), OwnRows())
    tables = tables_of(model, context)
    notices = [_NO_REPAIR, *[not_reset(tables, "finding them takes the data and a repair.")] * bool(tables)]
    details = {"strength": subtraction.strength, "strength_reason": subtraction.reason}
    with validating(context) as figures:
        subtraction.all_at_once()
        reset_followers(model, context.run)
    return Outcome(context.transaction, context.progress, 0, notices, details | {"validation": figures or None})


class SubtractingRepair(Repair):
    """Both come in equal turns, one before each step. A turn of the subtraction waits while the loss is too high."""

    may_extend = True

    def on_start(self, loop: RequestLoop) -> None:
        super().on_start(loop)
        context = self.context
        own = find_own_rows(loop)
        subtraction = self._subtraction = Subtraction(context, loop.module, source_for(loop), own, loop.ranks.rank)
        self.notices += subtraction.notices
        self._turns = max(1, round(defaults.SPREAD * self.steps))
        self._subtracted = 0  # turns
        self._depth, self._limit, self._reasons = 0.0, math.inf, [subtraction.reason]
        self._owed: dict[str, Tensor] = {}  # what half precision has rounded away so far
        if not self.steps:
            subtraction.all_at_once()
            self._subtracted = self._turns
            self.notices.append(_NO_REPAIR)

    def _begin(self, loop: RequestLoop) -> None:
        """At the first step, when the module's own start hooks have run."""
        subtraction, request, manifest = self._subtraction, self.context.request, self.context.transaction.manifest
        papers = (manifest.keep, manifest.attribution) == ("steps", "step")
        choose = request.fade is None and request.strength is None and not papers
        if (choose or request.fade) and not subtraction.anchor:
            subtraction.rebuild_anchor()
            self.notices += [] if subtraction.anchor else [_NO_ANCHOR]
        if subtraction.anchor:
            self._depth = request.fade or 0.0
            probe = PullProbe(loop, subtraction.anchor) if choose or subtraction.auto_strength else None
            if probe and choose:
                self._depth, reason = probe.choose()
                self._reasons.append(reason)
            if probe and subtraction.auto_strength:
                first, anchors = probe.training_loss(self._depth), probe.training_loss(1)
                self._limit = first + defaults.BRAKE * (anchors - first) if anchors > first else math.inf
        parameters = subtraction.parameters
        self._amounts = {
            name: amount.float().to(parameters[name].device) for name, amount in subtraction.amounts.items()
        }
        pulled = subtraction.anchor if self._depth else {}
        self._anchor = {
            name: flat.view(parameters[name].shape).to(parameters[name].device) for name, flat in pulled.items()
        }
        subtraction.amounts, subtraction.anchor = {}, {}
        subtraction.own.reset(parameters)

    def before_step(self, loop: RequestLoop, step: int) -> None:
        super().before_step(loop, step)
        if not step:
            self._begin(loop)
        pulling = step < self._turns and bool(self._anchor)
        # Our own strength leaves the second half of the repair to healing.
        due = self._subtracted < self._turns and (step < self.steps / 2 or not step)
        subtracting = due and not (self._limit < math.inf and loop.running_loss() > self._limit)
        if pulling or subtracting:
            self._take_a_turn(step, pulling, subtracting)
            self._subtracted += subtracting
            reset_followers(loop.module, self.context.run)  # a teacher that knew the samples would teach them again

    @torch.no_grad()
    def _take_a_turn(self, step: int, pulling: bool, subtracting: bool) -> None:
        each = (1 - self._depth) ** (1 / self._turns)
        kept = each ** min(step + 1, self._turns)  # so far: the pull has shrunk the samples' updates too
        for name in self._amounts.keys() | self._anchor.keys():
            parameter = self._subtraction.parameters[name]
            exact = parameter if parameter.element_size() >= 4 else parameter.float() + self._owed.get(name, 0)
            if pulling and name in self._anchor:
                exact.lerp_(self._anchor[name].to(exact.dtype), 1 - each)
            if subtracting and name in self._amounts:
                exact.sub_(self._amounts[name], alpha=(kept if name in self._anchor else 1) / self._turns)
            if exact is not parameter:
                self._owed[name] = exact.sub_(parameter.copy_(exact))
        every = math.ceil(self._turns / _SCALINGS)
        if pulling and step % every == 0:
            self.context.transaction.add_scaling(dict.fromkeys(self._anchor, each ** min(every, self._turns - step)))

    def on_end(self, loop: RequestLoop) -> None:
        subtraction, done = self._subtraction, self._subtracted / self._turns
        if loop.steps < self.steps / 2:
            raise RequestError(
                f"The repair stopped after {loop.steps} of {self.steps} steps, before all was subtracted. "
                "Remove whatever ends it early."
            )
        if subtraction.auto_strength:
            self._refuse_a_wreck(loop)
        subtraction.own.reset(subtraction.parameters)  # again, after the repair's weight decay
        super().on_end(loop)
        if done < 1:
            self._reasons[0] = "as much as the repair could keep up with"
        if done * (1 - self._depth) + self._depth < 1 / 2:
            text = (
                f"The repair could keep up with only {done:.0%} of the subtraction, so much of the samples may remain. "
                "Run an audit, and use method='retrain' if they are still remembered."
            )
            self.notices.append(Notice("partly-subtracted", text))
        found: dict[str, Any] = {"strength": subtraction.strength * done, "fade": round(self._depth, 2)}
        self.details |= found | {"strength_reason": "; ".join(self._reasons), "reset_rows": len(subtraction.own)}

    def _refuse_a_wreck(self, loop: RequestLoop) -> None:
        """A commit cannot be undone, so our own strength must not commit a model that is worse than an untrained one.

        One batch's loss is noisy, so every one of the last batches must be twice as bad.
        """
        untrained = self.context.run.first_loss or 0
        losses = [loss for part in loop.ranks.gather([float(loss) for loss in loop.losses]) for loss in part]
        if untrained > 0 and losses and min(losses) > 2 * untrained:
            raise RequestError(
                f"The repair ended at a training loss of {statistics.median(losses):.3g}, against "
                f"{untrained:.3g} before "
                "any training, so the request was undone. Pass a lower strength or a longer repair, or use "
                "method='retrain'."
            )
