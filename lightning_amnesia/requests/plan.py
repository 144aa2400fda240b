"""What a request would take by each method, worked out from the index alone."""

import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from lightning_amnesia.errors import Notice
from lightning_amnesia.methods.amnesiac.method import Amnesiac
from lightning_amnesia.methods.auto import exact_methods, is_cheap
from lightning_amnesia.methods.base import MethodPlan
from lightning_amnesia.methods.retrain import Retrain, RetrainPlan
from lightning_amnesia.methods.rewind import Rewind
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.format import readable
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import KnownWeights
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import describe_coverage, describe_record
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.text import counted, table
from lightning_amnesia.training.cost import Budget, requests_before
from lightning_amnesia.training.doubts import History, is_named, start_notices

_MOST_ROWS = 20
_START = 0.5  # seconds to make Trainers and commit
_MOST_DRIFT = 0.1  # of the validation loss: more than two seeds of one recipe differ by


class Choice(NamedTuple):
    method: str
    exact: bool
    steps: int  # of training
    work: float  # in steps, with all that it does besides training
    seconds: float | None  # the best guess, from the recorded run's speed if that is known
    seconds_range: tuple[float, float] | None

    def __str__(self) -> str:
        work = f"{self.steps:,} steps" if self.steps else f"no training, {self.work:,.0f} steps' worth of passes"
        return f"{self.method:9}{'exact' if self.exact else 'not exact':10}{work}{_time(self)}"


def _time(choice: Choice) -> str:
    return ", {} to {}".format(*map(_duration, choice.seconds_range)) if choice.seconds_range else ""


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}" if seconds >= 0.1 else "0.1 s"


def _summary(row: object) -> str:
    """Enough to recognise it by."""
    if isinstance(row, Mapping):
        return ", ".join(f"{key}: {_summary(value)}" for key, value in list(row.items())[:_MOST_ROWS])
    if isinstance(row, tuple):
        return " | ".join(map(_summary, row[:_MOST_ROWS]))
    if hasattr(row, "shape") and hasattr(row, "reshape"):
        values = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.reshape(-1)[:7].tolist()]
        text = ", ".join(values[:6]) + (f", ... of {'×'.join(map(str, row.shape))}" if len(values) > 6 else "")
        return f"[{text}]" if row.shape else text
    return textwrap.shorten(repr(row)[:1000], 200, placeholder="...")


