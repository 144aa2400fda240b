"""What the exact methods can tell from the index: what a restore point lacks, and what the samples may have steered."""

import numpy as np

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.reader import DeltaStore


def _held_by(store: DeltaStore, point: RestorePoint) -> set[str]:
    return {name for file in (point, *store.manifest.first_values) for name in file.parameters}


def missing_parameters(store: DeltaStore, point: RestorePoint) -> list[str]:
    """Trained ones that it cannot put back."""
    return sorted(store.manifest.training.trained() - _held_by(store, point))


def doubts_about(store: DeltaStore, point: RestorePoint) -> list[Notice]:
    """A moving average starts again from the parameter that it follows. Any other self-updated one is lost."""
    run, held, doubts = store.manifest.training, _held_by(store, point), []
    if names := [name for name, leader in run.self_updated.items() if not leader and name not in held]:
        text = (
            f"The module changes {listed(names)} outside the optimiser, and the restore point lacks them, so they may "
            "still hold the samples. The method 'retrain' with `model_factory` (--model) renews them."
        )
        doubts.append(Notice("not-exact", text))
    if fitted := run.start_buffers:
        text = f"The module sets {listed(fitted)} as a fit starts. If it goes by its data, they may hold the samples."
        doubts.append(Notice("not-exact", text))
    return doubts


def steered_by(store: DeltaStore, serials: np.ndarray) -> list[str]:
    """What adapted these steps to the data, or to how well the model did."""
    stages = store.manifest.stages
    if not any(stage["adaptive"] for stage in stages):
        return []
    used = (chunk.batches["stage"][np.isin(chunk.batches["serial"], serials)] for chunk in store.index)
    return sorted({name for numbers in used for number in np.unique(numbers) for name in stages[number]["adaptive"]})
