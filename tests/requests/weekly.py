"""Data that arrives in parts, a model with dropout and BatchNorm, and a replay by brute force."""

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, Unlearner
from tests.kit import Net, dataset, fit, loader

WEEK = 32


class Noisy(Net):
    def __init__(self, optimizer="Adam", options=None, width=12, seed=0):
        super().__init__(optimizer, options, width, seed)
        self.layers = nn.Sequential(self.layers[0], nn.BatchNorm1d(width), nn.Dropout(0.2), *self.layers[1:])


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def rows(weeks=3, changed=()):
    """The samples in `changed` have other contents."""
    data = dataset(weeks * WEEK)
    for sample in changed:
        data.tensors[0][sample], data.tensors[1][sample] = (
            3 - data.tensors[0][sample],
            (data.tensors[1][sample] + 1) % 3,
        )
    return data


def train_weekly(model, path, data, *callbacks, callback=None, weeks=None, **options):
    for week in range(len(data) // WEEK) if weeks is None else weeks:
        part = loader(Subset(data, range(week * WEEK, (week + 1) * WEEK)))
        fit(model, part, AmnesiacCallback(path, **callback or {}), *callbacks, seed=week, **options)
    return model


def rewind(path, model, samples, data, **options):
    return Unlearner(path).unlearn(model, samples, data=loader(data), **{"method": "rewind"} | options)


class Diary(L.Callback):
    """Each fit's batches, with the optimiser's settings at each."""

    def __init__(self):
        self.fits = []

    def on_train_start(self, trainer, module):
        self.fits.append([])

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        group = trainer.optimizers[0].param_groups[0]
        settings = {key: group[key] for key in ("lr", "betas", "momentum") if key in group}
        steps = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        self.fits[-1].append((batch[2].tolist(), settings, steps, trainer.accumulate_grad_batches))

    def replay(self, model, data, without):
        """On a new model, in plain torch."""
        for batches in self.fits:
            optimizer = Net.configure_optimizers(model)
            for ids, settings, steps, accumulate in batches:
                inputs, labels, _ = data[[sample for sample in ids if sample not in without]]
                (cross_entropy(model(inputs), labels) / accumulate).backward()
                if steps:
                    optimizer.param_groups[0].update(settings)
                    optimizer.step()
                    optimizer.zero_grad()
        return model
