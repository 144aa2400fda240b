"""An exact method's run: train fresh objects without the samples, say what was verified, and hand over the result."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
from lightning.pytorch import LightningModule

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store.fits import Options, Order, When
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.receipt import Verification
from lightning_amnesia.training import doubts
from lightning_amnesia.training.doubts import NEW_MODEL, History
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.replay import factory, verify
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.recipe import Factory, Objects, Recipe
from lightning_amnesia.training.replay.recorded import Replay, Replayed
from lightning_amnesia.training.replay.redrawn import Redraw
from lightning_amnesia.training.replay.rerun import Entry, Outcome, Rerun
from lightning_amnesia.training.replay.script import Script, read_scripts
from lightning_amnesia.training.replay.sequence import Fits
from lightning_amnesia.training.trainer import LENGTHS
from lightning_amnesia.weights import saved_buffers, tensor_digest

_START = "The starting weights had not been trained on this data before the recording."
_TESTED = f"{_START} Tests found no sign of such training, but they cannot prove that there was none."
_DECLARED = f"{_START} The operator has declared that."
_ADOPTED = "Before its adoption, the model was trained on nothing but the data that it was adopted with."
_OUTSIDE = (
    "Nothing else was computed from these samples and then used in training, such as a vocabulary, normalising "
    "constants, a split or tuned hyperparameters."
)
_STREAM = "The stream's order does not go by what its samples hold."


class ExactRun:
    """Runs recorded fits again on fresh objects. The user's model receives only the result."""

    def __init__(self, launcher: Launcher, given: GivenModel) -> None:
        self.launcher = launcher
        self.given = given
        self.model = given.module
        self.record = record = launcher.record
        self.changes = launcher.changes
        self.unrelated = launcher.options.unrelated
        self.history = History(record.manifest, record.index, record.samples, self.unrelated)
        self.history.fits = [(replace(fit), serials) for fit, serials in self.history.fits]  # going back changes them
        self._doubts: list[str] = []

    def stay(self) -> None:
        """For weights that no step has trained on the samples."""
        record = self.record
        self.changes.doubts += self.history.unreplayed_doubts()
        record.transaction.drop_abandoned_models()
        if len(record.samples.lineage) < record.manifest.steps:  # they may be from an abandoned branch
            record.transaction.drop_metrics({})
        self.changes.scrubbed = True
        self.changes.verification = Verification("fresh", 0, [], self._assumptions())

    def rewind(self, point: RestorePoint, make: Factory | None) -> tuple[RestorePoint, int]:
        """Returns the point that it went back to, and how many samples the data lacked."""
        record, history = self.record, self.history
        if make:
            factory.check_new(record, self.given, make())
        start = verify.best(
            self.launcher, self.given.original, verify.starts(self.launcher, self.model, history, point, make)
        )
        self.changes.doubts += history.doubts(start.point)
        comparison = verify.new_comparison(record, start.point)
        comparison.compares, redrawn = start.level == "bitwise", history.first_redrawn
        seen = self._seen([script for script in start.scripts if redrawn and script.fit.first >= redrawn.first])

        def hooks_for(script: Script, entry: Entry) -> Rerun:
            entry = self._inheriting(script, entry)
            if script.fit.first in seen and Order.CUSTOM not in history.orders(script.fit):
                comparison.over = True
                return Redraw(script, entry, seen[script.fit.first], history.shuffles_by_the_samples(script.fit))
            return Replay(script, entry, comparison, start.needs_full_batches)

        fits, outcomes = start.fits(self.launcher, throwaway=False), list[Outcome]()
        record.transaction.go_back_to(start.point)
        for outcome in fits.run(hooks_for):
            outcomes.append(outcome)
            comparison = outcome.comparison if isinstance(outcome, Replayed) else comparison
        return start.point, self._finish(fits, outcomes, start, comparison)

    def retrain(self, source: RestorePoint | Factory) -> int:
        """Each recorded fit on its own samples, or one on all where `_limits` says so. Returns how many were absent."""
        record, history, limits = self.record, self.history, self._limits()
        own_length = bool({"max_epochs", "max_steps"} & self.launcher.trainers.given.keys())
        fits, start = (
            self._from_point(source) if isinstance(source, RestorePoint) else (self._from_factory(source), None)
        )
        self.changes.doubts += history.doubts(start.point if start else None, redraws=True, own_length=own_length)
        seen = self._seen(fits.scripts)
        if limits is not None:
            fits.scripts = [max(fits.scripts, key=lambda script: len(script.serials))]
            seen = {fits.scripts[0].fit.first: record.seen.nonzero()[0]}
            if not own_length and any("EarlyStopping" in fit.steering for fit, _ in history.fits):
                self._doubts.append(doubts.STOPPED_EARLY)

        def hooks_for(script: Script, entry: Entry) -> Rerun:
            entry = entry if own_length else self._inheriting(script, entry)
            return Redraw(script, entry, seen[script.fit.first], history.shuffles_by_the_samples(script.fit), limits)

        record.transaction.go_back_to(start.point if start else None)
        outcomes = list(fits.run(hooks_for))
        for script, outcome in zip(fits.scripts, outcomes, strict=True):
            if not start and script.fit.complete and script.fit.rates_from and outcome.same_rates:
                self._doubts.append(doubts.rates_doubt(script.fit.rates_from))
        return self._finish(fits, outcomes, start, None)

    def _limits(self) -> Options | None:
        """The length of one fit that stands for all: the user's own, or as recorded if they cannot be told apart."""
        record, fits = self.record, self.history.fits
        given = {name: value for name, value in self.launcher.trainers.given.items() if name in LENGTHS}
        if {"max_epochs", "max_steps"} & given.keys():
            return given
        streams = len(fits) > 1 and any(Order.STREAM in self.history.orders(fit) for fit, _ in fits)
        if streams or (not all(fit.complete for fit, _ in fits) and len(fits) == 1):
            return given | {"max_epochs": max(1, record.run.epochs), "max_steps": len(record.samples.training)}
        return None

    def _from_point(self, point: RestorePoint) -> tuple[Fits, verify.Start]:
        history = self.history
        first = history.fits[0][0]
        start = None
        if first.complete and Order.STREAM not in history.orders(first):
            with suppress(RequestError) if self.launcher.data.ids.ids_from_batch is not None else nullcontext():
                start = verify.best(
                    self.launcher, self.given.original, verify.starts(self.launcher, self.model, history, point)
                )
        start = start or next(verify.starts(self.launcher, self.model, history, point))
        return start.fits(self.launcher, throwaway=False), start

    def _from_factory(self, make: Factory) -> Fits:
        record, new = self.record, make()
        factory.check_new(record, self.given, new)
        scripts = read_scripts(record.index, self.history.fits)
        recipe, entry = Recipe(self.launcher, self.model, [scripts[0].setup], make), Entry(own_settings=True)
        return Fits(self.launcher, recipe, recipe.with_data(Objects(new, None, False)), scripts, entry)

    def _seen(self, scripts: Sequence[Script]) -> dict[int, np.ndarray]:
        """By each fit's first serial."""
        return {script.fit.first: self.history.seen_in(script.serials) for script in scripts}

    def _inheriting(self, script: Script, entry: Entry) -> Entry:
        """The new fit is as long as the recorded one, so later requests have the same doubts of it."""
        return replace(entry, doubts=(*script.fit.doubts, *self.history.length_doubts(script.fit, script.serials)))

    def _finish(
        self, fits: Fits, outcomes: list[Outcome], start: verify.Start | None, prefix: Comparison | None
    ) -> int:
        record, module = self.record, fits.objects.module
        factory.check_shapes(self.model, module, complete=True)
        self.given.receive(module)
        found = [*self._doubts, *self._replay_doubts(fits, outcomes, start, prefix)]
        if left := self._not_replaced(module):
            found.append(f"The replay could not replace the model's {listed(left)}. Keep that state in buffers.")
        for outcome in outcomes:
            unrelated, is_last = self.unrelated, outcome is outcomes[-1]
            found += [*outcome.doubts, *doubts.change_doubts(record.manifest, outcome.changed, unrelated, is_last)]
            self.changes.replayed |= {name for name, times in outcome.changed.items() if times != [When.AFTER]}
        level, steps = _level(start, prefix)
        if level == "unverified" and not found and not self.changes.doubts:
            found.append(doubts.NOTHING_COMPARED)
        self.changes.doubts += map(doubts.doubt, found)
        self.changes.verification = Verification(level, steps, [], self._assumptions())
        return len(set[int]().union(*(outcome.missing for outcome in outcomes)))

    def _not_replaced(self, module: LightningModule) -> list[str]:
        """Return the saved tensors in which the user's model still differs from the replay's, as a metric's may."""
        own, made = saved_buffers(self.model), saved_buffers(module)
        names = [
            name
            for name in own
            if name not in self.given.set_after_training and not doubts.is_named(name, self.unrelated)
        ]
        return [name for name in names if name not in made or tensor_digest(own[name]) != tensor_digest(made[name])]

    def _replay_doubts(
        self, fits: Fits, outcomes: list[Outcome], start: verify.Start | None, prefix: Comparison | None
    ) -> Iterator[str]:
        difference = start.comparison.difference if start and not start.level else prefix and prefix.difference
        if difference:
            hint = "Its data, or their random numbers," if difference.in_batch else "The module or a callback"
            yield (
                f"A replay with the samples {verify.difference_text(self.record, difference)}. {hint} must have "
                f"changed since training, or keep a state that we cannot see. Pass them as they were, or use "
                f"{NEW_MODEL}."
            )
        left_out = list(dict.fromkeys(name for outcome in outcomes for name in outcome.left_out))
        if left_out and not (start and start.is_whole):
            yield (
                f"Training had the callback {listed(left_out)}, and no control could show that it is the same without "
                "that. Pass a new one in `trainer_kwargs`."
            )
        if stale := sorted(set(fits.objects.stale)):
            yield (
                f"Training changed {listed(stale)}, which could not be put back, and so may still hold the samples. "
                "Pass `model_factory` (--model), and new callbacks in `trainer_kwargs` or a new DataModule."
            )
        setups = [script.setup for script in fits.scripts]
        others = fits.recipe.other_settings(fits.objects.module, setups) if start else {}
        if later := [path for path, was_trained_with in others.items() if not was_trained_with]:
            yield f"Training had other values of {listed(later)} than the model has. Set them back, or use {NEW_MODEL}."
        elif others:
            text = f"The fits had different values of {listed(others)}. The model's present ones served for all."
            self.changes.notices.append(Notice("not-carried-over", text))
        if (steering := self.history.steering()) and any(outcome.validates_on_samples for outcome in outcomes):
            yield doubts.validation_doubt(steering)

    def _assumptions(self) -> list[str]:
        streams = any(Order.STREAM in self.history.orders(fit) for fit, _ in self.history.fits)
        start = _ADOPTED if self.record.manifest.adoption else _DECLARED if self.record.run.start else _TESTED
        return [start, _OUTSIDE] + [_STREAM] * streams


def _level(start: verify.Start | None, prefix: Comparison | None) -> tuple[str, int]:
    """Return what has verified the result, and how many steps it compared. `prefix` is of the replay's own steps."""
    if start is None:
        return "fresh", 0
    steps = start.comparison.steps if start.level == "close" else start.comparison.equal
    steps = max(steps, prefix.equal if prefix else 0)
    if start.level and steps:
        return start.level, steps
    # The control had no step to compare. A new module knows nothing of the training, but a copy may.
    return "fresh" if start.level and start.make != start.recipe.copy else "unverified", steps
