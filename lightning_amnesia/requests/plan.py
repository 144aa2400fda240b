"""What a request would take, worked out from the index alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.methods import METHODS, Amnesiac, Method, Retrain, Rewind
from lightning_amnesia.requests.advice import advise, why_too_large, why_worn
from lightning_amnesia.requests.choices import (
    Choice,
    choice,
    optimizer_count,
    repair_steps,
    subtraction_work,
)
from lightning_amnesia.requests.route import Route, find_route, restorable, steered_by
from lightning_amnesia.store import history
from lightning_amnesia.store.format import TRAINING, readable
from lightning_amnesia.store.ids import Id, as_selection, listed, refuse_a_mask
from lightning_amnesia.store.manifest import KnownWeights
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import describe_coverage
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.text import counted, table

LOW_COVERAGE = 0.8
_STOPPED_EARLY = Notice(
    "not-exact",
    "EarlyStopping chose the run's length from a model that knew the samples, and this run is as long. To be exact, "
    "pass max_epochs in trainer_kwargs.",
)


@dataclass
class Plan:
    """What a request would take. docs/requests.md describes each field."""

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
    # For unlearn(): in the store's own numbers.
    route: Route = field(repr=False, compare=False)
    can_restart: bool = field(repr=False, compare=False)  # from the first restore point
    retraining_doubts: list[Notice] = field(repr=False, compare=False)
    too_large: bool = field(repr=False, compare=False)
    subtraction_notices: list[Notice] = field(repr=False, compare=False)
    numbers: np.ndarray = field(repr=False, compare=False)
    lineage: np.ndarray = field(repr=False, compare=False)
    visits: tuple[np.ndarray, np.ndarray] = field(repr=False, compare=False)  # usable (serials, samples)
    held: np.ndarray = field(repr=False, compare=False)  # serials, on any branch, whose stored updates hold the samples
    first_serial: int = field(repr=False, compare=False)
    training_steps: int = field(repr=False, compare=False)
    plain_diffs: bool = field(repr=False, compare=False)
    obstacle: str | None = field(repr=False, compare=False)  # to subtraction

    def require_subtraction(self) -> None:
        if self.obstacle:
            exact = "method='retrain' is" if self.route.obstacle else "method='rewind' and method='retrain' are"
            raise RequestError(
                f"{self.obstacle} Methods that subtract nothing still work: {exact} exact, "
                "'relabel' and 'finetune' are weaker."
            )

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON types. `coverage` becomes a list beside `samples`."""
        plain = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}
        return plain | {"coverage": list(self.coverage.values()), "choices": [each._asdict() for each in self.choices]}

    def __str__(self) -> str:
        rows = [
            ("groups", listed(self.groups)),
            ("numbering", self.numbering),
            ("record", f"{self.total_steps:,} steps; it does not cover any training before them"),
            ("steps hit", f"{len(self.steps):,} of {self.total_steps:,} ({self.share:.1%})"),
            ("batch-mates", f"{self.batch_mates:,} other samples share the subtracted steps"),
            ("to read", readable(self.bytes_to_read)),
            ("coverage", describe_coverage(self.coverage)),
            ("already applied", listed(self.already_applied)),
            *(("choices" * (not place), str(each)) for place, each in enumerate(self.choices)),
            ("recommended", f"{self.recommended}. {self.advice}"),
            *(("warning", warning) for warning in self.warnings),
        ]
        return table(f"Plan for {counted(len(self.samples), 'sample')}: {listed(self.samples)}", rows)


def resolve(store: DeltaStore, samples: Any, groups: Any) -> tuple[np.ndarray, list[Id]]:
    """The sorted sample numbers that a request names, and its groups."""
    ids, labels = as_selection(samples, "samples"), list(dict.fromkeys(as_selection(groups, "groups")))
    if len(ids) == store.registry.size:
        refuse_a_mask(ids, "samples")
    if not ids and not labels:
        raise RequestError("The request is empty. Name at least one sample or group.")
    members = [number for label in labels for number in store.registry.members(label)]
    return np.union1d(store.registry.numbers(ids), np.array(members, dtype=np.int64)), labels


def _served_by(store: DeltaStore, condition: Callable[[Method], bool]) -> set[int]:
    return {number for entry in store.manifest.requests if condition(METHODS[entry.method]) for number in entry.samples}


def already_served(store: DeltaStore, method: Method) -> set[int]:
    """Samples to which `method` would add nothing: they have had it, or a stronger one."""
    served = _served_by(store, lambda earlier: not method.adds_to(earlier))
    asked = {label for request in store.manifest.requests for label in request.groups or ()}
    asked |= {label for entry in store.manifest.entries if entry.kind == "barred" for label in entry.groups}
    later = {
        number for label in asked & set(store.forgotten_groups) for number in store.registry.groups[label]
    } - served
    return served | later.intersection(store.index.unvisited(store.registry.size).tolist() if later else ())


