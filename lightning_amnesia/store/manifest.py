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
from lightning_amnesia.store.disk import MAX_JSON_BYTES, File
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage, When
from lightning_amnesia.store.format import BLOCK_BYTES, ROW_NUMBER, SPARSE, VERSION, update_bytes
from lightning_amnesia.store.hdf5 import MAX_HEADER_BYTES
from lightning_amnesia.store.run import TrainingRun

NAME = "manifest.json"
LOCK = "writer.lock"
CURRENT = "current.ckpt"
COUNTER_TEXT = b"This file's name counts the store's commits.\n"
_COUNTER = re.compile(r"commits-(\d{8,})")
_STORE_FILE = re.compile(
    r"(rows|index|snapshot|roster|fingerprints)-\d{8,}-[0-9a-f]{8}\.h5|roster-\d{8,}-[0-9a-f]{8}\.json"
    r"|(restore|trained)-\d{8,}-[0-9a-f]{8}\.ckpt"
    r"|receipt-\d{4,5}\.json|unlearned-\d{4,5}\.ckpt|staged-[0-9a-f]{32}\.(json|ckpt)"
)
_ENVELOPE = re.compile(rb'\{"format":\d+,"checksum":"([0-9a-f]{16})","store":(.*)\}', re.DOTALL)
_to_json = json.JSONEncoder(default=vars, separators=(",", ":")).encode


def is_store_file(name: str) -> bool:
    """Return whether a file has a name of the kind that a writer makes, and so may delete."""
    return bool(_STORE_FILE.fullmatch(name) or migrate.HDF5_RESTORE_POINT.fullmatch(name))


@dataclass
class Segment(File):
    """A file of stored updates that share a layout. Each update is a row of its HDF5 dataset."""

    layout: int = 0  # an index into Manifest.layouts
    header: int = 0  # bytes
    rows: int = 0
    erased: int = 0  # how many rows; the file is deleted when all are

    @property
    def update_bytes(self) -> int:
        return (self.size - self.header) // self.rows

    def offset(self, row: int) -> int:
        return self.header + row * self.update_bytes

    def read_update(self, folder: Path, row: int, checksum: int | None) -> bytearray:
        """Return one update's bytes. Raise if they fail the `checksum`."""
        return disk.read_span(folder / self.name, self.size, self.offset(row), self.update_bytes, checksum)


@dataclass
class Snapshot(File):
    """An old model, at which a sample's gradient can be recomputed. The lists give the order of its tensors."""

    serial: int = 0  # taken after this step
    weights: list[str] = field(default_factory=list)
    buffers: list[tuple[str, int]] = field(default_factory=list)  # (name, numel)
    denominators: list[int] = field(default_factory=list)  # slots
    packed: bool = True  # its large tensors are quantised


@dataclass
class RestorePoint(File):
    """A checkpoint from which an exact method can train again."""

    serial: int = -1  # taken after this step
    parameters: list[str] = field(default_factory=list)
    altered: bool = False  # as in KnownWeights
    averaged: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # as in TrainingRun
    served: int = 0  # how many samples were first trained on between this point and the next
    fit: int | None = None  # the first serial of the fit that took it; None stands for the fit that follows it
    copies: float = 1  # its size, in copies of the trained weights
    buffers: dict[str, int] = field(default_factory=dict)  # checksums of large ones, which later points need not repeat


@dataclass
class Trained(File):
    """The checkpoint of a fit that ran after the last request."""

    serial: int = -1  # of the fit's last step


@dataclass(frozen=True)
class KnownWeights:
    """Weights that we recognise, and where in the history they stand."""

    weights_hash: str
    serial: int
    request: int  # how many requests had been served
    logger_step: int  # the step under which loggers show them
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
    """A committed request, as the manifest lists it. Its receipt has the rest."""

    number: int  # from 1
    method: str
    samples: list[int]  # sample numbers
    receipt: str  # the file's name
    receipt_hash: str
    groups: list[int | str]
    effect: Effect
    scrubbed: bool  # the samples were taken out of every old model in the store
    whole_steps: bool  # it subtracted whole stored steps, and so the batch-mates' part of those too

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
    checked: list[str] = field(default_factory=list)  # checkpoints that we confirmed to be deleted
    unchecked: list[str] = field(default_factory=list)  # checkpoints that are missing, but may only have moved
    in_validation: list[int | str] | None = None  # as in a receipt's Subject


