"""What a plan sees in the user's data: the rows that a request would forget, and whether it could be checked."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import Batch, leaves
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.loaders import open_sources, rows_of
from lightning_amnesia.samples.rebatching import size_of
from lightning_amnesia.samples.source import Selection, Source
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import unmeasurable
from lightning_amnesia.training.held_out import HeldOut
from lightning_amnesia.training.job import Data
from lightning_amnesia.training.validation import check_validation, first_loader, validation_data

_MOST = 1000


class PlannedData:
    """The training data, opened for the samples of a plan."""

    def __init__(
        self,
        store: DeltaStore,
        samples: Footprint,
        named: list[Id],
        model: LightningModule | None,
        data: Data,
        ids: SampleIds,
    ) -> None:
        self.store, self.samples, self.numbers = store, samples, samples.numbers[:_MOST]
        ids = finding.sample_ids(model, data, ids, store)
        transaction = Transaction(store.path, DeltaStore(store.path).manifest)
        self.selection = Selection(ids, transaction, set(), np.arange(0), None, False, self.numbers, named)
        given = finding.prepared(data).train_dataloader() if finding.is_datamodule(data) else data
        is_combined = hasattr(given, "flattened")
        self.loaders = cast(CombinedLoader, given) if is_combined else CombinedLoader(given, "max_size_cycle")

    @cached_property
    def source(self) -> Source:
        return open_sources(self.loaders, self.selection)[0]

    @cached_property
    def present(self) -> list[int]:
        """Those of the samples that the loader can still draw."""
        return np.setdiff1d(self.numbers, self.source.gather(self.numbers)).tolist()

    def rows(self) -> dict[Id, object]:
        """Return the rows as the base dataset gives them, or as batches of one if the ids are in the batches.

        Absent ones are left out.
        """
        if self.selection.ids.ids_from_batch is None:
            found = rows_of(self.loaders.flattened, self.selection, self.numbers)
        else:
            batches = (batch for _, batch in self.source.batches_of(self.present))
            found = dict(zip(self.present, batches, strict=True))
        pairs = zip(self.samples.ids, self.numbers.tolist(), strict=False)
        return {key: found[number] for key, number in pairs if number in found}

    def was_trained_on(self, validation: Iterable[Batch]) -> bool:
        held_out, store = HeldOut(validation, self.source, self.selection.transaction), self.store
        held_out.without(set(), ([], []), store.index.seen(self.samples.lineage, store.registry.size), [])
        return held_out.was_trained


def obstacles_to_checks(
    store: DeltaStore,
    model: LightningModule | None,
    data: Data | None,
    validation: Data | None,
    opened: PlannedData | None,
) -> Iterator[str]:
    """Yield what the samples' rows, and the validation data that a request would find, lack for its checks."""
    check_validation(validation)
    if opened and not opened.samples.combines and not opened.present:
        yield unmeasurable.SAMPLES_GONE
    last = trainers.attached_trainer(model) if model else None
    owners = data, last and trainers.datamodule_of(last)
    last_loaders = finding.validation_loaders(model) if model else None
    loader = first_loader(validation_data(validation, owners, last_loaders, model))
    if loader is None:
        if model or not store.manifest.training.validated:  # or else the model may bring its own
            yield unmeasurable.NO_VALIDATION
    elif opened and opened.was_trained_on(loader):
        yield unmeasurable.VALIDATION_WAS_TRAINED
    elif not _has_enough_targets(loader):
        yield unmeasurable.TOO_LITTLE_VALIDATION


def _has_enough_targets(loader: Iterable[Batch]) -> bool:
    """Count a batch's samples, or the entries of its largest integer tensor, which may be tokens or pixels' labels."""
    count = 0
    with isolate_rng(0, loader):
        for batch in islice(loader, defaults.FEWEST_TARGETS):
            labels = (
                each.numel() for each in leaves(batch) if isinstance(each, Tensor) and not each.is_floating_point()
            )
            count += max(size_of(batch) or 1, max(labels, default=0))
            if count >= defaults.FEWEST_TARGETS:
                return True
    return False
