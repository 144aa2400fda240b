"""StoreWriter: takes a store's lock, commits, and finishes the erasure that follows a request."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
from filelock import Timeout

from lightning_amnesia.errors import StoreBusyError, StoreError
from lightning_amnesia.store import disk, lock, manifest, migrate
from lightning_amnesia.store.blanking import Blanker
from lightning_amnesia.store.format import VERSION
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import CURRENT, LOCK, NAME, GrowingLists, Manifest, is_store_file
from lightning_amnesia.store.reader import DeltaStore, is_current

# Marks a folder whose first commit is still to come. It sorts after the data files, so a sweep removes it after them.
_UNFINISHED = f"staged-{0:032d}.json"


class StoreWriter:
    """Holds a store's lock from construction until `close`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._counters: dict[int, str] = {}
        self._json_cache = GrowingLists()
        with disk.writing(folder):
            try:
                self._lock = lock.acquire(folder / LOCK)
            except Timeout as error:  # an OSError, which `disk.writing` would report as a failed write
                raise StoreBusyError(
                    f"Another writer, a training run or a request, is using the store {folder}. Wait until it ends; "
                    "two callbacks need two paths. Reading works meanwhile. If there is none, and the file system "
                    f"has no flock, delete {error.lock_file}."
                ) from None

    @classmethod
    def for_recording(cls, folder: Path) -> "StoreWriter":
        """Return a writer for a fit. Make the folder if it is missing, and raise if it holds anything but a store."""
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            names = [] if (folder / NAME).exists() else sorted(set(os.listdir(folder)) - {LOCK})
        if _UNFINISHED not in names and any(name.startswith(("rows-", "index-", "receipt-")) for name in names):
            raise disk.damaged(folder / NAME, "it is missing, though the folder holds recorded steps")
        foreign = [name for name in names if not is_store_file(name) and not name.startswith((".", "commits-"))]
        if foreign:
            raise StoreError(f"{folder} holds {foreign[0]!r} and is not a store. Pass a new or empty folder.")
        return cls(folder)

    def mark_as_unfinished(self) -> None:
        """Mark the folder, so that files from before the first commit don't look like a store without its manifest."""
        disk.write_file(self.folder / _UNFINISHED, [])

    def close(self) -> None:
        self._lock.release()

    def recover(self) -> Manifest | None:
        """Finish or remove what an earlier writer left unfinished. Return the manifest, if there is one."""
        if not os.path.lexists(self.folder / NAME):
            return None
        current = manifest.load(self.folder)
        self._refuse_if_outdated(current)
        self._erase_updates(current)
        self.link_current(current)
        self.sweep(current)
        if current.erasing is not None:
            current.erasing = None
            current.blanking = {}
            self.commit(current)
        return current

    def commit(self, new: Manifest) -> None:
        """Make `new` the store's manifest, in one rename, and count the commit."""
        replaced = migrate.rewrite_restore_points(self.folder, new.restore_points, new.format)
        new.format = VERSION
        self._counters = self._counters or manifest.counters(self.folder)
        new.commits = max([new.commits, *self._counters]) + 1
        staged = self._stage(new.to_bytes(self._json_cache))
        disk.sync_folder(self.folder)  # the files that it names must be there first
        with disk.writing(self.folder / NAME):
            disk.replace(staged, self.folder / NAME)
        disk.sync_folder(self.folder)
        self._count(new.commits)
        self.delete(replaced)

    def _count(self, commits: int) -> None:
        """Rename the `commits-N` file, or make the first one."""
        counters = self._counters
        self._counters = {}  # if the rename fails, the next commit lists the folder again
        old = self.folder / counters[max(counters)] if counters else self._stage(manifest.COUNTER_TEXT)
        name = f"commits-{commits:08d}"
        with disk.writing(self.folder):
            disk.replace(old, self.folder / name)
        self._counters = {commits: name}

    def link_current(self, content: Manifest) -> None:
        """Make current.ckpt a hard link to the committed checkpoint, in one rename."""
        if not content.current or is_current(self.folder, content) or not (self.folder / content.current.name).exists():
            return
        source = self.folder / content.current.name
        staged = self.folder / f"staged-{uuid4().hex}.ckpt"
        with disk.writing(self.folder / CURRENT):
            try:
                os.link(source, staged)
            except OSError:  # this file system has no hard links
                with source.open("rb") as file:
                    disk.write_file(staged, iter(partial(file.read, disk.CHUNK_BYTES), b""))
            disk.replace(staged, self.folder / CURRENT)
        disk.sync_folder(self.folder)

    def _stage(self, data: bytes) -> Path:
        path = self.folder / f"staged-{uuid4().hex}.json"
        disk.write_file(path, [data])
        return path

    def _refuse_if_outdated(self, current: Manifest) -> None:
        """Raise if the manifest may be outdated, and the files do not match it.

        A request that failed before its commit leaves the same signs, but it has erased nothing, so the files match.
        """
        if migrate.may_be_outdated(self.folder, current.commits, len(current.requests)):
            try:
                DeltaStore(self.folder).verify()
            except StoreError as error:
                raise manifest.outdated(self.folder) from error

    def delete(self, names: list[str]) -> None:
        """Delete files that the committed manifest no longer names, and empty the list."""
        with disk.writing(self.folder):
            while names:
                os.unlink(self.folder / names.pop())

    def _erase_updates(self, current: Manifest) -> None:
        """Overwrite the stored updates and the embedding rows that the last request has asked to erase."""
        if not current.erasing and not current.blanking:
            return
        disk.sync_folder(self.folder)  # erase nothing until the commit that asks for it is durable
        spans = defaultdict(list)
        for _, number, row, _ in Index(self.folder, current).updates(np.array(current.erasing)).tolist():
            segment = current.segments[number]
            if segment.erased < segment.rows or (self.folder / segment.name).exists():
                spans[segment.name].append((segment.offset(row), segment.update_bytes))
        for name, places in spans.items():
            disk.zero(self.folder / name, places)
        if current.blanking:
            Blanker(self.folder, current).blank_files()

    def sweep(self, current: Manifest) -> None:
        """Remove files that the manifest does not name: they may hold updates or old weights."""
        named = {file.name for file in current.live_files()} | {request.receipt for request in current.requests}
        with disk.writing(self.folder):
            for name in sorted(os.listdir(self.folder)):
                if name not in named and is_store_file(name):
                    os.unlink(self.folder / name)
