"""The repair during which the weights are pulled towards the anchor and the sum is subtracted."""

import math
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods.amnesiac.plan import SubtractionDetails, SubtractionPlan
from lightning_amnesia.methods.amnesiac.pull import PullProbe
from lightning_amnesia.methods.base import Result
from lightning_amnesia.methods.session import Session
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.repair import Repair, reset_followers
from lightning_amnesia.training.updates.own_rows import OwnRows, find_own_rows, not_reset, tables_of
from lightning_amnesia.training.updates.removal import Removal, rebuilt_anchor, take_updates
from lightning_amnesia.weights import parameters_of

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


def subtract_without_data(plan: SubtractionPlan, session: Session, strength: float | None) -> Result:
    removal, notices = Removal.at(strength, plan.plain_diffs), [_NO_REPAIR]
    _subtract(session.model, session.stored_updates(removal))
    reset_followers(session.model, session.run)
    if not plan.papers_formula and (tables := tables_of(session.model, session.run)):
        notices.append(not_reset(tables, "finding them takes the data and a repair."))
    details = SubtractionDetails(plan.subtracted, plan.batch_mates, removal.strength, _reason(plan, strength), 0.0, 0)
    return _result(plan, details, notices, [])


@torch.no_grad()
def _subtract(model: nn.Module, amounts: Mapping[str, Tensor]) -> None:
    parameters = parameters_of(model)
    for name, amount in amounts.items():
        parameters[name].copy_(parameters[name].to(amount.device) - amount)


def _reason(plan: SubtractionPlan, strength: float | None) -> str:
    return "as asked" if strength else "the paper's formula" if plan.plain_diffs else "the default"


def _result(
    plan: SubtractionPlan, details: SubtractionDetails, notices: list[Notice], failures: list[Notice]
) -> Result:
    advice = [Notice("retrain-advised", plan.too_large)] if plan.too_large and not plan.failures else []
    return Result(details, [*plan.notices, *advice, *notices], [*plan.failures, *failures])


