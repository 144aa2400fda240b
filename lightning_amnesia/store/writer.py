"""The right to change a store: its lock, the commit, and the erasure that follows a request."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
from filelock import Timeout

from lightning_amnesia.errors import DamagedStoreError, StoreBusyError, StoreError
from lightning_amnesia.store import disk, lock, manifest, migrate
from lightning_amnesia.store.blanking import Blanker
from lightning_amnesia.store.format import VERSION
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import CURRENT, LOCK, NAME, OWN_FILE, Manifest
from lightning_amnesia.store.reader import DeltaStore, is_current

_UNFINISHED = f"staged-{0:032d}.json"  # a sweep removes it after the files that it excuses


class StoreWriter:
    """Holds a store's lock from construction until `close`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._counters: dict[int, str] = {}
        self._encoded: manifest.Encoded = {}
        with disk.writing(folder):
            try:
                self._lock = lock.acquire(folder / LOCK)
            except Timeout as error:  # an OSError
                raise StoreBusyError(
                    f"Another writer, a training run or a request, is using the store {folder}. Wait until it ends; "
                    "two callbacks need two paths. Reading works meanwhile. If there is none, and the file system "
                    f"has no flock, delete {error.lock_file}."
                ) from None

    @classmethod
    def for_recording(cls, folder: Path) -> "StoreWriter":
        """Like the constructor, but makes the folder, and refuses one that holds other things."""
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            names = [] if (folder / NAME).exists() else sorted(set(os.listdir(folder)) - {LOCK})
        if _UNFINISHED not in names and any(name.startswith(("rows-", "index-", "receipt-")) for name in names):
            raise disk.damaged(folder / NAME, "it is missing, though the folder holds recorded steps")
        if foreign := [
            name for name in names if not OWN_FILE.fullmatch(name) and not name.startswith((".", "commits-"))
        ]:
            raise StoreError(f"{folder} holds {foreign[0]!r} and is not a store. Pass a new or empty folder.")
        return cls(folder)

    def mark_as_unfinished(self) -> None:
        """Say that the files written before the first commit are no store that has lost its manifest."""
        disk.write_file(self.folder / _UNFINISHED, [])

    def close(self) -> None:
        self._lock.release()

    def recover(self) -> Manifest | None:
        """The committed manifest, once what an earlier writer left unfinished is finished or removed."""
        if not os.path.lexists(self.folder / NAME):
            return None
        current = manifest.load(self.folder)
        self._refuse_if_outdated(current)
        self._erase_updates(current)
        self.show_current(current)
        self.sweep(current)
        if current.erasing is not None:
            current.erasing, current.blanking = None, {}
            self.commit(current)
        return current

    def commit(self, new: Manifest) -> None:
        """Make `new` the store, in one rename."""
        replaced = self._rewrite_restore_points(new) if new.format == 4 else []
        counters = self._counters = self._counters or manifest.counters(self.folder)
        new.commits = max([new.commits, *counters]) + 1
        staged = self._stage(new.to_bytes(self._encoded))
        disk.sync_folder(self.folder)  # the files that it names must be there first
        with disk.writing(self.folder / NAME):
            disk.replace(staged, self.folder / NAME)
        disk.sync_folder(self.folder)
        with disk.writing(self.folder):
            counter = self.folder / counters[max(counters)] if counters else self._stage(manifest.COUNTER_TEXT)
            name, self._counters = f"commits-{new.commits:08d}", {}
            disk.replace(counter, self.folder / name)
        self._counters = {new.commits: name}
        self.delete(replaced)

    def _rewrite_restore_points(self, content: Manifest) -> list[str]:
        """Write those of format 4 again without their attributes' values, and return the files that they replace."""
        from lightning_amnesia.store import checkpoints, restore_points

        replaced, content.format = [], VERSION
        for point in content.restore_points:
            with suppress(DamagedStoreError):  # a request that needs the file says so
                if not migrate.is_old_restore_point(point.name):
                    name = f"{point.name.rpartition('-')[0]}-{uuid4().hex[:8]}.ckpt"
                    file = checkpoints.write(self.folder / name, restore_points.read(self.folder, point))
                    replaced.append(point.name)
                    point.name, point.size, point.checksum = file.name, file.size, file.checksum
        return replaced

    def show_current(self, content: Manifest) -> None:
        """Make current.ckpt a second name of the committed checkpoint, in one rename."""
        if not content.current or is_current(self.folder, content) or not (self.folder / content.current.name).exists():
            return
        source, staged = self.folder / content.current.name, self.folder / f"staged-{uuid4().hex}.ckpt"
        with disk.writing(self.folder / CURRENT):
            try:
                os.link(source, staged)
            except OSError:  # this file system has no hard links
                with source.open("rb") as file:
                    disk.write_file(staged, iter(partial(file.read, 1 << 22), b""))
            disk.replace(staged, self.folder / CURRENT)
        disk.sync_folder(self.folder)

    def _stage(self, data: bytes) -> Path:
        path = self.folder / f"staged-{uuid4().hex}.json"
        disk.write_file(path, [data])
        return path

    def _refuse_if_outdated(self, current: Manifest) -> None:
        """A request that failed before its commit leaves a receipt too, but has erased nothing."""
        if migrate.may_be_outdated(self.folder, current.commits, len(current.requests)):
            try:
                DeltaStore(self.folder).verify()
            except StoreError as error:
                raise manifest.outdated(self.folder) from error

    def delete(self, names: list[str]) -> None:
        """Files that the committed manifest no longer names."""
        with disk.writing(self.folder):
            while names:
                os.unlink(self.folder / names.pop())

    def _erase_updates(self, current: Manifest) -> None:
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
            Blanker(self.folder, current).finish()

    def sweep(self, current: Manifest) -> None:
        """Remove files that the manifest does not name: they may hold updates or old weights."""
        named = {file.name for file in current.live_files()} | {request.receipt for request in current.requests}
        with disk.writing(self.folder):
            for name in sorted(os.listdir(self.folder)):
                if name not in named and OWN_FILE.fullmatch(name):
                    os.unlink(self.folder / name)
