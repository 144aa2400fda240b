"""Choosing where the samples' updates come from, and taking them out of the store's old models."""

from collections.abc import Callable, Iterator

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.coverage import Coverage
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.store.old_models import surplus
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.updates.own_rows import OwnRows
from lightning_amnesia.training.updates.recomputed import RecomputedUpdates
from lightning_amnesia.training.updates.stored import OldModel, StoredUpdates, Sums

Updates = RecomputedUpdates | StoredUpdates
_UNVISITED = 1e-8  # Adam's denominator for a row that never had a gradient


class ModelChange:
    """What a request took from an adopted model. It stands in for unrecorded updates in later fits' snapshots."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def old_models(self, kept: list[Snapshot]) -> Iterator[OldModel]:
        record, original = self.passes.record, self.passes.original
        change = {name: original[name].float() - now.detach().cpu() for name, now in self.passes.trained.items()}
        for snapshot in kept:
            state = record.read_snapshot(snapshot)
            yield OldModel(snapshot, state, {} if snapshot == record.samples.early else change)


def usable_coverage(passes: Passes) -> Coverage:
    """Return the coverage by the samples' own gradients if they can be had, or else by whole stored steps."""
    samples = passes.record.samples
    cause = _why_not_recomputable(passes) if samples.coverage.recomputes else None
    if cause is None:
        return samples.coverage
    if samples.stored is None or samples.stored.obstacle:
        raise RequestError(f"{samples.stored.obstacle} {cause}" if samples.stored else cause)
    return samples.stored


def _why_not_recomputable(passes: Passes) -> str | None:
    if passes.failure:
        return f"Snapshots need the samples once more, and `data` cannot give them: {passes.failure}"
    if len(passes.sources) > 1:
        return "`data` combines several loaders, so no sample has a gradient of its own. Use an exact method."
    if len(passes.missing):
        gone = passes.record.transaction.registry.ids(passes.missing.tolist())
        return (
            f"Samples {listed(gone)} are gone from the data, "
            "and the request needs them once more: unlearn first and delete afterwards. Put them back, or use an "
            "exact method."
        )
    if not passes.record.samples.snapshots:
        return "The store has no snapshot that leads to these weights. Use an exact method."
    return None


def kept_snapshots(record: Record) -> list[Snapshot]:
    """Return the snapshots that stay in the store. Those of abandoned branches go, and an older store's surplus."""
    found, adoption = record.samples.snapshots, record.samples.adoption
    if adoption:  # an older store has estimates of the models on the way, from which nothing can be subtracted
        found = found[:1] + [snapshot for snapshot in found[1:] if snapshot.serial >= adoption.serials]
    dropped = surplus(found, record.samples.lineage)
    return [snapshot for snapshot in found if snapshot not in dropped]


def recorded_visits(record: Record, numbers: np.ndarray, serials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the serial and the sample of each visit among these steps. Those before an adoption are unknown."""
    found, samples = record.index.open_visits(numbers)
    kept = np.isin(found, serials) & (found >= (record.samples.adoption.serials if record.samples.adoption else 0))
    return found[kept], samples[kept]


def scrub(
    record: Record,
    updates: Updates | ModelChange | None,
    amount: Callable[[Sums], Sums],
    own_rows: OwnRows,
    write: bool,
    inspect: Callable[[Snapshot, snapshots.State], None] | None = None,
) -> None:
    """Subtract `amount` of the samples' updates from each old model, and reset their own embedding rows in it.

    `inspect` gets each result. Without `write`, as in a trial, none is written.
    """
    manifest, kept, rewritten = record.manifest, kept_snapshots(record), {}
    if not write and not inspect:
        return
    if updates is None or record.samples.scrubbed:
        updates = StoredUpdates(record, np.arange(0))
    for snapshot, state, sums in updates.old_models(kept):
        amounts = {name: each for name, each in amount(sums).items() if name in state.weights}
        for name, each in amounts.items():
            state.weights[name].sub_(each.reshape(-1).cpu())
        own_rows.reset(state.weights)
        if inspect:
            inspect(snapshot, state)
        for slot, denominator in state.denominators.items():
            own_rows.reset({manifest.slots[slot][1]: denominator}, to=_UNVISITED)
        if write and (amounts or own_rows):
            rewritten[snapshot.name] = record.transaction.write_snapshot(snapshot.serial, state)
    if not write:
        return
    of_repairs = [snapshot for snapshot in manifest.snapshots if snapshot.serial >= record.first_new_serial]
    manifest.snapshots = [rewritten.get(snapshot.name, snapshot) for snapshot in kept] + of_repairs
    manifest.blanking = {name: rows.tolist() for name, rows in own_rows.rows.items()}
