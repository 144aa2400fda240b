"""How far back a rewind must go, worked out from the index alone."""

from dataclasses import dataclass

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Manifest, RestorePoint
from lightning_amnesia.store.reader import DeltaStore


@dataclass(frozen=True)
class Route:
    points: list[RestorePoint]  # all that lead to the weights and never met the samples, oldest first
    point: RestorePoint | None  # to go back to; None if the weights never met the samples, or with an obstacle
    kept: np.ndarray  # the serials that lead to it
    replayed: np.ndarray  # the serials of the training steps after it
    obstacle: str | None
    doubts: list[Notice]  # why the result may still depend on the samples

    @property
    def first_point(self) -> RestorePoint | None:
        """The one from before the first step."""
        return self.points[0] if self.points and self.points[0].serial < 0 else None


def find_route(store: DeltaStore, lineage: np.ndarray, kinds: np.ndarray, numbers: np.ndarray) -> Route:
    """`kinds` are those of the steps of `lineage`."""
    manifest, met = store.manifest, store.index.first_use(lineage, numbers)
    points = [
        point
        for point in manifest.restore_points
        if (point.serial < 0 or point.serial in lineage) and (met is None or point.serial < met)
        if (store.path / point.name).exists()
    ]
    if met is None:
        return Route(points, None, lineage, lineage[:0], None, _steered(store, lineage, lineage[:0], numbers))
    if not points:
        cause = "The store has no restore point from before the samples: they were turned off, or its format had none."
        return Route(points, None, lineage, lineage[:0], cause, [])
    point = points[-1]
    if lacking := sorted(manifest.training.trained() - restorable(manifest, point)):
        cause = f"{listed(lacking)} began to train while restore points were turned off."
        return Route(points, None, lineage, lineage[:0], cause, [])
    replayed = lineage[(lineage > point.serial) & (kinds == TRAINING)]
    doubts = _steered(store, lineage, replayed, numbers) + unrestorable(manifest, point)
    return Route(points, point, lineage[lineage <= point.serial], replayed, None, doubts)


def _steered(store: DeltaStore, lineage: np.ndarray, replayed: np.ndarray, numbers: np.ndarray) -> list[Notice]:
    """A sample that was never trained on may have been validated on all along."""
    if not steered_by(store, lineage):
        return []
    unmet = not store.index.seen(lineage, store.registry.size)[numbers].all()
    steering = steered_by(store, lineage if unmet else replayed)
    text = (
        f"{' and '.join(steering)} shaped the recorded run, and may have gone by the samples. A rewind keeps those "
        "choices, so it is not exact in that respect."
    )
    return [Notice("not-exact", text)] if steering else []


def restorable(manifest: Manifest, point: RestorePoint) -> set[str]:
    return {name for file in (point, *manifest.first_values) for name in file.parameters}


def unrestorable(manifest: Manifest, point: RestorePoint) -> list[Notice]:
    """A moving average starts again from the parameter that it follows. Any other self-updated one is lost."""
    known = restorable(manifest, point)
    names = [name for name, leader in manifest.training.self_updated.items() if not leader and name not in known]
    text = (
        f"The module changes {listed(names)} outside the optimiser, and the restore point lacks them, so they may "
        "still hold the samples. method='retrain' with a model_factory renews them."
    )
    notices = [Notice("not-exact", text)] if names else []
    if fitted := manifest.training.start_buffers:
        text = f"The module sets {listed(fitted)} as a fit starts. If it goes by its data, they may hold the samples."
        notices.append(Notice("not-exact", text))
    return notices


def steered_by(store: DeltaStore, serials: np.ndarray) -> list[str]:
    """What adapted these steps to the data, or to how well the model did."""
    stages = store.manifest.stages
    if not any(stage["adaptive"] for stage in stages):
        return []
    used = (chunk.batches["stage"][np.isin(chunk.batches["serial"], serials)] for chunk in store.index)
    return sorted({name for numbers in used for number in np.unique(numbers) for name in stages[number]["adaptive"]})
