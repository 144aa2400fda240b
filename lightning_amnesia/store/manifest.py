"""The manifest: the one file that says what a store holds. Replacing it is the only commit point."""

import json
import math
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from lightning_amnesia.errors import DamagedStoreError, StoreError
from lightning_amnesia.store import disk, migrate
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage, When
from lightning_amnesia.store.format import BLOCK_BYTES, ROW_NUMBER, SPARSE, VERSION, update_bytes
from lightning_amnesia.store.hdf5 import MAX_HEADER_BYTES
from lightning_amnesia.store.run import TrainingRun

NAME, LOCK, CURRENT = "manifest.json", "writer.lock", "current.ckpt"
MAX_BYTES = 1 << 28
COUNTER = re.compile(r"commits-(\d{8,})")
COUNTER_TEXT = b"This file's name counts the store's commits.\n"
OWN_FILE = re.compile(
    r"(rows|index|snapshot|restore|roster|fingerprints)-\d{8,}-[0-9a-f]{8}\.h5|roster-\d{8,}-[0-9a-f]{8}\.json"
    r"|(restore|trained)-\d{8,}-[0-9a-f]{8}\.ckpt"
    r"|receipt-\d{4,5}\.json|unlearned-\d{4,5}\.ckpt|staged-[0-9a-f]{32}\.(json|ckpt)"
)
Encoded = dict[str, tuple[list[object], str]]  # by field: a list's entries, and their JSON


@dataclass
class File:
    name: str
    size: int
    checksum: int  # of the whole file; for a segment, of its header
    datasets: dict[str, list[int]] = field(default_factory=dict)  # [offset, length]

    def read(self, folder: Path) -> bytearray:
        return disk.read_span(folder / self.name, self.size, 0, self.size, self.checksum)


@dataclass
class Segment(File):
    layout: int = 0
    header: int = 0  # bytes
    rows: int = 0  # of its HDF5 dataset: one for each update
    erased: int = 0  # how many of its updates; the file goes when all are

    @property
    def update_bytes(self) -> int:
        return (self.size - self.header) // self.rows

    def offset(self, row: int) -> int:
        return self.header + row * self.update_bytes


@dataclass
class Snapshot(File):
    serial: int = 0  # taken after this step
    weights: list[str] = field(default_factory=list)
    buffers: list[tuple[str, int]] = field(default_factory=list)
    denominators: list[int] = field(default_factory=list)  # slots
    packed: bool = True  # its large tensors are in the datasets of packed values


@dataclass
class RestorePoint(File):
    serial: int = -1  # taken after this step
    parameters: list[str] = field(default_factory=list)
    altered: bool = False  # as for KnownWeights
    averaged: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # as for TrainingRun
    served: int = 0  # how many samples first came between it and the next
    fit: int | None = None  # the first serial of the fit that took it; None is whichever follows
    copies: float = 1  # its size, in copies of the trained weights
    buffers: dict[str, int] = field(default_factory=dict)  # checksums of large ones, which later points need not repeat


@dataclass
class Trained(File):
    serial: int = -1  # the fit's last


@dataclass(frozen=True)
class KnownWeights:
    """Weights that we recognise, and where in the history they stand."""

    weights_hash: str
    serial: int
    request: int  # how many requests had been served
    logger_step: int  # the step under which loggers know them
    global_step: int  # the Trainer's
    epoch: int  # that of the step
    altered: bool = False  # something other than an optimiser changed them after that step
    averaged: bool = False  # they are the moving average of the weights up to that step


class Effect(str, Enum):
    """What a method does to the samples. The store's clean-up, later requests and certificates follow from it."""

    EXACT = "exact"  # trains again from weights that never saw them; all that came after those weights is erased
    SUBTRACTED = "subtracted"  # subtracts their updates, which are then erased
    CHANGED = "changed"  # works in another way; their updates are erased, and subtraction cannot follow
    WEAK = "weak"  # leaves most of them; their updates stay, so that subtraction can follow


