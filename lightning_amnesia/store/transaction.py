"""The next version of a store, while it is being built. Readers see nothing of it until it is committed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from lightning_amnesia.store import disk, hdf5, snapshots
from lightning_amnesia.store.format import AVERAGING, RATE, SAMPLE, SCALING, STEP, TERM, UPDATE
from lightning_amnesia.store.manifest import File, KnownWeights, Manifest, Segment, Snapshot
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.segments import Written

Term = tuple[float, ...]  # a TERM without its serial, and then its RATE


class Progress(NamedTuple):
    """How far a run has come, as its loggers and its Trainer count."""

    logger_step: int
    global_step: int
    epoch: int


class Transaction:
    """Plain data, so that it can travel to the processes of a distributed run and back."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.registry = SampleRegistry.load(folder, manifest)
        self.pending_pairs = 0
        self.altered = False  # since the head step, something that is not an optimiser changed the weights
        self.averaged = False  # since the head step, the weights were replaced by their moving average
        self.dropped: list[str] = []  # files to delete once a manifest without them is committed
        self._slots = {slot: number for number, slot in enumerate(manifest.slots)}
        self._steps: list[tuple[int, int, int]] = []
        self._samples: list[np.ndarray] = []
        self._terms: list[tuple[float, ...]] = []
        self._scalings: list[tuple[int, int, float]] = []
        self._averaging: list[tuple[int, float]] = []
        self._scaled: list[tuple[int, float]] = []  # (slot, factor) since the head step

    @property
    def next_serial(self) -> int:
        return self.manifest.steps + len(self._steps)

    @property
    def pending_steps(self) -> int:
        return len(self._steps)

    def new_path(self, kind: str, number: int, suffix: str) -> Path:
        return self.folder / f"{kind}-{number:08d}-{uuid4().hex[:8]}.{suffix}"

    def slot(self, optimizer: int, parameter: str) -> int:
        if (optimizer, parameter) not in self._slots:
            self._slots[optimizer, parameter] = len(self.manifest.slots)
            self.manifest.slots.append((optimizer, parameter))
        return self._slots[optimizer, parameter]

    def add_scaling(self, factors: Mapping[str, float]) -> None:
        """These parameters were multiplied before the next step, and with them the updates of all earlier steps."""
        self._scaled += [(slot, factors[name]) for (_, name), slot in self._slots.items() if name in factors]

    def add_averaging(self, fraction: float) -> None:
        """After the head step, the moving average went this fraction of the way to the weights."""
        self._averaging.append((self.manifest.head, fraction))

    def add_step(self, samples: np.ndarray, batches: int, kind: int, terms: Iterable[Term]) -> None:
        """Append a step to the lineage that ends at the manifest's head."""
        manifest, serial = self.manifest, self.next_serial
        if manifest.head != serial - 1:
            manifest.branches.append([serial, manifest.head])
        if self.altered:
            manifest.altered.append(serial)
        if self.averaged:
            manifest.averaged.append(serial)
        self.altered = self.averaged = False
        self._samples.append(samples)
        self._terms += [(serial, *term) for term in terms]
        self._scalings += [(serial, *scaling) for scaling in self._scaled]
        self._scaled = []
        self._steps.append((len(samples), batches, kind))
        self.pending_pairs += len(samples)
        manifest.head = serial

    def continue_from(self, known: KnownWeights) -> None:
        self.manifest.head, self.altered, self.averaged = known.serial, known.altered, known.averaged

    def add_known_weights(self, weights_hash: str, progress: Progress, averaged: bool = False) -> None:
        manifest = self.manifest
        where = manifest.head, len(manifest.requests), progress.logger_step
        known = KnownWeights(weights_hash, *where, self.altered, averaged or self.averaged, *progress[1:])
        if known not in manifest.known_weights[-2:]:  # raw and averaged weights come in pairs
            manifest.known_weights.append(known)

    def write_snapshot(self, serial: int, state: snapshots.State) -> Snapshot:
        return snapshots.write(self.new_path("snapshot", serial, "h5"), serial, state)

    def seal(self, segments: Iterable[Written]) -> None:
        """Write the pending steps and registry changes, and enter them and `segments` in the manifest."""
        manifest = self.manifest
        if changes := self.registry.take_changes():
            path = self.new_path("roster", len(manifest.rosters), "json")
            manifest.rosters.append(File(path.name, *disk.write_file(path, [changes])))
        if not self._steps and not self._averaging:
            return
        rows = []
        for written in segments:
            layout = [[self.slot(optimizer, name), start, count] for optimizer, name, start, count in written.layout]
            if layout not in manifest.layouts:
                manifest.layouts.append(layout)
            number = len(manifest.segments)
            rows += [(serial, number, row, checksum) for row, (serial, checksum) in enumerate(written.rows)]
            place = manifest.layouts.index(layout)
            manifest.segments.append(
                Segment(written.name, written.size, written.checksum, {}, place, written.header, len(written.rows))
            )
        parts, datasets = hdf5.pack(
            {
                "steps": [np.array(self._steps, STEP)],
                "samples": [np.concatenate([np.arange(0), *self._samples]).astype(SAMPLE)],
                "rows": [np.array(sorted(rows), UPDATE)],
                "terms": [np.array([term[: len(TERM.descr)] for term in self._terms], TERM)],
                "rates": [np.array([term[len(TERM.descr) :] for term in self._terms], RATE)],
                "scalings": [np.array(self._scalings, SCALING)],
                "averaging": [np.array(self._averaging, AVERAGING)],
            }
        )
        path = self.new_path("index", manifest.steps, "h5")
        manifest.indexes.append(File(path.name, *disk.write_file(path, parts), datasets))
        self.drop_pending()

    def drop_pending(self) -> None:
        """All that `seal` means to a rank that writes no index."""
        self.manifest.steps += len(self._steps)
        self._steps, self._samples, self._terms, self._scalings, self._averaging = [], [], [], [], []
        self.pending_pairs = 0
