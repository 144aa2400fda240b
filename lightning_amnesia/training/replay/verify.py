"""Choosing the restore point, and the way to make a fresh module, with which a control repeats the record."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.store.fits import FitSetup
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training.cost import control_steps
from lightning_amnesia.training.doubts import History
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.replay.batches import RecordedBatches, read_batches
from lightning_amnesia.training.replay.comparison import Comparison, Difference
from lightning_amnesia.training.replay.control import Control
from lightning_amnesia.training.replay.recipe import Factory, Recipe
from lightning_amnesia.training.replay.rerun import FitSequence, FitStart, ReplayOutcome, missing_callbacks
from lightning_amnesia.weights import checksums, parameters_of

_AFFECTS_ROUNDING = "torch", "device", "gpu", "cpu", "threads", "processes", "compiled"  # keys of a platform
# Limits on a control's error against the record, which is a share of how far the weights move:
_ALWAYS_CLOSE = 1e-3
_NEVER_CLOSE = 0.5
_TIMES_THE_SPREAD = 5  # in between, it may be so many times the error between two controls
_SAME_LOSS = 1e-5  # kernels that are not deterministic differ in the backward pass, and hardly in the forward one


@dataclass
class Candidate:
    """A restore point and a way to make the module, with what a control has found out about them."""

    point: RestorePoint
    state: State
    fits: list[RecordedBatches]
    recipe: Recipe
    make_module: Factory
    level: str | None = None  # "bitwise" or "close", once a control has agreed with the record
    comparison: Comparison = field(default_factory=lambda: Comparison(-1))
    missing_callbacks: list[str] = field(default_factory=list)  # which training had, and the control lacked
    reproduces_weights: bool = False  # the control repeated every step, and ended with the user's weights
    needs_full_batches: bool = False
    error: Exception | None = None

    @property
    def copies_model(self) -> bool:
        return self.make_module == self.recipe.copy_model

    def sequence(self, throwaway: bool) -> FitSequence:
        """Make fresh objects, and return the fits to run on them."""
        objects = self.recipe.make_objects(self.make_module, self.state, throwaway)
        not_made_yet = parameters_of(self.recipe.model).keys() - parameters_of(objects.module).keys()
        known = self.recipe.frozen_parameters() | self.state["state_dict"]
        late = {name: known[name].detach().cpu() for name in not_made_yet if name in known}
        start = FitStart(self.state, self.point.serial, late_parameters=late)
        return FitSequence(self.recipe, objects, self.fits, start)


def candidates(
    launcher: Launcher, model: LightningModule, history: History, point: RestorePoint, factory: Factory | None = None
) -> Iterator[Candidate]:
    """Yield each way to make the module, first with `point`, and then with the last point before that point's fit.

    A fit may be unable to go on from its middle, as when an attribute keeps a state. It then starts again.
    """
    record = launcher.record
    fit, _ = history.after(point)[0]
    points = [point]
    if fit.complete and fit.first <= point.serial:
        points += [earlier for earlier in history.points() if earlier.serial < fit.first][-1:]
    for each in points:
        fits = read_batches(record.index, history.after(each))
        state = record.state_at(each)
        setups = [record.manifest.setups[other.setup] for other, _ in history.fits if other.first <= fits[0].fit.first]
        recipe = Recipe(model, record.run, launcher.data, launcher.trainers.given.get("callbacks"), setups)
        for make_module in recipe.module_makers(factory):
            yield Candidate(each, state, fits, recipe, make_module)


def best(launcher: Launcher, trained: Mapping[str, Tensor], options: Iterator[Candidate]) -> Candidate:
    """Return the first candidate whose control repeats the record, or else the one that repeats most steps.

    `trained` has the tensors of the user's model.
    """
    tried: list[Candidate] = []
    for candidate in options:
        try:
            _verify(launcher, candidate, trained)
        except AmnesiaError:
            if tried and candidate.copies_model:  # a copy is the last resort, and some models cannot be copied
                continue
            raise
        except Exception as error:  # the user's code may fail on only one kind of fresh module
            candidate.level = None
            candidate.error = error
        if candidate.level:
            return candidate
        tried.append(candidate)

    closest = max(tried, key=lambda each: (each.error is None, each.comparison.equal_steps))
    if closest.missing_callbacks:
        if closest.error:
            problem = f"fails with {closest.error!r}"
        else:
            problem = describe_difference(launcher.record.samples, closest.comparison.difference)
        raise RequestError(
            f"Training had the callback {listed(closest.missing_callbacks)}, which the store does not hold. Without "
            f"it, a replay {problem}. Pass a new one in trainer_kwargs={{'callbacks': [...]}}."
        ) from closest.error
    if closest.error:
        raise closest.error
    return closest


def describe_difference(samples: Footprint, difference: Difference | None) -> str:
    """Return the end of a sentence that begins "A replay"."""
    if difference is None:
        return "ends with other weights than training did"
    step = int(np.searchsorted(samples.lineage, difference.serial))
    return f"differs from the record at step {step:,}, in its {'batch' if difference.in_batch else 'weights'}"


def new_comparison(samples: Footprint, point: RestorePoint) -> Comparison:
    """Return a comparison that ends at the first repair after `point`, since a replay leaves repairs out."""
    repairs = samples.lineage[(samples.steps["kind"] != TRAINING) & (samples.lineage > point.serial)]
    return Comparison(float(repairs[0]) if len(repairs) else math.inf)


def _verify(launcher: Launcher, candidate: Candidate, trained: Mapping[str, Tensor]) -> None:
    """Run a control, and note on the candidate what it shows."""
    outcomes, module = _run_control(launcher, candidate)
    comparison = outcomes[-1].comparison
    candidate.comparison = comparison
    candidate.needs_full_batches = outcomes[0].needs_full_batches
    candidate.missing_callbacks = missing_callbacks(outcomes)
    ran_to_the_end = (
        not comparison.ended and len(outcomes) == len(candidate.fits) and math.isinf(comparison.last_repeatable)
    )
    if comparison.difference:
        setup = candidate.fits[len(outcomes) - 1].setup
        candidate.level = "close" if _differs_by_rounding(launcher, candidate, outcomes[-1], setup) else None
    elif candidate.missing_callbacks and ran_to_the_end:
        candidate.reproduces_weights = _has_weights(module, trained)
        candidate.level = "bitwise" if candidate.reproduces_weights else None
    else:
        candidate.level = "bitwise"


def _has_weights(module: LightningModule, weights: Mapping[str, Tensor]) -> bool:
    own = {name: p.to(weights[name].dtype) for name, p in parameters_of(module).items() if name in weights}
    return checksums(own.values()) == checksums(weights[name] for name in own)


def _differs_by_rounding(launcher: Launcher, candidate: Candidate, outcome: ReplayOutcome, recorded: FitSetup) -> bool:
    """Return whether a control differs from the record by no more than rounding makes further controls differ.

    A second control shows kernels that are not deterministic. On other hardware, a third has its weights changed in
    the last bit that its arithmetic keeps.
    """
    first = outcome.comparison
    same_platform = all(recorded.platform.get(key) == outcome.platform[key] for key in _AFFECTS_ROUNDING)

    def run_again(noise: float) -> Comparison:
        outcomes, _ = _run_control(launcher, candidate, first.steps, noise)
        return outcomes[-1].comparison

    if first.error() > _NEVER_CLOSE or (same_platform and first.difference and first.difference.in_batch):
        return False
    second = run_again(noise=0)
    if not math.isclose(first.first_loss or 0, second.first_loss or 0, rel_tol=_SAME_LOSS):
        return False  # the first control has changed some state that the second one met
    if same_platform and np.array_equal(first.sketches, second.sketches):
        return False  # the kernels are deterministic, so rounding cannot explain the difference
    spread = first.error(second)
    if not same_platform:
        third = run_again(noise=_last_bit(recorded, outcome.platform))
        spread = max(spread, first.error(third))
    return first.error() <= max(_ALWAYS_CLOSE, _TIMES_THE_SPREAD * spread)


def _last_bit(recorded: FitSetup, platform: Mapping[str, object]) -> float:
    """Return the relative size of a number's last bit. A GPU may round float32 to TF32, as coarse as float16."""
    precision = str(recorded.trainer["precision"])
    if precision.startswith("bf16"):
        return 2**-8
    if precision.startswith("16") or "cuda" in (recorded.platform.get("device"), platform["device"]):
        return 2**-11
    return 2**-23


