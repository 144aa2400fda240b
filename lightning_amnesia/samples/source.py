"""One training loader, seen by sample number: without the forgotten samples, or only them."""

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

SHOWN = "dataset", "batch_size", "sampler", "batch_sampler", "collate_fn", "num_workers", "drop_last"  # to hooks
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
    """Which of the user's samples may be trained on."""

    ids: SampleIds
    transaction: Transaction
    excluded: set[int]
    untrained: np.ndarray  # samples that no step trained on, which a repair leaves out
    known_safe: np.ndarray | None  # once a group is forgotten: by sample, whether we know that it is in no such group
    fixed_batches: bool
    requested: np.ndarray  # the request's own samples
    named: list[Id]  # those that it named by id, and not by their group


class Source(ABC):
    def __init__(self, loader: Iterable[Batch], fixed: bool) -> None:
        self.original = loader
        self.fixed = fixed  # a batch that loses samples is filled up again with its other ones
        self.notices: list[Notice] = []

    def with_draws(self, draws: Iterable[object], **options: object) -> DataLoader:
        """The user's DataLoader, drawing these."""
        assert isinstance(self.original, DataLoader)
        return loader_like(self.original, draws, None, **options)

    def allow_reading(self, numbers: np.ndarray) -> None:
        """Let this fit's items read these excluded samples."""

    def confirm(self) -> None:
        """After training: raises if it has become clear that the samples were not named as in the store."""

    @abstractmethod
    def loader(self, batches: int | None, rank: int, world: int, seed: int) -> Iterable[Batch]:
        """This rank's loader of retained samples: `batches` batches of them, or with None an epoch."""

    @abstractmethod
    def pass_length(self) -> int | None:
        """How many batches hold every retained sample, if that is known."""

    @abstractmethod
    def whole_pass(self, batches: int) -> Iterable[Batch]:
        """A loader of at most this many batches, that goes through the retained samples in order."""

    @abstractmethod
    def present(self) -> np.ndarray:
        """The samples that the data is known to hold."""

    @abstractmethod
    def keys_of(self, numbers: np.ndarray) -> Mapping[int, Hashable]:
        """The dataset's index of each item of these samples, as far as it has them. Raises if it has no indices."""

    @abstractmethod
    def admit(self, numbers: np.ndarray, copies: int | None) -> None:
        """Put these excluded samples back into the loader, as relabelling needs."""

    @abstractmethod
    def gather(self, numbers: np.ndarray) -> np.ndarray:
        """Get these samples ready for `batches_of`. Returns those that the data no longer has."""

    @abstractmethod
    def batches_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        """(size, batch) pairs that hold just these samples, in order."""


def loader_like(
    original: DataLoader, draws: Iterable[object], reader: BatchReader | None = None, **own: object
) -> DataLoader:
    """The user's loader with our draws: lists of indices, or single ones if it makes no batches itself."""
    shared = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    options: dict = {name: getattr(original, name) for name in shared} | own
    if not options["num_workers"]:
        options |= {"timeout": 0, "multiprocessing_context": None}
    return RequestLoader(original, draws, reader, options)


def draws_of(loader: DataLoader) -> Iterable:
    """Return the sampler whose every draw makes one batch. It may be endless, and have no length."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def draws_lists(loader: DataLoader) -> bool:
    """Whether it makes a batch from a list of indices, and not from one."""
    return loader.batch_sampler is not None or isinstance(next(iter(loader.sampler), None), (list, np.ndarray, Tensor))


def filled(kept: list[Key], places: Iterable[bool]) -> list[Key]:
    """`kept` where `places` is True, and repeats of it elsewhere. A recurrent model needs samples to stay in place."""
    own, spare = iter(kept), cycle(kept)
    return [next(own if place else spare) for place in places]


class Epochs:
    """An iterable of known length that is made anew for each epoch."""

    def __init__(self, make: Callable[[int], Iterable[Batch]], length: int, original: object = None) -> None:
        self.make, self.length, self.original, self.epoch = make, length, original, 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        self.epoch += 1
        yield from self.make(self.epoch)

    def __getattr__(self, name: str) -> object:
        """Hooks read `trainer.train_dataloader.dataset` and the like."""
        if name in SHOWN:
            return getattr(self.original, name)
        raise AttributeError(name)
