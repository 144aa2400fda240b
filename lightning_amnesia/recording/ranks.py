"""Talking to the other processes of a distributed run."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.internals.distributed import gloo_group

T = TypeVar("T")


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class Ranks:
    """Small objects go over gloo, so that they never wait for a GPU. Every rank must make the same calls."""

    def __init__(self, together: bool) -> None:
        self.together = together
        self.rank = distributed.get_rank() if together else 0
        self._group = gloo_group() if together else None

    def gather(self, value: T) -> list[T]:
        if not self.together:
            return [value]
        values: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value, group=self._group)
        return values

    def from_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. Every rank gets its result, or its error."""
        if not self.together:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except Exception as error:
                shared = error if isinstance(error, AmnesiaError) else RequestError(f"Rank 0 failed with {error!r}.")
                distributed.broadcast_object_list([shared], 0, group=self._group)
                raise
        distributed.broadcast_object_list(outcome, 0, group=self._group)
        if isinstance(outcome[0], AmnesiaError):
            raise outcome[0]
        return outcome[0]
