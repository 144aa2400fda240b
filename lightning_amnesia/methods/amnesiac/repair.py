"""The repair during which the weights are pulled towards the anchor and the sum is subtracted."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods.amnesiac.amount import strength_by_gauge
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
    _subtract(session.model, session.stored_updates(removal).amounts)
    reset_followers(session.model, session.run)
    if not plan.papers_formula and (tables := tables_of(session.model, session.run)):
        notices.append(not_reset(tables, "finding them takes the data and a repair."))
    details = SubtractionDetails(plan.subtracted, plan.batch_mates, removal.strength, _reason(plan, strength), 0.0, 0)
    return _result(plan, details, notices)


@torch.no_grad()
def _subtract(model: nn.Module, amounts: Mapping[str, Tensor]) -> None:
    parameters = parameters_of(model)
    for name, amount in amounts.items():
        parameters[name].copy_(parameters[name].to(amount.device) - amount)


def _reason(plan: SubtractionPlan, strength: float | None) -> str:
    return "as asked" if strength else "the paper's formula" if plan.plain_diffs else "the default"


def _result(plan: SubtractionPlan, details: SubtractionDetails, notices: list[Notice]) -> Result:
    advice = [Notice("retrain-advised", plan.too_large)] if plan.too_large and not plan.failures else []
    return Result(details, [*plan.notices, *advice, *notices], plan.failures)


class SubtractingRepair(Repair):
    """Both come in equal turns, one before each of the first steps. Then the gauge corrects the amount."""

    may_extend = True

    def __init__(self, plan: SubtractionPlan, share: float | None, strength: float | None, fade: float | None) -> None:
        super().__init__(share)
        self.plan, self.fade, self.removal = plan, fade, Removal.at(strength, plan.plain_diffs)
        self._chooses_pull = fade is None and strength is None and not (plan.papers_formula or plan.guessed_anchor)
        self._reasons, self._notices = [_reason(plan, strength)], list[Notice]()
        self._taken, self._pace = 0.0, 0.0  # in shares of the planned amount: so far, and for each step
        self._depth = 0.0  # of the pull
        self._owed: dict[str, Tensor] = {}  # what half precision has rounded away so far

    def on_start(self, fit: Fit) -> None:
        super().on_start(fit)
        self.removal.own = OwnRows() if self.plan.papers_formula else find_own_rows(fit)
        updates = take_updates(fit, self.removal, with_anchor=self.share != 0)
        if self.plan.fallback and not updates.coverage.recomputes:
            self.plan = self.plan.fallback
        self._amounts, self._anchor, self._parameters = updates.amounts, updates.anchor, parameters_of(fit.module)
        self._sums = updates.sums if self.removal.cautious else {}
        self._turns = max(1, round(defaults.SPREAD * self.planned))
        if not self.planned:
            _subtract(fit.module, self._amounts)
            self._taken = 1
            self._notices.append(_NO_REPAIR)

    def _begin(self, fit: Fit) -> None:
        """At the first step, when the module's own start hooks have run."""
        parameters, removal = self._parameters, self.removal
        if self._sums and (strength := strength_by_gauge(fit, self._sums, self.planned)):
            removal.strength, self._reasons[0] = strength, "set by the gauge"
            self._amounts = {
                name: removal.amount(name, total, fit.original[name]) for name, total in self._sums.items()
            }
        self._sums = {}
        if (self._chooses_pull or self.fade) and not self._anchor:
            self._anchor = rebuilt_anchor(fit, self.removal)
            if not self._anchor:
                self._notices.append(_NO_ANCHOR)
        if self._anchor:
            self._depth = self.fade or 0.0
            if self._chooses_pull:
                self._depth, reason = PullProbe(fit, self._anchor).choose()
                self._reasons.append(reason)
        self._amounts = {name: amount.float() for name, amount in self._amounts.items()}
        pulled = self._anchor.items() if self._depth else ()
        self._anchor = {name: flat.view(parameters[name].shape) for name, flat in pulled}
        self.removal.own.reset(parameters)

    def before_step(self, fit: Fit, step: int) -> None:
        super().before_step(fit, step)
        if not step:
            self._begin(fit)
        pulling = step < self._turns and bool(self._anchor)
        phase, turn = divmod(step, self._turns)
        if not turn:  # the second phase only heals: straight after a subtraction, the gauge reads far too low
            self._pace = (1 if phase == 0 else 0 if phase == 1 else self._correction(fit, step)) / self._turns
        if pulling or self._pace:
            self._take_a_turn(fit, step, pulling)
            self._taken += self._pace
            reset_followers(fit.module, fit.run)  # a teacher that knew the samples would teach them again

    def _correction(self, fit: Fit, step: int) -> float:
        """How much more to subtract, or to give back. The last part of the repair is left to healing."""
        left = fit.gauge() if self.removal.cautious and step < self.planned / 2 else None
        if left is None or abs(off := left.value + defaults.AIM) <= max(defaults.AIM, left.error):
            return 0.0
        return self._taken * defaults.STEERING * max(-1, min(1, off / max(1 - left.value, 1 / 2)))

    @torch.no_grad()
    def _take_a_turn(self, fit: Fit, step: int, pulling: bool) -> None:
        """Amounts and anchor stay on the host, and visit the device a tensor at a time."""
        each = (1 - self._depth) ** (1 / self._turns)
        kept = each ** min(step + 1, self._turns)  # so far: the pull has shrunk the samples' updates too
        for name in self._amounts.keys() | self._anchor.keys():
            parameter = self._parameters[name]
            wide = parameter if parameter.element_size() >= 4 else parameter.float()
            if name in self._owed:
                wide += self._owed[name].to(wide)
            if pulling and name in self._anchor:
                wide.lerp_(self._anchor[name].to(wide), 1 - each)
            if name in self._amounts:
                wide.sub_(self._amounts[name].to(wide.device), alpha=(kept if name in self._anchor else 1) * self._pace)
            if wide is not parameter:
                self._owed[name] = wide.sub_(parameter.copy_(wide)).cpu()
        every = math.ceil(self._turns / _SCALINGS)
        if pulling and step % every == 0:
            fit.note_scaling(dict.fromkeys(self._anchor, each ** min(every, self._turns - step)))

    def on_end(self, fit: Fit) -> Result:
        plan, removal, done = self.plan, self.removal, round(self._taken, 6)
        if fit.steps < self.planned / 2:
            raise RequestError(
                f"The repair stopped after {fit.steps} of {self.planned} steps, before all was subtracted. "
                "Remove whatever ends it early."
            )
        removal.own.reset(self._parameters)  # again, after the repair's weight decay
        super().on_end(fit)
        if done != 1:
            self._reasons[0] = "corrected by the gauge"
        chosen = removal.strength * done, "; ".join(self._reasons), round(self._depth, 2), len(removal.own)
        return _result(plan, SubtractionDetails(plan.subtracted, plan.batch_mates, *chosen), self._notices)