def fitted_start_notices(run: TrainingRun) -> list[Notice]:
    text = (
        "The starting weights already fitted the data, so they had probably been trained on it without the callback. "
        "What they had learnt of these samples is not in the store, and stays. To remove it, use method='retrain' "
        "with a model_factory for weights that never saw this data."
    )
    return [Notice("fitted-start", text)] if run.fitted_start else []


def self_update_notices(leaders: dict[str, str | None]) -> list[Notice]:
    """For parameters that the module changes by itself, each with the parameter that it is a moving average of."""
    notices = []
    if followers := [name for name, leader in leaders.items() if leader]:
        text = (
            f"{listed(followers)} are moving averages that the module keeps. A request sets them to what they follow."
        )
        notices.append(Notice("averages-reset", text))
    if others := [name for name, leader in leaders.items() if not leader]:
        text = (
            f"The module changes {listed(others)} outside the optimiser. That part is not subtracted, so they may "
            "still hold the samples. method='retrain' with a model_factory renews them."
        )
        notices.append(Notice("self-updated", text))
    return notices


def make_plan(store: DeltaStore, numbers: np.ndarray, groups: list[Id], start: KnownWeights | None) -> Plan:
    """The plan for these weights, or for the newest."""
    manifest, registry, index = store.manifest, store.registry, store.index
    lineage = history.lineage_of(manifest, start.serial if start else manifest.head)
    served = np.isin(numbers, list(already_served(store, Amnesiac())))
    serials, samples = np.unique(np.stack(index.visits(numbers)), axis=1)
    stored = index.updates(serials)
    stored = stored[~np.isin(stored["serial"], manifest.erased)]
    on_lineage = np.isin(serials, lineage) & ~np.isin(samples, numbers[served])
    usable = on_lineage & (np.isin(serials, stored["serial"]) if manifest.keep == "steps" else True)
    unblocked = ~np.isin(samples, list(_served_by(store, lambda earlier: earlier.blocks_subtraction)))
    usable &= unblocked
    erased = on_lineage & np.isin(serials, manifest.erased)
    taken = erased & unblocked & np.isin(serials, _subtracted(store) if erased.any() else ())
    lost = erased & ~taken
    seen, kept = (
        np.bincount(np.searchsorted(numbers, samples[w]), minlength=len(numbers)) for w in (on_lineage, usable | taken)
    )
    coverage = np.where(served, 1.0, kept / seen.clip(min=1))
    hit = np.unique(serials[usable])

    def named(which: np.ndarray) -> str:
        return listed(registry.ids(numbers[which].tolist()))

    unwatched = ~np.isin(numbers, list(registry.watched)) & (manifest.keep == "steps" and not registry.watch_all)
    never_seen, nothing_left = (seen == 0) & ~served, (seen > 0) & (kept == 0)
    grouped = np.isin(numbers, [number for label in groups for number in registry.groups[label]])
    obstacle = None
    if start and start.altered:
        obstacle = "Something other than the optimiser changed these weights after their last step."
    elif unwatched.any():
        partly = [label for label in groups if not registry.groups[label] <= registry.watched]
        obstacle = f"Samples {named(unwatched)} were not watched, so their steps were not kept."
        obstacle += f" That leaves the groups {listed(partly)} partly watched at best." if partly else ""
    elif nothing_left.any():
        obstacle = (
            f"No step of samples {named(nothing_left)} is left to subtract: they or their batch-mates were "
            "relabelled, which erases rows without subtracting them."
        )
    elif (never_seen & ~grouped).any() or (never_seen.any() and not kept.any()):
        obstacle = (
            f"Samples {named(never_seen)} were in none of the {len(lineage):,} steps that led to these weights, so "
            "there is nothing of them to subtract. Check the ids; a validation sample, for one, is never trained on."
        )
    elif len(hit) and np.isin(manifest.altered, lineage[lineage > hit[0]]).any():
        obstacle = "Something other than the optimiser changed the weights during training, so the steps do not add up."

    notices = []
    if never_seen.any() and not obstacle:
        text = f"Samples {named(never_seen)} were never trained on; they are only kept out from now on."
        notices.append(Notice("never-trained", text))
    if lost.any():
        text = (
            f"Samples {named(np.isin(numbers, samples[lost]))} were batch-mates of relabelled ones, which erased "
            f"{len(np.unique(serials[lost])):,} of their steps."
        )
        notices.append(Notice("batch-mates", text))
    low = (coverage < LOW_COVERAGE) & (kept > 0)
    if low.any():
        text = (
            f"Low coverage: as little as {coverage[low].min():.0%} of the steps of samples {named(low)} can still be "
            "subtracted. Run an audit, and use method='retrain' if they are still remembered."
        )
        notices.append(Notice("low-coverage", text))
    plain_diffs = manifest.keep == "steps" and index.has_plain_diffs(hit)
    if plain_diffs:
        kinds = [settings.kind.rpartition(".")[2] for settings in manifest.training.optimizers]
        cause = (
            "attribution='step'"
            if manifest.attribution == "step"
            else f"we cannot read {' or '.join(kinds) or 'the optimiser'}"
        )
        text = (
            f"The steps are stored as plain diffs ({cause}), and subtracted in full as in the paper. Under momentum "
            "or Adam, they hold only a small part of each sample."
        )
        notices.append(Notice("plain-diffs", text))
    shown = notices + self_update_notices(manifest.training.self_updated) + fitted_start_notices(manifest.training)

    if manifest.keep == "steps":
        stored_hit = stored[np.isin(stored["serial"], hit)]
        to_read = sum(manifest.segments[number].update_bytes for number in stored_hit["segment"].tolist())
        mates = _batch_mates(store, hit, numbers)
    else:
        to_read, mates = sum(snapshot.size for snapshot in manifest.snapshots), 0
    fraction = len(hit) / max(len(lineage), 1)
    steps = index.steps()[lineage]
    route, training = find_route(store, lineage, steps["kind"], numbers), lineage[steps["kind"] == TRAINING]
    rewind_share = None if route.obstacle else len(route.replayed) / max(len(training), 1)
    stopped_early = "EarlyStopping" in steered_by(store, training)
    each, choices = optimizer_count(manifest), []
    if not obstacle:
        batches = math.ceil(len(numbers) * max(1, steps["batches"].sum()) / max(1, steps["samples"].sum()))
        besides = subtraction_work(manifest, len(hit), batches)
        choices.append(choice(manifest, Amnesiac.name, False, repair_steps(len(training) / each, None), besides))
    if not route.obstacle:
        choices.append(
            choice(
                manifest, Rewind.name, not (route.doubts or manifest.training.fitted_start), len(route.replayed) / each
            )
        )
    choices.append(choice(manifest, Retrain.name, not stopped_early, len(training) / each))
    too_large = why_too_large(fraction * (manifest.keep == "steps"), len(numbers) / registry.size)
    missing = "Subtraction would miss a good part of these samples." if low.any() else None
    recommended, advice = advise(obstacle or too_large or missing or why_worn(store, start), choices, rewind_share)
    ids = registry.ids(numbers.tolist())
    return Plan(
        samples=ids,
        groups=groups,
        numbering="the ids given at training" if registry.keyed else "positions in the dataset beneath any Subset",
        steps=np.searchsorted(lineage, hit).tolist(),
        total_steps=len(lineage),
        share=fraction,
        batch_mates=mates,
        bytes_to_read=to_read,
        coverage=dict(zip(ids, coverage.tolist(), strict=True)),
        already_applied=registry.ids(numbers[served].tolist()),
        recommended=recommended,
        advice=advice,
        warnings=[notice.text for notice in shown],
        warning_codes=[notice.code for notice in shown],
        rewind_share=rewind_share,
        choices=choices,
        route=route,
        can_restart=bool(route.first_point and manifest.training.trained() <= restorable(manifest, route.first_point)),
        retraining_doubts=[_STOPPED_EARLY] * stopped_early,
        too_large=bool(too_large),
        subtraction_notices=notices,
        numbers=numbers,
        lineage=lineage,
        visits=(serials[usable], samples[usable]),
        held=np.unique(stored["serial"]),
        first_serial=int(serials[0]) if len(serials) else manifest.steps,
        training_steps=len(training),
        plain_diffs=plain_diffs,
        obstacle=obstacle,
    )


def _subtracted(store: DeltaStore) -> np.ndarray:
    """The steps that earlier requests have taken out, for everyone in them."""
    return store.index.visits(np.array(list(_served_by(store, lambda earlier: earlier.subtracts)), np.int64))[0]


def _batch_mates(store: DeltaStore, hit: np.ndarray, numbers: np.ndarray) -> int:
    shared = np.zeros(store.registry.size, dtype=bool)
    for chunk in store.index:
        is_hit = np.isin(chunk.first + np.arange(len(chunk.steps)), hit)
        shared[chunk.samples[np.repeat(is_hit, chunk.steps["samples"])]] = True
    shared[numbers] = False
    return int(shared.sum())
