"""The next version of a store, while it is being built. Readers see nothing of it until it is committed."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from lightning_amnesia.store import checkpoints, disk, hdf5, restore_points, snapshots
from lightning_amnesia.store.blanking import Blanker
from lightning_amnesia.store.disk import File
from lightning_amnesia.store.fingerprints import Fingerprints
from lightning_amnesia.store.format import GENERATORS, INDEX_TABLES, SAMPLE, TERM, VARIANT_SHIFT
from lightning_amnesia.store.history import Index, lineage_of
from lightning_amnesia.store.manifest import KnownWeights, Manifest, RestorePoint, Segment, Snapshot
from lightning_amnesia.store.registry import SampleRegistry, has_arrays
from lightning_amnesia.store.segments import WrittenSegment

_JOINED_BYTES = 1 << 20  # two index files that are smaller together become one
Term = tuple[float, ...]  # a TERM without its serial, and then its RATE


class Progress(NamedTuple):
    """How far a run has come, as its loggers and its Trainer count."""

    logger_step: int
    global_step: int
    epoch: int


@dataclass
class _Pending:
    """The entries of the next index file. format.py has each table's fields."""

    steps: list[tuple[int, int, int]] = field(default_factory=list)
    samples: list[np.ndarray] = field(default_factory=list)  # by step
    terms: list[tuple[float, ...]] = field(default_factory=list)  # each a TERM and then its RATE
    averaging: list[tuple[int, float]] = field(default_factory=list)
    batches: list[tuple[int, ...]] = field(default_factory=list)
    items: list[np.ndarray] = field(default_factory=list)  # by batch: the sample numbers, with their variants
    settings: list[tuple[float, ...]] = field(default_factory=list)
    generators: list[tuple[int, int, np.ndarray]] = field(default_factory=list)


