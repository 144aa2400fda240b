"""Taking the samples' summed update out of the weights: at once, or spread over the start of a repair."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.recording.weights import parameters_of
from lightning_amnesia.unlearning.context import Context
from lightning_amnesia.unlearning.methods.amnesiac import strength as rules
from lightning_amnesia.unlearning.methods.amnesiac.fade import SLIGHT, Fade
from lightning_amnesia.unlearning.methods.amnesiac.sources import UpdateSource

# In shares of the repair's steps.
_REVIEW, _TOP_UP = 0.45, 0.15
_HEAVILY_CAPPED = 0.1


class Subtraction:
    def __init__(self, context: Context, model: nn.Module, source: UpdateSource, steps: int, rank: int = 0) -> None:
        self.context, self.parameters, self.source, self.steps = context, parameters_of(model), source, steps
        self._limits: dict[str, float | None] = {}
        self.done = False
        manifest = context.transaction.manifest
        self.auto_strength = context.request.strength is None and (manifest.keep, manifest.attribution) != (
            "steps",
            "step",
        )
        self._fraction = rules.hit_fraction(context.plan, manifest)
        automatic = getattr(model, "automatic_optimization", False)
        self._fade = Fade(context, self.parameters if automatic else {}, rules.growth_power(self._fraction), steps)
        self._recipe = rules.recipe_for(manifest.keep, self._fraction, 0, False)  # until a repair begins
        if self.auto_strength:
            self.strength = self._recipe.strength
            self.reason = f"the default for {f'{self._fraction:.0%} of the steps' if self._fraction else 'snapshots'}"
        else:
            self.strength = 1.0 if context.request.strength is None else float(context.request.strength)
            self.reason = "the paper's formula" if context.request.strength is None else "as asked"
        self._left: dict[str, Tensor] = {}
        self._turns = self._spread = 0
        self._along = self._size = 0.0
        self._first = self.strength
        request = context.request
        self.total = source.total(self._scrub if request.commit and not rank else None, request.progress and not rank)
        if gone := self.total.keys() - self.parameters.keys():
            raise RequestError(
                f"The recorded steps changed {sorted(gone)[0]}, which this model no longer has. Retrain it."
            )

    def _scrub(self, name: str, total: Tensor, shrunk: float) -> tuple[Tensor, float]:
        return self._capped(name, total, self.strength / shrunk), rules.SNAPSHOT_PART if self.auto_strength else 1

    @property
    def pace(self) -> float:
        return self._recipe.pace if self.auto_strength else 1.0

    def amount(self, name: str, strength: float) -> Tensor:
        return self._capped(name, self.total[name], strength)

    def _capped(self, name: str, total: Tensor, strength: float) -> Tensor:
        if self.auto_strength and not self._limits.get(name):
            self._limits[name] = rules.limit_for(self.context.original[name], total, self._recipe.cap)
        return rules.capped(total, strength, self._limits.get(name))

    @torch.no_grad()
    def all_at_once(self) -> None:
        for name in self.total:
            parameter = self.parameters[name]
            amount = self.amount(name, self.strength)
            self._size += float(torch.dot(amount.view(-1), self.total[name].view(-1)))
            parameter.copy_(amount.neg_().add_(parameter.to(amount.device)))
        self.done = True

    @torch.no_grad()
    def begin(self, loss: Callable[[], float], adam: bool) -> None:
        """Settle the fade, and the strength that goes with it. `loss()` is that of the repair's first batch."""
        context, fade, limit = self.context, self._fade, ""
        if context.request.fade is not None:
            fade.set_depth(context.request.fade)
        elif self.auto_strength:
            room, limit = fade.room(loss)
            fade.set_depth(room * rules.deepest_fade(self._fraction), regrow=room > 0)
            limit = f", as {limit}" * (room < 0.95)
        self._recipe = rules.recipe_for(context.transaction.manifest.keep, self._fraction, fade.depth, adam)
        if self.auto_strength:
            self.strength = self._first = self._recipe.strength
            self.reason += f"{' under Adam' * adam} with a fade of {fade.depth:.2f}" if fade.depth else " with no fade"
            self.reason += limit
        self._limits = {}
        self.total = {name: total.to(self.parameters[name].device, torch.float32) for name, total in self.total.items()}
        self._left = {name: self.amount(name, self.strength) for name in self.total}
        self._turns = self._spread = max(1, round(self._recipe.spread * self.steps))
        self._along, self._size = self._dot(self.parameters), self._dot(self._left)

    @torch.no_grad()
    def before_step(self, step: int, loss: Callable[[], float]) -> None:
        """A sudden subtraction wrecks the model; a gradual one lets the repair keep up."""
        steps = self.steps
        if step == max(self._spread, round(_REVIEW * steps)) and self._may_top_up():
            standing = (self._along - self._dot(self.parameters)) / self._size
            first, self.strength = self.strength, rules.final_strength(self.strength, standing)
            raised = f"so it was raised from {first:.2f}" if self.strength > first + 0.005 else "so it stayed"
            self.reason += f"; the repair left {standing:.0%} of the subtraction standing, {raised}"
            if self.strength > first:
                self._left = {
                    name: self.amount(name, self.strength).sub_(self.amount(name, first)) for name in self.total
                }
                self._turns = max(1, round(_TOP_UP * steps))
        self._fade.before_step(step, loss)
        if self._turns:
            for name, left in self._left.items():
                self._take_a_turn(self.parameters[name], left, self._fade.scale.get(name, 1))
            self._turns -= 1
        self.done = not self._turns
        if self.done:
            self._left = {}

    def _take_a_turn(self, parameter: Tensor, left: Tensor, scale: float) -> None:
        if parameter.element_size() >= 4:
            parameter.sub_(left, alpha=scale / self._turns)
            left.mul_(1 - 1 / self._turns)
        else:  # what half precision rounds away stays to be done
            before = parameter.float()
            parameter.copy_(before - left * (scale / self._turns))
            left.sub_(before.sub_(parameter), alpha=1 / scale)

    def _dot(self, tensors: dict[str, Tensor]) -> float:
        return sum(
            float(torch.dot(total.view(-1), tensors[name].float().reshape(-1))) for name, total in self.total.items()
        )

    def _may_top_up(self) -> bool:
        """A fade wears down the rest anyway. What stands is no evidence in a network learnt from scratch, which heals
        in other directions, or where the cap holds back much, as the loss is then too flat to push back."""
        if not self.auto_strength or self._fade.depth >= SLIGHT or self._fade.from_scratch:
            return False
        return self._size > 0 and self._held_back() <= _HEAVILY_CAPPED

    def _held_back(self) -> float:
        """By the cap."""
        whole = self._first * sum(float(total.norm()) ** 2 for total in self.total.values())
        return 1 - self._size / whole if self.auto_strength and whole else 0

    def details(self) -> dict[str, Any]:
        held_back = self._held_back()
        reason = self.reason + f"; the cap on single directions held back {held_back:.0%}" * (held_back > 0.01)
        return {"strength": self.strength, "strength_reason": reason, "fade": round(self._fade.depth, 2)}

    def notices(self) -> list[Notice]:
        codes = "heavily-capped", "no-fade", "little-fade", "plain-diffs", "no-repair"
        found = zip(codes, self._caveats(self._held_back()), strict=True)
        return [*self.source.notices, *(Notice(code, text) for code, (applies, text) in found if applies)]

    def _caveats(self, held_back: float) -> list[tuple[Any, str]]:
        """Where we measured the method to be unreliable."""
        context, manifest = self.context, self.context.transaction.manifest
        return [
            (
                held_back > _HEAVILY_CAPPED,
                "These samples pulled hard against the rest, as mislabelled ones do. We measured such samples to end "
                "about twice as far from a retrained model as a second retraining, often by overshooting, and further "
                "training to bring back up to 40% of their memory. Run an audit.",
            ),
            (
                context.request.fade and not self._fade.depth,
                "No layer was faded. That needs automatic optimisation, layers that this run has mostly learnt, and "
                "a run recorded in store format 2 or later.",
            ),
            (
                self.auto_strength and self.steps and rules.is_exposed(self._fraction, self._fade.depth),
                "There was little or no fade, so the result rests on the default strength. We measured that to "
                "overshoot by as much as the samples' whole memory, and to cost several points of accuracy. "
                "Run an audit.",
            ),
            (
                (manifest.keep, manifest.attribution) == ("steps", "step"),
                "Under momentum or Adam, plain diffs hold only a small part of each sample.",
            ),
            (
                not self.steps,
                "There was no repair: the model may be damaged, which can look like forgetting, and buffers such as "
                "BatchNorm statistics still come from all the samples.",
            ),
        ]
