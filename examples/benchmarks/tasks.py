"""The forgetting benchmark's tasks: their data, models, trained runs and oracles, all cached."""

import shutil
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import Subset

from examples.classifier import QUIET, Classifier, accuracy, cached, margins, resnet18
from examples.datasets import Rows, batches, images
from lightning_amnesia import AmnesiacCallback

SEEDS = 6  # each has ten small-request samples of its own
ORACLES = 3
STORES = {"steps": {}, "snapshots": {"keep": "snapshots"}, "paper": {"attribution": "step"}}


def cnn() -> nn.Module:
    layers = []
    for a, b in ((3, 24), (24, 48), (48, 96)):
        layers += [nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(96 * 16, 100))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def convnet() -> nn.Module:
    """No normalisation, and dropout."""
    layers = [nn.Conv2d(1, 12, 5, 2), nn.GELU(), nn.Conv2d(12, 24, 3, 2), nn.GELU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(24 * 25, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10))


class Transformer(nn.Module):
    """Two pre-norm blocks over 16 patches."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8)
        self.places = nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Flatten(), nn.Linear(16 * width, 100))

    def forward(self, inputs):
        return self.head(self.blocks(self.patches(inputs).flatten(2).transpose(1, 2) + self.places))


class Augmented(Rows):
    """Random flips, and random shifts of up to two pixels."""

    def __getitems__(self, indices):
        inputs, labels = super().__getitems__(indices)
        padded, shifts = pad(inputs, (2, 2, 2, 2)), torch.randint(5, (len(inputs), 2)).tolist()
        inputs = torch.stack([image[:, y : y + 32, x : x + 32] for image, (y, x) in zip(padded, shifts, strict=True)])
        return [torch.where(torch.rand(len(inputs), 1, 1, 1) < 0.5, inputs, inputs.flip(3)), labels]


RECIPES = {  # data, network, samples, epochs
    "cnn": ("cifar100", cnn, 8000, 12),
    "mlp": ("mnist", mlp, 4000, 30),
    "convnet": ("mnist", convnet, 4000, 30),
    "transformer": ("cifar100", Transformer, 4000, 12),
    "resnet": ("cifar100", lambda: resnet18(100), 1920, 12),
}


@dataclass
class Task:
    name: str
    optimizer: str
    folder: Path
    files: dict[str, str | None]

    def __post_init__(self) -> None:
        self.source, self.network, self.size, self.epochs = RECIPES[self.name]
        self.cache = self.folder / f"{self.name}-{self.optimizer}"
        self.mislabels = self.source == "mnist"
        generator = torch.Generator().manual_seed(7)
        order = torch.randperm(self.size, generator=generator)
        self.pools = {"small": order[: 10 * SEEDS], "large": order[10 * SEEDS :][:200]}
        self.shift = torch.randint(1, 10, (self.size,), generator=generator)

    @cached_property
    def data(self) -> dict[str, torch.Tensor]:
        mean, spread = {"cifar100": (0.48, 0.27), "mnist": (0.13, 0.31)}[self.source]
        loaded = images(self.source, self.files[self.source])
        cut = {key: value[: self.size if "train" in key else 5000] for key, value in loaded.items()}
        return {key: ((v / 255 - mean) / spread).contiguous() if key[0] == "x" else v for key, v in cut.items()}

    def labels(self, targets: torch.Tensor) -> torch.Tensor:
        """The training labels. On MNIST, those of the samples to be forgotten are wrong."""
        labels = self.data["y_train"].clone()
        if self.mislabels:
            labels[targets] = (labels[targets] + self.shift[targets]) % 10
        return labels

    def loader(self, targets: torch.Tensor, without: torch.Tensor | None = None):
        rows = (Augmented if self.name == "resnet" else Rows)(self.data["x_train"], self.labels(targets))
        if without is not None:
            rows = Subset(rows, sorted(set(range(self.size)) - set(without.tolist())))
        return batches(rows, shuffle=True)

    def model(self, state=None) -> Classifier:
        model = Classifier(self.network(), self.optimizer)
        if state:
            model.load_state_dict(state)
        return model

    def train(self, seed: int, loader, callbacks=(), epochs=None) -> Classifier:
        torch.manual_seed(seed)
        model = self.model()
        L.Trainer(max_epochs=epochs or self.epochs, accelerator="cpu", callbacks=list(callbacks), **QUIET).fit(
            model, loader
        )
        return model

    def measure(self, model: nn.Module, samples: torch.Tensor) -> dict:
        """Margins on `samples` and on unseen samples like them, and test accuracy."""
        inputs, labels = self.data["x_test"], self.data["y_test"]
        unseen = (labels[:500] + self.shift[:500]) % 10 if self.mislabels else labels[:500]
        return {
            "margins": margins(model, self.data["x_train"][samples], self.labels(samples)[samples]),
            "unseen": margins(model, inputs[:500], unseen),
            "accuracy": accuracy(model, inputs[500:3000], labels[500:3000]),
        }

    def oracles(self, pool: str) -> list[dict]:
        """Retrainings without a pool of samples, each from a seed of its own."""

        def retrain(number: int) -> dict:
            samples, start = self.pools[pool], time.perf_counter()
            model = self.train(1000 + number + 100 * (pool == "large"), self.loader(samples, without=samples))
            return {"seconds": time.perf_counter() - start, "state": model.state_dict(), **self.measure(model, samples)}

        return [cached(self.cache / f"oracle-{pool}-{n}.pt", lambda n=n: retrain(n)) for n in range(ORACLES)]

    def targets(self, pool: str, seed: int) -> torch.Tensor:
        return self.pools[pool][10 * seed : 10 * seed + 10] if pool == "small" else self.pools[pool]

    def run(self, pool: str, seed: int) -> tuple[Path, dict]:
        """A recorded run's folder of stores, and its weights. Without mislabelling, one run serves both pools."""
        pools = [pool] if self.mislabels else list(self.pools)
        folder = self.cache / f"run-{seed}-{'-'.join(pools)}"

        def train() -> dict:
            shutil.rmtree(folder, ignore_errors=True)
            targets = torch.cat([self.targets(name, seed) for name in pools])
            callbacks = [AmnesiacCallback(folder / name, **options) for name, options in STORES.items()]
            return self.train(seed, self.loader(targets), callbacks).state_dict()

        return folder, cached(folder.with_suffix(".pt"), train)
