"""Choosing the fresh objects and the restore point with which a control repeats the record."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.store.fits import FitSetup
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training.cost import control_steps
from lightning_amnesia.training.doubts import History
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.replay.comparison import Comparison, Difference
from lightning_amnesia.training.replay.control import Control
from lightning_amnesia.training.replay.recipe import Factory, Objects, Recipe
from lightning_amnesia.training.replay.recorded import Replayed
from lightning_amnesia.training.replay.rerun import Entry
from lightning_amnesia.training.replay.script import Script, read_scripts
from lightning_amnesia.training.replay.sequence import Fits
from lightning_amnesia.weights import checksums, parameters_of

_ROUNDS_BY = "torch", "device", "gpu", "cpu", "threads", "processes", "compiled"
# The record may differ from a control by a few times what further controls do, as a share of how far the weights move.
_TIMES, _LEAST, _MOST = 5, 1e-3, 0.5
_SAME_LOSS = 1e-5  # kernels that are not deterministic differ in the backward pass, and hardly in the forward one


@dataclass
class Start:
    """One way to begin, and what a control has found of it."""

    point: RestorePoint
    state: State
    scripts: list[Script]
    recipe: Recipe
    make: Factory
    level: str | None = None  # "bitwise" or "close", once a control has agreed with the record
    comparison: Comparison = field(default_factory=lambda: Comparison(-1))
    left_out: list[str] = field(default_factory=list)  # callbacks that the control did without
    is_whole: bool = False  # it repeated every step, and gave the user's weights
    needs_full_batches: bool = False
    error: Exception | None = None

    def fits(self, launcher: Launcher, throwaway: bool) -> Fits:
        objects = self.recipe.objects(self.make, self.state, throwaway)
        later = parameters_of(self.recipe.model).keys() - parameters_of(objects.module).keys()
        known = self.recipe.frozen() | self.state["state_dict"]
        entry = Entry(
            self.state, self.point.serial, later={name: known[name].detach().cpu() for name in later if name in known}
        )
        return Fits(launcher, self.recipe, objects, self.scripts, entry)


def starts(
    launcher: Launcher, model: LightningModule, history: History, point: RestorePoint, factory: Factory | None = None
) -> Iterator[Start]:
    """If a fit cannot go on from the middle, as when an attribute keeps a state, it starts again."""
    record, fit = launcher.record, history.after(point)[0][0]
    earlier = [each for each in history.points() if each.serial < fit.first <= point.serial and fit.complete]
    for each in (point, *earlier[-1:]):
        scripts, state = read_scripts(record.index, history.after(each)), record.state_at(each)
        setups = [
            record.manifest.setups[other.setup] for other, _ in history.fits if other.first <= scripts[0].fit.first
        ]
        recipe = Recipe(launcher, model, setups, factory)
        for make in recipe.ways():
            yield Start(each, state, scripts, recipe, make)


def best(launcher: Launcher, original: Mapping[str, Tensor], candidates: Iterator[Start]) -> Start:
    """The first that repeats the record, or else the one that does so longest."""
    tried: list[Start] = []
    for start in candidates:
        try:
            _control(launcher, original, start)
        except AmnesiaError:
            if tried and start.make == start.recipe.copy:  # the last resort is not at hand
                continue
            raise
        except Exception as error:  # the user's code may fail on one kind of fresh object alone
            start.level, start.error = None, error
        if start.level:
            return start
        tried.append(start)
    start = max(tried, key=lambda each: (each.error is None, each.comparison.equal))
    if start.left_out:
        what = (
            f"fails with {start.error!r}"
            if start.error
            else difference_text(launcher.record, start.comparison.difference)
        )
        raise RequestError(
            f"Training had the callback {listed(start.left_out)}, which the store does not hold. Without it, a replay "
            f"{what}. Pass a new one in trainer_kwargs={{'callbacks': [...]}}."
        ) from start.error
    if start.error:
        raise start.error
    return start


def difference_text(record: Record, difference: Difference | None) -> str:
    if difference is None:
        return "ends with other weights than training did"
    step = int(np.searchsorted(record.samples.lineage, difference.serial))
    return f"differs from the record at step {step:,}, in its {'batch' if difference.in_batch else 'weights'}"


def new_comparison(record: Record, point: RestorePoint) -> Comparison:
    """A replay leaves out the repairs of earlier requests, so it cannot repeat what followed one."""
    repairs = record.samples.lineage[
        (record.samples.steps["kind"] != TRAINING) & (record.samples.lineage > point.serial)
    ]
    return Comparison(float(repairs[0]) if len(repairs) else math.inf)


def _control(launcher: Launcher, original: Mapping[str, Tensor], start: Start) -> None:
    outcomes, objects = _run(launcher, start, new_comparison(launcher.record, start.point))
    first, last = outcomes[0], outcomes[-1]
    comparison = start.comparison = last.comparison
    start.needs_full_batches = first.needs_full_batches
    start.left_out = list(dict.fromkeys(name for outcome in outcomes for name in outcome.left_out))
    if comparison.difference:
        is_close = _is_rounding(launcher, start, last, start.scripts[len(outcomes) - 1].setup)
        start.level = "close" if is_close else None
    elif start.left_out and not comparison.over and len(outcomes) == len(start.scripts) and math.isinf(comparison.last):
        own = {
            name: p.to(original[name].dtype) for name, p in parameters_of(objects.module).items() if name in original
        }
        start.is_whole = checksums(own.values()) == checksums(original[name] for name in own)
        start.level = "bitwise" if start.is_whole else None
    else:
        start.level = "bitwise"


def _is_rounding(launcher: Launcher, start: Start, outcome: Replayed, recorded: FitSetup) -> bool:
    """Return whether the control differs from the record by no more than rounding makes further controls differ.

    A second control shows kernels that are not deterministic. On other hardware, a third has its weights changed in
    the last bit that its arithmetic keeps.
    """
    first, platform = outcome.comparison, outcome.platform
    changed = {key for key in _ROUNDS_BY if recorded.platform.get(key) != platform[key]}

    def again(nudge: float) -> Comparison:
        return _run(launcher, start, replace(new_comparison(launcher.record, start.point), most=first.steps), nudge)[0][
            -1
        ].comparison

    if first.error() > _MOST or (first.difference and first.difference.in_batch and not changed):
        return False
    second = again(0)
    if not math.isclose(first.first_loss or 0, second.first_loss or 0, rel_tol=_SAME_LOSS):
        return False  # the first control has changed some state that the second one met
    if not changed and np.array_equal(first.own, second.own):
        return False
    spread = first.error(second)
    if changed:
        spread = max(spread, first.error(again(_last_bit(recorded, platform))))
    return first.error() <= max(_LEAST, _TIMES * spread)


def _last_bit(recorded: FitSetup, platform: Mapping[str, object]) -> float:
    """Return the relative size of a last bit. A GPU may round float32 to TF32, which has as many as float16."""
    precision = str(recorded.trainer["precision"])
    if precision.startswith("bf16"):
        return 2**-8
    return (
        2**-11
        if precision.startswith("16") or "cuda" in (recorded.platform.get("device"), platform["device"])
        else 2**-23
    )


def _run(
    launcher: Launcher, start: Start, comparison: Comparison, nudge: float = 0
) -> tuple[Sequence[Replayed], Objects]:
    """Run one control. It records and logs nothing, and adds nothing to the request's changes."""
    fits = start.fits(launcher.without_trace(), throwaway=True)
    start.left_out = start.recipe.lacking(fits.objects, [script.setup for script in start.scripts])
    steps = sum(window.serial > start.point.serial for script in start.scripts for window in script.windows)
    most = None if start.left_out else control_steps(steps)
    outcomes: list[Replayed] = []

    def hooks_for(script: Script, entry: Entry) -> Control:
        return Control(script, entry, comparison, most, 0 if outcomes else nudge)

    for outcome in fits.run(hooks_for):
        assert isinstance(outcome, Replayed)
        outcomes.append(outcome)
        comparison, most = outcome.comparison, None if outcome.left_out else most
        if comparison.over or most is not None:
            break
    return outcomes, fits.objects
