"""Doubts: reasons why an exact method's result may still depend on the samples, though no replayed step holds them.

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
_SET_LENGTH = "To be exact, use the method 'retrain' with max_epochs in `trainer_kwargs`."
_CUT_BY_SCORE = f"The weights are from a checkpoint chosen by its score, which the samples influenced. {_SET_LENGTH}"
NOTHING_COMPARED = (
    "No recorded step could be repeated and compared: the data is a stream, it lacks the first step's rows, or an "
    "earlier request erased their witnesses. Pass `model_factory` (--model), whose new model needs no such control."
)
STOPPED_EARLY = f"A callback or a hook could end the run early, and the samples may have decided when. {_SET_LENGTH}"


def doubt(text: str) -> Notice:
    return Notice("not-exact", text)


def start_notices(run: TrainingRun) -> list[Notice]:
    """Return a warning if the run's first weights seem trained, and the user has not declared them unrelated."""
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
    """Yield doubts about tensors that changed outside a fit's steps, where any code may have read all of the data.

    A change after the last step of the last fit affected no step. requests/other_state.py deals with that one.
    """
    run = manifest.training
    outside_steps = {When.START, When.BETWEEN} if is_last else {When.START, When.BETWEEN, When.AFTER}
    of_the_start, others = [], []
    for name in sorted(changed):
        times = outside_steps.intersection(changed[name])
        is_average = bool(run.self_updated.get(name))
        if not times or is_average or is_named(name, unrelated):
            continue
        if times == {When.START} and name in manifest.parameters:
            of_the_start.append(name)
        else:
            others.append(name)
    if of_the_start and not run.start:
        yield (
            f"A hook sets {listed(of_the_start)} before the first step, so they are part of the start. If that never "
            "met this data, pass start='unrelated' to AmnesiacCallback, or call Unlearner.declare_start('unrelated')."
        )
    if others:
        yield (
            f"Code outside the training steps, such as a hook, changed {listed(others)}. If it read the data, the "
            "samples shaped the training. If not, name them in `unrelated`."
        )


def rates_doubt(source: str) -> str:
    return f"The rates come from {source}, and may depend on the samples. Use {NEW_MODEL}, at a rate of your own."


def order_doubt(sampler: str) -> str:
    return (
        f"The batches were chosen by a {sampler}, which may have looked at what the samples hold. Only shuffling, a "
        "fixed order, and weights that divide by a class's size can be drawn again without them."
    )


def validation_doubt(steering: list[str]) -> str:
    return f"{' and '.join(steering)} went by the validation data, which may hold some of the samples."