class Transaction:
    """Collects steps and files, and enters them in a manifest for StoreWriter to commit.

    It holds only plain data, so that it can be pickled to the processes of a distributed run and back.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.registry = SampleRegistry.load(folder, manifest)
        self.altered = False  # since the head step, something that is not an optimiser changed the weights
        self.averaged = False  # since the head step, the weights were replaced by their moving average
        self.dropped: list[str] = []  # files to delete once a manifest without them is committed
        self.seen: np.ndarray | None = None  # a cache of `Index.seen` for the head, which the recorder fills
        self.witnesses: list[tuple[int, int, int, np.ndarray]] = []  # pending WITNESS entries
        self.pending_pairs = 0  # how many (step, sample) pairs the pending steps hold
        self._pending = _Pending()
        self._slots = {slot: number for number, slot in enumerate(manifest.slots)}

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.folder, self.manifest.fingerprints)

    @property
    def _has_loaded_fingerprints(self) -> bool:
        return "fingerprints" in vars(self)

    def _fingerprints_path(self) -> Path:
        return self.new_path("fingerprints", self.manifest.steps, "h5")

    def erase_fingerprints(self, numbers: np.ndarray) -> None:
        """Remove every checksum of these samples' contents."""
        self.fingerprints.erase(numbers, self._fingerprints_path)
        erased = set(numbers.tolist())
        dataset = self.manifest.dataset
        dataset.checksums = [(sample, tensors) for sample, tensors in dataset.checksums if sample not in erased]

    @property
    def next_serial(self) -> int:
        return self.manifest.steps + self.pending_steps

    @property
    def pending_steps(self) -> int:
        """How many steps are in no index file yet."""
        return len(self._pending.steps)

    def new_path(self, kind: str, number: int, suffix: str) -> Path:
        return self.folder / f"{kind}-{number:08d}-{uuid4().hex[:8]}.{suffix}"

    def slot(self, optimizer: int, parameter: str) -> int:
        """Return the number of an (optimiser, parameter) pair. A new pair gets the next free one."""
        if (optimizer, parameter) not in self._slots:
            self._slots[optimizer, parameter] = len(self.manifest.slots)
            self.manifest.slots.append((optimizer, parameter))
        return self._slots[optimizer, parameter]

    def add_averaging(self, fraction: float) -> None:
        """Record that after the head step, the moving average went this fraction of the way to the weights."""
        self._pending.averaging.append((self.manifest.head, fraction))

    def add_generators(self, data: bytes) -> None:
        """Record the packed random states at a batch of the next step, cut into entries of a fixed size."""
        size = GENERATORS["data"].itemsize
        pieces = np.frombuffer(data + bytes(-len(data) % size), "u1").reshape(-1, size)
        self._pending.generators += [(self.next_serial, place == 0, piece) for place, piece in enumerate(pieces)]

    def add_batch(self, serial: int, entry: tuple[int, ...], samples: np.ndarray) -> None:
        """Record what one loader gave to a batch. `entry` is a BATCH without its first and last field."""
        self._pending.batches.append((serial, *entry, len(samples)))
        self._pending.items.append(samples)

    def add_settings(self, entry: tuple[float, ...]) -> None:
        """Record a parameter group's settings for the next step. `entry` is a SETTINGS without its serial."""
        self._pending.settings.append((self.next_serial, *entry))

    def add_step(self, samples: np.ndarray, batches: int, kind: int, terms: Iterable[Term]) -> None:
        """Append a step to the lineage that ends at the manifest's head."""
        manifest = self.manifest
        serial = self.next_serial
        if manifest.head != serial - 1:
            manifest.branches.append([serial, manifest.head])
        if self.altered:
            manifest.altered.append(serial)
        if self.averaged:
            manifest.averaged.append(serial)
        self.altered = self.averaged = False
        self._pending.samples.append(samples)
        self._pending.terms += [(serial, *term) for term in terms]
        self._pending.steps.append((len(samples), batches, kind))
        self.pending_pairs += len(samples)
        manifest.head = serial

    def continue_from(self, start: KnownWeights | RestorePoint) -> None:
        """Make these weights the head, from which the next step follows."""
        self.manifest.head = start.serial
        self.altered = start.altered
        self.averaged = start.averaged

    def go_back_to(self, point: RestorePoint | None) -> None:
        """Make a restore point the head, or with None the start, and drop all that was computed off its lineage."""
        manifest = self.manifest
        run = manifest.training
        if point:
            self.continue_from(point)
            self.drop_metrics(but=point.metrics)
            manifest.restore_points = [each for each in manifest.restore_points if each.serial <= point.serial]
        else:
            manifest.head = -1
            self.altered = self.averaged = False
            self.drop_metrics(but={})
            manifest.restore_points = []
            manifest.first_values = []
            manifest.adoption = None
            run.trained_start = None
            run.start_loss_tested = False
        self.seen = None
        self.drop_abandoned_models()
        lineage = lineage_of(manifest, manifest.head)
        manifest.fits = [fit for fit in manifest.fits if fit.first in lineage]
        if manifest.fits and manifest.head < manifest.fits[-1].last:  # what the fit did later is no longer part of it
            manifest.fits[-1] = replace(manifest.fits[-1], last=manifest.head, stopped_by_hook=False)
        run.loss_scale = {}
        if manifest.head < 0:
            run.first_loss = None

    def drop_metrics(self, but: Mapping[str, float]) -> None:
        """Replace the recorded metrics by those in `but`. The others become 1, since hooks may still look them up."""
        run = self.manifest.training
        run.metrics = dict.fromkeys(run.metrics, 1.0) | dict(but)
        if run.checkpointing:
            run.checkpointing["best_model_score"] = None

    def drop_abandoned_models(self) -> None:
        """Drop the snapshots that are off the head's lineage."""
        kept = lineage_of(self.manifest, self.manifest.head)
        self.manifest.snapshots = [snapshot for snapshot in self.manifest.snapshots if snapshot.serial in kept]

    def erase(self, serials: np.ndarray, witnesses: range, strip: bool) -> None:
        """Mark these steps' updates as erased, and rewrite the index without what could confirm a guessed sample.

        That is the erased updates' checksums, and the witnesses and random states of the steps in `witnesses`.
        With `strip`, steps off the head's lineage keep only their samples and the places of their updates: a term can
        hold a gradient's norm, and a rate a validation loss. StoreWriter zeroes the updates after the commit.
        """
        manifest = self.manifest
        index = Index(self.folder, manifest)
        for number in index.updates(serials)["segment"].tolist():
            segment = manifest.segments[number]
            manifest.segments[number] = replace(segment, erased=segment.erased + 1)
        manifest.erasing = serials.tolist()
        manifest.erased += manifest.erasing
        erased = np.array(manifest.erased)
        lineage = lineage_of(manifest, manifest.head)
        blanker = Blanker(self.folder, manifest) if manifest.blanking else None
        for number, chunk in enumerate(index):
            updates = chunk.updates.copy()
            updates["checksum"][np.isin(updates["serial"], erased)] = 0
            if blanker:
                updates["checksum"] = blanker.new_checksums(updates)
            must_strip = strip and not np.isin(chunk.terms["serial"], lineage).all()
            if must_strip or _is_within(chunk.witnesses, witnesses).any() or not np.array_equal(updates, chunk.updates):
                tables = chunk.tables(lineage if must_strip else None) | {"rows": updates}
                for name in ("witnesses", "generators"):
                    tables[name] = tables[name][~_is_within(tables[name], witnesses)]
                manifest.indexes[number] = self._write_index(chunk.first, tables)

    def join_last_indexes(self) -> None:
        """Merge the last two index files if they are small, since every request reads every file several times."""
        files = self.manifest.indexes
        if len(files) < 2 or files[-2].size + files[-1].size >= _JOINED_BYTES:
            return
        index = Index(self.folder, self.manifest)
        older = index.chunk(len(files) - 2)
        newer_tables = index.chunk(len(files) - 1).tables()
        joined = {name: np.concatenate([table, newer_tables[name]]) for name, table in older.tables().items()}
        files[-2:] = [self._write_index(older.first, joined)]

    def add_known_weights(self, weights_hash: str, progress: Progress, averaged: bool = False) -> None:
        """Record that the head step gave these weights, so that a request or a fit can start from them."""
        manifest = self.manifest
        known = KnownWeights(
            weights_hash=weights_hash,
            serial=manifest.head,
            request=len(manifest.requests),
            logger_step=progress.logger_step,
            global_step=progress.global_step,
            epoch=progress.epoch,
            altered=self.altered,
            averaged=averaged or self.averaged,
        )
        if known not in manifest.known_weights[-2:]:  # raw and averaged weights come in pairs
            manifest.known_weights.append(known)

    def write_snapshot(self, serial: int, state: snapshots.State) -> Snapshot:
        """Write a snapshot's file, and return the entry for the caller to put in the manifest."""
        return snapshots.write(self.new_path("snapshot", serial, "h5"), serial, state)

    def write_restore_point(self, state: restore_points.State, serial: int) -> RestorePoint:
        """Write a restore point's file, and return the entry for the caller to put in the manifest."""
        return RestorePoint(
            **vars(checkpoints.write(self.new_path("restore", serial + 1, "ckpt"), state)),
            serial=serial,
            parameters=[name for name in state["state_dict"] if name in self.manifest.parameters],
            altered=self.altered,
            averaged=self.averaged,
            metrics=dict(self.manifest.training.metrics),
        )

    def seal(self, segments: Iterable[WrittenSegment]) -> None:
        """Write the pending steps, ids and fingerprints, and enter their files and `segments` in the manifest."""
        self._write_rosters()
        if self._has_loaded_fingerprints:
            self.dropped += self.fingerprints.save(self._fingerprints_path)
        if self._pending.steps or self._pending.averaging or self._pending.batches:
            updates = [update for segment in segments for update in self._add_segment(segment)]
            self.manifest.indexes.append(self._write_index(self.manifest.steps, self._pending_tables(updates)))
            self.drop_pending()

    def _write_rosters(self) -> None:
        rosters = self.manifest.rosters
        for change in self.registry.take_changes():
            if has_arrays(change):
                datasets = {name: [array] for name, array in change.items()}
                file = hdf5.write(self.new_path("roster", len(rosters), "h5"), datasets)
            else:
                file = disk.write_file(self.new_path("roster", len(rosters), "json"), [json.dumps(change).encode()])
            rosters.append(file)

    def _add_segment(self, written: WrittenSegment) -> list[tuple[int, int, int, int]]:
        """Enter a segment in the manifest, and return its UPDATE entries."""
        manifest = self.manifest
        layout = [[self.slot(optimizer, name), start, count] for optimizer, name, start, count in written.layout]
        if layout not in manifest.layouts:
            manifest.layouts.append(layout)
        segment = Segment(
            name=written.name,
            size=written.size,
            checksum=written.checksum,
            layout=manifest.layouts.index(layout),
            header=written.header,
            rows=len(written.rows),
        )
        number = len(manifest.segments)
        manifest.segments.append(segment)
        return [(serial, number, row, checksum) for row, (serial, checksum) in enumerate(written.rows)]

    def _pending_tables(self, updates: list[tuple[int, int, int, int]]) -> dict[str, np.ndarray]:
        pending = self._pending
        items = np.concatenate([np.arange(0), *pending.items])
        term_fields = len(TERM.descr)
        entries = {
            "steps": pending.steps,
            "samples": np.concatenate([np.arange(0), *pending.samples]),
            "rows": sorted(updates),
            "terms": [term[:term_fields] for term in pending.terms],
            "rates": [term[term_fields:] for term in pending.terms],
            "averaging": pending.averaging,
            "batches": pending.batches,
            "batch_samples": items.astype(SAMPLE),  # the cast drops the variants
            "variants": items >> VARIANT_SHIFT,
            "settings": pending.settings,
            "witnesses": self.witnesses,
            "generators": pending.generators,
        }
        return {name: np.array(entries.get(name, []), dtype) for name, dtype in INDEX_TABLES.items()}

    def _write_index(self, first: int, tables: dict[str, np.ndarray]) -> File:
        # Two tables are left empty where they would say nothing new.
        if np.array_equal(tables["batch_samples"], tables["samples"]):
            tables["batch_samples"] = np.empty(0, SAMPLE)
        if not tables["variants"].any():
            tables["variants"] = np.empty(0, SAMPLE)
        return hdf5.write(self.new_path("index", first, "h5"), {name: [table] for name, table in tables.items()})

    def drop_pending(self) -> None:
        """Count the pending steps as written, and free them. A rank that writes no files calls this for `seal`."""
        self.manifest.steps += self.pending_steps
        self._pending = _Pending()
        self.witnesses = []
        self.pending_pairs = 0
        if self._has_loaded_fingerprints:
            self.fingerprints.drop_unsaved()


def _is_within(table: np.ndarray, serials: range) -> np.ndarray:
    return (table["serial"] >= serials.start) & (table["serial"] < serials.stop)
