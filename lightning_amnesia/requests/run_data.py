"""A run's training and validation data, opened outside any Trainer."""

from dataclasses import replace

import numpy as np
from lightning.pytorch import LightningModule

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import isolate_rng, namespace_of
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.loaders import open_sources
from lightning_amnesia.samples.source import Selection
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Subject
from lightning_amnesia.store.standing import barred_samples
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.held_out import HeldOut
from lightning_amnesia.training.job import Data
from lightning_amnesia.training.validation import check_validation, first_loader, validation_data


class RunData:
    """A run's training and validation data outside any Trainer."""

    def __init__(
        self, store: DeltaStore, model: LightningModule, data: Data | None, validation: Data | None, ids: SampleIds
    ) -> None:
        self.store, self.model, self.ids = store, model, finding.sample_ids(model, data, ids, store)
        self.owner = finding.training_data(model, data, self.ids)
        loader, combine = finding.training_loaders(model, self.owner, self.ids), namespace_of(model).utilities
        self.is_set_up = finding.is_set_up(model, self.owner)
        self._standing = standing_of(store.manifest)
        self.barred, self._transaction = (
            barred_samples(store.manifest, store.registry, self._standing),
            Transaction(store.path, store.manifest),
        )
        selection = Selection(self.ids, self._transaction, self.barred, np.arange(0), None, False, np.arange(0), [])
        combined = loader if isinstance(loader, combine.CombinedLoader) else combine.CombinedLoader(loader)
        self.source, *others = open_sources(combined, selection)
        if others:
            raise RequestError("An audit scores single samples, so it needs a single loader.")
        check_validation(validation)
        last = trainers.attached_trainer(model)
        owners = self.owner, last and trainers.datamodule_of(last)
        self.validation = first_loader(validation_data(validation, owners, finding.validation_loaders(model), model))

    def held_out(self) -> HeldOut:
        if self.validation is None:
            raise RequestError("An audit compares with unseen samples. Pass a loader of them as `validation`.")
        return HeldOut(self.validation, self.source, self._transaction)


def with_validation_named(
    store: DeltaStore,
    model: LightningModule,
    subject: Subject,
    data: Data | None,
    validation: Data | None,
    ids: SampleIds,
) -> Subject:
    """For a request that trains nothing, and so needs no data. If it cannot look, the subject stays as it is."""
    try:
        with isolate_rng():
            found = RunData(DeltaStore(store.path), model, data, validation, ids).held_out().among(subject)
    except Exception:  # the certificate then says that this is not covered
        return subject
    return replace(subject, in_validation=found)
