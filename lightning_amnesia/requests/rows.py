"""The rows that a request would forget, for a person to look at first."""

from typing import cast

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader

from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, ids_or_column
from lightning_amnesia.samples.loaders import open_sources, rows_of
from lightning_amnesia.samples.source import Selection
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.ids import Id, Ids
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.job import Data

_MOST = 1000


def find_rows(
    store: DeltaStore,
    samples: Footprint,
    named: list[Id],
    model: LightningModule | None,
    data: Data,
    sample_ids: Ids | None,
    ids_from_batch: IdsFromBatch | None,
    check_data: bool,
) -> dict[Id, object]:
    """As the base dataset gives them, or as batches of one if the ids are in the batches. Absent ones are left out."""
    ids = SampleIds(ids_or_column(sample_ids), ids_from_batch, check_data=check_data)
    ids, numbers = finding.sample_ids(model, data, ids, store), samples.numbers[:_MOST]
    transaction = Transaction(store.path, DeltaStore(store.path).manifest)
    selection = Selection(ids, transaction, set(), np.arange(0), None, False, numbers, named)
    with isolate_rng():
        given = finding.prepared(data).train_dataloader() if finding.is_datamodule(data) else data
        combined = (
            cast(CombinedLoader, given) if hasattr(given, "flattened") else CombinedLoader(given, "max_size_cycle")
        )
        if ids.ids_from_batch is None:
            found = rows_of(combined.flattened, selection, numbers)
        else:
            source = open_sources(combined, selection)[0]
            present = np.setdiff1d(numbers, source.gather(numbers)).tolist()
            found = {number: batch for number, (_, batch) in zip(present, source.batches_of(present), strict=True)}
    return {key: found[number] for key, number in zip(samples.ids, numbers.tolist(), strict=False) if number in found}
