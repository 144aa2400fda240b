"""A small task that a network memorises, and models trained on it in real Trainers."""

from copy import deepcopy
from functools import cache

import lightning as L
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 40, 4
QUIET = dict(
    accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
)


class Network:
    def __init__(self, outputs=CLASSES, lr=0.02):
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(nn.Linear(FEATURES, 96), nn.ReLU(), nn.Linear(96, outputs))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        x, y = batch
        return functional.mse_loss(self(x)[:, 0], y) if y.is_floating_point() else functional.cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Classifier(Network, L.LightningModule):
    pass


def draw(size, seed, signal=1.2):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (size,), generator=generator)
    return torch.randn(size, FEATURES, generator=generator) + signal * functional.one_hot(y, FEATURES), y


RETAIN, FORGET, UNSEEN = draw(500, 1), draw(300, 2), draw(700, 3)


def join(*parts):
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def pick(data, rows):
    return tuple(column[rows] for column in data)


def loader(data, **options):
    return DataLoader(TensorDataset(*data), batch_size=256, **options)


def sets(forget=FORGET, retain=RETAIN, unseen=UNSEEN):
    return {"forget": [forget], "retain": [retain], "unseen": [unseen], "progress": False}


def train(data, seed, steps=50, make=Classifier):
    torch.manual_seed(seed)
    model = make()
    L.Trainer(max_epochs=1, **QUIET).fit(model, DataLoader([data] * steps, batch_size=None))
    return model


@cache
def untouched():
    return train(join(RETAIN, FORGET), 0)


@cache
def retrained(seed=1):
    return train(RETAIN, seed)


def ascend(model, forget, keep, steps=40):
    """Gradient ascent on `forget`, with descent on `keep`."""
    model = deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        ascent = functional.cross_entropy(model(forget[0]), forget[1], reduction="none").clamp(max=15).mean()
        (3 * functional.cross_entropy(model(keep[0]), keep[1]) - 2 * ascent).backward()
        optimizer.step()
    return model


def margins(model, data):
    """One sample at a time, from the definition."""
    with torch.no_grad():
        rows = model(data[0]).double()
    pairs = zip(rows, data[1].tolist(), strict=True)
    return torch.stack([row[y] - torch.cat([row[:y], row[y + 1 :]]).exp().sum().log() for row, y in pairs]).numpy()


def pairwise_auc(members, others):
    return ((members[:, None] > others) + 0.5 * (members[:, None] == others)).mean()
