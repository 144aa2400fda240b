"""What a request would take, worked out from the index alone."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store import history
from lightning_amnesia.store.format import TRAINING, readable
from lightning_amnesia.store.manifest import KnownWeights
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import describe_coverage
from lightning_amnesia.store.registry import Id, as_ids, listed
from lightning_amnesia.unlearning.methods import METHODS, Amnesiac, Method

LOW_COVERAGE = 0.8
_MOST_STEPS = 0.9  # beyond this fraction of the steps, subtraction is little more than starting again
_MOST_SAMPLES = 0.05  # of the dataset: the largest request in the benchmark


@dataclass
class Plan:
    """docs/requests.md describes each field."""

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
    # For unlearn(): in the store's own numbers.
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
            raise RequestError(
                f"{self.obstacle} Methods that subtract nothing still work: method='retrain' is the recommended one, "
                "'relabel' and 'finetune' are weaker."
            )

    def to_dict(self) -> dict[str, Any]:
        plain = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}
        return plain | {"coverage": list(self.coverage.values())}

    def __str__(self) -> str:
        rows = [
            ("groups", listed(self.groups)),
            ("numbering", self.numbering),
            ("steps hit", f"{len(self.steps):,} of {self.total_steps:,} ({self.share:.1%})"),
            ("batch-mates", f"{self.batch_mates:,} other samples share the subtracted steps"),
            ("to read", readable(self.bytes_to_read)),
            ("coverage", describe_coverage(self.coverage)),
            ("already applied", listed(self.already_applied)),
            ("recommended", f"method={self.recommended!r}. {self.advice}"),
            *(("warning", warning) for warning in self.warnings),
        ]
        title = f"Plan for {len(self.samples):,} sample{'s' * (len(self.samples) != 1)}: {listed(self.samples)}"
        return "\n".join([title, *(f"  {name:16}{value}" for name, value in rows if value)])


def resolve(store: DeltaStore, samples: Any, groups: Any) -> tuple[np.ndarray, list[Id]]:
    """The sorted sample numbers that a request names, and its groups."""
    ids = as_ids(() if samples is None else samples)
    labels = list(dict.fromkeys(as_ids(() if groups is None else groups, "groups")))
    if not ids and not labels:
        raise RequestError("The request is empty. Name at least one sample or group.")
    members = [number for label in labels for number in store.registry.members(label)]
    return np.union1d(store.registry.numbers(ids), np.array(members, dtype=np.int64)), labels


def _served_by(store: DeltaStore, condition: Callable[[Method], bool]) -> set[int]:
    return {number for entry in store.manifest.requests if condition(METHODS[entry.method]) for number in entry.samples}


def already_served(store: DeltaStore, method: Method) -> set[int]:
    """Samples to which `method` would add nothing: they have had it, or a stronger one."""
    return _served_by(store, lambda earlier: not method.adds_to(earlier))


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
            "still hold the samples. Only method='retrain' renews them."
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
    usable &= ~np.isin(samples, list(_served_by(store, lambda earlier: earlier.blocks_subtraction)))
    lost = on_lineage & np.isin(serials, manifest.erased)
    seen, kept = (
        np.bincount(np.searchsorted(numbers, samples[w]), minlength=len(numbers)) for w in (on_lineage, usable)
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
            f"No step of samples {named(nothing_left)} is left to subtract: they were relabelled, or their rows "
            "were erased."
        )
    elif (never_seen & ~grouped).any() or (never_seen.any() and not len(hit)):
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
            f"Samples {named(np.isin(numbers, samples[lost]))} were batch-mates of an earlier request, which erased "
            f"{len(np.unique(serials[lost])):,} of their steps."
        )
        notices.append(Notice("batch-mates", text))
    low = (coverage < LOW_COVERAGE) & (kept > 0)
    if low.any():
        text = (
            f"Low coverage: as little as {coverage[low].min():.0%} of the steps of samples {named(low)} can still be "
            "subtracted. Check with audit(), and use method='retrain' if they are still remembered."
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
    shown = notices + self_update_notices(manifest.training.self_updated)

    if manifest.keep == "steps":
        stored_hit = stored[np.isin(stored["serial"], hit)]
        to_read = sum(manifest.segments[number].update_bytes for number in stored_hit["segment"].tolist())
        mates = _batch_mates(store, hit, numbers)
    else:
        to_read, mates = sum(snapshot.size for snapshot in manifest.snapshots), 0
    fraction = len(hit) / max(len(lineage), 1)
    recommended, advice = _advise(
        obstacle, fraction * (manifest.keep == "steps"), len(numbers) / registry.size, bool(low.any())
    )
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
        subtraction_notices=notices,
        numbers=numbers,
        lineage=lineage,
        visits=(serials[usable], samples[usable]),
        held=np.unique(stored["serial"]),
        first_serial=int(serials[0]) if len(serials) else manifest.steps,
        training_steps=int((index.steps()["kind"][lineage] == TRAINING).sum()),
        plain_diffs=plain_diffs,
        obstacle=obstacle,
    )


def _batch_mates(store: DeltaStore, hit: np.ndarray, numbers: np.ndarray) -> int:
    shared = np.zeros(store.registry.size, dtype=bool)
    for chunk in store.index:
        is_hit = np.isin(chunk.first + np.arange(len(chunk.steps)), hit)
        shared[chunk.samples[np.repeat(is_hit, chunk.steps["samples"])]] = True
    shared[numbers] = False
    return int(shared.sum())


def _advise(obstacle: str | None, fraction_of_steps: float, fraction_of_samples: float, low: bool) -> tuple[str, str]:
    if obstacle:
        return "retrain", obstacle
    if fraction_of_steps > _MOST_STEPS or fraction_of_samples > _MOST_SAMPLES:
        size = (
            f"{fraction_of_steps:.0%} of the steps"
            if fraction_of_steps > _MOST_STEPS
            else f"{fraction_of_samples:.0%} of the data"
        )
        return "retrain", (
            f"At {size}, this request is too large for subtraction with a short repair. "
            "For a whole class, method='relabel' is a cheaper way out."
        )
    if low:
        return "retrain", "Subtraction would miss a good part of these samples."
    return "amnesiac", "The request is small enough for subtraction and a short repair."
