"""MNIST and CIFAR-100, downloaded through torchvision or read from an .npz file."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

KEYS = ("x_train", "y_train", "x_test", "y_test")
DATA_HELP = "an .npz file of uint8 x_train, y_train, x_test, y_test (height, width, channel); default: download"


def images(name: str, file: str | Path | None = None) -> dict[str, torch.Tensor]:
    """uint8 images as (sample, channel, height, width), and long labels."""
    if file is None:
        from torchvision import datasets

        kind = {"mnist": datasets.MNIST, "cifar100": datasets.CIFAR100}[name]
        parts = [kind("runs/downloads", train=train, download=True) for train in (True, False)]
        arrays = dict(zip(KEYS, [np.asarray(a) for part in parts for a in (part.data, part.targets)], strict=True))
    else:
        if not Path(file).is_file():
            raise SystemExit(f"{file} does not exist. Pass {DATA_HELP}.")
        arrays = np.load(file)
        if missing := set(KEYS) - set(arrays):
            raise SystemExit(f"{file} lacks {', '.join(sorted(missing))}. Pass {DATA_HELP}.")
    tensors = {key: torch.tensor(arrays[key]) for key in KEYS}
    return {
        key: value.long() if key[0] == "y" else value.view(*value.shape[:3], -1).permute(0, 3, 1, 2)
        for key, value in tensors.items()
    }


class Rows(TensorDataset):
    """A TensorDataset that fetches a whole batch in one indexing."""

    def __getitems__(self, indices):
        return [tensor[indices] for tensor in self.tensors]


def _as_is(batch):
    return batch


def batches(dataset, batch_size=64, shuffle=False) -> DataLoader:
    """A loader over `Rows`, or a Subset of them. In training a tiny last batch is dropped: it can wreck a model."""
    tiny = shuffle and len(dataset) > batch_size and len(dataset) % batch_size < batch_size / 4
    return DataLoader(dataset, batch_size, shuffle, collate_fn=_as_is, drop_last=tiny)
