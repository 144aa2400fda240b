"""Talking to the other processes of a distributed run."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from torch import distributed

from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.internals.distributed import gloo_group

T = TypeVar("T")


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class Ranks:
    """Exchanges small objects between the ranks. Every rank must make the same calls.

    The objects go over gloo, so that they never wait for a GPU. Without `together`, this process is the only rank.
    """

    def __init__(self, together: bool) -> None:
        self.together = together
        self.rank = distributed.get_rank() if together else 0
        self._group = gloo_group() if together else None

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        if not self.together:
            return [value]
        values: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value, group=self._group)
        return values

    def from_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. Every rank gets its result, or its error."""
        if not self.together:
            return work()
        result = None
        sent = [b""]
        with self.sharing_errors():
            if self.rank == 0:
                result = work()
                sent = [pickle.dumps(result)]  # in here, so that the other ranks learn if pickling fails
        distributed.broadcast_object_list(sent, 0, group=self._group)
        return cast(T, result if self.rank == 0 else pickle.loads(sent[0]))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise on all ranks at the end of this context if one has raised anything, even KeyboardInterrupt."""
        try:
            yield
        except BaseException as error:
            is_ours = isinstance(error, AmnesiaError)
            self.gather(error if is_ours else RequestError(f"Rank {self.rank} failed with {error!r}."))
            raise
        errors: list[AmnesiaError | None] = self.gather(None)
        if shared := next(filter(None, errors), None):
            raise shared