def _run_control(
    launcher: Launcher, candidate: Candidate, steps_to_compare: float = math.inf, noise: float = 0
) -> tuple[list[ReplayOutcome], LightningModule]:
    """Run one control, which leaves no trace in the request. Return the outcome of each fit, and the trained module.

    It goes on to later fits only while a callback is missing, whose effect might show late.
    """
    comparison = new_comparison(launcher.record.samples, candidate.point)
    comparison.max_steps = steps_to_compare
    sequence = candidate.sequence(throwaway=True)
    setups = [recorded.setup for recorded in candidate.fits]
    candidate.missing_callbacks = candidate.recipe.missing_callbacks(sequence.objects, setups)
    steps = sum(len(recorded.windows_after(candidate.point.serial)) for recorded in candidate.fits)
    max_steps = None if candidate.missing_callbacks else control_steps(steps)
    outcomes: list[ReplayOutcome] = []

    def make_hooks(recorded: RecordedBatches, start: FitStart) -> Control:
        return Control(recorded, start, comparison, max_steps, noise=0 if outcomes else noise)

    for outcome in sequence.run(launcher.without_trace(), make_hooks):
        assert isinstance(outcome, ReplayOutcome)
        outcomes.append(outcome)
        comparison = outcome.comparison  # a spawned process sends back a copy
        if outcome.missing_callbacks:
            max_steps = None
        if comparison.ended or max_steps is not None:
            break
    return outcomes, sequence.objects.module
