"""Replacing one object's method for a while."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import torch

from lightning_amnesia.errors import SetupError


def private(owner: object, name: str) -> Any:
    """An attribute that a later release of its library may drop."""
    if not hasattr(owner, name):
        raise SetupError(
            f"{type(owner).__name__} has no {name}. Lightning {lightning.__version__} or torch {torch.__version__} "
            "works in a way that this release does not know. Upgrade lightning-amnesia. If only the hook that finds "
            "a batch's samples fails, pass `ids_from_batch`, which does without it."
        )
    return getattr(owner, name)


class MethodPatch:
    """Hides a method behind `replacement(original, ...)` until `undo`. Patches on one method undo in any order."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        self.owner, self.name, self.hidden = owner, name, vars(owner).get(name)
        self.replacement: Callable[..., object] | None = replacement
        vars(owner)[name] = partial(self._call, private(owner, name))

    def _call(self, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return self.replacement(original, *args, **kwargs) if self.replacement else original(*args, **kwargs)

    def undo(self) -> None:
        self.replacement, attributes = None, vars(self.owner)
        while isinstance(top := _patch_behind(attributes.get(self.name)), MethodPatch) and not top.replacement:
            if top.hidden is None:
                del attributes[self.name]
            else:
                attributes[self.name] = top.hidden

    def __enter__(self) -> None:
        """The patch is in place already."""

    def __exit__(self, *_: object) -> None:
        self.undo()


def _patch_behind(attribute: object) -> object:
    return getattr(attribute.func, "__self__", None) if isinstance(attribute, partial) else None


def do_nothing(*_: object, **__: object) -> None:
    """A replacement that can be pickled."""
