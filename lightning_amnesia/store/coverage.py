"""Works out how much of some samples' updates the store can still subtract, after earlier requests."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import Effect, ServedRequest
from lightning_amnesia.store.reader import DeltaStore

_LOW_SHARE = 0.8  # of a sample's steps; if less can be subtracted, the request warns
_Filter = Callable[[ServedRequest], bool]


@dataclass(frozen=True)
class Coverage:
    """What can be subtracted for the samples of a request."""

    recomputes: bool  # their own gradients are recomputed at the snapshots; if not, whole stored steps are subtracted
    shares: np.ndarray  # by sample: the share of its steps that can be subtracted, or have been
    served: np.ndarray  # by sample: whether an earlier request has left nothing to subtract
    serials: np.ndarray  # the steps that can be subtracted
    samples: np.ndarray  # the numbers of the request's samples in those steps
    stored: np.ndarray  # the serials, on any branch, whose stored updates hold the samples
    first_serial: int  # the samples' first step on any branch
    plain_diffs: bool  # some of `serials` are stored as the plain change of the weights, as in the paper
    obstacle: str | None  # why the updates cannot be summed
    notices: list[Notice]
    shortfall: Notice | None  # if a sample's share is low


def served_samples(store: DeltaStore, counts: _Filter) -> set[int]:
    """Return the samples that need no further request, if only the requests for which `counts` is true are enough.

    Besides those requests' samples, that is any that joined a forgotten group later and was never trained on.
    """
    manifest = store.manifest
    served = set(_samples_of_requests(store, counts).tolist())
    if readmitted := [sample for sample, _, _ in manifest.readmitted]:  # each counts until it is trained on again
        _, trained_again = store.index.unserved_visits(np.array(readmitted))
        asked_for = {number for request in filter(counts, manifest.requests) for number in request.samples}
        served |= asked_for.intersection(readmitted).difference(trained_again.tolist())
    labels = {label for request in manifest.requests for label in request.groups}
    labels |= {label for entry in manifest.entries if entry.kind == "barred" for label in entry.groups}
    labels &= set(store.forgotten_groups)
    if joined_later := {number for label in labels for number in store.registry.groups[label]} - served:
        served |= joined_later.intersection(store.index.unvisited(store.registry.size).tolist())
    return served


def _samples_of_requests(store: DeltaStore, counts: _Filter) -> np.ndarray:
    requests = filter(counts, store.manifest.requests)
    return np.array([number for request in requests for number in store.manifest.not_readmitted(request)], np.int64)


def find_coverage(
    store: DeltaStore, numbers: np.ndarray, groups: list[Id], lineage: np.ndarray, altered: bool, recomputes: bool
) -> Coverage:
    """Return what can be subtracted for the sorted sample `numbers` from the weights at the end of `lineage`.

    `altered` says that something other than an optimiser changed those weights after their last step.
    """
    visits = _Visits(store, numbers, lineage, recomputes)
    if altered:
        obstacle: str | None = "Something other than the optimiser changed these weights after their last step."
    else:
        obstacle = visits.obstacle(groups)
    return Coverage(
        recomputes=recomputes,
        shares=visits.shares,
        served=visits.is_served,
        serials=visits.usable_serials,
        samples=np.unique(visits.samples[visits.is_usable]),
        stored=visits.stored,
        first_serial=int(visits.serials[0]) if len(visits.serials) else store.manifest.steps,
        plain_diffs=not recomputes and store.index.has_plain_diffs(visits.usable_serials),
        obstacle=obstacle,
        notices=visits.notices(is_refused=obstacle is not None),
        shortfall=visits.shortfall(),
    )


class _Visits:
    """Each (step, sample) pair of a request's samples, and what earlier requests have left of it."""

    def __init__(self, store: DeltaStore, numbers: np.ndarray, lineage: np.ndarray, recomputes: bool) -> None:
        self.store = store
        self.numbers = numbers
        self.lineage = lineage
        self.recomputes = recomputes
        done = served_samples(store, lambda request: request.effect in (Effect.SUBTRACTED, Effect.EXACT))
        self.is_served = np.isin(numbers, list(done))
        self.serials, self.samples = np.unique(np.stack(store.index.unserved_visits(numbers)), axis=1)
        self.stored = np.setdiff1d(store.index.updates(self.serials)["serial"], store.manifest.erased).astype(np.int64)

        # Masks over the visits.
        self.is_owed = np.isin(self.serials, lineage) & ~np.isin(self.samples, numbers[self.is_served])
        changed = _samples_of_requests(store, lambda request: request.effect == Effect.CHANGED)
        is_intact = self.is_owed & ~np.isin(self.samples, changed)
        is_erased = self.is_owed & np.isin(self.serials, store.manifest.erased)
        is_subtracted = is_erased & is_intact & np.isin(self.serials, self._steps_subtracted_whole())
        self.is_usable = is_intact & (~is_subtracted if recomputes else np.isin(self.serials, self.stored))
        self.is_lost = is_erased & ~is_subtracted & ~self.is_usable
        self.usable_serials = np.unique(self.serials[self.is_usable])

        # By sample.
        self.owed = self._count(self.is_owed)
        self.covered = self._count(self.is_usable | is_subtracted)
        self.shares = np.where(self.is_served, 1.0, self.covered / self.owed.clip(min=1))
        self.is_never_seen = (self.owed == 0) & ~self.is_served

    def _steps_subtracted_whole(self) -> np.ndarray:
        """Return the serials that an earlier request subtracted for all of their samples at once."""
        samples = _samples_of_requests(self.store, lambda each: each.effect == Effect.SUBTRACTED and each.whole_steps)
        return self.store.index.visits(samples)[0] if len(samples) else np.arange(0)

    def _count(self, visit_mask: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(self.numbers, self.samples[visit_mask]), minlength=len(self.numbers))

    def _named(self, sample_mask: np.ndarray) -> str:
        return listed(self.store.registry.ids(self.numbers[sample_mask].tolist()))

    def obstacle(self, groups: list[Id]) -> str | None:
        """Return why the samples' updates cannot be summed, or None if they can."""
        manifest = self.store.manifest
        registry = self.store.registry
        if not self.recomputes:
            if manifest.is_adopted(self.serials[self.is_owed]):
                return "The samples were trained on before the adoption, so the store has nothing to subtract."
            is_unwatched = ~np.isin(self.numbers, list(registry.watched))
            if not registry.watch_all and is_unwatched.any():
                text = f"Samples {self._named(is_unwatched)} were not watched, so their steps were not kept."
                if partly := [label for label in groups if not registry.groups[label] <= registry.watched]:
                    text += f" That leaves the groups {listed(partly)} partly watched at best."
                return text
        has_nothing_left = (self.owed > 0) & (self.covered == 0)
        if has_nothing_left.any():
            return (
                f"No step of samples {self._named(has_nothing_left)} is left to subtract: they or their batch-mates "
                "were served by a request that erased those updates without subtracting them whole."
            )
        # A group may have members that were never trained on, as long as there is something else to subtract.
        in_groups = np.isin(self.numbers, [number for label in groups for number in registry.groups[label]])
        if (self.is_never_seen & ~in_groups).any() or (self.is_never_seen.any() and not self.covered.any()):
            return (
                f"Samples {self._named(self.is_never_seen)} were in none of the {len(self.lineage):,} steps that led "
                "to these weights, so there is nothing of them to subtract. Check the ids; a validation sample, for "
                "one, is never trained on."
            )
        usable = self.usable_serials
        if len(usable) and np.isin(manifest.altered, self.lineage[self.lineage > usable[0]]).any():
            return "Something other than the optimiser changed the weights during training, so the steps do not add up."
        return None

    def notices(self, is_refused: bool) -> list[Notice]:
        notices = []
        if self.is_never_seen.any() and not is_refused:
            names = self._named(self.is_never_seen)
            text = f"Samples {names} were never trained on; they are only kept out from now on."
            notices.append(Notice("never-trained", text))
        if self.is_lost.any():
            text = (
                f"Samples {self._named(self._count(self.is_lost) > 0)} were batch-mates in an earlier request, which "
                f"erased {len(np.unique(self.serials[self.is_lost])):,} of their steps without subtracting them."
            )
            notices.append(Notice("batch-mates", text))
        return notices

    def shortfall(self) -> Notice | None:
        is_low = (self.shares < _LOW_SHARE) & (self.covered > 0)
        if not is_low.any():
            return None
        text = (
            f"Low coverage: as little as {self.shares[is_low].min():.0%} of the steps of samples {self._named(is_low)} "
            "can still be subtracted. Run an audit, and use an exact method if they are still remembered."
        )
        return Notice("low-coverage", text, loud=True)
