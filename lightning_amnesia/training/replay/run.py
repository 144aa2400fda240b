"""An exact method's run: train fresh objects without the samples, say what was verified, and hand over the result."""

from collections.abc import Iterator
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
from lightning_amnesia.training.replay.batches import RecordedBatches, read_batches
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.recipe import Factory, FreshObjects, Recipe
from lightning_amnesia.training.replay.recorded import Replay
from lightning_amnesia.training.replay.redrawn import Redraw
from lightning_amnesia.training.replay.rerun import (
    FitSequence,
    FitStart,
    Outcome,
    ReplayOutcome,
    Rerun,
    missing_callbacks,
)
from lightning_amnesia.training.replay.verify import Candidate
from lightning_amnesia.training.trainer import LENGTHS
from lightning_amnesia.weights import saved_buffers, tensor_digest

# The assumptions that a receipt states:
_START = "The starting weights had not been trained on this data before the recording."
_TESTED = f"{_START} Tests found no sign of such training, but they cannot prove that there was none."
_DECLARED = f"{_START} The operator has declared that."
_ADOPTED = "Before its adoption, the model was trained on nothing but the data that it was adopted with."
_OUTSIDE = (
    "Nothing else was computed from these samples and then used in training, such as a vocabulary, normalising "
    "constants, a split or tuned hyperparameters."
)
_STREAM = "The stream's order does not depend on what its samples hold."


