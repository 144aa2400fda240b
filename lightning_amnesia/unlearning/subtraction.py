"""Taking the samples' summed share out of the weights: at once, or spread over the start of a repair."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_amnesia.errors import RequestError
from lightning_amnesia.recording.weights import parameters_of
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.updates import sum_updates
from lightning_amnesia.unlearning import strength as rules
from lightning_amnesia.unlearning.context import Context, Outcome
from lightning_amnesia.unlearning.fade import SLIGHT, Fade
from lightning_amnesia.unlearning.replay import Replay
from lightning_amnesia.unlearning.retained import Source

# In shares of the repair's steps.
_REVIEW, _TOP_UP = 0.45, 0.15
_HEAVILY_CAPPED = 0.1


class Subtraction:
    def __init__(self, context: Context, model: Any) -> None:
        self.context, self.parameters = context, parameters_of(model)
        self.total: dict[str, Tensor] = {}
        self._limits: dict[str, float | None] = {}
        self.done = False
        self.warnings: list[str] = []
        manifest = context.transaction.manifest
        self.auto_strength = context.strength is None and (manifest.keep, manifest.attribution) != ("steps", "step")
        self._share = rules.hit_fraction(context.plan, manifest)
        automatic = getattr(model, "automatic_optimization", False)
        self._fade = Fade(context, self.parameters if automatic else {}, rules.growth_power(self._share))
        self._recipe = rules.recipe_for(manifest.keep, self._share, 0, False)  # until a repair begins
        if self.auto_strength:
            self.strength = self._recipe.strength
            self.reason = f"the default for {f'{self._share:.0%} of the steps' if self._share else 'snapshots'}"
        else:
            self.strength = 1.0 if context.strength is None else float(context.strength)
            self.reason = "the paper's formula" if context.strength is None else "as asked"
        self._left: dict[str, Tensor] = {}
        self._turns = self._spread = 0
        self._along = self._size = 0.0
        self._first = self.strength

    @property
    def pace(self) -> float:
        return self._recipe.pace if self.auto_strength else 1.0

    def amount(self, name: str, strength: float) -> Tensor:
        if self.auto_strength and not self._limits.get(name):
            self._limits[name] = rules.limit_for(self.context.original[name], self.total[name], self._recipe.cap)
        return rules.capped(self.total[name], strength, self._limits.get(name))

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
        if context.fade is not None:
            fade.set_depth(context.fade)
        elif self.auto_strength:
            room, limit = fade.room(loss)
            fade.set_depth(room * rules.deepest_fade(self._share), regrow=room > 0)
            limit = f", as {limit}" * (room < 0.95)
        self._recipe = rules.recipe_for(context.transaction.manifest.keep, self._share, fade.depth, adam)
        if self.auto_strength:
            self.strength = self._first = self._recipe.strength
            self.reason += f"{' under Adam' * adam} with a fade of {fade.depth:.2f}" if fade.depth else " with no fade"
            self.reason += limit
        self._limits = {}
        self.total = {name: total.to(self.parameters[name].device, torch.float32) for name, total in self.total.items()}
        self._left = {name: self.amount(name, self.strength) for name in self.total}
        self._turns = self._spread = max(1, round(self._recipe.spread * context.steps))
        self._along, self._size = self._dot(self.parameters), self._dot(self._left)

    @torch.no_grad()
    def before_step(self, step: int, loss: Callable[[], float]) -> None:
        """A sudden subtraction wrecks the model; a gradual one lets the repair keep up."""
        steps = self.context.steps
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

    def report(self, outcome: Outcome) -> None:
        outcome.strength, outcome.reason = self.strength, self.reason
        outcome.fade = round(self._fade.depth, 2)
        outcome.warnings += self.warnings
        held_back = self._held_back()
        if held_back > 0.01:
            outcome.reason += f"; the cap on single directions held back {held_back:.0%}"
        outcome.warnings += [message for applies, message in self._doubts(held_back) if applies]

    def _doubts(self, held_back: float) -> list[tuple[Any, str]]:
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
                context.fade and not self._fade.depth,
                "No layer was faded. That needs automatic optimisation, layers that this run has mostly learnt, and "
                "a run recorded in store format 2 or later.",
            ),
            (
                self.auto_strength and context.steps and rules.is_exposed(self._share, self._fade.depth),
                "There was little or no fade, so the result rests on the default strength. We measured that to "
                "overshoot by as much as the samples' whole memory, and to cost several points of accuracy. "
                "Run an audit.",
            ),
            (
                (manifest.keep, manifest.attribution) == ("steps", "step"),
                "Under momentum or Adam, plain diffs hold only a small part of each sample.",
            ),
            (
                not context.steps,
                "There was no repair: the model may be damaged, which can look like forgetting, and buffers such as "
                "BatchNorm statistics still come from all the samples.",
            ),
        ]


def prepare(context: Context, model: Any, source: Source | None = None, rank: int = 0) -> Subtraction:
    """Read or recompute the sum. A snapshot store needs the `source` of the samples, and a running Trainer."""
    subtraction, manifest = Subtraction(context, model), context.transaction.manifest
    show = context.progress and rank == 0
    if manifest.keep == "snapshots":
        assert source
        _recompute(subtraction, Replay(model, context, source), show, scrub=context.commit and rank == 0)
    else:
        index, serials = Index(context.transaction.folder, manifest), np.unique(context.plan.visits[0])
        factors = ((serial, reach) for serial, reach, _ in index.reaches(context.plan.lineage, serials))
        bar = tqdm(factors, "Reading", len(serials), unit="step", delay=1, disable=not show)
        subtraction.total = sum_updates(context.transaction.folder, manifest, index.updates(serials), bar)
    if gone := subtraction.total.keys() - subtraction.parameters.keys():
        raise RequestError(f"The recorded steps changed {sorted(gone)[0]}, which this model no longer has. Retrain it.")
    return subtraction


def _recompute(subtraction: Subtraction, replay: Replay, progress: bool, scrub: bool) -> None:
    """Also gives the draft new snapshots without the samples' share, and drops those of abandoned branches."""
    context, kept = subtraction.context, []
    subtraction.total, part = replay.total, rules.SNAPSHOT_PART if subtraction.auto_strength else 1
    slots, scalings = (
        context.transaction.manifest.slots,
        Index(context.transaction.folder, context.transaction.manifest).scalings(context.plan.lineage),
    )

    def without_update(snapshot: Any, state: snapshots.State) -> None:
        if scrub and replay.total:
            since = np.ones(len(slots))  # later fades have shrunk the share in the model, but not in this snapshot
            later = scalings[scalings["serial"] > snapshot.serial]
            np.multiply.at(since, later["slot"], later["factor"])
            shrunk = {name: float(factor) for (_, name), factor in zip(slots, since, strict=True)}
            for name in replay.total.keys() & state.weights.keys():
                amount = subtraction.amount(name, subtraction.strength / shrunk[name])
                state.weights[name].sub_(amount.view(-1).cpu(), alpha=part)
            snapshot = replace(context.transaction.write_snapshot(snapshot.serial, state), gradient=snapshot.gradient)
        kept.append(snapshot)

    replay.run(without_update, progress)
    if replay.worn:
        subtraction.warnings.append(
            "Earlier requests have worn the snapshots, so the recomputed share is less exact. "
            "method='retrain' makes new ones."
        )
    if not all(total.isfinite().all() for total in replay.total.values()):
        raise RequestError("The recomputed gradients are not finite. Use method='retrain'.")
    if not any(total.any() for total in replay.total.values()):
        raise RequestError("training_step gave no gradient for these samples in eval mode. Use method='retrain'.")
    context.transaction.manifest.snapshots = kept