class Ticket(TypedDict):
    """The operator's reference for one person's request, and when that request was received."""

    name: int | str
    is_group: bool
    ticket: str
    received: str
    time: str  # in the manifest, when it was served


@dataclass
class Adoption:
    """Marks a store that was made for a model whose training was not recorded."""

    serials: int  # this many first steps stand in for that training
    batch_sizes: list[int]
    start: RestorePoint | None  # has the embedding tables as they were before training, if they may be pretrained
    is_plain: bool = False  # the model is no LightningModule, so no method can train it


@dataclass
class DatasetRecord:
    """What the store knows of the training dataset, so that a request can tell whether it got the same one."""

    size: int | None = None  # its length, if positions are the ids
    by_wrapper: bool = False  # positions index the outermost dataset that we cannot see into, and not the base dataset
    mixes: bool = False  # an item has read several rows, as with mixup
    unchecked: bool = False  # the user has asked for no fingerprints
    random: bool = False  # reading a row draws random numbers
    varies: list[int] = field(default_factory=list)  # the parts of a fingerprint that have changed within a fit
    checksums: list[tuple[int, list]] = field(default_factory=list)  # (sample, `migrate.row_checksum` of each tensor)


class GrowingLists:
    """Caches the JSON of the manifest's long lists between commits, so that each entry is encoded once.

    Entries are compared by identity. So an entry of these lists must be replaced, and never changed in place.
    """

    NAMES = "known_weights", "indexes", "segments"

    def __init__(self) -> None:
        self._cache: dict[str, tuple[list[object], str]] = {}  # by name: the entries, and their JSON without brackets

    def to_json(self, name: str, entries: list[object]) -> str:
        known, text = self._cache.get(name, ([], ""))
        has_only_grown = len(known) <= len(entries) and all(map(operator.is_, known, entries))
        if not known or not has_only_grown:
            text = _to_json(entries)[1:-1]
        elif added := entries[len(known) :]:
            text += "," + _to_json(added)[1:-1]
        self._cache[name] = list(entries), text
        return f"[{text}]"


