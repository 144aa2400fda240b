"""DeltaStore: the read-only view of a store."""

import operator
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from filelock import Timeout
from tqdm.auto import tqdm

from lightning_amnesia.errors import RequestError, StoreError
from lightning_amnesia.store import disk, history, lock, manifest, people, receipt
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.ids import Id, as_ids
from lightning_amnesia.store.manifest import Segment
from lightning_amnesia.store.reach import reach_of
from lightning_amnesia.store.registry import SampleRegistry

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
P = ParamSpec("P")
_WINDOW = 512  # steps whose reach `delta` works out at once


def _steady(method: Callable[Concatenate["DeltaStore", P], T]) -> Callable[Concatenate["DeltaStore", P], T]:
    @wraps(method)
    def read(store: "DeltaStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return store.steadily(lambda: method(store, *args, **kwargs))

    return read


def is_current(folder: Path, content: manifest.Manifest) -> bool:
    """Whether current.ckpt is the committed checkpoint. A kill or a copy of the store can part them."""
    try:
        return content.current is not None and os.path.samefile(
            folder / manifest.CURRENT, folder / content.current.name
        )
    except OSError:
        return False


class DeltaStore:
    """A store as it was last committed when this object was made. Works while a run or a request is writing:
    if that removes something that is asked for, this moves on to the newer commit.

    Steps are optimiser steps, counted from 0 along the history of the newest weights, repairs included.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = disk.local_path(path)
        self._open()

    def _open(self) -> None:
        for cached in ("lineage", "registry", "_erased", "_receipts"):
            vars(self).pop(cached, None)
        self.manifest = manifest.load(self.path)
        self.index = history.Index(self.path, self.manifest)
        self._reaches: dict[int, np.ndarray] = {}

    def steadily(self, read: Callable[[], T]) -> T:
        """`read()`. If it fails because a writer has replaced or erased files meanwhile, again on the newer store."""
        while True:
            try:
                return read()
            except StoreError:
                if not self._has_moved_on():
                    raise
                self._open()

    def _has_moved_on(self) -> bool:
        """Waits for an erasure that is under way."""
        while True:
            erasing = self.manifest.erasing is not None and self._is_locked()
            if manifest.load(self.path).commits != self.manifest.commits:
                return True
            if not erasing:
                return False
            time.sleep(0.05)

    def _is_locked(self) -> bool:
        try:
            lock.acquire(self.path / manifest.LOCK).release()
        except OSError as error:  # a store that we may not write has no lock for us
            return isinstance(error, Timeout)
        return False

    def __enter__(self) -> "DeltaStore":
        return self

    def __exit__(self, *_: object) -> None:
        """No file stays open between calls."""

    def __bool__(self) -> bool:
        """A store without steps is a store too."""
        return True

    def __len__(self) -> int:
        return len(self.lineage)

    @cached_property
    def lineage(self) -> np.ndarray:
        return history.lineage_of(self.manifest, self.manifest.head)

    @cached_property
    def registry(self) -> SampleRegistry:
        return SampleRegistry.load(self.path, self.manifest)

    @property
    def forgotten(self) -> list[Id]:
        """The samples that later training must leave out: those of every request, and of forgotten groups."""
        known = self.registry.ids(sorted(people.barred_samples(self.manifest, self.registry)))
        return list(dict.fromkeys([*known, *people.absent_samples(self.manifest)]))

    @property
    def forgotten_groups(self) -> list[Id]:
        """Labels whose new samples must stay out too, until `Unlearner.readmit`."""
        return people.forgotten_groups(self.manifest)

    @property
    def checkpoint(self) -> Path | None:
        """The current weights: the last request's, or those of a fit since. Its path stays the same."""
        if self.manifest.current is None:
            return None
        return self.path / (manifest.CURRENT if is_current(self.path, self.manifest) else self.manifest.current.name)

    @property
    def checkpoint_is_newest(self) -> bool:
        """Whether there is a `checkpoint`, and nothing has been trained since."""
        content = self.manifest
        if content.trained:
            return content.trained.serial == content.head
        since = [known for known in content.known_weights if known.request == len(content.requests) > 0]
        return bool(since) and since[0].serial == content.head

    @_steady
    def steps_of(self, sample: Id) -> list[int]:
        """The steps that trained on a sample, whether or not their updates are kept."""
        serials, _ = self.index.visits(self.registry.numbers(as_ids([sample], "sample")))
        places = np.searchsorted(self.lineage, serials).clip(max=len(self) - 1)
        return sorted(set(places[self.lineage[places] == serials].tolist()))

    @_steady
    def samples_of(self, step: int) -> list[Id]:
        """A step's samples in the order drawn, with repeats."""
        serial = self._serial(step)
        return self.registry.ids(self.index.chunk_of(serial).samples_of(serial).tolist())

    @_steady
    def has_delta(self, step: int) -> bool:
        """Whether the store has this step's update."""
        serial = self._serial(step)
        return serial not in self._erased and len(self._updates_of(serial)) > 0

    @_steady
    def delta(self, step: int) -> dict[str, "Tensor"]:
        """A step's share of the change in the weights, by parameter name."""
        from lightning_amnesia.store.updates import sum_updates

        serial = self._serial(step)
        if serial in self._erased:
            raise RequestError(f"Step {step} was erased by a request. receipts() says which.")
        if not self.has_delta(step):
            cause = "this store keeps snapshots" if self.manifest.keep == "snapshots" else "it held no watched sample"
            cause = "it came before the adoption" if self.manifest.is_adopted(np.array([serial])) else cause
            raise RequestError(f"Step {step} has no delta: {cause}. has_delta(step) says which steps have one.")
        if serial not in self._reaches:
            window = self.lineage[step - step % _WINDOW :][:_WINDOW]
            self._reaches = dict(reach_of(self.index, self.lineage, window).by_slot())
        total = sum_updates(self.path, self.manifest, self._updates_of(serial), [(serial, self._reaches[serial])])
        return {name: tensor.float() for name, tensor in total.items()}

    def receipts(self) -> list[receipt.Receipt]:
        """Every committed request's receipt, oldest first."""
        return list(self._receipts)

    @cached_property
    def _receipts(self) -> list[receipt.Receipt]:
        return receipt.read_chain(self.path, self.manifest)

    @_steady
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
            "adopted_steps": content.adoption.serials if content.adoption and content.is_adopted(self.lineage) else 0,
            "repair_steps": int((self.index.steps()["kind"][self.lineage] == REPAIR).sum()),
            "abandoned_steps": content.steps - len(self),
            "rows": sum(segment.rows - segment.erased for segment in content.segments),
            "erased_rows": sum(segment.erased for segment in content.segments),
            "snapshots": len(content.snapshots),
            "restore_points": len(content.restore_points),
            "bytes": sum(file.size for file in content.live_files()),
            "requests": len(content.requests),
            "forgotten": len(self.forgotten),
            "checkpoint": self.checkpoint and str(self.checkpoint),
            "deletions": content.deletions and content.deletions["path"],
            "erasure_pending": content.erasing is not None,
        }

    def check_files(self, but: Collection[str] = ()) -> None:
        """The quick part of `verify`: every file is there with its size, and every segment with its header."""
        for file in (file for file in self.manifest.live_files() if file.name not in but):
            if isinstance(file, Segment):
                disk.read_span(self.path / file.name, file.size, 0, file.header, file.checksum)
            else:
                disk.read_span(self.path / file.name, file.size, 0, 0, None)
        self._check_ledger()

    def _check_ledger(self) -> None:
        content, receipts = self.manifest, self.receipts()
        results = {(known.request, known.weights_hash) for known in content.known_weights}
        for number, (entry, found) in enumerate(zip(content.requests, receipts, strict=True), 1):
            known = all(0 <= sample < self.registry.size for sample in entry.samples)
            if (
                (entry.number, found.number, entry.method) != (number, number, found.method)
                or not known
                or self.registry.ids(entry.samples) != found.samples
                or entry.groups != found.groups
                or (number, found.weights_after) not in results
            ):
                raise disk.damaged(self.path / manifest.NAME, f"its ledger contradicts {entry.receipt}")
        if content.erasing is None and sum(found.erased_rows for found in receipts) != len(content.erased):
            raise disk.damaged(self.path / manifest.NAME, "its list of erased updates contradicts the receipts")

    @_steady
    def verify(self, *, progress: bool = False) -> None:
        """Check every checksum, the chain of receipts, and that erased updates are gone. Raises on the first fault."""
        if self.manifest.erasing is not None:
            raise StoreError(
                f"The erasure of request {len(self.manifest.requests)} was cut short, so {self.path} may still hold "
                "its data. Repeat the request, or run `amnesia verify --finish`."
            )
        vars(self).pop("_receipts", None)
        self.check_files()
        for name in manifest.counters(self.path).values():
            text = manifest.COUNTER_TEXT
            disk.read_span(self.path / name, len(text), 0, len(text), disk.checksum(text))
        updates = defaultdict(list)
        for chunk in self.index:
            for serial, number, place, checksum in chunk.updates.tolist():
                updates[self.manifest.segments[number].name].append((serial, place, checksum))
        files = self.manifest.live_files()
        size = sum(file.size for file in files)
        with tqdm(total=size, desc="Verifying", unit="B", unit_scale=True, delay=1, disable=not progress) as bar:
            for file in files:
                if isinstance(file, Segment):
                    self._verify_updates(file, updates[file.name])
                elif disk.measure(self.path / file.name, file.size)[1] != file.checksum:
                    raise disk.damaged(self.path / file.name, "it fails its checksum")
                bar.update(file.size)
        current, shown = self.manifest.current, self.path / manifest.CURRENT
        is_copy = shown.exists() and not is_current(self.path, self.manifest)
        if current and is_copy and disk.measure(shown) != (current.size, current.checksum):
            raise StoreError(f"{shown} does not hold the current weights. Run `amnesia verify --finish`.")

    def _verify_updates(self, segment: Segment, updates: list[tuple[int, int, int]]) -> None:
        blank = disk.checksum(bytes(segment.update_bytes)) if segment.erased else None
        for serial, place, checksum in updates:
            expected = blank if serial in self._erased else checksum
            disk.read_span(
                self.path / segment.name, segment.size, segment.offset(place), segment.update_bytes, expected
            )

    @cached_property
    def _erased(self) -> set[int]:
        return set(self.manifest.erased)

    def _updates_of(self, serial: int) -> np.ndarray:
        updates = self.index.chunk_of(serial).updates
        return updates[updates["serial"] == serial]

    def _serial(self, step: int) -> int:
        if not 0 <= operator.index(step) < len(self):
            raise RequestError(f"There is no step {step}: this store has {len(self):,} steps, counted from 0.")
        return int(self.lineage[step])
