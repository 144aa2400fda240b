"""Datasets as training scripts write them. Each item's third field lists the base rows that went into it."""

import random

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, default_collate, random_split

from tests.kit import dataset


class Base(Dataset):
    def __init__(self, size=48, first=0, seed=0):
        self.x, self.targets, _ = dataset(size, seed).tensors
        self.first = first

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.targets[index], [self.first + int(index)]


class InBatches(Base):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, *rest = self.inner[index]
        return x + 0.01 * torch.randn(8), *rest


class Reversed(Wrapper):
    def __getitem__(self, index):
        return self.inner[-1 - index + len(self)]


class Crops(Wrapper):
    def __len__(self):
        return 2 * len(self.inner)

    def __getitem__(self, index):
        x, *rest = self.inner[index // 2]
        return x * (1 + index % 2), *rest


class Batched(Wrapper):
    def __getitems__(self, indices):
        many = getattr(self.inner, "__getitems__", None)
        return many(indices) if many else [self.inner[index] for index in indices]


class Mixup(Wrapper):
    def __getitem__(self, index):
        (x, y, rows), (other, _, more) = self.inner[index], self.inner[random.randrange(len(self))]
        return 0.8 * x + 0.2 * other, y, rows + more


class PartnerFirst(Wrapper):
    """With a generator of its own."""

    def __init__(self, inner):
        self.inner, self.chance = inner, np.random.default_rng(0)

    def __getitem__(self, index):
        (other, _, more), (x, y, rows) = self.inner[int(self.chance.integers(len(self)))], self.inner[index]
        return 0.8 * x + 0.2 * other, y, rows + more


class SkipsDamaged(Wrapper):
    def __getitem__(self, index):
        try:
            item = self.inner[index]
            if index % 7 == 3:
                raise OSError("truncated file")
        except Exception:
            x, y, rows = self[(index + 1) % len(self)]
            return x, y, item[2] + rows
        return item


class Caches(Wrapper):
    def __init__(self, inner):
        self.inner, self.kept = inner, {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = self.inner[index]
        return self.kept[index]


class Closure(Dataset):
    def __init__(self, inner):
        self.size, self.get = len(inner), lambda index: inner[index]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index)


def part(inner):
    return random_split(inner, [0.85, 0.15], torch.Generator().manual_seed(1))[0]


def rotated(inner):
    return ConcatDataset([Subset(inner, range(5, len(inner))), Subset(inner, range(5))])


LAYERS = part, rotated, Wrapper, Reversed, Batched, Closure, Crops, Mixup, SkipsDamaged


def collate(items):
    return [*default_collate([item[:2] for item in items]), torch.tensor([row for item in items for row in item[2]])]
