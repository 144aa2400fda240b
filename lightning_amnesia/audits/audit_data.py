"""The forget, retain and unseen sets of an audit, taken from a run's own data."""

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

RETAINED = 500  # the number of retained samples that are audited beside the forgotten ones
_UNSEEN_SAMPLES = 4000
_UNSEEN_BATCHES = 100  # the limit where the loader's own batches are used


class AuditData(RunData):
    """Draws the forget, retain and unseen sets of an audit from a run's own data."""

    def __init__(
        self, store: DeltaStore, model: LightningModule, data: Data | None, validation: Data | None, ids: SampleIds
    ) -> None:
        super().__init__(store, model, data, validation, ids)
        self.model: LightningModule = model
        self._standing = standing_of(store.manifest)
        self.excluded = barred_samples(store.manifest, store.registry, self._standing)
        self.source, *others = self.sources
        if others:
            raise RequestError("An audit scores single samples, so it needs a single loader.")
        self.is_set_up = finding.is_set_up(model, self.owner)
        self._datamodule = self.owner if finding.is_datamodule(self.owner) else None

    def unseen(self, seen: np.ndarray) -> Iterable[Batch]:
        """Return the validation data without forgotten samples, and without those that `seen` marks as trained on."""
        names = barred_names(self.store.manifest, self._standing)
        if (left := self.held_out().without(self.excluded, names, seen, [])) is None:
            raise RequestError("All of `validation` has been forgotten. Pass other unseen samples.")
        return left

    def trained(self, seen: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return the numbers of the retained samples that were trained on and may still be in the data, shuffled."""
        numbers = generator.permutation(np.setdiff1d(np.flatnonzero(seen), list(self.excluded)))
        if self.source.pass_length() is None:  # which samples it has is not known in advance
            return numbers
        return numbers[np.isin(numbers, self.source.present())]

    def gathered(self, forget: np.ndarray, retain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find both sets of samples in the data, and return them without any that are missing."""
        missing = self.source.gather(np.concatenate([forget, retain]))
        return forget[~np.isin(forget, missing)], retain[~np.isin(retain, missing)]

    def setup(self, precision: str | None = None) -> Setup:
        """Return the device, precision and batch size with which to score the model. They follow the recorded run."""
        run = self.store.manifest.training
        loader = self.source.original
        device = device_for(self.model, "cuda" if run.device == "cuda" and torch.cuda.is_available() else None)
        with isolate_rng(0, loader):
            size = getattr(loader, "batch_size", None) or size_of(next(iter(loader), None))
        precision = precision or run.precision
        return Setup.of(self.model, datamodule=self._datamodule, precision=precision, batch_size=size, device=device)

    def sets(
        self, forget: np.ndarray, retain: np.ndarray, unseen: Iterable[Batch], setup: Setup, predict: Predict | None
    ) -> tuple[dict[str, list[Batch]], bool]:
        """Return the batches of the three sets, and whether scores can be compared between the sets.

        Where the data allows, all batches are filled to the same size, so that the size cannot affect a score.
        """

        def pool(numbers: np.ndarray) -> Pool:
            return Pool(len(numbers), lambda positions: concatenated(self._batches(numbers[positions])))

        with isolate_rng(0, unseen):
            probes = pool_of(unseen, _UNSEEN_SAMPLES)
        if probes and setup.batch_size:
            size = min(setup.batch_size, probes.count, len(forget) + len(retain))
            whole = {
                "forget": list(pool(np.concatenate([forget, retain])).batches(size, len(forget))),
                "retain": list(pool(np.concatenate([retain, forget])).batches(size, len(retain))),
                "unseen": list(probes.batches(size)),
            }
            if all(held.batch is not None for batches in whole.values() for held in batches):
                return whole, True
        sets = self._unfilled_sets(forget, retain, unseen)
        firsts = [batch for batches in sets.values() for batch in batches[:1]]
        return sets, not depends_on_batch(firsts, self.model, predict, setup)

    def _unfilled_sets(self, forget: np.ndarray, retain: np.ndarray, unseen: Iterable[Batch]) -> dict[str, list[Batch]]:
        """Return the three sets in batches as their loaders make them."""
        return {
            "forget": self._batches(forget),
            "retain": self._batches(retain),
            "unseen": hold("validation", islice(unseen, _UNSEEN_BATCHES)),
        }

    def _batches(self, numbers: np.ndarray) -> list[Batch]:
        return [batch for _, batch in self.source.batches_of(numbers.tolist())]

    def for_audit(self, numbers: np.ndarray) -> dict[str, object]:
        """Return the keyword arguments of `audit`, with the samples `numbers` as the forget set."""
        store = self.store
        setup = self.setup()
        seen = store.index.seen(np.arange(store.manifest.steps), store.registry.size)
        pool = self.trained(seen, np.random.default_rng(0))
        forget, retain = self.gathered(numbers, pool[~np.isin(pool, numbers)][:RETAINED])
        if not len(forget) or not len(retain):
            raise RequestError("`data` no longer has the samples. Audit before you delete them, or pass an older copy.")
        return {
            **self._unfilled_sets(forget, retain, self.unseen(seen)),
            "datamodule": self._datamodule,
            "precision": store.manifest.training.precision,
            "batch_size": setup.batch_size,
        }