@dataclass
class ServedRequest:
    number: int
    method: str
    samples: list[int]
    receipt: str
    receipt_hash: str
    groups: list[int | str]
    effect: Effect
    scrubbed: bool  # no old model in the store was left as it was
    whole_steps: bool  # a subtraction took the samples' steps out for their batch-mates too

    def __post_init__(self) -> None:
        self.effect = Effect(self.effect)


@dataclass
class Entry:
    """Something that the operator put on record, and that changed no weights."""

    kind: str  # "absent", "barred", "readmitted", "distinct", "deleted" or "declared"
    time: str
    request: int  # how many requests had been served
    samples: list[int | str] = field(default_factory=list)  # ids
    groups: list[int | str] = field(default_factory=list)
    note: str | None = None
    checked: list[str] = field(default_factory=list)  # checkpoints that we saw to be gone
    unchecked: list[str] = field(default_factory=list)  # and those that may only have moved
    in_validation: list[int | str] | None = None  # as for a receipt's Subject


class Ticket(TypedDict):
    """One person's, as the operator gave it."""

    name: int | str
    is_group: bool
    ticket: str
    received: str
    time: str  # in the manifest, when it was served


@dataclass
class Adoption:
    """The first serials stand in for a training that was not recorded."""

    serials: int
    batch_sizes: list[int]
    start: RestorePoint | None  # has the embedding tables as they were before training, if they may be pretrained
    is_plain: bool = False  # the model is no LightningModule, so no method can train it


@dataclass
class DatasetRecord:
    size: int | None = None  # in positions, if those are the ids
    by_wrapper: bool = False  # an earlier release counted them at the outermost dataset that it could not see into
    mixes: bool = False  # an item has read several rows
    unchecked: bool = False  # the user has asked for no fingerprints
    random: bool = False  # reading a row draws random numbers
    varies: list[int] = field(default_factory=list)  # the parts of a fingerprint that have changed within a fit
    checksums: list[tuple[int, list]] = field(default_factory=list)  # an earlier release's, by sample


