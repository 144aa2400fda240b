"""Using the private names of Lightning and torch, and replacing one object's method for a while."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import torch

from lightning_amnesia.errors import SetupError
from lightning_amnesia.version import NEWEST_TESTED_LIGHTNING, NEWEST_TESTED_TORCH


def private(owner: object, name: str) -> Any:
    """Return an attribute that a later release of its library may drop, or raise an error that says so."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise SetupError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}, which lightning-amnesia needs. It was "
            f"tested up to Lightning {NEWEST_TESTED_LIGHTNING} and torch {NEWEST_TESTED_TORCH}, and this is Lightning "
            f"{lightning.__version__} with torch {torch.__version__}. Install those versions, or upgrade "
            "lightning-amnesia."
        ) from None


def set_private(owner: object, name: str, value: object) -> None:
    """Set such an attribute. A plain assignment would go unnoticed if the library had renamed it."""
    private(owner, name)
    setattr(owner, name, value)


class MethodPatch:
    """Hides a method behind `replacement(original, ...)` until `undo`. Patches on one method undo in any order."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        self.owner = owner
        self.name = name
        self.hidden = vars(owner).get(name)  # what the object itself held under that name, such as an earlier patch
        self.replacement: Callable[..., object] | None = replacement
        vars(owner)[name] = partial(self._call, private(owner, name))

    def _call(self, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return self.replacement(original, *args, **kwargs) if self.replacement else original(*args, **kwargs)

    def undo(self) -> None:
        """Switch this patch off, and remove the outermost patches as far as they are all off."""
        self.replacement = None
        attributes = vars(self.owner)
        while isinstance(top := _patch_behind(attributes.get(self.name)), MethodPatch) and not top.replacement:
            if top.hidden is None:
                del attributes[self.name]
            else:
                attributes[self.name] = top.hidden

    def __enter__(self) -> None:
        """Do nothing: making the patch has put it in place."""

    def __exit__(self, *_: object) -> None:
        self.undo()


def _patch_behind(attribute: object) -> object:
    return getattr(attribute.func, "__self__", None) if isinstance(attribute, partial) else None


def do_nothing(*_: object, **__: object) -> None:
    """Stand in for a method. Unlike a lambda, this can be pickled."""
