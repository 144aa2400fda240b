"""Shadow models, trained once and cached, that serve the paper's attack and LiRA."""

import os
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from tqdm.auto import tqdm

from lightning_amnesia.audits.fitting import fit_quietly
from lightning_amnesia.audits.intervals import all_finite
from lightning_amnesia.audits.membership import (
    OFFLINE_THRESHOLD,
    Attack,
    attack_network,
    fit_attack_network,
    offline_lira,
    online_lira,
    rate_attack,
)
from lightning_amnesia.audits.observation import Outputs, Samples, check_model, device_for, hold, keys_of, observe
from lightning_amnesia.audits.shadow_cache import ShadowCache, describe, describe_model, digest
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store.disk import local_path

Model = TypeVar("Model", bound=nn.Module)
# Changing these Trainer options does not invalidate the cache.
_NOT_RECIPE = ("accelerator", "default_root_dir", "enable_model_summary", "enable_progress_bar", "logger")


class ShadowModels:
    """Models trained like the audited one, each on a random half of a pool of samples.

    They come in pairs with opposite halves, so every sample is in exactly half of them. They are trained on first
    use, or by `fit()`, and an interrupted run resumes at the next model. They have learnt the pool's samples, so
    delete the cache when the audit is done.

    Args:
        make_model: returns a new, untrained model.
        data: the pool, without random augmentation: a Dataset, or a DataLoader whose dataset, batch size and
            `collate_fn` are used. LiRA is strongest when the pool holds the forget and the unseen samples.
        cache: a folder for this pool and recipe alone.
        count: the number of shadows: even, and at least 4. It can be raised later.
        trainer_kwargs: arguments for each shadow's Trainer, with `max_epochs` or `max_steps`.
        train: `train(model, loader)`, which trains in place, instead of `trainer_kwargs`.
        augmented: the pool's samples in the same order, as training should see them.
        batch_size: by default that of `data`, or 64.
        predict: as for `audit`.
        recipe: any text. Change it whenever you change a setting that the cache cannot see, such as a global variable.
    """

    def __init__(
        self,
        make_model: Callable[[], Model],
        data: Dataset | DataLoader,
        *,
        cache: str | os.PathLike[str],
        count: int = 16,
        trainer_kwargs: Mapping[str, object] | None = None,
        train: Callable[[Model, DataLoader], object] | None = None,
        augmented: Dataset | None = None,
        batch_size: int | None = None,
        predict: Predict | None = None,
        recipe: str = "",
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise AmnesiaError("`make_model` is not a factory. Pass a function that returns a new, untrained model.")
        if not isinstance(count, int) or count < 4 or count % 2:
            raise AmnesiaError(f"count is {count}. Shadows come in pairs: pass an even number, 4 or more.")
        if train is not None and trainer_kwargs is not None:
            raise AmnesiaError("Both `train` and `trainer_kwargs` are given. Pass one of them.")
        if train is None and not {"max_epochs", "max_steps"} & set(trainer_kwargs or ()):
            raise AmnesiaError('Shadows need a length of training. Pass trainer_kwargs={"max_epochs": N}, or `train`.')
        loader = data if isinstance(data, DataLoader) else None
        pool = data.dataset if isinstance(data, DataLoader) else data
        if isinstance(pool, IterableDataset) or not isinstance(pool, Sized) or len(pool) < 4:
            raise AmnesiaError("`data` cannot be split in halves. Pass a map-style Dataset of 4 or more samples.")
        if isinstance(augmented, Sized) and len(augmented) != len(pool):
            raise AmnesiaError("`augmented` and `data` differ in length. Pass the same samples in the same order.")
        self._pool: Dataset = pool
        self._size = len(pool)
        self._training_pool = self._pool if augmented is None else augmented
        self._batch_size = batch_size or getattr(loader, "batch_size", None) or 64
        self._collate = loader.collate_fn if loader is not None and loader.batch_sampler is not None else None
        self._drop_last = getattr(loader, "drop_last", False)
        self._workers = getattr(loader, "num_workers", 0)
        self.path = local_path(cache, AmnesiaError)
        self.count = count
        self.predict = predict
        self.make_model: Callable[[], nn.Module] = make_model
        self.train: Callable[..., object] | None = train
        self.trainer_kwargs = dict(trainer_kwargs or {})
        self.recipe = recipe
        self.seed = seed
        self.progress = progress
        self._networks: dict[int, nn.Module] = {}  # the attack network of each class
        self._outside_pool: dict[int, np.ndarray] = {}  # by a sample's key, every shadow's margin on it

    def fit(self) -> "ShadowModels":
        """Train the shadows that the cache lacks."""
        cache = self._cache
        missing = [i for i in range(self.count) if not (cache.has(f"weights-{i}") and cache.has(f"outputs-{i}"))]
        for index in tqdm(missing, "Training shadow models", disable=not (self.progress and missing)):
            model = self.model(index) if cache.has(f"weights-{index}") else self._train(index)
            pool = DataLoader(self._pool, self._batch_size, collate_fn=self._collate)
            setup = Setup.of(model, device=device_for(model, None))
            samples, outputs = self._observe("the pool", pool, model, softmax=True, setup=setup)
            if not all_finite([outputs.margin]):
                raise AmnesiaError(f"Shadow model {index} gives NaN or infinite scores. Check the data and the recipe.")
            arrays = {"margin": outputs.margin, "softmax": outputs.softmax, "labels": samples.labels}
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
            cache.save(f"weights-{index}", model.state_dict())
            cache.save(f"outputs-{index}", tensors)
        return self

    def model(self, index: int) -> nn.Module:
        """Return a trained shadow, loaded from the cache."""
        if not 0 <= index < self.count:
            raise AmnesiaError(f"There is no shadow {index}. Pass 0 to {self.count - 1}.")
        if not self._cache.has(f"weights-{index}"):
            self.fit()
        with isolate_rng(self.seed):
            model = self.make_model()
        model.load_state_dict(self._cache.load(f"weights-{index}"))
        return model

    @cached_property
    def membership(self) -> np.ndarray:
        """Booleans of shape (shadows, pool): whether each shadow trains on each sample."""
        size = self._size
        halves = [np.random.default_rng([self.seed, i]).permutation(size) < size // 2 for i in range(self.count // 2)]
        return np.stack([side for half in halves for side in (half, ~half)])

    def shadow_attack(
        self, model: nn.Module, *, forget: Iterable[Batch], unseen: Iterable[Batch], confidence: float = 0.95
    ) -> Attack:
        """Run the paper's attack on `model`. After the first call it costs one pass over `forget` and `unseen`."""
        check_model("model", model)
        forget_scores = self.shadow_scores(*self._observe("forget", forget, model, softmax=True))
        unseen_scores = self.shadow_scores(*self._observe("unseen", unseen, model, softmax=True))
        return rate_attack("shadow", forget_scores, unseen_scores, threshold=0.0, alpha=1 - confidence)

    def lira(
        self, model: nn.Module, *, forget: Iterable[Batch], unseen: Iterable[Batch], confidence: float = 0.95
    ) -> Attack:
        """Run LiRA on `model`. After the first call it costs one pass over `forget` and `unseen`."""
        check_model("model", model)
        forget = hold("forget", forget)
        unseen = hold("unseen", unseen)
        forget_samples, forget_outputs = self._observe("forget", forget, model)
        unseen_samples, unseen_outputs = self._observe("unseen", unseen, model)
        keys = self.prepare(forget + unseen, [forget_samples, unseen_samples])
        online = bool(self.holds(keys).all())
        scores = self.lira_scores(keys, np.concatenate([forget_outputs.margin, unseen_outputs.margin]), online)
        size = len(forget_outputs.margin)
        return rate_attack("lira", scores[:size], scores[size:], 0.0 if online else OFFLINE_THRESHOLD, 1 - confidence)

    def _observe(
        self, name: str, batches: Iterable[Batch], model: nn.Module, softmax: bool = False, setup: Setup | None = None
    ) -> tuple[Samples, Outputs]:
        samples, (outputs,) = observe(
            name, batches, [model], self.predict, softmax=softmax, progress=self.progress, setup=setup
        )
        return samples, outputs

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that are in the pool, given their content hashes."""
        return np.isin(keys, self._keys)

    def prepare(self, batches: list[Batch], samples: list[Samples]) -> np.ndarray:
        """Return the samples' content hashes, and have the shadows score any new samples from outside the pool."""
        known = [each.keys for each in samples if each.keys is not None]
        if len(known) < len(samples):
            raise AmnesiaError("LiRA recognises samples by their tensors, and a batch has none. Collate to tensors.")
        keys = np.concatenate(known)
        self.fit()
        if any(key not in self._outside_pool for key in keys[~self.holds(keys)].tolist()):
            margins = []
            for index in tqdm(range(self.count), "Scoring with shadow models", disable=not self.progress, delay=2):
                _, (outputs,) = observe("samples", batches, [self.model(index)], self.predict)
                margins.append(outputs.margin)
            self._outside_pool.update(zip(keys.tolist(), np.stack(margins, 1), strict=True))
        return keys

    def lira_scores(self, keys: np.ndarray, margin: np.ndarray, online: bool) -> np.ndarray:
        """Return LiRA's scores for samples that `prepare` has seen.

        For each sample, one shadow of every pair counts as trained on it, and the other as not.
        """
        row_of = {key: row for row, key in enumerate(self._keys.tolist())}
        pool = self._outputs["margin"]
        margins = np.stack([pool[:, row_of[k]] if k in row_of else self._outside_pool[k] for k in keys.tolist()], 1)
        # Outside the pool, too, the choice within each pair varies by sample, so that no one shadow biases the scores.
        rows = [row_of.get(key, key % len(self._keys)) for key in keys.tolist()]
        first_has = self.membership[::2][:, rows]
        inside = np.where(first_has, margins[::2], margins[1::2])
        outside = np.where(first_has, margins[1::2], margins[::2])
        return online_lira(margin, inside, outside) if online else offline_lira(margin, outside)

    def shadow_scores(self, samples: Samples, outputs: Outputs) -> np.ndarray:
        """Return each sample's logit from the attack network of its class."""
        if samples.labels is None or outputs.softmax is None or "softmax" not in self._outputs:
            raise AmnesiaError("The paper's attack needs logits and one class per sample. Use lira() for other tasks.")
        if outputs.softmax.shape[1] != self._outputs["softmax"].shape[2]:
            raise AmnesiaError("The model and the shadows differ in their number of classes. Check `make_model`.")
        scores = np.empty(len(samples.labels))
        labels = np.unique(samples.labels).tolist()
        for label in tqdm(labels, "Fitting attack networks", disable=not self.progress, delay=2, leave=False):
            rows = samples.labels == label
            network = self._network(int(label))
            with torch.no_grad():
                scores[rows] = network(torch.from_numpy(outputs.softmax[rows]))[:, 0].numpy()
        return scores

    def _network(self, label: int) -> nn.Module:
        """Return the attack network of a class. It is trained on first use, and cached."""
        if label not in self._networks:
            name = f"attack-{self.count}-{label}"
            softmax = self._outputs["softmax"]
            rows = self._outputs["labels"][0] == label
            if not rows.any():
                raise AmnesiaError(f"The shadows' pool has no sample of class {label}. Add some to `data`.")
            with isolate_rng(self.seed + label):
                if self._cache.has(name):
                    network = attack_network(softmax.shape[2])
                    network.load_state_dict(self._cache.load(name))
                else:
                    member = torch.from_numpy(self.membership[:, rows]).flatten()
                    network = fit_attack_network(torch.from_numpy(softmax[:, rows]).flatten(0, 1), member)
                    self._cache.save(name, network.state_dict())
            self._networks[label] = network
        return self._networks[label]

    def _train(self, index: int) -> nn.Module:
        half = Subset(self._training_pool, np.flatnonzero(self.membership[index]).tolist())
        ends_with_one = len(half) > 1 and len(half) % self._batch_size == 1  # BatchNorm cannot train on one sample
        # Avoid the small seeds that people choose: with the audited model's seed, a shadow would resemble it.
        seed = int(np.random.default_rng([self.seed, index, 1]).integers(2**31))
        with isolate_rng(seed), torch.enable_grad():
            model = self.make_model()
            loader = DataLoader(
                half,
                self._batch_size,
                shuffle=True,
                collate_fn=self._collate,
                drop_last=self._drop_last or ends_with_one,
                num_workers=self._workers,
            )
            if self.train is None:
                fit_quietly(model, loader, self.trainer_kwargs)
            else:
                self.train(model, loader)
        return model

    @cached_property
    def _outputs(self) -> dict[str, np.ndarray]:
        """The shadows' "margin", and for classifiers "softmax" and "labels", each of shape (shadows, pool, ...)."""
        self.fit()
        files = [self._cache.load(f"outputs-{index}") for index in range(self.count)]
        return {name: np.stack([file[name].numpy() for file in files]) for name in files[0]}

    @cached_property
    def _keys(self) -> np.ndarray:
        """The content hash of each sample in the pool."""
        keys = self._read_keys(self._pool, self._size, seed=0)
        head = Subset(self._pool, range(min(len(keys), 32)))
        if not np.array_equal(self._read_keys(head, len(head), seed=0), self._read_keys(head, len(head), seed=1)):
            raise AmnesiaError(
                "`data` gives different tensors each time it is read, so its samples cannot be recognised. "
                "Pass it without random augmentation, and the augmented dataset as `augmented`."
            )
        return keys

    def _read_keys(self, data: Dataset, size: int, seed: int) -> np.ndarray:
        keys = []
        with isolate_rng(seed):
            loader = DataLoader(data, self._batch_size, collate_fn=self._collate)
            batches = tqdm(loader, "Reading", disable=not self.progress, delay=2, leave=False)
            for index, batch in enumerate(batches):
                batch_keys = keys_of(batch, min(self._batch_size, size - index * self._batch_size))
                if batch_keys is None:
                    raise AmnesiaError("A batch of `data` has no tensor with a row per sample. Collate to tensors.")
                keys.append(batch_keys)
        return torch.cat(keys).numpy()

    @cached_property
    def _cache(self) -> ShadowCache:
        with isolate_rng(self.seed):
            model = self.make_model()
            check_model("make_model()", model)
            if self.make_model() is model:
                raise AmnesiaError("`make_model` returns the same model each time. Make it build a new one.")
        recipe = {
            "format": 1,
            "samples": len(self._keys),
            "data": digest(self._keys.tobytes()),
            "augmented": self._training_pool is not self._pool,
            "batches": [self._batch_size, self._drop_last],
            "trainer_kwargs": describe({k: v for k, v in self.trainer_kwargs.items() if k not in _NOT_RECIPE}),
            "train": describe(self.train),
            "predict": describe(self.predict),
            "recipe": self.recipe,
            "seed": self.seed,
        }
        return ShadowCache(self.path, recipe | describe_model(model))