@dataclass
class Manifest:
    run: str
    attribution: str
    keep: str
    codec: str
    numbering: str  # "position" or "key"
    trial: bool = False  # made by fast_dev_run: a real run may replace it
    keeps_snapshots: bool = True  # since its first step, so that any sample's gradients can be recomputed
    training: TrainingRun = field(default_factory=TrainingRun)
    dataset: DatasetRecord = field(default_factory=DatasetRecord)
    parameters: dict[str, list[int]] = field(default_factory=dict)
    slots: list[tuple[int, str]] = field(default_factory=list)  # (optimiser, parameter)
    layouts: list[list[list[int]]] = field(default_factory=list)  # [slot, start, count]
    steps: int = 0
    head: int = -1
    branches: list[list[int]] = field(default_factory=list)  # [serial, parent], where parent is not serial - 1
    altered: list[int] = field(default_factory=list)  # serials before which something else changed the weights
    averaged: list[int] = field(default_factory=list)  # serials before which the average replaced the weights
    known_weights: list[KnownWeights] = field(default_factory=list)
    checkpoints: dict[str, int] = field(default_factory=dict)  # path: serial
    checkpoint_digests: dict[str, int] = field(default_factory=dict)  # by path, as in saved.py
    rosters: list[File] = field(default_factory=list)
    fingerprints: list[File] = field(default_factory=list)
    indexes: list[File] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    restore_points: list[RestorePoint] = field(default_factory=list)  # oldest first
    first_values: list[RestorePoint] = field(default_factory=list)  # of parameters that began to train later
    fits: list[RecordedFit] = field(default_factory=list)  # oldest first
    setups: list[FitSetup] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    adoption: Adoption | None = None
    deletions: dict[str, str] | None = None  # the shared list's "path", "name" and "newest" parts
    requests: list[ServedRequest] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    tickets: list[Ticket] = field(default_factory=list)
    readmitted: list[list[int]] = field(default_factory=list)  # [sample, and the steps and requests until then]
    checkpoint: File | None = None  # the newest unlearned weights
    trained: Trained | None = None  # the checkpoint of a fit since then
    erased: list[int] = field(default_factory=list)
    erasing: list[int] | None = None  # set while the last request's erasure is unfinished
    blanking: dict[str, list[int]] = field(
        default_factory=dict
    )  # meanwhile: rows of embedding tables to zero in all updates
    unfinished: bool = False  # no fit has reached its end yet
    commits: int = 0
    format: int = VERSION  # as it was read; we always write the newest

    def live_files(self) -> list[File]:
        segments = [segment for segment in self.segments if segment.erased < segment.rows]
        files = [*self.rosters, *self.indexes, *segments, *self.snapshots, *self.restore_points, *self.first_values]
        files += [self.adoption.start] if self.adoption and self.adoption.start else []
        return files + self.fingerprints + [file for file in (self.checkpoint, self.trained) if file]

    @property
    def current(self) -> File | None:
        """The file that current.ckpt stands for."""
        return self.trained or self.checkpoint

    def row_numbers(self, layout: int) -> int:
        """How many end an update of this layout; 0 unless it is sparse."""
        (slot, start, count), *others = self.layouts[layout]
        return count // self.parameters[self.slots[slot][1]][1] if start == SPARSE and not others else 0

    def stepped(self) -> set[str]:
        """Return the parameters that have had a gradient in an optimiser's step."""
        return {name for _, name in self.slots}.difference(self.training.without_gradient)

    def forgotten(self) -> set[int]:
        return {number for request in self.requests for number in self.still_out(request)}

    def still_out(self, request: ServedRequest) -> list[int]:
        """Its samples, without those that have been readmitted since."""
        back = {sample for sample, _, requests in self.readmitted if requests >= request.number}
        return [sample for sample in request.samples if sample not in back] if back else request.samples

    def is_adopted(self, serials: np.ndarray) -> bool:
        """Whether any of these steps only stands in for unrecorded ones."""
        return self.adoption is not None and bool(len(serials)) and int(serials.min()) < self.adoption.serials

    def fit_of(self, serial: int) -> RecordedFit:
        """The one that took a training step."""
        return next(fit for fit in reversed(self.fits) if fit.first <= serial)

    def edited_buffers(self, serial: int, digests: Mapping[str, int]) -> set[str]:
        """Return the buffers whose `digests` are not as the step `serial` left them, as far as the record tells."""
        run = self.training
        known = set(run.buffers)
        if serial != run.buffers_at:  # at any other step we know only those that no fit changed before its end
            known -= {name for fit in self.fits for name, times in fit.changed.items() if times != [When.AFTER]}
        return {name for name in known & digests.keys() if digests[name] != run.buffers[name]}

    def find_weights(self, weights_hash: str) -> KnownWeights | None:
        return next((known for known in reversed(self.known_weights) if known.weights_hash == weights_hash), None)

    def to_bytes(self, encoded: Encoded | None = None) -> bytes:
        """A writer keeps `encoded` between commits, so that lists which only grow are encoded once."""
        encoded = {} if encoded is None else encoded
        encode = json.JSONEncoder(default=vars, separators=(",", ":")).encode
        fields = {name: value for name, value in vars(self).items() if name != "format"}
        lists = []
        for name in ("known_weights", "indexes", "segments"):
            entries, (known, text) = fields.pop(name), encoded.get(name, ([], ""))
            if len(known) > len(entries) or not all(map(operator.is_, known, entries)):
                known, text = [], ""
            text = ",".join(filter(None, [text, encode(entries[len(known) :])[1:-1]]))
            encoded[name] = list(entries), text
            lists.append(f',"{name}":[{text}]')
        body = "".join([encode(fields)[:-1], *lists, "}"]).encode()
        return b'{"format":%d,"checksum":"%016x","store":%s}' % (VERSION, disk.checksum(body), body)


_ENVELOPE = re.compile(rb'\{"format":\d+,"checksum":"([0-9a-f]{16})","store":(.*)\}', re.DOTALL)
_LISTS = {"known_weights": KnownWeights, "rosters": File, "indexes": File, "segments": Segment, "snapshots": Snapshot}
_LISTS |= {"restore_points": RestorePoint, "first_values": RestorePoint, "requests": ServedRequest, "entries": Entry}
_LISTS |= {"fingerprints": File, "fits": RecordedFit, "setups": FitSetup, "stages": Stage}