@dataclass
class Manifest:
    """The contents of manifest.json. docs/format.md describes each field."""

    run: str  # a random name for this store
    attribution: str
    keep: str
    codec: str
    numbering: str  # "position" or "key"
    trial: bool = False  # made by fast_dev_run: a real run may replace it
    keeps_snapshots: bool = True  # since the first step, so that any sample's gradients can be recomputed
    training: TrainingRun = field(default_factory=TrainingRun)
    dataset: DatasetRecord = field(default_factory=DatasetRecord)
    parameters: dict[str, list[int]] = field(default_factory=dict)
    slots: list[tuple[int, str]] = field(default_factory=list)  # (optimiser, parameter)
    layouts: list[list[list[int]]] = field(default_factory=list)  # each a list of [slot, start, count]
    steps: int = 0  # on all branches
    head: int = -1  # the serial of the step that gave the newest weights
    branches: list[list[int]] = field(default_factory=list)  # [serial, parent], where parent is not serial - 1
    altered: list[int] = field(default_factory=list)  # serials before which something else changed the weights
    averaged: list[int] = field(default_factory=list)  # serials before which the average replaced the weights
    known_weights: list[KnownWeights] = field(default_factory=list)
    checkpoints: dict[str, int] = field(default_factory=dict)  # path: serial
    checkpoint_digests: dict[str, int] = field(default_factory=dict)  # path: `saved.digest`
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
    readmitted: list[list[int]] = field(default_factory=list)  # [sample, steps so far, requests so far]
    checkpoint: File | None = None  # the newest unlearned weights
    trained: Trained | None = None  # the checkpoint of a fit since then
    erased: list[int] = field(default_factory=list)  # the serials whose stored updates are erased
    erasing: list[int] | None = None  # those of the last request, while its erasure is unfinished
    blanking: dict[str, list[int]] = field(default_factory=dict)  # until then: embedding rows to zero, by parameter
    unfinished: bool = False  # no fit has reached its end yet
    commits: int = 0
    format: int = VERSION  # as it was read; we always write the newest

    def live_files(self) -> list[File]:
        """Return every listed file that must exist, apart from the receipts."""
        segments = [segment for segment in self.segments if segment.erased < segment.rows]
        adoption_start = self.adoption.start if self.adoption else None
        files = [*self.rosters, *self.indexes, *segments, *self.snapshots, *self.restore_points, *self.first_values]
        return [file for file in (*files, adoption_start, *self.fingerprints, self.checkpoint, self.trained) if file]

    @property
    def current(self) -> File | None:
        """The file that current.ckpt is a link to."""
        return self.trained or self.checkpoint

    def parameter_of(self, slot: int) -> str:
        return self.slots[slot][1]

    def sparse_rows(self, layout: int) -> int:
        """Return how many embedding rows an update of this layout holds, or 0 if the layout is dense."""
        (slot, start, count), *others = self.layouts[layout]
        if start != SPARSE or others:
            return 0
        return count // self.parameters[self.parameter_of(slot)][1]

    def stepped(self) -> set[str]:
        """Return the parameters that have had a gradient in an optimiser's step."""
        return {name for _, name in self.slots}.difference(self.training.without_gradient)

    def ever_forgotten(self) -> set[int]:
        """Return the samples of all requests, even if they have been readmitted since."""
        return {number for request in self.requests for number in request.samples}

    def forgotten(self) -> set[int]:
        """Return the samples of all requests, without those that have been readmitted since."""
        return {number for request in self.requests for number in self.not_readmitted(request)}

    def not_readmitted(self, request: ServedRequest) -> list[int]:
        """Return a request's samples, without those that have been readmitted since."""
        readmitted = {sample for sample, _, requests in self.readmitted if requests >= request.number}
        return [sample for sample in request.samples if sample not in readmitted]

    def is_adopted(self, serials: np.ndarray) -> bool:
        """Return whether any of these steps only stands in for training from before an adoption."""
        return self.adoption is not None and len(serials) > 0 and int(serials.min()) < self.adoption.serials

    def fit_of(self, serial: int) -> RecordedFit:
        """Return the fit that took this training step."""
        return next(fit for fit in reversed(self.fits) if fit.first <= serial)

    def edited_buffers(self, serial: int, digests: Mapping[str, int]) -> set[str]:
        """Return the buffers whose `digests` differ from those after the step `serial`, as far as we know those."""
        run = self.training
        known = set(run.buffers)
        if serial != run.buffers_at:  # at any other step we know only those that no fit changed before its end
            known -= {name for fit in self.fits for name, times in fit.changed.items() if times != [When.AFTER]}
        return {name for name in known & digests.keys() if digests[name] != run.buffers[name]}

    def find_weights(self, weights_hash: str) -> KnownWeights | None:
        return next((known for known in reversed(self.known_weights) if known.weights_hash == weights_hash), None)

    def to_bytes(self, cache: GrowingLists | None = None) -> bytes:
        """Return the contents of manifest.json. A writer passes the same `cache` at every commit."""
        cache = cache or GrowingLists()
        others = {name: value for name, value in vars(self).items() if name not in ("format", *cache.NAMES)}
        members = [_to_json(others)[1:-1]]
        members += [f'"{name}":{cache.to_json(name, getattr(self, name))}' for name in cache.NAMES]
        body = b"{%s}" % ",".join(members).encode()
        return b'{"format":%d,"checksum":"%016x","store":%s}' % (VERSION, disk.checksum(body), body)


_ENTRY_TYPES = {  # of the manifest's lists
    "known_weights": KnownWeights,
    "rosters": File,
    "fingerprints": File,
    "indexes": File,
    "segments": Segment,
    "snapshots": Snapshot,
    "restore_points": RestorePoint,
    "first_values": RestorePoint,
    "fits": RecordedFit,
    "setups": FitSetup,
    "stages": Stage,
    "requests": ServedRequest,
    "entries": Entry,
}


