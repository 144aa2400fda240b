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
_REACH_WINDOW = 512  # steps whose reach `delta` works out at once


def _steady(method: Callable[Concatenate["DeltaStore", P], T]) -> Callable[Concatenate["DeltaStore", P], T]:
    """Make a method run under `DeltaStore.retrying`."""

    @wraps(method)
    def read(store: "DeltaStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return store.retrying(lambda: method(store, *args, **kwargs))

    return read


def is_current(folder: Path, content: manifest.Manifest) -> bool:
    """Return whether current.ckpt is a link to the committed checkpoint. A kill, or copying the store, breaks that."""
    if content.current is None:
        return False
    try:
        return os.path.samefile(folder / manifest.CURRENT, folder / content.current.name)
    except OSError:
        return False


class DeltaStore:
    """A read-only view of a store, as it was last committed when this object was made.

    It works while a fit or a request is writing. If the writer removes a file that a call needs, the view moves on to
    the newer commit.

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
        self._reaches: dict[int, np.ndarray] = {}  # by serial, for the steps near the last `delta`

    def retrying(self, read: Callable[[], T]) -> T:
        """Return `read()`. If that fails because a writer has changed files meanwhile, retry on the newer commit."""
        while True:
            try:
                return read()
            except StoreError:
                if not self._has_newer_commit():
                    raise
                self._open()

    def _has_newer_commit(self) -> bool:
        """Return whether the store has had another commit. If an erasure is under way, wait for its commit."""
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
        except Timeout:
            return True
        except OSError:  # we cannot take the lock of a store that we may not write
            return False
        return False

    def __enter__(self) -> "DeltaStore":
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing, since no file stays open between calls."""

    def __bool__(self) -> bool:
        """Return True, even for a store whose length is 0."""
        return True

    def __len__(self) -> int:
        return len(self.lineage)

    @cached_property
    def lineage(self) -> np.ndarray:
        """The serials of the steps that led to the newest weights."""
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
        """The labels of forgotten groups. Their new samples must stay out too, until `Unlearner.readmit`."""
        return people.forgotten_groups(self.manifest)

    @property
    def checkpoint(self) -> Path | None:
        """The path of the current weights: the last request's, or those of a fit since. The path stays the same."""
        if self.manifest.current is None:
            return None
        return self.path / (manifest.CURRENT if is_current(self.path, self.manifest) else self.manifest.current.name)

    @property
    def checkpoint_is_newest(self) -> bool:
        """Whether there is a `checkpoint`, and nothing has been trained since."""
        content = self.manifest
        if content.trained:
            return content.trained.serial == content.head
        if not content.requests:
            return False
        results = [known for known in content.known_weights if known.request == len(content.requests)]
        return bool(results) and results[0].serial == content.head  # the first of them is the last request's result

    @_steady
    def steps_of(self, sample: Id) -> list[int]:
        """Return the steps that trained on a sample, whether or not their updates are kept."""
        serials, _ = self.index.visits(self.registry.numbers(as_ids([sample], "sample")))
        return np.flatnonzero(np.isin(self.lineage, serials)).tolist()

    @_steady
    def samples_of(self, step: int) -> list[Id]:
        """Return a step's samples in the order drawn, with repeats."""
        serial = self._serial(step)
        return self.registry.ids(self.index.chunk_of(serial).samples_of(serial).tolist())

    @_steady
    def has_delta(self, step: int) -> bool:
        """Return whether the store has this step's update."""
        serial = self._serial(step)
        return serial not in self._erased and len(self._updates_of(serial)) > 0

    @_steady
    def delta(self, step: int) -> dict[str, "Tensor"]:
        """Return a step's share of the change in the weights, by parameter name."""
        from lightning_amnesia.store.updates import sum_updates

        serial = self._serial(step)
        if serial in self._erased:
            raise RequestError(f"Step {step} was erased by a request. receipts() says which.")
        if not self.has_delta(step):
            if self.manifest.is_adopted(np.array([serial])):
                cause = "it came before the adoption"
            elif self.manifest.keep == "snapshots":
                cause = "this store keeps snapshots"
            else:
                cause = "it held no watched sample"
            raise RequestError(f"Step {step} has no delta: {cause}. has_delta(step) says which steps have one.")
        if serial not in self._reaches:
            first = step - step % _REACH_WINDOW
            window = self.lineage[first : first + _REACH_WINDOW]
            self._reaches = dict(reach_of(self.index, self.lineage, window).by_slot())
        total = sum_updates(self.path, self.manifest, self._updates_of(serial), [(serial, self._reaches[serial])])
        return {name: tensor.float() for name, tensor in total.items()}

    def receipts(self) -> list[receipt.Receipt]:
        """Return every committed request's receipt, oldest first."""
        return list(self._receipts)

    @cached_property
    def _receipts(self) -> list[receipt.Receipt]:
        return receipt.read_chain(self.path, self.manifest)

    @_steady
    def summary(self) -> dict[str, Any]:
        """Return the facts that `amnesia inspect` prints."""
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
        """Raise if a file is missing or has the wrong size, a segment's header is damaged, or the ledger is wrong.

        This is the quick part of `verify`. It skips the files named in `but`.
        """
        for file in self.manifest.live_files():
            if file.name in but:
                continue
            if isinstance(file, Segment):
                disk.read_span(self.path / file.name, file.size, 0, file.header, file.checksum)
            else:
                disk.read_span(self.path / file.name, file.size, 0, 0, None)
        self._check_ledger()

    def _check_ledger(self) -> None:
        """Raise if the manifest's list of requests disagrees with their receipts."""
        content = self.manifest
        receipts = self.receipts()
        results = {(known.request, known.weights_hash) for known in content.known_weights}
        for number, (request, found) in enumerate(zip(content.requests, receipts, strict=True), 1):
            agrees = (
                request.number == found.number == number
                and request.method == found.method
                and all(0 <= sample < self.registry.size for sample in request.samples)
                and self.registry.ids(request.samples) == found.samples
                and request.groups == found.groups
                and (number, found.weights_after) in results
            )
            if not agrees:
                raise disk.damaged(self.path / manifest.NAME, f"its ledger contradicts {request.receipt}")
        if content.erasing is None and sum(found.erased_rows for found in receipts) != len(content.erased):
            raise disk.damaged(self.path / manifest.NAME, "its list of erased updates contradicts the receipts")

    @_steady
    def verify(self, *, progress: bool = False) -> None:
        """Check every checksum, the chain of receipts, and that erased updates are gone. Raise on the first fault."""
        if self.manifest.erasing is not None:
            raise StoreError(
                f"The erasure of request {len(self.manifest.requests)} was cut short, so {self.path} may still hold "
                "its data. Repeat the request, or run `amnesia verify --finish`."
            )
        vars(self).pop("_receipts", None)  # so that their files are read again
        self.check_files()
        for name in manifest.counters(self.path).values():
            text = manifest.COUNTER_TEXT
            disk.read_span(self.path / name, len(text), 0, len(text), disk.checksum(text))
        updates = defaultdict(list)
        for chunk in self.index:
            for serial, number, row, checksum in chunk.updates.tolist():
                updates[self.manifest.segments[number].name].append((serial, row, checksum))
        files = self.manifest.live_files()
        size = sum(file.size for file in files)
        with tqdm(total=size, desc="Verifying", unit="B", unit_scale=True, delay=1, disable=not progress) as bar:
            for file in files:
                if isinstance(file, Segment):
                    self._verify_updates(file, updates[file.name])
                else:
                    file.verify(self.path)
                bar.update(file.size)
        self._verify_current()

    def _verify_updates(self, segment: Segment, updates: list[tuple[int, int, int]]) -> None:
        """Raise if one of these (serial, row, checksum) updates is damaged, or is erased and not all zeros."""
        checksum_of_zeros = disk.checksum(bytes(segment.update_bytes)) if segment.erased else None
        for serial, row, checksum in updates:
            segment.read_update(self.path, row, checksum_of_zeros if serial in self._erased else checksum)

    def _verify_current(self) -> None:
        """Raise if current.ckpt is a file of its own, and differs from the committed checkpoint."""
        committed = self.manifest.current
        path = self.path / manifest.CURRENT
        is_copy = path.exists() and not is_current(self.path, self.manifest)
        if committed and is_copy and disk.size_and_checksum(path) != (committed.size, committed.checksum):
            raise StoreError(f"{path} does not hold the current weights. Run `amnesia verify --finish`.")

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