def counters(folder: Path) -> dict[int, str]:
    """A file's name says how many commits there have been, so that putting back an older manifest shows."""
    try:
        return {int(found[1]): found[0] for found in map(COUNTER.fullmatch, os.listdir(folder)) if found}
    except OSError as error:
        raise StoreError(f"Could not read {folder}: {error}. Check its permissions.") from error


def outdated(folder: Path) -> DamagedStoreError:
    return DamagedStoreError(
        f"{folder / NAME} is older than the rest of the store, which holds later steps or requests. Nothing was "
        "removed. Put back the newest manifest. If that is lost, restore a whole backup into a new folder, and serve "
        "again every request whose receipt-*.json is only here."
    )


def load(folder: Path) -> Manifest:
    path = folder / NAME
    if not os.path.lexists(path):
        raise StoreError(
            f"There is no store at {folder}: it has no {NAME}. Pass the path that was given to AmnesiacCallback."
        )
    commits = max(counters(folder), default=0)  # first: a writer counts only after it has committed
    content = _read(path)
    if content.commits < commits:
        raise outdated(folder)
    return content


def _read(path: Path) -> Manifest:
    with disk.reading(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise disk.damaged(path, f"it is larger than the limit of {MAX_BYTES:,} bytes")
        data = file.read()
    try:
        content = json.loads(data)
        if content["format"] > VERSION:
            raise StoreError(
                f"{path} has store format {content['format']}, newer than format {VERSION} which this release "
                "reads. Upgrade lightning-amnesia."
            )
        envelope = _ENVELOPE.fullmatch(data)
        if content["format"] < 1 or not envelope or int(envelope[1], 16) != disk.checksum(envelope[2]):
            raise disk.damaged(path, "it fails its checksum")
        return _parse(
            migrate.manifest(path.parent, content["store"], content["format"]) | {"format": content["format"]}
        )
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise disk.damaged(path, f"it is not a manifest ({error})") from error


def _parse(fields: dict[str, Any]) -> Manifest:
    for key, kind in _LISTS.items():
        fields[key] = [kind(**entry) for entry in fields[key]]
    fields["checkpoint"] = fields["checkpoint"] and File(**fields["checkpoint"])
    fields["trained"] = fields.get("trained") and Trained(**fields["trained"])
    fields["training"] = TrainingRun.from_stored(fields["training"])
    fields["dataset"] = DatasetRecord(**fields["dataset"])
    if adoption := fields.get("adoption"):
        fields["adoption"] = Adoption(**adoption | {"start": adoption["start"] and RestorePoint(**adoption["start"])})
    fields["slots"] = [tuple(slot) for slot in fields["slots"]]
    manifest = Manifest(**fields)
    names = [file.name for file in (*manifest.live_files(), *manifest.segments)]
    for name in names + [request.receipt for request in manifest.requests]:
        if not OWN_FILE.fullmatch(name):
            raise ValueError(f"it names the foreign file {name!r}")
    if manifest.codec not in BLOCK_BYTES:
        raise ValueError(f"unknown codec {manifest.codec!r}")
    if manifest.steps != sum(index.datasets["steps"][1] for index in manifest.indexes):
        raise ValueError("its number of steps is not that of its index")
    if not -1 <= manifest.head < manifest.steps or any(parent >= serial for serial, parent in manifest.branches):
        raise ValueError("its history is impossible")
    for slot, start, count in (piece for layout in manifest.layouts for piece in layout):
        if start < SPARSE or (
            start + count > math.prod(manifest.parameters[manifest.slots[slot][1]]) and start != SPARSE
        ):
            raise ValueError("a layout is larger than its parameter")
    widths = [
        update_bytes((count for _, _, count in layout), manifest.codec)
        + manifest.row_numbers(number) * ROW_NUMBER.itemsize
        for number, layout in enumerate(manifest.layouts)
    ]
    for segment in manifest.segments:
        if segment.header > MAX_HEADER_BYTES or segment.size != segment.header + segment.rows * widths[segment.layout]:
            raise ValueError(f"the declared size of {segment.name} does not fit its updates")
    return manifest