def counters(folder: Path) -> dict[int, str]:
    """Return the names of the `commits-N` files, by N. They reveal it if somebody puts back an older manifest."""
    return {int(found[1]): found[0] for found in map(_COUNTER.fullmatch, disk.list_folder(folder)) if found}


def outdated(folder: Path) -> DamagedStoreError:
    return DamagedStoreError(
        f"{folder / NAME} is older than the rest of the store, which holds later steps or requests. Nothing was "
        "removed. Put back the newest manifest. If that is lost, restore a whole backup into a new folder, and serve "
        "again every request whose receipt-*.json is only here."
    )


def load(folder: Path) -> Manifest:
    """Return the committed manifest, in the newest format. Raise if it is missing, damaged or outdated."""
    path = folder / NAME
    if not os.path.lexists(path):
        raise StoreError(
            f"There is no store at {folder}: it has no {NAME}. Pass the path that was given to AmnesiacCallback."
        )
    commits = max(counters(folder), default=0)  # read first, since a writer counts only after it has committed
    content = _read(path)
    if content.commits < commits:
        raise outdated(folder)
    return content


def _read(path: Path) -> Manifest:
    with disk.reading(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise disk.damaged(path, f"it is larger than the limit of {MAX_JSON_BYTES:,} bytes")
        data = file.read()
    try:
        stored = json.loads(data)
        version = stored["format"]
        if version > VERSION:
            raise StoreError(
                f"{path} has store format {version}, newer than format {VERSION} which this release reads. Upgrade "
                "lightning-amnesia."
            )
        envelope = _ENVELOPE.fullmatch(data)
        if version < 1 or not envelope or int(envelope[1], 16) != disk.checksum(envelope[2]):
            raise disk.damaged(path, "it fails its checksum")
        manifest = _parse(migrate.manifest(path.parent, stored["store"], version) | {"format": version})
        _validate(manifest)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise disk.damaged(path, f"it is not a manifest ({error})") from error
    return manifest


def _parse(fields: dict[str, Any]) -> Manifest:
    for name, entry_type in _ENTRY_TYPES.items():
        fields[name] = [entry_type(**entry) for entry in fields[name]]
    fields["slots"] = [tuple(slot) for slot in fields["slots"]]
    fields["training"] = TrainingRun.from_stored(fields["training"])
    fields["dataset"] = DatasetRecord(**fields["dataset"])
    if fields["checkpoint"]:
        fields["checkpoint"] = File(**fields["checkpoint"])
    if fields["trained"]:
        fields["trained"] = Trained(**fields["trained"])
    if adoption := fields["adoption"]:
        if adoption["start"]:
            adoption["start"] = RestorePoint(**adoption["start"])
        fields["adoption"] = Adoption(**adoption)
    return Manifest(**fields)


def _validate(manifest: Manifest) -> None:
    """Raise ValueError if a manifest names files outside the store, or has sizes that contradict each other."""
    names = [file.name for file in (*manifest.live_files(), *manifest.segments)]
    for name in names + [request.receipt for request in manifest.requests]:
        if not is_store_file(name):
            raise ValueError(f"it names the foreign file {name!r}")
    if manifest.codec not in BLOCK_BYTES:
        raise ValueError(f"unknown codec {manifest.codec!r}")
    if manifest.steps != sum(index.datasets["steps"][1] for index in manifest.indexes):
        raise ValueError("its number of steps is not that of its index")
    if not -1 <= manifest.head < manifest.steps or any(parent >= serial for serial, parent in manifest.branches):
        raise ValueError("its history is impossible")
    widths = []  # by layout, the bytes of an update
    for number, layout in enumerate(manifest.layouts):
        for slot, start, count in layout:
            numel = math.prod(manifest.parameters[manifest.parameter_of(slot)])
            if start != SPARSE and (start < 0 or start + count > numel):
                raise ValueError("a layout is larger than its parameter")
        value_bytes = update_bytes((count for _, _, count in layout), manifest.codec)
        widths.append(value_bytes + manifest.sparse_rows(number) * ROW_NUMBER.itemsize)
    for segment in manifest.segments:
        if segment.header > MAX_HEADER_BYTES or segment.size != segment.header + segment.rows * widths[segment.layout]:
            raise ValueError(f"the declared size of {segment.name} does not fit its updates")
