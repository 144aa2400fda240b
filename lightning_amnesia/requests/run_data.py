"""A run's training and validation data, opened outside any Trainer for a plan or an audit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.loaders import open_sources
from lightning_amnesia.samples.source import Selection, Source
from lightning_amnesia.store import manifest
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Subject
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.held_out import HeldOut


class RunData:
    """Finds the data as a request would, and opens each part when it is first used. It writes nothing."""

    def __init__(
        self,
        store: DeltaStore,
        model: LightningModule | None,
        data: Data | None,
        validation: Data | None,
        ids: SampleIds,
        requested: np.ndarray | None = None,
        named: Sequence[Id] = (),
    ) -> None:
        """`requested` are the samples of a planned request, and `named` those of them that it names by id."""
        finding.check_validation(validation)
        self.store = store
        self.model = model
        self.data = data
        self.requested = np.arange(0) if requested is None else requested
        self.excluded: set[int] = set()  # the samples that its sources leave out
        self._validation = validation
        self._given_ids = ids
        self._named = list(named)

    @cached_property
    def ids(self) -> SampleIds:
        return finding.sample_ids(self.model, self.data, self._given_ids, self.store)

    @cached_property
    def selection(self) -> Selection:
        return Selection(
            ids=self.ids,
            transaction=Transaction(self.store.path, manifest.load(self.store.path)),
            excluded=self.excluded,
            untrained=np.arange(0),
            known_safe=None,
            fixed_batches=False,
            requested=self.requested,
            named=self._named,
        )

    @cached_property
    def owner(self) -> Data | None:
        """The training loaders or the DataModule. None if the module makes its own loader."""
        return finding.training_data(self.model, self.data, self.ids) if self.model else self.data

    @cached_property
    def loaders(self) -> CombinedLoader:
        if finding.is_datamodule(self.owner):
            return finding.as_combined(finding.prepared(self.owner).train_dataloader(), self.model)
        if self.owner is not None:
            return finding.as_combined(self.owner, self.model)
        assert self.model, "a plan opens only the data that it was given"
        return finding.as_combined(self.model.train_dataloader(), self.model)

    @cached_property
    def sources(self) -> list[Source]:
        """The reader of each training loader."""
        return open_sources(self.loaders, self.selection)

    @cached_property
    def validation(self) -> Iterable[Batch] | None:
        """The given validation data, or else the DataModule's, the last Trainer's or the module's."""
        last_trainer = trainers.attached_trainer(self.model) if self.model else None
        last_datamodule = trainers.datamodule_of(last_trainer) if last_trainer else None
        last_loaders = finding.validation_loaders(self.model) if self.model else None
        return finding.validation_loader(self._validation, (self.data, last_datamodule), last_loaders, self.model)

    def held_out(self) -> HeldOut:
        if self.validation is None:
            raise RequestError("An audit compares with unseen samples. Pass a loader of them as `validation`.")
        return HeldOut(self.validation, self.sources[0], self.selection.transaction)


def with_validation_named(subject: Subject, run_data: RunData) -> Subject:
    """Return the subject, with `in_validation` filled in, for a request whose samples were never trained on.

    Such a request needs no data. If none can be read, the certificate says that validation was not looked at.
    """
    try:
        with isolate_rng():
            return replace(subject, in_validation=run_data.held_out().among(subject))
    except Exception:  # the user's loaders may fail in any way
        return subject
