"""Chooses among a store's snapshots: the few that it keeps, and the early model."""

import math

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.store.manifest import Snapshot


def on_lineage(snapshots: list[Snapshot], lineage: np.ndarray) -> list[Snapshot]:
    """Return the snapshots that were taken on the way to the weights, oldest first."""
    return sorted((each for each in snapshots if each.serial in lineage), key=lambda each: each.serial)


def surplus(snapshots: list[Snapshot], lineage: np.ndarray) -> list[Snapshot]:
    """Return the snapshots to drop so that `defaults.SNAPSHOTS` are left on the lineage. The first and last stay.

    Weights change fastest at first, so the rest are spaced evenly by the square root of their step.
    """
    kept = on_lineage(snapshots, lineage)
    places = np.sqrt(np.searchsorted(lineage, [each.serial for each in kept]) + 1)
    dropped = []
    while len(kept) > defaults.SNAPSHOTS:
        crowded = 1 + int(np.argmin(places[2:] - places[:-2]))
        dropped.append(kept.pop(crowded))
        places = np.delete(places, crowded)
    return dropped


def early_model(snapshots: list[Snapshot], lineage: np.ndarray, training_steps: int) -> Snapshot | None:
    """Return the snapshot that is nearest, by ratio, to the share `defaults.EARLY_SHARE` of the training."""
    wanted = max(1, defaults.EARLY_SHARE * training_steps)

    def distance(snapshot: Snapshot) -> float:
        return abs(math.log((np.searchsorted(lineage, snapshot.serial) + 1) / wanted))

    return min(on_lineage(snapshots, lineage), key=distance, default=None)
