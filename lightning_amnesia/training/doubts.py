"""Where the record shows that the samples may have shaped a run, though no replayed step holds them.

It imports no torch: `amnesia plan` needs it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.fits import LoaderSettings, Order, RecordedFit, When
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Manifest, RestorePoint
from lightning_amnesia.store.run import TrainingRun

NEW_MODEL = "the method 'retrain' with `model_factory` (--model)"
_OLD_POINT = f"The restore point is from an earlier release, which kept nothing to verify a replay by. Use {NEW_MODEL}."
_OWN_LENGTH = "To be exact, use the method 'retrain' with max_epochs in `trainer_kwargs`."
_CUT_BY_SCORE = f"A checkpoint that was chosen by its score, which knew the samples, set the length. {_OWN_LENGTH}"
NOTHING_COMPARED = (
    "No recorded step could be repeated and compared: the data is a stream, it lacks the first step's rows, or an "
    "earlier request erased their witnesses. Pass `model_factory` (--model), whose new model needs no such control."
)
STOPPED_EARLY = f"A callback or a hook could end the run early, and may have gone by the samples. {_OWN_LENGTH}"


def doubt(text: str) -> Notice:
    return Notice("not-exact", text)


def start_notices(run: TrainingRun) -> list[Notice]:
    """For every method."""
    if not run.trained_start or run.start:
        return []
    text = (
        f"The starting weights show earlier training: {run.trained_start}. That training was not recorded, so whatever "
        "it learnt of these samples is not covered, and stays. If it never met this data, as with a public base model, "
        "pass start='unrelated' to AmnesiacCallback, or call Unlearner.declare_start('unrelated') (amnesia "
        f"declare-start). Otherwise use {NEW_MODEL}."
    )
    return [Notice("fitted-start", text, loud=True)]


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern matches the tensor's name, or that of a layer which holds it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def change_doubts(
    manifest: Manifest, changed: Mapping[str, Collection[When]], unrelated: Collection[str], is_last: bool
) -> Iterator[str]:
    """Yield doubts of the tensors that changed outside a fit's steps, where any code may have read all of the data.

    A change after the last step of the last fit shaped no step. requests/other_state.py sees to that.
    """
    run, outside = manifest.training, {When.START, When.BETWEEN} | (set() if is_last else {When.AFTER})
    times = {name: outside.intersection(found) for name, found in changed.items() if not is_named(name, unrelated)}
    suspects = [name for name in sorted(times) if times[name] and not run.self_updated.get(name)]  # an average is none
    of_the_start = [name for name in suspects if times[name] == {When.START} and name in manifest.parameters]
    if of_the_start and not run.start:
        yield (
            f"A hook sets {listed(of_the_start)} before the first step, so they are part of the start. If that never "
            "met this data, pass start='unrelated' to AmnesiacCallback, or call Unlearner.declare_start('unrelated')."
        )
    if others := [name for name in suspects if name not in of_the_start]:
        yield (
            f"Code outside the training steps, such as a hook, changed {listed(others)}. If it went by the data, the "
            "samples shaped the training. If not, name them in `unrelated`."
        )


@dataclass
class History:
    """The recorded fits that led to some weights, as they bear on the samples of a request."""

    manifest: Manifest
    index: Index
    samples: Footprint
    unrelated: Collection[str] = ()  # patterns of tensors that do not come from the data, besides the run's own

    @cached_property
    def fits(self) -> list[tuple[RecordedFit, np.ndarray]]:
        """Each with the serials of its steps that led to the weights."""
        training, recorded = self.samples.training, self.manifest.fits
        parts = np.split(training, np.searchsorted(training, [fit.first for fit in recorded[1:]]))
        return [(fit, serials) for fit, serials in zip(recorded, parts, strict=False) if len(serials)]

    def after(self, point: RestorePoint | None) -> list[tuple[RecordedFit, np.ndarray]]:
        """Those with steps after a point; with None, all."""
        return [(fit, serials) for fit, serials in self.fits if point is None or serials[-1] > point.serial]

    def loaders(self, fit: RecordedFit) -> list[LoaderSettings]:
        return [loader for stage in fit.stages for loader in self.manifest.stages[stage].loaders]

    def orders(self, fit: RecordedFit) -> set[Order]:
        return {loader.order for loader in self.loaders(fit)}

    def seen_in(self, serials: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.index.seen(serials, self.samples.known))

    def had_the_samples(self, fit: RecordedFit, serials: np.ndarray) -> bool:
        """Whether its data may have held them. A fit that drew every one of its rows shows that it did not."""
        if self.samples.first_use is not None and serials[-1] >= self.samples.first_use:
            return True
        rows = [loader.rows for loader in self.loaders(fit)]
        return not rows or None in rows or len(self.seen_in(serials)) < sum(filter(None, rows))

    def is_cut_by_score(self, fit: RecordedFit, serials: np.ndarray) -> bool:
        """Whether the weights come from a checkpoint that may have been kept as the fit's best."""
        following = next((other for other, _ in self.fits if other.first > fit.first), None)
        return fit.picks_best and serials[-1] < fit.last and not (following and following.resumes)

    def shuffles_by_the_samples(self, fit: RecordedFit) -> bool:
        """Whether it shuffled after steps with the samples had drawn from the same generator.

        How many numbers a step draws can go by what its batch holds, as dropout's does by a text's length.
        """
        first_use = self.samples.first_use
        if first_use is None or fit.last_shuffle <= first_use or Order.RANDOM not in self.orders(fit):
            return False
        return any(other.draws for other, serials in self.fits if serials[-1] >= first_use and other.first <= fit.first)

    def decides_again(self, fit: RecordedFit, serials: np.ndarray) -> bool:
        """Whether the samples shaped its order or its length, in a way that a new run can decide without them."""
        if not fit.complete or Order.CUSTOM in self.orders(fit) or self.is_cut_by_score(fit, serials):
            return False
        first_use = self.samples.first_use
        if "EarlyStopping" in fit.steering and first_use is not None and serials[-1] >= first_use:
            return True
        if self.shuffles_by_the_samples(fit):
            return True
        return Order.WEIGHTED in self.orders(fit) and self.had_the_samples(fit, serials)

    @cached_property
    def first_redrawn(self) -> RecordedFit | None:
        """From this fit on, a rewind draws its batches anew."""
        return next((fit for fit, serials in self.fits if self.decides_again(fit, serials)), None)

    def points(self) -> list[RestorePoint]:
        """Those that a rewind can start from, oldest first."""
        training, redrawn = self.samples.training, self.first_redrawn

        def leads_on(point: RestorePoint) -> bool:
            following = training[training > point.serial]
            return bool(len(following)) and point.fit in (None, self.manifest.fit_of(int(following[0])).first)

        return [p for p in self.samples.points if leads_on(p) and (redrawn is None or p.serial < redrawn.first)]

    def missing_parameters(self, point: RestorePoint) -> list[str]:
        """Trained ones that it cannot put back."""
        return sorted(self.manifest.training.trained() - self._held_by(point))

    def _held_by(self, point: RestorePoint) -> set[str]:
        files = point, *self.manifest.first_values, *self.samples.points[:1]
        return {name for file in files for name in file.parameters}

    def length_doubts(self, fit: RecordedFit, serials: np.ndarray) -> list[str]:
        """They stand wherever the fit is run again for as long as it was recorded."""
        if self.is_cut_by_score(fit, serials):
            return [_CUT_BY_SCORE]
        if fit.stopped_by_hook or (not fit.complete and "EarlyStopping" in fit.steering):
            return [STOPPED_EARLY]
        return []

    def doubts(self, point: RestorePoint | None, redraws: bool = False, own_length: bool = False) -> list[Notice]:
        """For a run from `point`, or with None from a new model. `redraws` is for one that repeats no batch."""
        found = list(self._point_doubts(point)) if point else []
        replayed = {fit.first for fit, _ in self.after(point)}
        for fit, serials in self.fits:
            own = list(fit.doubts) * (not own_length)
            if point:
                own += self._change_doubts(fit)
            if point and fit.rates_from and fit.complete:
                own.append(rates_doubt(fit.rates_from))
            if fit.first in replayed and not own_length:
                found += self.length_doubts(fit, serials)
            own += self._order_doubts(fit, redraws or self.decides_again(fit, serials))
            found += own if own and self.had_the_samples(fit, serials) else []
        return list(map(doubt, dict.fromkeys([*found, *self._validation_doubts()])))

    def unreplayed_doubts(self) -> list[Notice]:
        """For weights that no step has trained on the samples."""
        shaped = [(fit, serials) for fit, serials in self.fits if self.had_the_samples(fit, serials)]
        found = [
            text
            for fit, _ in shaped
            for text in (*fit.doubts, *self._change_doubts(fit), *self._order_doubts(fit, False))
        ]
        return list(map(doubt, dict.fromkeys([*found, *self._validation_doubts()])))

    def other_state(self) -> set[str]:
        """Return the tensors that something other than an optimiser changed, where the samples may have shaped that.

        Averages of trained parameters are not among them, nor are parameters that only changed as part of the start.
        """
        run, found = self.manifest.training, set[str]()
        trained, saved = self.manifest.stepped(), run.buffers.keys() | self.manifest.parameters.keys()
        for fit in (fit for fit, serials in self.fits if self.had_the_samples(fit, serials)):
            for name, times in fit.changed.items():
                is_the_start = times == [When.START] and name in self.manifest.parameters
                if name in saved and (When.STEP in times or not (is_the_start or name in trained)):
                    found.add(name)
        dated = {name for fit in self.manifest.fits for name in fit.changed}
        return {name for name in found | (run.self_updated.keys() - dated) if not run.self_updated.get(name)}

    def _change_doubts(self, fit: RecordedFit) -> Iterator[str]:
        unrelated = [*self.manifest.training.unrelated, *self.unrelated]
        return change_doubts(self.manifest, fit.changed, unrelated, is_last=fit is self.fits[-1][0])

    def _point_doubts(self, point: RestorePoint) -> Iterator[str]:
        if not all(fit.complete for fit, _ in self.after(point)):
            yield _OLD_POINT
        run, held = self.manifest.training, self._held_by(point)
        lacking = (name for name, leader in run.self_updated.items() if not leader and name not in held)
        if names := [name for name in lacking if not is_named(name, [*run.unrelated, *self.unrelated])]:
            yield (
                f"The module changes {listed(names)} outside the optimiser, and the restore point lacks them, so they "
                f"may still hold the samples. Use {NEW_MODEL}, which renews them."
            )

    def _order_doubts(self, fit: RecordedFit, redrawn: bool) -> Iterator[str]:
        names = {each.sampler for each in self.loaders(fit) if each.order == Order.CUSTOM}
        if Order.WEIGHTED in self.orders(fit) and not redrawn:
            names.add("WeightedRandomSampler")
        yield from map(order_doubt, sorted(names))

    def steering(self) -> list[str]:
        """What went by the validation data's scores, or may have."""
        return sorted({each for fit, _ in self.fits if fit.validated for each in fit.steering})

    def _validation_doubts(self) -> Iterator[str]:
        """A sample that was never trained on may have been validated on all along."""
        if (steering := self.steering()) and not np.isin(
            self.samples.numbers, self.seen_in(self.samples.lineage)
        ).all():
            yield validation_doubt(steering)


def rates_doubt(source: str) -> str:
    return f"The rates come from {source}, and may have gone by the samples. Use {NEW_MODEL}, at a rate of your own."


def order_doubt(sampler: str) -> str:
    return (
        f"The batches were chosen by a {sampler}, which is not known to be blind to what the samples hold. Only "
        "shuffling, a fixed order, and weights that divide by a class's size can be drawn again without them."
    )


def validation_doubt(steering: list[str]) -> str:
    return f"{' and '.join(steering)} went by the validation data, which may hold some of the samples."
