"""An exact method's run: train fresh objects without the samples, say what was verified, and hand over the result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np
from lightning.pytorch import LightningModule

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.fits import Options, Order
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.receipt import Verification
from lightning_amnesia.training import doubts
from lightning_amnesia.training.doubts import NEW_MODEL, History
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.replay import factory, verify
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.handover import hand_over
from lightning_amnesia.training.replay.recipe import Objects, Recipe
from lightning_amnesia.training.replay.recorded import Replay, Replayed
from lightning_amnesia.training.replay.redrawn import Redraw
from lightning_amnesia.training.replay.rerun import Entry, Outcome, Rerun
from lightning_amnesia.training.replay.script import Script, read_scripts
from lightning_amnesia.training.replay.sequence import Fits
from lightning_amnesia.training.trainer import LENGTHS

_START = "The starting weights had not been trained on this data before the recording."
_TESTED = f"{_START} Tests found no sign of such training, but they cannot prove that there was none."
_DECLARED = f"{_START} The operator has declared that."
_ADOPTED = "Before its adoption, the model was trained on nothing but the data that it was adopted with."
_OUTSIDE = (
    "Nothing else was computed from these samples and then used in training, such as a vocabulary, normalising "
    "constants, a split or tuned hyperparameters."
)
_STREAM = "The stream's order does not go by what its samples hold."


@dataclass
class ExactRun:
    """`undo` gains what puts back the model's state, apart from its tensors, should the request fail."""

    job: Job
    model: LightningModule
    undo: list[Callable[[], None]]

    def __post_init__(self) -> None:
        self.history = History(self.job.manifest, self.job.index, self.job.samples)
        self.history.fits = [(replace(fit), serials) for fit, serials in self.history.fits]  # going back changes them
        self._doubts: list[str] = []

    def stay(self) -> None:
        """For weights that no step has trained on the samples."""
        job = self.job
        job.changes.doubts += self.history.unreplayed_doubts()
        job.transaction.drop_abandoned_models()
        if len(job.samples.lineage) < job.manifest.steps:  # they may be from an abandoned branch
            job.transaction.drop_metrics({})
        job.changes.scrubbed = True
        job.changes.verification = Verification("bitwise", 0, [], self._assumptions())

    def rewind(self, point: RestorePoint) -> tuple[RestorePoint, int]:
        """Returns the point that it went back to, and how many samples the data lacked."""
        job, history = self.job, self.history
        start = verify.best(job, verify.starts(job, self.model, history, point))
        job.changes.doubts += history.doubts(start.point)
        comparison = verify.new_comparison(job, start.point)
        comparison.compares, redrawn = start.level == "bitwise", history.first_redrawn
        seen = self._seen([script for script in start.scripts if redrawn and script.fit.first >= redrawn.first])

        def hooks_for(script: Script, entry: Entry) -> Rerun:
            entry = self._inheriting(script, entry)
            if script.fit.first in seen and Order.CUSTOM not in history.orders(script.fit):
                comparison.over = True
                return Redraw(script, entry, seen[script.fit.first])
            return Replay(script, entry, comparison, start.needs_full_batches)

        fits, outcomes = start.fits(job, throwaway=False), list[Outcome]()
        job.transaction.go_back_to(start.point)
        for outcome in fits.run(hooks_for):
            outcomes.append(outcome)
            comparison = outcome.comparison if isinstance(outcome, Replayed) else comparison
        return start.point, self._finish(fits.objects, outcomes, start, comparison)

    def retrain(self, source: RestorePoint | Callable[[], LightningModule]) -> int:
        """Each recorded fit on its own samples, or one on all where `_limits` says so. Returns how many were absent."""
        job, history, limits = self.job, self.history, self._limits()
        own_length = bool({"max_epochs", "max_steps"} & job.settings.trainer_kwargs.keys())
        fits, start = (
            self._from_point(source) if isinstance(source, RestorePoint) else (self._from_factory(source), None)
        )
        job.changes.doubts += history.doubts(start.point if start else None, redraws=True, own_length=own_length)
        seen = self._seen(fits.scripts)
        if limits is not None:
            fits.scripts = [max(fits.scripts, key=lambda script: len(script.serials))]
            seen = {fits.scripts[0].fit.first: job.seen.nonzero()[0]}
            if not own_length and any("EarlyStopping" in fit.steering for fit, _ in history.fits):
                self._doubts.append(doubts.STOPPED_EARLY)

        def hooks_for(script: Script, entry: Entry) -> Rerun:
            entry = entry if own_length else self._inheriting(script, entry)
            return Redraw(script, entry, seen[script.fit.first], limits)

        job.transaction.go_back_to(start.point if start else None)
        outcomes = list(fits.run(hooks_for))
        for script, outcome in zip(fits.scripts, outcomes, strict=True):
            if not start and script.fit.complete and script.fit.rates_from and outcome.same_rates:
                self._doubts.append(doubts.rates_doubt(script.fit.rates_from))
        return self._finish(fits.objects, outcomes, start, None)

    def _limits(self) -> Options | None:
        """The length of one fit that stands for all: the user's own, or as recorded if they cannot be told apart."""
        job, fits = self.job, self.history.fits
        given = {name: value for name, value in job.settings.trainer_kwargs.items() if name in LENGTHS}
        if {"max_epochs", "max_steps"} & given.keys():
            return given
        streams = len(fits) > 1 and any(Order.STREAM in self.history.orders(fit) for fit, _ in fits)
        if streams or (not all(fit.complete for fit, _ in fits) and len(fits) == 1):
            return given | {"max_epochs": max(1, job.run.epochs), "max_steps": len(job.samples.training)}
        return None

    def _from_point(self, point: RestorePoint) -> tuple[Fits, verify.Start]:
        job, history = self.job, self.history
        first = history.fits[0][0]
        start = None
        if first.complete and Order.STREAM not in history.orders(first):
            with suppress(RequestError) if job.settings.ids.ids_from_batch is not None else nullcontext():
                start = verify.best(job, verify.starts(job, self.model, history, point))
        start = start or next(verify.starts(job, self.model, history, point))
        return start.fits(job, throwaway=False), start

    def _from_factory(self, make: Callable[[], LightningModule]) -> Fits:
        job, new = self.job, make()
        factory.check_new(job, self.model, new)
        scripts = read_scripts(job.index, self.history.fits)
        recipe = Recipe(job, self.model, [scripts[0].fit.setup])
        recipe.numbers = {script.fit.setup for script in scripts}
        entry = Entry(passed=tuple(recipe.given), own_settings=True)
        return Fits(job, recipe, recipe.with_data(Objects(new, None, False)), scripts, entry)

    def _seen(self, scripts: Sequence[Script]) -> dict[int, np.ndarray]:
        """By each fit's first serial."""
        return {script.fit.first: self.history.seen_in(script.serials) for script in scripts}

    def _inheriting(self, script: Script, entry: Entry) -> Entry:
        """The new fit is as long as the recorded one, so later requests have the same doubts of it."""
        return replace(entry, doubts=(*script.fit.doubts, *self.history.length_doubts(script.fit, script.serials)))

    def _finish(
        self, objects: Objects, outcomes: list[Outcome], start: verify.Start | None, prefix: Comparison | None
    ) -> int:
        job = self.job
        factory.check_shapes(self.model, objects.module, complete=True)
        self.undo.append(hand_over(objects.module, self.model, job.run.learnt))
        found = [*self._doubts, *(text for outcome in outcomes for text in outcome.doubts)]
        found += [*self._replay_doubts(objects, outcomes, start, prefix), *self._hook_doubts(outcomes, start)]
        job.changes.doubts += map(doubts.doubt, found)
        steps = max(
            each.steps if start and start.level == "close" else each.equal
            for each in (start and start.comparison, prefix, Comparison(-1))
            if each
        )
        job.changes.verification = Verification((start and start.level) or "bitwise", steps, [], self._assumptions())
        return len(set[int]().union(*(outcome.missing for outcome in outcomes)))

    def _replay_doubts(
        self, objects: Objects, outcomes: list[Outcome], start: verify.Start | None, prefix: Comparison | None
    ) -> Iterator[str]:
        difference = start.comparison.difference if start and not start.level else prefix and prefix.difference
        if difference:
            hint = "Its data, or their random numbers," if difference.in_batch else "The module or a callback"
            yield (
                f"A replay with the samples {verify.difference_text(self.job, difference)}. {hint} must have changed "
                f"since training, or keep a state that we cannot see. Pass them as they were, or use {NEW_MODEL}."
            )
        left_out = list(dict.fromkeys(name for outcome in outcomes for name in outcome.left_out))
        if left_out and not (start and start.is_whole):
            yield (
                f"The callback {listed(left_out)} cannot be rebuilt from the record, and no control could show that "
                "training is the same without it. Pass a new one in `trainer_kwargs`."
            )
        if objects.stale:
            yield (
                f"Training changed {listed(sorted(set(objects.stale)))}, which could not be put back, and so may still "
                f"hold the samples. Use {NEW_MODEL}, and pass new callbacks in `trainer_kwargs`."
            )
        if (steering := self.history.steering()) and any(outcome.validates_on_samples for outcome in outcomes):
            yield doubts.validation_doubt(steering)

    def _hook_doubts(self, outcomes: list[Outcome], start: verify.Start | None) -> Iterator[str]:
        """A hook may compute from the model and from chance. With a declared start, it may load the base model too."""
        run, written = self.job.run, dict[str, set[str]]()
        for outcome in outcomes:
            yield from doubts.edit_doubts(outcome.edits)
            for hook, paths in outcome.written.items():
                written.setdefault(hook, set()).update(paths)
        suspects = {hook: written[hook] for outcome in outcomes for hook in outcome.read_data}
        trained = {f"weights.{name}" for name in run.trained()}
        for fit, serials in self.history.fits if start else ():
            before_the_point = start and fit.first <= start.point.serial
            for hook in {*fit.edits, *fit.made}:
                recorded = set(fit.made.get(hook, ())) - trained | set(
                    fit.edits.get(hook, ()) if before_the_point else ()
                )
                unseen = {path for path in recorded if path.startswith("weights.")} - written.get(hook, set())
                if hook in suspects:
                    suspects[hook] = suspects[hook].union(fit.edits.get(hook, ()), fit.made.get(hook, ()))
                elif unseen and self.history.had_the_samples(fit, serials):
                    suspects[hook] = unseen
        for hook, changed in sorted(suspects.items()):
            if changed and not (run.start and hook in ("module.setup", "module.configure_model")):
                names = sorted(path.removeprefix("weights.").removeprefix("module.") for path in changed)
                yield (
                    f"The hook {hook} sets {listed(names)} from values that are not the model's own. If those come "
                    "from the training data, they hold the samples. Compute them in the steps, or from data without "
                    "the samples."
                )

    def _assumptions(self) -> list[str]:
        streams = any(Order.STREAM in self.history.orders(fit) for fit, _ in self.history.fits)
        start = _ADOPTED if self.job.manifest.adoption else _DECLARED if self.job.run.start else _TESTED
        return [start, _OUTSIDE] + [_STREAM] * streams
