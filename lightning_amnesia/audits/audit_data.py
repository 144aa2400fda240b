"""The three sets of an audit, taken from a run's own data by what its store knows."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch
from lightning.pytorch import LightningModule

from lightning_amnesia.audits.observation import device_for, hold
from lightning_amnesia.errors import RequestError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.sets import depends_on_batch
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.requests.run_data import RunData
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.samples.rebatching import Pool, concatenated, pool_of, size_of
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.standing import barred_names, barred_samples
from lightning_amnesia.training import data as finding

RETAINED = 500  # samples that are audited beside the forgotten ones
_UNSEEN = 4000  # samples
_UNSEEN_BATCHES = 100  # if they cannot be batched anew


class AuditData(RunData):
    """Draws the forget, retain and unseen sets of an audit from a run's own data."""

    def __init__(
        self, store: DeltaStore, model: LightningModule, data: Data | None, validation: Data | None, ids: SampleIds
    ) -> None:
        super().__init__(store, model, data, validation, ids)
        self.model: LightningModule = model
        self._standing = standing_of(store.manifest)
        self.barred = self.excluded = barred_samples(store.manifest, store.registry, self._standing)
        self.source, *others = self.sources
        if others:
            raise RequestError("An audit scores single samples, so it needs a single loader.")
        self.is_set_up = finding.is_set_up(model, self.owner)

    def unseen(self, seen: np.ndarray) -> Iterable[Batch]:
        names = barred_names(self.store.manifest, self._standing)
        if (left := self.held_out().without(self.barred, names, seen, [])) is None:
            raise RequestError("All of `validation` has been forgotten. Pass other unseen samples.")
        return left

    def trained(self, seen: np.ndarray, chance: np.random.Generator) -> np.ndarray:
        """The retained samples that were trained on and may be in the data, shuffled."""
        pool = chance.permutation(np.setdiff1d(np.flatnonzero(seen), list(self.barred)))
        return pool[np.isin(pool, self.source.present())] if self.source.pass_length() is not None else pool

    def gathered(self, forget: np.ndarray, retain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As far as the data has them."""
        missing = self.source.gather(np.concatenate([forget, retain]))
        return forget[~np.isin(forget, missing)], retain[~np.isin(retain, missing)]

    def setup(self, precision: str | None = None) -> Setup:
        run, loader = self.store.manifest.training, self.source.original
        device = device_for(self.model, "cuda" if run.device == "cuda" and torch.cuda.is_available() else None)
        datamodule = self.owner if finding.is_datamodule(self.owner) else None
        with isolate_rng(0, loader):
            size = getattr(loader, "batch_size", None) or size_of(next(iter(loader), None))
        precision = precision or run.precision
        return Setup.of(self.model, datamodule=datamodule, precision=precision, batch_size=size, device=device)

    def sets(
        self, forget: np.ndarray, retain: np.ndarray, unseen: Iterable[Batch], setup: Setup, predict: Predict | None
    ) -> tuple[dict[str, list[Batch]], bool]:
        """In whole batches of the run's size where the data allows, and whether their scores can be compared."""

        def pool(numbers: np.ndarray) -> Pool:
            return Pool(len(numbers), lambda places: concatenated(self.batches(numbers[places])))

        with isolate_rng(0, unseen):
            probes = pool_of(unseen, _UNSEEN)
        if probes and setup.batch_size:
            size = min(setup.batch_size, probes.count, len(forget) + len(retain))
            whole = {
                "forget": list(pool(np.concatenate([forget, retain])).batches(size, len(forget))),
                "retain": list(pool(np.concatenate([retain, forget])).batches(size, len(retain))),
                "unseen": list(probes.batches(size)),
            }
            if all(held.batch is not None for batches in whole.values() for held in batches):
                return whole, True
        sets = {"forget": self.batches(forget), "retain": self.batches(retain)}
        sets["unseen"] = hold("validation", islice(unseen, _UNSEEN_BATCHES))
        firsts = [batch for batches in sets.values() for batch in batches[:1]]
        return sets, not depends_on_batch(firsts, self.model, predict, setup)

    def batches(self, numbers: np.ndarray) -> list[Batch]:
        return [batch for _, batch in self.source.batches_of(numbers.tolist())]

    def for_audit(self, numbers: np.ndarray) -> dict[str, object]:
        """The arguments of `audit` for these samples."""
        store, setup = self.store, self.setup()
        seen = store.index.seen(np.arange(store.manifest.steps), store.registry.size)
        pool = self.trained(seen, np.random.default_rng(0))
        forget, retain = self.gathered(numbers, pool[~np.isin(pool, numbers)][:RETAINED])
        if not len(forget) or not len(retain):
            raise RequestError("`data` no longer has the samples. Audit before you delete them, or pass an older copy.")
        sets = {"forget": self.batches(forget), "retain": self.batches(retain)}
        sets["unseen"] = hold("validation", islice(self.unseen(seen), _UNSEEN_BATCHES))
        datamodule = self.owner if finding.is_datamodule(self.owner) else None
        precision = store.manifest.training.precision
        return {**sets, "datamodule": datamodule, "precision": precision, "batch_size": setup.batch_size}