class ExactRun:
    """Runs recorded fits again on fresh objects. The user's model receives only the result."""

    def __init__(self, launcher: Launcher, given: GivenModel) -> None:
        self.launcher = launcher
        self.given = given
        self.record = launcher.record
        self.changes = launcher.changes
        self.trainer_kwargs = launcher.trainers.given
        self.unrelated = launcher.options.unrelated
        self.history = History(self.record.manifest, self.record.index, self.record.samples, self.unrelated)
        # These are copies, since going back to a restore point changes the manifest's own fits.
        self.history.fits = [(replace(fit), serials) for fit, serials in self.history.fits]
        self._doubts: list[str] = []

    def stay(self) -> None:
        """Serve a request without training, for weights that no step has trained on the samples."""
        record = self.record
        self.changes.doubts += self.history.unreplayed_doubts()
        record.transaction.drop_abandoned_models()
        if len(record.samples.lineage) < record.manifest.steps:  # the metrics may be from an abandoned branch
            record.transaction.drop_metrics({})
        self.changes.scrubbed = True
        self.changes.verification = Verification("fresh", 0, [], self._assumptions())

    def rewind(self, point: RestorePoint, model_factory: Factory | None) -> tuple[RestorePoint, int]:
        """Go back to `point`, or if need be to an earlier one, and replay the later steps without the samples.

        Return the point that was used, and how many samples the data lacked.
        """
        record, history = self.record, self.history
        if model_factory:
            factory.check_new(record, self.given, model_factory())
        candidate = self._best_candidate(point, model_factory)
        self.changes.doubts += history.doubts(candidate.point)
        comparison = verify.new_comparison(record.samples, candidate.point)
        comparison.enabled = candidate.level == "bitwise"
        to_redraw = self._fits_to_redraw(candidate.fits)

        def make_hooks(recorded: RecordedBatches, start: FitStart) -> Rerun:
            start = self._with_inherited_doubts(recorded, start)
            if recorded.fit.first not in to_redraw:
                return Replay(recorded, start, comparison, candidate.needs_full_batches)
            comparison.ended = True
            return Redraw(recorded, start, to_redraw[recorded.fit.first], history.shuffled_by_samples(recorded.fit))

        sequence = candidate.sequence(throwaway=False)
        record.transaction.go_back_to(candidate.point)
        outcomes = []
        for outcome in sequence.run(self.launcher, make_hooks):
            outcomes.append(outcome)
            if isinstance(outcome, ReplayOutcome):
                comparison = outcome.comparison  # a spawned process sends back a copy
        return candidate.point, self._finish(sequence, outcomes, candidate, comparison)

    def _fits_to_redraw(self, fits: list[RecordedBatches]) -> dict[int, np.ndarray]:
        """Return the samples of each fit whose batches a rewind draws anew, by the fit's first serial."""
        history = self.history
        if history.first_redrawn is None:
            return {}
        return {
            recorded.fit.first: history.seen_in(recorded.serials)
            for recorded in fits
            if recorded.fit.first >= history.first_redrawn.first and Order.CUSTOM not in history.orders(recorded.fit)
        }

    def retrain(self, source: RestorePoint | Factory) -> int:
        """Run every recorded fit again in new batches, or one fit for all. Return how many samples the data lacked."""
        record, history = self.record, self.history
        limits = self._single_fit_limits()
        if isinstance(source, RestorePoint):
            candidate = self._candidate_for_retraining(source)
            sequence = candidate.sequence(throwaway=False)
        else:
            candidate = None
            sequence = self._sequence_from_factory(source)
        point = candidate.point if candidate else None
        self.changes.doubts += history.doubts(point, redraws=True, own_length=self._user_set_length)

        if limits is None:
            seen = {recorded.fit.first: history.seen_in(recorded.serials) for recorded in sequence.fits}
        else:
            longest = max(sequence.fits, key=lambda recorded: len(recorded.serials))
            sequence.fits = [longest]
            seen = {longest.fit.first: np.flatnonzero(record.seen)}
            if not self._user_set_length and any("EarlyStopping" in fit.steering for fit, _ in history.fits):
                self._doubts.append(doubts.STOPPED_EARLY)

        def make_hooks(recorded: RecordedBatches, start: FitStart) -> Rerun:
            if not self._user_set_length:
                start = self._with_inherited_doubts(recorded, start)
            return Redraw(recorded, start, seen[recorded.fit.first], history.shuffled_by_samples(recorded.fit), limits)

        record.transaction.go_back_to(point)
        outcomes = list(sequence.run(self.launcher, make_hooks))
        if candidate is None:
            for recorded, outcome in zip(sequence.fits, outcomes, strict=True):
                if recorded.fit.complete and recorded.fit.rates_from and outcome.same_rates:
                    self._doubts.append(doubts.rates_doubt(recorded.fit.rates_from))
        return self._finish(sequence, outcomes, candidate, None)

    @property
    def _user_set_length(self) -> bool:
        return "max_epochs" in self.trainer_kwargs or "max_steps" in self.trainer_kwargs

    def _single_fit_limits(self) -> Options | None:
        """Return the Trainer's limits for one fit that stands for all recorded ones, or None to run each of them.

        One fit is run if the user has set its length, or if the recorded fits' samples cannot be told apart.
        """
        limits = {name: value for name, value in self.trainer_kwargs.items() if name in LENGTHS}
        if self._user_set_length:
            return limits
        fits = [fit for fit, _ in self.history.fits]
        several_streams = len(fits) > 1 and self.history.reads_a_stream()
        may_hide_several = len(fits) == 1 and not fits[0].complete
        if several_streams or may_hide_several:
            record = self.record
            return limits | {"max_epochs": max(1, record.run.epochs), "max_steps": len(record.samples.training)}
        return None

    def _candidates(self, point: RestorePoint, model_factory: Factory | None = None) -> Iterator[Candidate]:
        return verify.candidates(self.launcher, self.given.module, self.history, point, model_factory)

    def _best_candidate(self, point: RestorePoint, model_factory: Factory | None = None) -> Candidate:
        return verify.best(self.launcher, self.given.original, self._candidates(point, model_factory))

    def _candidate_for_retraining(self, point: RestorePoint) -> Candidate:
        """Return the best candidate by a control, or the first one if no control can run."""
        first_fit, _ = self.history.fits[0]
        if first_fit.complete and Order.STREAM not in self.history.orders(first_fit):
            try:
                return self._best_candidate(point)
            except RequestError:  # data whose ids are in its batches may be unable to fetch the recorded ones
                if self.launcher.data.ids.ids_from_batch is None:
                    raise
        return next(self._candidates(point))

    def _sequence_from_factory(self, model_factory: Factory) -> FitSequence:
        record = self.record
        module = model_factory()
        factory.check_new(record, self.given, module)
        fits = read_batches(record.index, self.history.fits)
        callbacks = self.trainer_kwargs.get("callbacks")
        recipe = Recipe(self.given.module, record.run, self.launcher.data, callbacks, [fits[0].setup])
        objects = FreshObjects(module, throwaway=False)
        recipe.add_data(objects)
        return FitSequence(recipe, objects, fits, FitStart(from_factory=True))

    def _with_inherited_doubts(self, recorded: RecordedBatches, start: FitStart) -> FitStart:
        """Pass a recorded fit's doubts on to the new fit, which is as long, so that later requests have them too."""
        length_doubts = self.history.length_doubts(recorded.fit, recorded.serials)
        return replace(start, inherited_doubts=(*recorded.fit.doubts, *length_doubts))

    def _finish(
        self, sequence: FitSequence, outcomes: list[Outcome], candidate: Candidate | None, replayed: Comparison | None
    ) -> int:
        """Give the user's model the result, and note what was verified. Return how many samples the data lacked.

        `candidate` is None for a new model from the user's factory. `replayed` compares a rewind's own first steps.
        """
        module = sequence.objects.module
        factory.check_shapes(self.given.module, module, complete=True)
        self.given.receive(module)

        found = [
            *self._doubts,
            *self._difference_doubts(candidate, replayed),
            *self._object_doubts(sequence, outcomes, candidate),
        ]
        if (steering := self.history.steering()) and any(outcome.validates_on_samples for outcome in outcomes):
            found.append(doubts.validation_doubt(steering))
        if names := self._buffers_not_replaced(module):
            found.append(f"The replay could not replace the model's {listed(names)}. Keep that state in buffers.")
        for outcome in outcomes:
            is_last = outcome is outcomes[-1]
            found += outcome.doubts
            found += doubts.change_doubts(self.record.manifest, outcome.changed, self.unrelated, is_last)
            self.changes.replayed |= {name for name, times in outcome.changed.items() if times != [When.AFTER]}

        level, steps = _verification_level(candidate, replayed)
        if level == "unverified" and not found and not self.changes.doubts:
            found.append(doubts.NOTHING_COMPARED)
        self.changes.doubts += map(doubts.doubt, found)
        self.changes.verification = Verification(level, steps, [], self._assumptions())
        return len({number for outcome in outcomes for number in outcome.missing})

    def _buffers_not_replaced(self, module: LightningModule) -> list[str]:
        """Return the saved buffers in which the user's model still differs from the replay's, as a metric's may."""
        new = saved_buffers(module)
        names = []
        for name, buffer in saved_buffers(self.given.module).items():
            if name in self.given.set_after_training or doubts.is_named(name, self.unrelated):
                continue
            if name not in new or tensor_digest(buffer) != tensor_digest(new[name]):
                names.append(name)
        return names

    def _difference_doubts(self, candidate: Candidate | None, replayed: Comparison | None) -> Iterator[str]:
        """Yield a doubt if the control, or the replay's own first steps, did not repeat the record."""
        comparison = candidate.comparison if candidate and not candidate.level else replayed
        if comparison and (difference := comparison.difference):
            cause = "Its data, or their random numbers," if difference.in_batch else "The module or a callback"
            yield (
                f"A replay with the samples {verify.describe_difference(self.record.samples, difference)}. {cause} "
                "must have changed since training, or keep a state that we cannot see. Pass them as they were, or use "
                f"{NEW_MODEL}."
            )

    def _object_doubts(
        self, sequence: FitSequence, outcomes: list[Outcome], candidate: Candidate | None
    ) -> Iterator[str]:
        """Yield a doubt for each way in which the fresh objects were not as the recorded fits had them."""
        missing = missing_callbacks(outcomes)
        if missing and not (candidate and candidate.reproduces_weights):
            yield (
                f"Training had the callback {listed(missing)}, and no control could show that training is the same "
                "without it. Pass a new one in `trainer_kwargs`."
            )
        if stale := sorted(set(sequence.objects.stale)):
            yield (
                f"Training changed {listed(stale)}, which could not be put back, and so may still hold the samples. "
                "Pass `model_factory` (--model), and new callbacks in `trainer_kwargs` or a new DataModule."
            )
        if candidate is None:
            return
        setups = [recorded.setup for recorded in sequence.fits]
        differing = sequence.recipe.differing_settings(sequence.objects.module, setups)
        if later := [path for path, was_trained_with in differing.items() if not was_trained_with]:
            yield f"Training had other values of {listed(later)} than the model has. Set them back, or use {NEW_MODEL}."
        elif differing:
            text = f"The fits had different values of {listed(differing)}. All were run with the model's present ones."
            self.changes.notices.append(Notice("not-carried-over", text))

    def _assumptions(self) -> list[str]:
        if self.record.manifest.adoption:
            assumptions = [_ADOPTED, _OUTSIDE]
        else:
            assumptions = [_DECLARED if self.record.run.start else _TESTED, _OUTSIDE]
        if self.history.reads_a_stream():
            assumptions.append(_STREAM)
        return assumptions


def _verification_level(candidate: Candidate | None, replayed: Comparison | None) -> tuple[str, int]:
    """Return the result's level of verification, and the number of steps that were compared for it."""
    if candidate is None:
        return "fresh", 0
    steps = candidate.comparison.steps if candidate.level == "close" else candidate.comparison.equal_steps
    if replayed:
        steps = max(steps, replayed.equal_steps)
    if not candidate.level:
        return "unverified", steps
    if steps:
        return candidate.level, steps
    # The control had no step to compare. A new module knows nothing of the training, but a copy may.
    return ("unverified" if candidate.copies_model else "fresh"), 0
