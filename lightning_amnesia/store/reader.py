"""DeltaStore: the read-only view of a store."""

import operator
import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from lightning_amnesia.errors import RequestError, StoreError
from lightning_amnesia.store import disk, history, manifest, receipt
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.manifest import Segment
from lightning_amnesia.store.registry import Id, SampleRegistry, as_ids

if TYPE_CHECKING:
    from torch import Tensor

_WINDOW = 512  # steps whose reach `delta` works out at once


class DeltaStore:
    """A store as it was last committed when this object was made. Works while a run is still writing.

    Steps are optimiser steps, counted from 0 along the history of the newest weights, repairs included.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = manifest.load(self.path)
        self.index = history.Index(self.path, self.manifest)
        self._reaches: dict[int, np.ndarray] = {}

    def __enter__(self) -> "DeltaStore":
        return self

    def __exit__(self, *_: object) -> None:
        """No file stays open between calls."""

    def __len__(self) -> int:
        return len(self.lineage)

    @cached_property
    def lineage(self) -> np.ndarray:
        return history.lineage_of(self.manifest, self.manifest.head)

    @cached_property
    def registry(self) -> SampleRegistry:
        return SampleRegistry.load(self.path, self.manifest)

    # Earlier releases had these two under other names.
    line = property(operator.attrgetter("lineage"))
    roster = property(operator.attrgetter("registry"))

    @property
    def forgotten(self) -> list[Id]:
        """The samples of every request so far. Later training must leave them out."""
        return self.registry.ids(sorted(self.manifest.forgotten()))

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint that the last request made."""
        return self.path / self.manifest.checkpoint.name if self.manifest.checkpoint else None

    @property
    def checkpoint_is_newest(self) -> bool:
        """Whether there is a `checkpoint`, and nothing has been trained since."""
        marks = [mark for mark in self.manifest.known_weights if mark.request == len(self.manifest.requests) > 0]
        return bool(marks) and marks[0].serial == self.manifest.head

    def steps_of(self, sample: Id) -> list[int]:
        """The steps that trained on a sample, whether or not their rows are kept."""
        serials, _ = self.index.visits(self.registry.numbers(as_ids([sample], "sample")))
        places = np.searchsorted(self.lineage, serials).clip(max=len(self) - 1)
        return sorted(set(places[self.lineage[places] == serials].tolist()))

    def samples_of(self, step: int) -> list[Id]:
        """A step's samples in the order drawn, with repeats."""
        serial = self._serial(step)
        return self.registry.ids(self.index.chunk_of(serial).samples_of(serial).tolist())

    def has_delta(self, step: int) -> bool:
        serial = self._serial(step)
        return serial not in self._erased and len(self._updates_of(serial)) > 0

    def delta(self, step: int) -> dict[str, "Tensor"]:
        """A step's share of the change in the weights, by parameter name."""
        from lightning_amnesia.store.updates import sum_updates

        serial = self._serial(step)
        if serial in self._erased:
            raise RequestError(f"Step {step} was erased by a request. receipts() says which.")
        if not self.has_delta(step):
            cause = "this store keeps snapshots" if self.manifest.keep == "snapshots" else "it held no watched sample"
            raise RequestError(f"Step {step} has no delta: {cause}. has_delta(step) says which steps have one.")
        if serial not in self._reaches:
            window = self.lineage[step - step % _WINDOW :][:_WINDOW]
            self._reaches = {serial: reach for serial, reach, _ in self.index.reaches(self.lineage, window)}
        total = sum_updates(self.path, self.manifest, self._updates_of(serial), [(serial, self._reaches[serial])])
        return {name: tensor.float() for name, tensor in total.items()}

    def receipts(self) -> list[receipt.Receipt]:
        return receipt.read_chain(self.path, self.manifest)

    def summary(self) -> dict[str, Any]:
        """What `amnesia inspect` prints."""
        content = self.manifest
        return {
            "path": str(self.path),
            "format": content.format,
            "attribution": content.attribution,
            "keep": content.keep,
            "codec": content.codec,
            "numbering": content.numbering,
            "samples": self.registry.size,
            "watched": self.registry.size if self.registry.watch_all else len(self.registry.watched),
            "groups": len(self.registry.groups),
            "steps": len(self),
            "repair_steps": int((self.index.steps()["kind"][self.lineage] == REPAIR).sum()),
            "abandoned_steps": content.steps - len(self),
            "rows": sum(segment.rows - segment.erased for segment in content.segments),
            "erased_rows": sum(segment.erased for segment in content.segments),
            "snapshots": len(content.snapshots),
            "bytes": sum(file.size for file in content.live_files()),
            "requests": len(content.requests),
            "forgotten": len(self.forgotten),
            "checkpoint": self.checkpoint and str(self.checkpoint),
            "erasure_pending": content.erasing is not None,
        }

    def check_files(self) -> None:
        """The quick part of `verify`: every file is there with its size, and every segment with its header."""
        for file in self.manifest.live_files():
            if isinstance(file, Segment):
                disk.read_span(self.path / file.name, file.size, 0, file.header, file.checksum)
            else:
                disk.read_span(self.path / file.name, file.size, 0, 0, None)
        self.receipts()

    def verify(self, *, progress: bool = False) -> None:
        """Check every checksum, the chain of receipts, and that erased rows are gone. Raises on the first fault."""
        if self.manifest.erasing is not None:
            raise StoreError(
                f"The erasure of request {len(self.manifest.requests)} was cut short, so {self.path} may still hold "
                "its data. Repeat the request, or run `amnesia verify --finish`."
            )
        self.check_files()
        rows = defaultdict(list)
        for chunk in self.index:
            for serial, number, place, checksum in chunk.updates.tolist():
                rows[self.manifest.segments[number].name].append((serial, place, checksum))
        files = self.manifest.live_files()
        size = sum(file.size for file in files)
        with tqdm(total=size, desc="Verifying", unit="B", unit_scale=True, delay=1, disable=not progress) as bar:
            for file in files:
                if isinstance(file, Segment):
                    self._verify_updates(file, rows[file.name])
                elif disk.measure(self.path / file.name, file.size)[1] != file.checksum:
                    raise disk.damaged(self.path / file.name, "it fails its checksum")
                bar.update(file.size)

    def _verify_updates(self, segment: Segment, rows: list[tuple[int, int, int]]) -> None:
        blank = disk.checksum(bytes(segment.update_bytes)) if segment.erased else None
        for serial, place, checksum in rows:
            expected = blank if serial in self._erased else checksum
            disk.read_span(
                self.path / segment.name, segment.size, segment.offset(place), segment.update_bytes, expected
            )

    @cached_property
    def _erased(self) -> set[int]:
        return set(self.manifest.erased)

    def _updates_of(self, serial: int) -> np.ndarray:
        rows = self.index.chunk_of(serial).updates
        return rows[rows["serial"] == serial]

    def _serial(self, step: int) -> int:
        if not 0 <= operator.index(step) < len(self):
            raise RequestError(f"There is no step {step}: this store has {len(self):,} steps, counted from 0.")
        return int(self.lineage[step])
