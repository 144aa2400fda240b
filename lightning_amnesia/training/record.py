"""The store's record of the weights that a request starts from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_amnesia.store import restore_points, snapshots
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import KnownWeights, Manifest, RestorePoint, Snapshot
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.store.transaction import Transaction


@dataclass
class Record:
    """Reads the recorded training, through the transaction in which the request adds to it."""

    transaction: Transaction  # replaced when another process has worked on it
    samples: Footprint  # the request's samples, and the steps that held them
    start: KnownWeights  # of the model as it was given
    first_new_serial: int  # of any steps that the request records
    receipts: list[Receipt]  # of all earlier requests

    @property
    def folder(self) -> Path:
        return self.transaction.folder

    @property
    def manifest(self) -> Manifest:
        return self.transaction.manifest

    @property
    def run(self) -> TrainingRun:
        return self.manifest.training

    @property
    def index(self) -> Index:
        return Index(self.folder, self.manifest)

    @cached_property
    def seen(self) -> np.ndarray:
        """For each sample number, whether the given weights were trained on that sample."""
        return self.index.seen(self.samples.lineage, self.transaction.registry.size)

    @property
    def batch_size(self) -> int:
        """One rank's median batch size over the last steps. An epoch's last batch may be shorter."""
        sizes = np.sort(self._batch_sizes[-100:])
        return max(1, int(sizes[len(sizes) // 2])) if len(sizes) else 1

    @property
    def fixed_batches(self) -> bool:
        """Whether the module has only ever seen one size of batch, and so may not work with another."""
        return len(np.unique(self._batch_sizes)) == 1

    @cached_property
    def _batch_sizes(self) -> np.ndarray:
        if adoption := self.samples.adoption:
            return np.array([*adoption.batch_sizes, *adoption.batch_sizes[-1:]])
        if self.manifest.dataset.mixes:  # a step's samples then include those that were mixed into its items
            tables = [chunk.batches for chunk in self.index]
            if sizes := [table["samples"][table["loader"] == 0] for table in tables if len(table)]:
                return np.concatenate(sizes)
        steps = self.samples.steps[self.samples.steps["batches"] > 0]
        return steps["samples"] / steps["batches"] / (self.run.processes or 1)

    def read_snapshot(self, snapshot: Snapshot) -> snapshots.State:
        return snapshots.read(self.folder, self.manifest, snapshot)

    def state_at(self, point: RestorePoint) -> State:
        """Read a restore point, and add the tensors that it leaves to other files.

        Those are the tensors that are still as at the first point, or that began to train later.
        """
        first = self.samples.points[0]
        held = set(point.parameters)
        other_files = [file for file in reversed(self.manifest.first_values) if not set(file.parameters) <= held]
        if first.name != point.name and (first.buffers or not held >= self.run.self_updated.keys()):
            other_files.append(first)

        tensors: dict[str, Tensor] = {}
        for file in other_files:
            tensors |= restore_points.read(self.folder, file)["state_dict"]
        state = restore_points.read(self.folder, point)
        tensors |= state["state_dict"]
        for average, parameter in self.run.self_updated.items():
            if average not in tensors and parameter in tensors:  # a moving average starts as its parameter
                tensors[average] = tensors[parameter]
        state["state_dict"] = tensors
        return state

    def tensors_at(self, point: RestorePoint) -> dict[str, Tensor]:
        return self.state_at(point)["state_dict"]
