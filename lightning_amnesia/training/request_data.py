"""The data that a request was given or has found, and the samples in it that must stay out."""

from dataclasses import dataclass

import numpy as np

from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.source import Selection
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Subject
from lightning_amnesia.store.standing import barred_names, barred_samples
from lightning_amnesia.training.record import Record


@dataclass(frozen=True)
class Excluded:
    """The samples that a request must neither train nor validate on."""

    subject: Subject  # as the request named it
    numbers: set[int]  # this request's samples and those of all earlier ones
    names: tuple[list[Id], list[Id]]  # their ids and group labels, for rows that the store has never met
    untrained: np.ndarray  # samples that no step trained on, which a repair leaves out too
    known_safe: np.ndarray | None  # once a group is forgotten: by sample, whether we know that it is in no such group

    @classmethod
    def find(cls, store: DeltaStore, subject: Subject, samples: Footprint, exact: bool) -> "Excluded":
        registry = store.registry
        unvisited = store.index.unvisited(registry.size)
        known_safe = None
        if samples.groups or subject.absent_groups or store.forgotten_groups:
            known_safe = registry.groups.of_samples(registry.size) >= 0
            known_safe[np.setdiff1d(np.arange(registry.size), unvisited, assume_unique=True)] = True

        never_trained = [number for label in subject.absent_groups for number in registry.groups.get(label, ())]
        never_trained += registry.numbers([key for key in subject.absent_samples if key in registry]).tolist()
        standing = standing_of(store.manifest)
        numbers = barred_samples(store.manifest, registry, standing).union(samples.numbers.tolist(), never_trained)
        ids, labels = barred_names(store.manifest, standing)
        names = ids + subject.samples + subject.absent_samples, labels + subject.groups + subject.absent_groups
        return cls(subject, numbers, names, np.arange(0) if exact else unvisited, known_safe)


@dataclass
class RequestData:
    """The user's `data`, `validation` and sample ids, before a Trainer has opened them."""

    training: Data | None
    validation: Data | None
    ids: SampleIds
    excluded: Excluded
    last_validation: Data | None  # the validation loaders of the model's last Trainer
    is_set_up: bool  # a DataModule's `setup` has run, and a second call might split the data anew

    def __getstate__(self) -> dict[str, object]:
        """Leave the training data out of a pickle. A spawned process gets that from Lightning."""
        return vars(self) | {"training": None}

    def selection(self, record: Record) -> Selection:
        excluded = self.excluded
        return Selection(
            ids=self.ids,
            transaction=record.transaction,
            excluded=excluded.numbers,
            untrained=excluded.untrained,
            known_safe=excluded.known_safe,
            fixed_batches=record.fixed_batches,
            requested=record.samples.numbers,
            named=excluded.subject.samples,
        )
