"""What a request applied. A receipt does not say that anything is forgotten: only an audit measures that."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning_amnesia.errors import Notice
from lightning_amnesia.store import disk
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import MAX_BYTES, Manifest
from lightning_amnesia.text import counted, table


@dataclass
class Receipt:
    """What a request applied. docs/requests.md describes each field."""

    number: int | None
    time: str
    method: str
    samples: list[Id]
    groups: list[Id]
    steps: list[int]
    total_steps: int
    coverage: dict[Id, float]
    batch_mates: int
    strength: float | None
    strength_reason: str
    repair_steps: int
    seconds: float
    weights_before: str
    weights_after: str
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    checkpoint: Path | None = None
    erased_rows: int = 0
    remaining_rows: int = 0
    remaining_snapshots: list[str] = field(default_factory=list)
    remaining_checkpoints: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    previous: str | None = None
    repeated: bool = False
    fade: float = 0.0
    warning_codes: list[str] = field(default_factory=list)  # beside `warnings`; empty before format 3
    validation: dict[str, float] | None = None  # the loss "before" and "after"
    exact: bool = False  # the weights were trained from a point that never met the samples
    rewound_to: int | None = None  # the steps that led to the restore point
    skipped_samples: int = 0  # that a replay should have held, and that have left the data
    reset_rows: int = 0  # of embedding tables
    note: str | None = None
    version: str | None = None  # of the library
    absent_samples: list[Id] = field(default_factory=list)  # named in the request, and not in the training data
    absent_groups: list[Id] = field(default_factory=list)
    missing_checkpoints: list[str] = field(default_factory=list)  # like `remaining_checkpoints`, but moved or deleted

    @property
    def notices(self) -> list[Notice]:
        return [Notice(*pair) for pair in zip(self.warning_codes, self.warnings, strict=False)]

    def warn(self, *notices: Notice) -> None:
        self.warnings += [notice.text for notice in notices]
        self.warning_codes += [notice.code for notice in notices]

    def note_unfinished_erasure(self, cause: str = "") -> Notice:
        text = (
            f"Request {self.number} is applied, but its erasure is unfinished, so the store may still hold the "
            f"samples' rows. Repeat the request, or run `amnesia verify --finish`. {cause}"
        )
        self.remaining_rows, self.erased_rows = self.remaining_rows + self.erased_rows, 0
        self.warn(notice := Notice("erasure-unfinished", text.strip()))
        return notice

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON types. `coverage` becomes a list beside `samples`, as JSON keys would lose their type."""
        plain = {"coverage": list(self.coverage.values()), "checkpoint": self.checkpoint and str(self.checkpoint)}
        return asdict(self) | plain

    def to_bytes(self) -> bytes:
        """As stored: the checkpoint goes by its name, so that the store can be moved."""
        return json.dumps(self.to_dict() | {"checkpoint": self.checkpoint and self.checkpoint.name}, indent=1).encode()

    def __str__(self) -> str:
        absent = [("not in the data", listed([*self.absent_groups, *self.absent_samples])), ("note", self.note)]
        if not self.samples:
            return table(f"Nothing to unlearn, {self.time}", [*absent, *(("warning", w) for w in self.warnings)])
        title = "Trial request, not committed" if self.number is None else f"Request {self.number}"
        rows: list[tuple[str, object]] = [
            ("method", self.method),
            ("samples", f"{len(self.samples):,}: {listed(self.samples)}"),
            ("groups", listed(self.groups)),
            *absent,
            ("record", f"{self.total_steps:,} steps; it does not cover any training before them"),
        ]
        if self.strength is not None:
            rows += [
                ("subtracted", f"{len(self.steps):,} of {self.total_steps:,} steps"),
                ("coverage", describe_coverage(self.coverage)),
                ("strength", f"{self.strength:.2f} ({self.strength_reason})"),
                ("fade", f"{self.fade:.2f}" if self.fade else ""),
            ]
        rows += [
            ("reset", f"{counted(self.reset_rows, 'embedding row')} of the samples alone" * bool(self.reset_rows)),
            ("exact", "yes: trained from weights that never met the samples" if self.exact else "no"),
            ("rewound to", "" if self.rewound_to is None else f"step {self.rewound_to:,} of {self.total_steps:,}"),
            ("skipped", f"{self.skipped_samples:,} samples that have left the data" * bool(self.skipped_samples)),
            ("trained", f"{self.repair_steps:,} steps; {self.seconds:.1f} s in all"),
            ("weights", f"{self.weights_before[:12]} -> {self.weights_after[:12]}"),
        ]
        if self.validation:
            rows.append(("validation loss", "{before:.4g} -> {after:.4g}".format(**self.validation)))
        for name, after in self.metrics.get("after", {}).items():
            rows.append((name.replace("_", " "), f"{self.metrics['before'][name]:.3f} -> {after:.3f}"))
        rows += [
            ("checkpoint", str(self.checkpoint or "")),
            ("erased", f"{self.erased_rows:,} rows" if self.erased_rows else ""),
            ("remaining", f"{self.remaining_rows:,} rows that hold these samples" if self.remaining_rows else ""),
            (
                "remaining",
                f"old models in the store (snapshots, the anchor): {len(self.remaining_snapshots)}"
                * bool(self.remaining_snapshots),
            ),
            *(("still to delete", path) for path in self.remaining_checkpoints),
            ("still to delete", "any other copy of the earlier weights, and backups of the store" * bool(self.number)),
            *(("moved or gone", path) for path in self.missing_checkpoints),
            ("version", self.version),
            *(("warning", warning) for warning in self.warnings),
        ]
        title += f", {self.time}" + " (already applied: nothing changed)" * self.repeated
        return table(title, rows) + "\nThis says what was applied. An audit measures what is forgotten."


def describe_coverage(coverage: dict[Id, float]) -> str:
    least = min(coverage.values())
    return "every recorded step" if least == 1 else f"at least {int(100 * least)}% of each sample's recorded steps"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_chain(folder: Path, manifest: Manifest) -> list[Receipt]:
    """Every receipt, oldest first, each checked against the manifest and the one before it."""
    receipts, previous = [], None
    for request in manifest.requests:
        path = folder / request.receipt
        with disk.reading(path) as file:
            data = file.read(MAX_BYTES)
        if digest(data) != request.receipt_hash:
            raise disk.damaged(path, "it is not the receipt that the ledger recorded")
        fields = json.loads(data)
        if fields["previous"] != previous:
            raise disk.damaged(path, "it does not follow from the receipt before it")
        fields["coverage"] = dict(zip(fields["samples"], fields["coverage"], strict=True))
        fields["checkpoint"] = folder / fields["checkpoint"]
        receipts.append(Receipt(**fields))
        previous = request.receipt_hash
    if receipts and manifest.erasing is not None:
        receipts[-1].note_unfinished_erasure()
    return receipts
