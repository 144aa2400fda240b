"""How much of some samples' updates the store can still give, after earlier requests."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import Effect, ServedRequest
from lightning_amnesia.store.reader import DeltaStore

LOW = 0.8  # a share of the steps


@dataclass(frozen=True)
class Coverage:
    recomputes: bool  # their own gradients at the snapshots, where otherwise their whole stored steps are taken
    shares: np.ndarray  # by sample: the share of its steps that can be subtracted, or have been
    served: np.ndarray  # by sample: whether an earlier request has left nothing to subtract
    serials: np.ndarray  # the steps that can be subtracted
    samples: np.ndarray  # the numbers of the samples that those hold
    stored: np.ndarray  # the serials, on any branch, whose stored updates hold the samples
    first_serial: int  # on any branch
    plain_diffs: bool  # some of `serials` are stored as the paper stores them
    obstacle: str | None  # why the updates cannot be summed
    notices: list[Notice]
    shortfall: Notice | None  # if a sample's share is low


def served_samples(store: DeltaStore, counts: Callable[[ServedRequest], bool]) -> set[int]:
    """Those of the requests that count, and those that joined a forgotten group later and were never trained on."""
    requests, entries = store.manifest.requests, store.manifest.entries
    served = set(_samples_with(store, counts).tolist())
    if back := [sample for sample, _, _ in store.manifest.readmitted]:  # until they are trained on again
        untouched = set(back) - set(store.index.open_visits(np.array(back))[1].tolist())
        served |= untouched.intersection(
            number for request in requests if counts(request) for number in request.samples
        )
    asked = {label for request in requests for label in request.groups}
    asked |= {label for entry in entries if entry.kind == "barred" for label in entry.groups}
    later = {
        number for label in asked & set(store.forgotten_groups) for number in store.registry.groups[label]
    } - served
    return served | later.intersection(store.index.unvisited(store.registry.size).tolist() if later else ())


def _samples_with(store: DeltaStore, counts: Callable[[ServedRequest], bool]) -> np.ndarray:
    requests = filter(counts, store.manifest.requests)
    return np.array([number for request in requests for number in store.manifest.still_out(request)], np.int64)


def find_coverage(
    store: DeltaStore, numbers: np.ndarray, groups: list[Id], lineage: np.ndarray, altered: bool, recomputes: bool
) -> Coverage:
    """`altered` says that something other than an optimiser changed the weights after the end of `lineage`."""
    manifest, registry, index = store.manifest, store.registry, store.index
    done = served_samples(store, lambda request: request.effect in (Effect.SUBTRACTED, Effect.EXACT))
    served = np.isin(numbers, list(done))
    serials, samples = np.unique(np.stack(index.open_visits(numbers)), axis=1)  # the masks below are by these visits
    stored = np.setdiff1d(index.updates(serials)["serial"], manifest.erased).astype(np.int64)
    on_lineage = np.isin(serials, lineage) & ~np.isin(samples, numbers[served])
    intact = on_lineage & ~np.isin(samples, _samples_with(store, lambda request: request.effect == Effect.CHANGED))
    erased = on_lineage & np.isin(serials, manifest.erased)
    whole = _samples_with(store, lambda request: request.effect == Effect.SUBTRACTED and request.whole_steps)
    taken = erased & intact & np.isin(serials, index.visits(whole)[0] if len(whole) else ())  # with a batch-mate's
    usable = intact & ~taken if recomputes else intact & np.isin(serials, stored)
    lost = erased & ~taken & ~usable
    visits, covered = (
        np.bincount(np.searchsorted(numbers, samples[mask]), minlength=len(numbers))
        for mask in (on_lineage, usable | taken)
    )
    shares = np.where(served, 1.0, covered / visits.clip(min=1))
    hit = np.unique(serials[usable])

    def named(mask: np.ndarray) -> str:
        return listed(registry.ids(numbers[mask].tolist()))

    unwatched = ~np.isin(numbers, list(registry.watched)) & (not recomputes and not registry.watch_all)
    never_seen, nothing_left = (visits == 0) & ~served, (visits > 0) & (covered == 0)
    grouped = np.isin(numbers, [number for label in groups for number in registry.groups[label]])
    obstacle = None
    if altered:
        obstacle = "Something other than the optimiser changed these weights after their last step."
    elif not recomputes and manifest.is_adopted(serials[on_lineage]):
        obstacle = "The samples were trained on before the adoption, so the store has nothing to subtract."
    elif unwatched.any():
        obstacle = f"Samples {named(unwatched)} were not watched, so their steps were not kept."
        if partly := [label for label in groups if not registry.groups[label] <= registry.watched]:
            obstacle += f" That leaves the groups {listed(partly)} partly watched at best."
    elif nothing_left.any():
        obstacle = (
            f"No step of samples {named(nothing_left)} is left to subtract: they or their batch-mates were served by "
            "a request that erased those updates without subtracting them whole."
        )
    elif (never_seen & ~grouped).any() or (never_seen.any() and not covered.any()):
        obstacle = (
            f"Samples {named(never_seen)} were in none of the {len(lineage):,} steps that led to these weights, so "
            "there is nothing of them to subtract. Check the ids; a validation sample, for one, is never trained on."
        )
    elif len(hit) and np.isin(manifest.altered, lineage[lineage > hit[0]]).any():
        obstacle = "Something other than the optimiser changed the weights during training, so the steps do not add up."

    notices, shortfall = [], None
    if never_seen.any() and not obstacle:
        text = f"Samples {named(never_seen)} were never trained on; they are only kept out from now on."
        notices.append(Notice("never-trained", text))
    if lost.any():
        text = (
            f"Samples {named(np.isin(numbers, samples[lost]))} were batch-mates in an earlier request, which erased "
            f"{len(np.unique(serials[lost])):,} of their steps without subtracting them."
        )
        notices.append(Notice("batch-mates", text))
    if (low := (shares < LOW) & (covered > 0)).any():
        text = (
            f"Low coverage: as little as {shares[low].min():.0%} of the steps of samples {named(low)} can still be "
            "subtracted. Run an audit, and use an exact method if they are still remembered."
        )
        shortfall = Notice("low-coverage", text, loud=True)
    return Coverage(
        recomputes=recomputes,
        shares=shares,
        served=served,
        serials=hit,
        samples=np.unique(samples[usable]),
        stored=stored,
        first_serial=int(serials[0]) if len(serials) else manifest.steps,
        plain_diffs=not recomputes and index.has_plain_diffs(hit),
        obstacle=obstacle,
        notices=notices,
        shortfall=shortfall,
    )
