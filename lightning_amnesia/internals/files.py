"""Letting the user's hooks save things during a request, without touching the files that training left."""

import builtins
import inspect
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from lightning.fabric.plugins.io import torch_io
from lightning_fabric.plugins.io import torch_io as classic_torch_io

from lightning_amnesia.errors import Notice
from lightning_amnesia.internals.patch import MethodPatch
from lightning_amnesia.store.ids import listed

_Result = TypeVar("_Result")
_File = TypeVar("_File")  # a path, a descriptor or an open file
_Path = str | os.PathLike[str]
_Patches = list[tuple[object, str, Callable[..., object]]]  # an owner, the name of its function, and a replacement


class FileGuard:
    """Sends this thread's writes to an existing file to a scratch file instead, and skips its removal.

    New files, appending, the store's own files and a CSVLogger's table are let through. `saved_weights` and `all_files`
    say which functions are covered. It cannot see other native code or subprocesses.
    """

    def __init__(self, scratch: str, store: Path) -> None:
        self.scratch = scratch
        self.store = os.path.realpath(store)
        self.diverted: dict[str, str] = {}  # the user's file: the scratch file that replaces it
        self._started = os.stat(scratch).st_mtime_ns  # by the file system's clock, which lags behind Python's
        self._thread: int | None = None

    def _users_file(self, file: object) -> str | None:
        """Return the real path if this is a file to protect: one that is older than the request."""
        if threading.get_ident() != self._thread or not isinstance(file, (str, os.PathLike)):
            return None
        path = os.path.realpath(file)
        ours = os.path.dirname(path) == self.store or os.path.basename(path) == "metrics.csv"
        return path if not ours and os.path.isfile(path) and os.stat(path).st_mtime_ns <= self._started else None

    def _for_writing(self, file: _File, keeps_content: bool = False) -> _File | str:
        """Return the scratch file that takes the place of a protected file, and any other file as it is."""
        if (path := self._users_file(file)) is None:
            return file
        if path not in self.diverted:
            self.diverted[path] = os.path.join(tempfile.mkdtemp(dir=self.scratch), os.path.basename(path))
        if keeps_content and not os.path.exists(self.diverted[path]):
            shutil.copyfile(path, self.diverted[path] + ".copy")
            os.replace(self.diverted[path] + ".copy", self.diverted[path])
        return self.diverted[path]

    def _map(self, original: Callable[..., _Result], *args: object, **kwargs: object) -> _Result:
        """Open a writable memory map as copy-on-write. It may be the whole dataset, which must not be copied."""
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()
        path = self._users_file(given.arguments["filename"])
        if given.arguments["mode"] in ("r+", "readwrite") and path and path not in self.diverted:
            given.arguments["mode"] = "c"
        return original(*given.args, **given.kwargs)

    def _open(
        self, original: Callable[..., _Result], file: object, mode: str = "r", *args: object, **kwargs: object
    ) -> _Result:
        if "w" in mode or ("r" in mode and "+" in mode):
            file = self._for_writing(file, keeps_content="w" not in mode)
        elif self.diverted and (path := self._users_file(file)) and os.path.exists(self.diverted.get(path, "")):
            file = self.diverted[path]
        return original(file, mode, *args, **kwargs)

    def _move(self, original: Callable[..., object], source: _Path, target: _Path, **kwargs: object) -> None:
        target = self._for_writing(target)
        if self._users_file(source):
            shutil.copyfile(source, target)
        elif target in self.diverted.values():  # the scratch folder may be on another disk
            shutil.copyfile(source, target)
            os.unlink(source)
        else:
            original(source, target, **kwargs)

    def _remove(self, original: Callable[..., object], file: object, **kwargs: object) -> None:
        if kwargs.get("dir_fd") is not None or not self._users_file(file):
            original(file, **kwargs)

    def _remove_tree(self, original: Callable[..., object], folder: _Path, *args: object, **kwargs: object) -> None:
        if not any(self._users_file(file) for file in Path(folder).rglob("*")):
            original(folder, *args, **kwargs)

    def _save_to_first_argument(
        self, original: Callable[..., _Result], file: object, *args: object, **kwargs: object
    ) -> _Result:
        return original(self._for_writing(file), *args, **kwargs)

    def _save_to_second_argument(
        self, original: Callable[..., _Result], content: object, file: object, *args: object, **kwargs: object
    ) -> _Result:
        return original(content, self._for_writing(file), *args, **kwargs)

    @contextmanager
    def saved_weights(self) -> Iterator[None]:
        """Guard against `torch.save`, TorchScript, safetensors and `save_checkpoint`. Python itself is not patched."""
        patches: _Patches = [
            (torch.serialization, "_open_zipfile_writer", self._save_to_first_argument),
            (torch.jit, "save", self._save_to_second_argument),
            (torch_io, "_atomic_save", self._save_to_second_argument),
            (classic_torch_io, "_atomic_save", self._save_to_second_argument),
        ]
        if "safetensors.torch" in sys.modules:
            patches.append((sys.modules["safetensors.torch"], "serialize_file", self._save_to_second_argument))
        with _patched(patches):
            self._thread = threading.get_ident()
            try:
                yield
            finally:
                self._thread = None  # a module imported meanwhile may have kept a patched function

    @contextmanager
    def all_files(self) -> Iterator[None]:
        """Guard against Python's file functions too. A fit needs that, since its end hooks export and clean up."""
        patches: _Patches = [
            (builtins, "open", self._open),
            (io, "open", self._open),
            (os, "replace", self._move),
            (os, "rename", self._move),
            (os, "remove", self._remove),
            (os, "unlink", self._remove),
            (shutil, "rmtree", self._remove_tree),
        ]
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's Path holds the functions itself
            of_paths = ("open", self._open), ("replace", self._move), ("rename", self._move), ("unlink", self._remove)
            patches += [(accessor, name, replacement) for name, replacement in of_paths]
        new_memmap = vars(np.memmap)["__new__"]
        np.memmap.__new__ = partial(self._map, np.memmap.__new__)  # type: ignore[method-assign, assignment]
        try:
            with _patched(patches), self.saved_weights():
                yield
        finally:
            np.memmap.__new__ = new_memmap  # type: ignore[method-assign]

    def notices(self) -> list[Notice]:
        """Return a notice for the receipt if any write was diverted."""
        if not self.diverted:
            return []
        text = (
            f"Hooks tried to overwrite {listed(self.diverted, longest=None)}. The files were left as they were, "
            "so any weights in them still hold the samples."
        )
        return [Notice("files-kept", text)]


@contextmanager
def _patched(patches: _Patches) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            attributes = getattr(getattr(owner, name, None), "__dict__", {})  # such as rmtree.avoids_symlink_attacks
            stack.enter_context(MethodPatch(owner, name, replacement))
            vars(getattr(owner, name)).update(attributes)
        yield