class SubtractingRepair(Repair):
    """Both come in equal turns, one before each step. A turn of the subtraction waits while the loss is too high."""

    may_extend = True

    def __init__(self, plan: SubtractionPlan, share: float | None, strength: float | None, fade: float | None) -> None:
        super().__init__(share)
        self.plan, self.fade, self.removal = plan, fade, Removal.at(strength, plan.plain_diffs)
        self._chooses_pull = fade is None and strength is None and not plan.papers_formula
        self._reasons, self._notices = [_reason(plan, strength)], list[Notice]()
        self._subtracted = 0  # turns
        self._depth, self._limit = 0.0, math.inf  # of the pull, and of the loss
        self._owed: dict[str, Tensor] = {}  # what half precision has rounded away so far

    def on_start(self, fit: Fit) -> None:
        super().on_start(fit)
        self.removal.own = OwnRows() if self.plan.papers_formula else find_own_rows(fit)
        updates = take_updates(fit, self.removal, with_anchor=self.share != 0)
        self._amounts, self._anchor, self._parameters = updates.amounts, updates.anchor, parameters_of(fit.module)
        self._turns = max(1, round(defaults.SPREAD * self.planned))
        if not self.planned:
            _subtract(fit.module, self._amounts)
            self._subtracted = self._turns
            self._notices.append(_NO_REPAIR)

    def _begin(self, fit: Fit) -> None:
        """At the first step, when the module's own start hooks have run."""
        parameters, cautious = self._parameters, self.removal.cautious
        if (self._chooses_pull or self.fade) and not self._anchor:
            self._anchor = rebuilt_anchor(fit, self.removal)
            if not self._anchor:
                self._notices.append(_NO_ANCHOR)
        if self._anchor:
            self._depth = self.fade or 0.0
            probe = PullProbe(fit, self._anchor) if self._chooses_pull or cautious else None
            if probe and self._chooses_pull:
                self._depth, reason = probe.choose()
                self._reasons.append(reason)
            if probe and cautious:
                first, anchors = probe.training_loss(self._depth), probe.training_loss(1)
                self._limit = first + defaults.BRAKE * (anchors - first) if anchors > first else math.inf
        self._amounts = {name: amount.float().to(parameters[name].device) for name, amount in self._amounts.items()}
        pulled = self._anchor.items() if self._depth else ()
        self._anchor = {name: flat.view(parameters[name].shape).to(parameters[name].device) for name, flat in pulled}
        self.removal.own.reset(parameters)

    def before_step(self, fit: Fit, step: int) -> None:
        super().before_step(fit, step)
        if not step:
            self._begin(fit)
        pulling = step < self._turns and bool(self._anchor)
        # The second half of the repair is left to healing.
        due = self._subtracted < self._turns and (step < self.planned / 2 or not step)
        subtracting = due and not (self._limit < math.inf and fit.running_loss() > self._limit)
        if pulling or subtracting:
            self._take_a_turn(fit, step, pulling, subtracting)
            self._subtracted += subtracting
            reset_followers(fit.module, fit.run)  # a teacher that knew the samples would teach them again

    @torch.no_grad()
    def _take_a_turn(self, fit: Fit, step: int, pulling: bool, subtracting: bool) -> None:
        each = (1 - self._depth) ** (1 / self._turns)
        kept = each ** min(step + 1, self._turns)  # so far: the pull has shrunk the samples' updates too
        for name in self._amounts.keys() | self._anchor.keys():
            parameter = self._parameters[name]
            wide = parameter if parameter.element_size() >= 4 else parameter.float() + self._owed.get(name, 0)
            if pulling and name in self._anchor:
                wide.lerp_(self._anchor[name].to(wide.dtype), 1 - each)
            if subtracting and name in self._amounts:
                wide.sub_(self._amounts[name], alpha=(kept if name in self._anchor else 1) / self._turns)
            if wide is not parameter:
                self._owed[name] = wide.sub_(parameter.copy_(wide))
        every = math.ceil(self._turns / _SCALINGS)
        if pulling and step % every == 0:
            fit.note_scaling(dict.fromkeys(self._anchor, each ** min(every, self._turns - step)))

    def on_end(self, fit: Fit) -> Result:
        plan, removal, done, failures = self.plan, self.removal, self._subtracted / self._turns, []
        if fit.steps < self.planned / 2:
            raise RequestError(
                f"The repair stopped after {fit.steps} of {self.planned} steps, before all was subtracted. "
                "Remove whatever ends it early."
            )
        if removal.cautious:
            self._refuse_a_wreck(fit)
        removal.own.reset(self._parameters)  # again, after the repair's weight decay
        super().on_end(fit)
        if done < 1:
            self._reasons[0] = "as much as the repair could keep up with"
        if done * (1 - self._depth) + self._depth < 1 / 2:
            text = (
                f"The repair could keep up with only {done:.0%} of the subtraction, so much of the samples may remain. "
                "Run an audit, and use the method 'retrain' if they are still remembered."
            )
            failures.append(Notice("partly-subtracted", text, loud=True))
        chosen = removal.strength * done, "; ".join(self._reasons), round(self._depth, 2), len(removal.own)
        return _result(plan, SubtractionDetails(plan.subtracted, plan.batch_mates, *chosen), self._notices, failures)

    def _refuse_a_wreck(self, fit: Fit) -> None:
        """A commit cannot be undone, so our own strength must not commit a model that is worse than an untrained one.

        One batch's loss is noisy, so every one of the last batches must be twice as bad.
        """
        untrained = fit.run.first_loss or 0
        losses = [loss for part in fit.ranks.gather([float(loss) for loss in fit.losses]) for loss in part]
        if untrained > 0 and losses and min(losses) > 2 * untrained:
            raise RequestError(
                f"The repair ended at a training loss of {statistics.median(losses):.3g}, against {untrained:.3g} "
                "before any training, so the request was undone. Pass a lower `strength` or a longer `repair`, or use "
                "the method 'retrain'."
            )