@dataclass
class History:
    """The recorded fits that led to some weights, and how the samples of a request may have influenced them."""

    manifest: Manifest
    index: Index
    samples: Footprint
    unrelated: Collection[str] = ()  # patterns of tensors that do not come from the data, besides the run's own

    @cached_property
    def fits(self) -> list[tuple[RecordedFit, np.ndarray]]:
        """Each fit, with the serials of those of its steps that led to the weights."""
        training, recorded = self.samples.training, self.manifest.fits
        parts = np.split(training, np.searchsorted(training, [fit.first for fit in recorded[1:]]))
        return [(fit, serials) for fit, serials in zip(recorded, parts, strict=False) if len(serials)]

    def after(self, point: RestorePoint | None) -> list[tuple[RecordedFit, np.ndarray]]:
        """Return those of `fits` that have steps after a restore point, or with None all of them."""
        return [(fit, serials) for fit, serials in self.fits if point is None or serials[-1] > point.serial]

    def _loaders(self, fit: RecordedFit) -> list[LoaderSettings]:
        return [loader for stage in fit.stages for loader in self.manifest.stages[stage].loaders]

    def orders(self, fit: RecordedFit) -> set[Order]:
        """Return the ways in which a fit's loaders chose their samples."""
        return {loader.order for loader in self._loaders(fit)}

    def reads_a_stream(self) -> bool:
        return any(Order.STREAM in self.orders(fit) for fit, _ in self.fits)

    def steering(self) -> list[str]:
        """Return the names of the callbacks and schedulers that may have acted on validation scores."""
        return sorted({name for fit, _ in self.fits if fit.validated for name in fit.steering})

    def seen_in(self, serials: np.ndarray) -> np.ndarray:
        """Return the numbers of the samples that these steps trained on."""
        return np.flatnonzero(self.index.seen(serials, self.samples.known))

    def _reaches_first_use(self, serials: np.ndarray) -> bool:
        """Return whether the samples had been trained on by the last of these steps."""
        return self.samples.first_use is not None and serials[-1] >= self.samples.first_use

    def _may_have_had_samples(self, fit: RecordedFit, serials: np.ndarray) -> bool:
        """Return whether a fit's data may have held the samples. A fit that drew all of its rows rules that out."""
        if self._reaches_first_use(serials):
            return True
        rows = [loader.rows for loader in self._loaders(fit)]
        return not rows or None in rows or len(self.seen_in(serials)) < sum(filter(None, rows))

    def _fits_with_samples(self) -> list[RecordedFit]:
        return [fit for fit, serials in self.fits if self._may_have_had_samples(fit, serials)]

    def _is_cut_by_score(self, fit: RecordedFit, serials: np.ndarray) -> bool:
        """Return whether the weights come from a checkpoint that may have been kept as the fit's best."""
        following = next((other for other, _ in self.fits if other.first > fit.first), None)
        return fit.picks_best and serials[-1] < fit.last and not (following and following.resumes)

    def shuffled_by_samples(self, fit: RecordedFit) -> bool:
        """Return whether a fit shuffled its data after steps with the samples had drawn from the same generator.

        How many numbers a step draws can depend on its batch, as dropout's does on a text's length.
        """
        first_use = self.samples.first_use
        if first_use is None or fit.last_shuffle <= first_use or Order.RANDOM not in self.orders(fit):
            return False
        return any(other.draws for other, serials in self.fits if serials[-1] >= first_use and other.first <= fit.first)

    def _needs_redrawing(self, fit: RecordedFit, serials: np.ndarray) -> bool:
        """Return whether the samples influenced a fit's order or length, in a way that a new run can decide anew."""
        if not fit.complete or Order.CUSTOM in self.orders(fit) or self._is_cut_by_score(fit, serials):
            return False
        if "EarlyStopping" in fit.steering and self._reaches_first_use(serials):
            return True
        if self.shuffled_by_samples(fit):
            return True
        return Order.WEIGHTED in self.orders(fit) and self._may_have_had_samples(fit, serials)

    @cached_property
    def first_redrawn(self) -> RecordedFit | None:
        """The fit from which on a rewind draws its batches anew."""
        return next((fit for fit, serials in self.fits if self._needs_redrawing(fit, serials)), None)

    def points(self) -> list[RestorePoint]:
        """Return the restore points that a rewind can start from, oldest first."""
        training = self.samples.training

        def is_usable(point: RestorePoint) -> bool:
            if self.first_redrawn and point.serial >= self.first_redrawn.first:
                return False
            following = training[training > point.serial]
            return len(following) > 0 and point.fit in (None, self.manifest.fit_of(int(following[0])).first)

        return [point for point in self.samples.points if is_usable(point)]

    def missing_parameters(self, point: RestorePoint) -> list[str]:
        """Return the trained parameters that a restore point cannot put back."""
        return sorted(self.manifest.training.trained() - self._restored_by(point))

    def _restored_by(self, point: RestorePoint) -> set[str]:
        files = [point, *self.manifest.first_values, *self.samples.points[:1]]
        return {name for file in files for name in file.parameters}

    def other_state(self) -> set[str]:
        """Return the tensors that something other than an optimiser changed, perhaps because of the samples.

        Averages of trained parameters are not among them, nor are parameters that only changed as part of the start.
        """
        manifest, run = self.manifest, self.manifest.training
        trained = manifest.stepped()
        saved = run.buffers.keys() | manifest.parameters.keys()
        found = set()
        for fit in self._fits_with_samples():
            for name, times in fit.changed.items():
                is_the_start = times == [When.START] and name in manifest.parameters
                if name in saved and (When.STEP in times or not (is_the_start or name in trained)):
                    found.add(name)
        dated = {name for fit in manifest.fits for name in fit.changed}
        found |= run.self_updated.keys() - dated
        return {name for name in found if not run.self_updated.get(name)}

    def doubts(self, point: RestorePoint | None, redraws: bool = False, own_length: bool = False) -> list[Notice]:
        """Return the doubts about a run from `point`, or with None from a new model.

        A run that `redraws` repeats no recorded batch. One with its `own_length` does not repeat the recorded length.
        """
        found = list(self._point_doubts(point)) if point else []
        rerun = {fit.first for fit, _ in self.after(point)}
        for fit, serials in self.fits:
            if fit.first in rerun and not own_length:
                found += self.length_doubts(fit, serials)
            of_the_fit = [] if own_length else list(fit.doubts)
            if point:
                of_the_fit += self._change_doubts(fit)
                if fit.rates_from and fit.complete:
                    of_the_fit.append(rates_doubt(fit.rates_from))
            of_the_fit += self._order_doubts(fit, redrawn=redraws or self._needs_redrawing(fit, serials))
            if of_the_fit and self._may_have_had_samples(fit, serials):
                found += of_the_fit
        return _notices([*found, *self._validation_doubts()])

    def unreplayed_doubts(self) -> list[Notice]:
        """Return the doubts about weights that no step has trained on the samples."""
        found = []
        for fit in self._fits_with_samples():
            found += [*fit.doubts, *self._change_doubts(fit), *self._order_doubts(fit, redrawn=False)]
        return _notices([*found, *self._validation_doubts()])

    def length_doubts(self, fit: RecordedFit, serials: np.ndarray) -> list[str]:
        """Return the doubts that remain whenever a fit is run again for as many steps as were recorded."""
        if self._is_cut_by_score(fit, serials):
            return [_CUT_BY_SCORE]
        if fit.stopped_by_hook or (not fit.complete and "EarlyStopping" in fit.steering):
            return [STOPPED_EARLY]
        return []

    @property
    def _all_unrelated(self) -> list[str]:
        return [*self.manifest.training.unrelated, *self.unrelated]

    def _change_doubts(self, fit: RecordedFit) -> Iterator[str]:
        last_fit, _ = self.fits[-1]
        return change_doubts(self.manifest, fit.changed, self._all_unrelated, is_last=fit is last_fit)

    def _point_doubts(self, point: RestorePoint) -> Iterator[str]:
        if not all(fit.complete for fit, _ in self.after(point)):
            yield _OLD_POINT
        restored = self._restored_by(point)
        not_averages = [name for name, averaged in self.manifest.training.self_updated.items() if not averaged]
        if names := [name for name in not_averages if name not in restored and not is_named(name, self._all_unrelated)]:
            yield (
                f"The module changes {listed(names)} outside the optimiser, and the restore point lacks them, so they "
                f"may still hold the samples. Use {NEW_MODEL}, which renews them."
            )

    def _order_doubts(self, fit: RecordedFit, redrawn: bool) -> list[str]:
        samplers = {loader.sampler for loader in self._loaders(fit) if loader.order == Order.CUSTOM}
        if Order.WEIGHTED in self.orders(fit) and not redrawn:
            samplers.add("WeightedRandomSampler")
        return [order_doubt(sampler) for sampler in sorted(samplers)]

    def _validation_doubts(self) -> Iterator[str]:
        """Yield a doubt if validation steered the run. A sample that was never trained on may be in that data."""
        steering = self.steering()
        if steering and not np.isin(self.samples.numbers, self.seen_in(self.samples.lineage)).all():
            yield validation_doubt(steering)


def _notices(texts: Iterable[str]) -> list[Notice]:
    """Return one notice for each distinct text."""
    return [doubt(text) for text in dict.fromkeys(texts)]
