"""The type of a dataset's items, for the signature of `AmnesiacCallback.retained`."""

from typing import TypeVar

Item = TypeVar("Item")
