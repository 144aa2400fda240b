"""`Source`: a user's training loader, from which a request draws retained samples or fetches forgotten ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_amnesia.errors import Notice
from lightning_amnesia.internals.loaders import BatchReader, RequestLoader
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.transaction import Transaction

_SHOWN_TO_HOOKS = "dataset", "batch_size", "sampler", "batch_sampler", "collate_fn", "num_workers", "drop_last"
Key = TypeVar("Key")
NOTHING_LEFT = (
    "No training sample is left once the forgotten ones are out. Pass `data` with others, or set `repair` to 0."
)
UNLABELLED = Notice(
    "unlabelled",
    "`data` has samples that are new to the store. They could belong to a forgotten group, so they were left out.",
)


@dataclass(frozen=True)
class Selection:
    """Says which of the user's samples a request may train on. Samples are given by their numbers in the store."""

    ids: SampleIds
    transaction: Transaction
    excluded: set[int]  # forgotten by this request or an earlier one
    untrained: np.ndarray  # samples that no step trained on, which a repair leaves out
    known_safe: np.ndarray | None  # once a group is forgotten: a mask of the samples known to be in no such group
    fixed_batches: bool  # whether every batch must keep its size
    requested: np.ndarray  # the samples that this request forgets
    named: list[Id]  # the ids that the request named one by one, and not through a group


class Source(ABC):
    """One of the user's training loaders, opened for a request."""

    def __init__(self, loader: Iterable[Batch], fixed_batches: bool) -> None:
        self.original = loader
        self.fixed_batches = fixed_batches  # if so, a batch that loses samples is padded with its other ones
        self.notices: list[Notice] = []

    def with_draws(self, draws: Iterable[object], **options: object) -> DataLoader:
        """Return a DataLoader like the user's that makes one batch from each of `draws`."""
        assert isinstance(self.original, DataLoader)
        return loader_like(self.original, draws, None, **options)

    def allow_reading(self, numbers: np.ndarray) -> None:
        """Let the dataset's items read these samples, though they are excluded."""

    def confirm(self) -> None:
        """Raise if the batches so far have shown that the data's ids are not those of the store."""

    @abstractmethod
    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Iterable[Batch]:
        """Return this rank's loader of retained samples, which yields `batches` batches, or one epoch for None."""

    @abstractmethod
    def pass_length(self) -> int | None:
        """Return how many batches it takes to hold every retained sample, if that is known."""

    @abstractmethod
    def whole_pass(self, batches: int) -> Iterable[Batch]:
        """Return a loader of at most this many batches, which goes through the retained samples in order."""

    @abstractmethod
    def present(self) -> np.ndarray:
        """Return the samples that the data is known to hold."""

    @abstractmethod
    def keys_of(self, numbers: np.ndarray) -> Mapping[int, Hashable]:
        """Return the dataset's index for each item of these samples that it has. Raise if it cannot be indexed."""

    @abstractmethod
    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        """Put these excluded samples back into the loader, as relabelling needs."""

    @abstractmethod
    def gather(self, numbers: np.ndarray) -> np.ndarray:
        """Find these samples for `batches_of`, and return those that the data no longer has."""

    @abstractmethod
    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        """Yield (size, batch) pairs that hold just these samples, in order."""


def loader_like(
    original: DataLoader, draws: Iterable[object], reader: BatchReader | None = None, **overrides: object
) -> DataLoader:
    """Return a DataLoader like `original` over `draws`: lists of indices, or single ones if it does not batch."""
    shared = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    options: dict = {name: getattr(original, name) for name in shared} | overrides
    if not options["num_workers"]:
        options |= {"timeout": 0, "multiprocessing_context": None}
    return RequestLoader(original, draws, reader, options)


def draws_of(loader: DataLoader) -> Iterable:
    """Return the sampler whose every draw makes one batch. It may be endless, and have no length."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def draws_lists(loader: DataLoader) -> bool:
    """Return whether the loader makes each batch from a list of indices, and not from a single index."""
    return loader.batch_sampler is not None or isinstance(next(iter(loader.sampler), None), (list, np.ndarray, Tensor))


def filled(kept: list[Key], places: Iterable[bool]) -> list[Key]:
    """Return `kept` at the places that are True, padded with repeats of it at the others.

    The kept samples do not move, since a recurrent model carries a state for each place in the batch.
    """
    remaining = iter(kept)
    padding = cycle(kept)
    return [next(remaining if is_kept else padding) for is_kept in places]


class LoaderStandIn:
    """Base class of iterables that replace a loader. Hooks can still read `trainer.train_dataloader.dataset`."""

    original: Iterable[Batch] | None

    def __getattr__(self, name: str) -> object:
        if name in _SHOWN_TO_HOOKS:
            return getattr(self.original, name)
        raise AttributeError(name)


class Epochs(LoaderStandIn):
    """An iterable of known length that calls `make(epoch)` for each pass. Epochs count from 1."""

    def __init__(
        self, make: Callable[[int], Iterable[Batch]], length: int, original: Iterable[Batch] | None = None
    ) -> None:
        self.make = make
        self.length = length
        self.original = original
        self.epoch = 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        self.epoch += 1
        yield from self.make(self.epoch)
