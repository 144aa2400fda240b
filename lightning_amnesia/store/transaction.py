"""The next version of a store, while it is being built. Readers see nothing of it until it is committed."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from lightning_amnesia.store import checkpoints, disk, hdf5, restore_points, snapshots
from lightning_amnesia.store.blanking import Blanker
from lightning_amnesia.store.fingerprints import Fingerprints
from lightning_amnesia.store.format import (
    AVERAGING,
    BATCH,
    GENERATORS,
    RATE,
    SAMPLE,
    SCALING,
    SETTINGS,
    STEP,
    TERM,
    UPDATE,
    VARIANT,
    WITNESS,
)
from lightning_amnesia.store.history import Index, lineage_of
from lightning_amnesia.store.manifest import File, KnownWeights, Manifest, RestorePoint, Segment, Snapshot
from lightning_amnesia.store.registry import SampleRegistry
from lightning_amnesia.store.segments import Written

_JOINED_BYTES = 1 << 20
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
        self.seen: np.ndarray | None = None  # once it is needed: by sample number, whether the head has seen it
        self._batches: list[tuple[int, ...]] = []
        self._batch_samples: list[np.ndarray] = []
        self._settings: list[tuple[float, ...]] = []
        self.witnesses: list[tuple[int, int, int, np.ndarray]] = []  # pending, as WITNESS
        self._generators: list[tuple[int, int, np.ndarray]] = []
        self._slots = {slot: number for number, slot in enumerate(manifest.slots)}
        self._steps: list[tuple[int, int, int]] = []
        self._samples: list[np.ndarray] = []
        self._terms: list[tuple[float, ...]] = []
        self._averaging: list[tuple[int, float]] = []

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.folder, self.manifest.fingerprints)

    def _fingerprints_path(self) -> Path:
        return self.new_path("fingerprints", self.manifest.steps, "h5")

    def erase_fingerprints(self, numbers: np.ndarray) -> None:
        self.fingerprints.erase(numbers, self._fingerprints_path)
        gone, record = set(numbers.tolist()), self.manifest.dataset
        record.checksums = [pair for pair in record.checksums if pair[0] not in gone]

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

    def add_averaging(self, fraction: float) -> None:
        """After the head step, the moving average went this fraction of the way to the weights."""
        self._averaging.append((self.manifest.head, fraction))

    def add_generators(self, data: bytes) -> None:
        """Their packed states, at a batch of the next step."""
        size = GENERATORS["data"].itemsize
        pieces = np.frombuffer(data + bytes(-len(data) % size), "u1").reshape(-1, size)
        self._generators += [(self.next_serial, not place, piece) for place, piece in enumerate(pieces)]

    def add_batch(self, serial: int, entry: tuple[int, ...], samples: np.ndarray) -> None:
        """`entry` is a BATCH without its first and last field."""
        self._batches.append((serial, *entry, len(samples)))
        self._batch_samples.append(samples)

    def add_settings(self, entry: tuple[float, ...]) -> None:
        """SETTINGS without the serial, for the next step."""
        self._settings.append((self.next_serial, *entry))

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
        self._steps.append((len(samples), batches, kind))
        self.pending_pairs += len(samples)
        manifest.head = serial

    def continue_from(self, known: KnownWeights) -> None:
        self.manifest.head, self.altered, self.averaged = known.serial, known.altered, known.averaged

    def go_back_to(self, point: RestorePoint | None) -> None:
        """Make a restore point the head, or with None the start. Nothing computed off its lineage stays."""
        manifest = self.manifest
        manifest.head, self.seen = point.serial if point else -1, None
        self.altered, self.averaged = (point.altered, point.averaged) if point else (False, False)
        self.drop_abandoned_models()
        manifest.restore_points = [one for one in manifest.restore_points if point and one.serial <= point.serial]
        manifest.first_values = manifest.first_values if point else []
        manifest.fits = [fit for fit in manifest.fits if fit.first in lineage_of(manifest, manifest.head)]
        if manifest.fits and manifest.head < manifest.fits[-1].last:  # what the fit did later is no longer part of it
            manifest.fits[-1] = replace(manifest.fits[-1], last=manifest.head, stopped_by_hook=False)
        manifest.training.loss_scale = {}
        self.drop_metrics(point.metrics if point else {})
        if manifest.head < 0:
            manifest.training.first_loss = None
        if point is None:
            manifest.adoption = None
            manifest.training.trained_start, manifest.training.start_loss_tested = None, False

    def drop_metrics(self, but: Mapping[str, float]) -> None:
        """The others become 1, since hooks that read them must still find them."""
        run = self.manifest.training
        run.metrics = dict.fromkeys(run.metrics, 1.0) | dict(but)
        if run.checkpointing:
            run.checkpointing["best_model_score"] = None

    def drop_abandoned_models(self) -> None:
        kept = lineage_of(self.manifest, self.manifest.head)
        self.manifest.snapshots = [snapshot for snapshot in self.manifest.snapshots if snapshot.serial in kept]

    def erase(self, serials: np.ndarray, witnesses: range, strip: bool) -> None:
        """Enter what the commit erases, and take out of the index what could confirm a guess of it.

        With `strip`, steps off the head's lineage keep only their samples and the places of their updates: a term can
        hold a gradient's norm, and a rate a validation loss.
        """
        manifest, index = self.manifest, Index(self.folder, self.manifest)
        for number in index.updates(serials)["segment"].tolist():
            manifest.segments[number] = replace(manifest.segments[number], erased=manifest.segments[number].erased + 1)
        manifest.erasing = serials.tolist()
        manifest.erased += manifest.erasing
        erased, lineage = np.array(manifest.erased), lineage_of(manifest, manifest.head)
        blanker = Blanker(self.folder, manifest) if manifest.blanking else None
        for number, chunk in enumerate(index):
            updates = chunk.updates.copy()
            updates["checksum"][np.isin(updates["serial"], erased)] = 0
            if blanker:
                updates["checksum"] = np.array([blanker.checksum(*entry) for entry in updates.tolist()], np.uint64)
            stripped = strip and not np.isin(chunk.terms["serial"], lineage).all()
            witnessed = ~_outside(chunk.witnesses, witnesses)
            if stripped or witnessed.any() or not np.array_equal(updates, chunk.updates):
                tables = chunk.tables(lineage if stripped else None) | {"rows": updates}
                tables |= {
                    name: tables[name][_outside(tables[name], witnesses)] for name in ("witnesses", "generators")
                }
                manifest.indexes[number] = self._write_index(chunk.first, tables)

    def join_last_indexes(self) -> None:
        """Every request reads every index file several times, so small ones must not pile up."""
        manifest, index = self.manifest, Index(self.folder, self.manifest)
        count = len(manifest.indexes)
        if count > 1 and sum(file.size for file in manifest.indexes[-2:]) < _JOINED_BYTES:
            chunks = index.chunk(count - 2), index.chunk(count - 1)
            older, newer = (chunk.tables(None) for chunk in chunks)
            joined = {name: np.concatenate([older[name], newer[name]]) for name in older}
            manifest.indexes[-2:] = [self._write_index(chunks[0].first, joined)]

    def add_known_weights(self, weights_hash: str, progress: Progress, averaged: bool = False) -> None:
        manifest = self.manifest
        where = manifest.head, len(manifest.requests)
        known = KnownWeights(weights_hash, *where, *progress, self.altered, averaged or self.averaged)
        if known not in manifest.known_weights[-2:]:  # raw and averaged weights come in pairs
            manifest.known_weights.append(known)

    def write_snapshot(self, serial: int, state: snapshots.State) -> Snapshot:
        return snapshots.write(self.new_path("snapshot", serial, "h5"), serial, state)

    def write_restore_point(self, state: restore_points.State, serial: int) -> RestorePoint:
        parameters = [name for name in state["state_dict"] if name in self.manifest.parameters]
        file = checkpoints.write(self.new_path("restore", serial + 1, "ckpt"), state)
        about = serial, parameters, self.altered, self.averaged, dict(self.manifest.training.metrics)
        return RestorePoint(file.name, file.size, file.checksum, {}, *about)

    def seal(self, segments: Iterable[Written]) -> None:
        """Write the pending steps and registry changes, and enter them and `segments` in the manifest."""
        manifest = self.manifest
        for change in self.registry.take_changes():
            in_bulk = any(isinstance(value, np.ndarray) for value in change.values())
            path = self.new_path("roster", len(manifest.rosters), "h5" if in_bulk else "json")
            parts, datasets = (
                hdf5.pack({k: [v] for k, v in change.items()}) if in_bulk else ([json.dumps(change).encode()], {})
            )
            manifest.rosters.append(File(path.name, *disk.write_file(path, parts), datasets))
        if "fingerprints" in vars(self):
            self.dropped += self.fingerprints.save(self._fingerprints_path)
        if not self._steps and not self._averaging and not self._batches:
            return
        updates = []
        for written in segments:
            layout = [[self.slot(optimizer, name), start, count] for optimizer, name, start, count in written.layout]
            if layout not in manifest.layouts:
                manifest.layouts.append(layout)
            number = len(manifest.segments)
            updates += [(serial, number, row, checksum) for row, (serial, checksum) in enumerate(written.rows)]
            place = manifest.layouts.index(layout)
            manifest.segments.append(
                Segment(written.name, written.size, written.checksum, {}, place, written.header, len(written.rows))
            )
        items = np.concatenate([np.arange(0), *self._batch_samples])
        tables = {
            "steps": np.array(self._steps, STEP),
            "samples": np.concatenate([np.arange(0), *self._samples]).astype(SAMPLE),
            "rows": np.array(sorted(updates), UPDATE),
            "terms": np.array([term[: len(TERM.descr)] for term in self._terms], TERM),
            "rates": np.array([term[len(TERM.descr) :] for term in self._terms], RATE),
            "scalings": np.empty(0, SCALING),  # only formats 2 to 4 scaled the weights
            "averaging": np.array(self._averaging, AVERAGING),
            "batches": np.array(self._batches, BATCH),
            "batch_samples": items.astype(SAMPLE),
            "variants": (items >> VARIANT).astype(SAMPLE),
            "settings": np.array(self._settings, SETTINGS),
            "witnesses": np.array(self.witnesses, WITNESS),
            "generators": np.array(self._generators, GENERATORS),
        }
        manifest.indexes.append(self._write_index(manifest.steps, tables))
        self.drop_pending()

    def _write_index(self, first: int, tables: dict[str, np.ndarray]) -> File:
        if np.array_equal(tables["batch_samples"], tables["samples"]):
            tables["batch_samples"] = tables["samples"][:0]
        if not tables["variants"].any():
            tables["variants"] = tables["variants"][:0]
        parts, datasets = hdf5.pack({name: [table] for name, table in tables.items()})
        path = self.new_path("index", first, "h5")
        return File(path.name, *disk.write_file(path, parts), datasets)

    def drop_pending(self) -> None:
        """All that `seal` means to a rank that writes no index."""
        self.manifest.steps += len(self._steps)
        self._steps, self._samples, self._terms, self._averaging = [], [], [], []
        self._batches, self._batch_samples, self._settings = [], [], []
        self.witnesses, self._generators = [], []
        self.pending_pairs = 0
        if "fingerprints" in vars(self):
            self.fingerprints.drop_unsaved()


def _outside(table: np.ndarray, serials: range) -> np.ndarray:
    return (table["serial"] < serials.start) | (table["serial"] >= serials.stop)