@dataclass
class Plan:
    """What a request would take. docs/reference.md describes each field."""

    samples: list[Id]
    groups: list[Id]
    numbering: str
    steps: list[int]
    total_steps: int
    share: float
    batch_mates: int
    bytes_to_read: int
    coverage: dict[Id, float]
    already_applied: list[Id]
    recommended: str
    advice: str
    warnings: list[str]
    warning_codes: list[str]
    rewind_share: float | None
    choices: list[Choice]
    rows: dict[Id, object] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON types. `coverage` becomes a list beside `samples`, and `rows` pairs of an id and some text."""
        choices = [choice._asdict() for choice in self.choices]
        rows = [[key, _summary(row)] for key, row in self.rows.items()]
        return asdict(replace(self, rows={})) | {
            "coverage": list(self.coverage.values()),
            "choices": choices,
            "rows": rows,
        }

    def __str__(self) -> str:
        recorded = [
            ("steps hit", f"{len(self.steps):,} of {self.total_steps:,} ({self.share:.1%})"),
            ("batch-mates", f"{self.batch_mates:,} other samples share the subtracted steps"),
            ("coverage", describe_coverage(self.coverage)),
        ]
        lines = [
            ("groups", listed(self.groups)),
            ("numbering", self.numbering),
            *((f"row {key}", _summary(row)) for key, row in list(self.rows.items())[:_MOST_ROWS]),
            ("", f"and {len(self.rows) - _MOST_ROWS:,} more rows" if len(self.rows) > _MOST_ROWS else ""),
            ("record", describe_record(self.total_steps, self.warning_codes)),
            *(() if "estimated" in self.warning_codes else recorded),
            ("to read", readable(self.bytes_to_read)),
            ("already applied", listed(self.already_applied)),
            *(("" if place else "choices", str(choice)) for place, choice in enumerate(self.choices)),
            ("recommended", f"{self.recommended}. {self.advice}"),
            *(("warning", warning) for warning in self.warnings),
        ]
        return table(f"Plan for {counted(len(self.samples), 'sample')}: {listed(self.samples)}", lines)


def average_notices(run: TrainingRun) -> list[Notice]:
    """For the tensors that the module keeps as moving averages of its parameters."""
    followers = [name for name, leader in run.self_updated.items() if leader]
    text = f"{listed(followers)} are moving averages that the module keeps. A request sets them to what they follow."
    return [Notice("averages-reset", text)] if followers else []


def _other_state_notices(store: DeltaStore, samples: Footprint) -> list[Notice]:
    found, unrelated = History(store.manifest, store.index, samples).other_state(), store.manifest.training.unrelated
    names = sorted(name for name in found if not is_named(name, unrelated))
    text = f"No optimiser wrote {listed(names)}. A request may need `finish` or `unrelated` for them."
    return [Notice("other-state", text)] if names else []


def make_plan(store: DeltaStore, samples: Footprint, start: KnownWeights | None) -> Plan:
    """`samples` are as they stand in the weights `start`, or in the newest."""
    run, registry, coverage = store.manifest.training, store.registry, samples.coverage
    amnesiac, rewind, retrain = (
        Amnesiac().plan(store, samples),
        Rewind().plan(store, samples),
        Retrain().plan(store, samples),
    )

    def work(plan: MethodPlan) -> float:
        return plan.work + Budget.for_run(samples.training_steps).check_work

    def choice(method: str, exact: bool, plan: MethodPlan) -> Choice:
        if (each := run.seconds_per_step) is None:
            return Choice(method, exact, round(plan.steps), work(plan), None, None)
        usual = _START + each * work(plan)
        low, guess, high = (round(value, 3) for value in (each * work(plan) / 2, usual, 3 * usual))
        return Choice(method, exact, round(plan.steps), work(plan), guess, (low, high))

    possible: list[tuple[str, bool, MethodPlan]] = [
        (Amnesiac.name, False, amnesiac),
        (Rewind.name, not (rewind.doubts or start_notices(run)), rewind),
        (Retrain.name, not (retrain.doubts or (retrain.start and start_notices(run))), retrain),
    ]
    rewind_share = None if rewind.obstacle else len(rewind.replayed) / max(len(samples.training), 1)
    missing = "Subtraction would miss a good part of these samples." if amnesiac.failures else None
    best, exact = exact_methods(store, samples, Retrain())[0]
    advice: str | None
    if _cannot_train(store):
        possible, recommended, advice = possible[:1], Amnesiac.name, "No other method serves a plain network."
    elif advice := coverage.obstacle or amnesiac.too_large or missing or _drift(store, start):
        recommended = best.name if rewind_share is not None and rewind_share < 1 else Retrain.name
    elif is_cheap(store, exact, amnesiac) and not samples.adopted:
        recommended, advice = best.name, "It takes only seconds, or at most twice as long as subtraction."
    else:
        recommended = Amnesiac.name
        advice = f"Subtraction and the checks take {work(amnesiac) / work(exact):.0%} of the exact way's work."
    notices = [*amnesiac.notices, *amnesiac.failures, *average_notices(run), *_other_state_notices(store, samples)]
    notices += start_notices(run)
    if not _cannot_train(store):
        notices += [*dict.fromkeys([*rewind.doubts, *retrain.doubts]), *filter(None, [rewind.needs])]
    if rewind.obstacle and (run.restore_points or samples.adopted) and not _cannot_train(store):
        notices.append(Notice("no-rewind", rewind.obstacle))
    return Plan(
        samples=samples.ids,
        groups=samples.groups,
        numbering="the ids given at training" if registry.keyed else "positions in the base dataset",
        steps=amnesiac.subtracted,
        total_steps=len(samples.lineage),
        share=len(amnesiac.subtracted) / max(len(samples.lineage), 1),
        batch_mates=amnesiac.batch_mates,
        bytes_to_read=amnesiac.bytes_to_read,
        coverage=dict(zip(samples.ids, coverage.shares.tolist(), strict=True)),
        already_applied=registry.ids(samples.numbers[coverage.served].tolist()),
        recommended=recommended,
        advice=advice,
        warnings=[notice.text for notice in notices],
        warning_codes=[notice.code for notice in notices],
        rewind_share=rewind_share,
        choices=[
            choice(name, is_exact, plan)
            for name, is_exact, plan in possible
            if not plan.obstacle and not (plan is rewind and rewind.needs)
        ],
    )


def _cannot_train(store: DeltaStore) -> bool:
    return store.manifest.adoption is not None and store.manifest.adoption.is_plain


def exact_way(store: DeltaStore, samples: Footprint) -> str:
    """The cheapest exact method and its price, as a sentence."""
    if _cannot_train(store):
        return "To be exact, train a new model on retained(dataset, store)."
    choices = [choice for choice in make_plan(store, samples, None).choices if choice.method != Amnesiac.name]
    best = min(choices, key=lambda choice: choice.work)
    return f"The method {best.method!r} would train again without the samples, in {best.steps:,} steps{_time(best)}."


def cheaper_exact_way(store: DeltaStore, samples: Footprint, plan: MethodPlan) -> str:
    """Return a sentence that names an exact method which would have taken less work than `plan`, or else nothing."""
    if samples.first_use is not None and (samples.training > samples.first_use).sum() > plan.work * samples.optimizers:
        return ""  # even the steps since the samples' first use take more
    method, exact = exact_methods(store, samples, Retrain())[0]
    if exact.work >= plan.work or (isinstance(exact, RetrainPlan) and exact.start is None):
        return ""
    return (
        f"The exact method {method.name!r} would have been cheaper: {exact.work:,.0f} steps' worth, against "
        f"{plan.work:,.0f}. The method 'auto' takes it in such a case."
    )


def _drift(store: DeltaStore, start: KnownWeights | None) -> str | None:
    """Says so if the requests since the model was last trained have raised its validation loss by much."""
    receipts = store.receipts()
    if not receipts or not (start.weights_hash == receipts[-1].weights_after if start else store.checkpoint_is_newest):
        return None
    last = receipts[-1].change.validation
    losses = [each.validation["before"] for each in requests_before(last["after"], receipts)] if last else []
    rise = (last["after"] - losses[0]) / abs(losses[0]) if last and losses and losses[0] else 0
    text = f"The last {counted(len(losses), 'request')} raised the validation loss by {rise:.0%}."
    return text if rise > _MOST_DRIFT else None
