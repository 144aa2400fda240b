"""Forget one clinic's records in a regression model: python -m examples.regression

The data is scikit-learn's diabetes set (Efron, Hastie, Johnstone and Tibshirani, 2004). The clinics are made up,
and one of them reports values that are far too high, so that its influence shows.
"""

import tempfile

import lightning as L
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from examples.classifier import QUIET, quieten
from lightning_amnesia import AmnesiacCallback, ForgettingMetrics, Unlearner


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, inputs):
        return self.layers(inputs)[:, 0]

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def main() -> None:
    quieten()
    torch.manual_seed(0)
    inputs, targets = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
    inputs, targets = ((values - values.mean(0)) / values.std(0) for values in (inputs, targets))
    clinics = [f"clinic-{row // 8}" for row in range(400)]
    targets[:8] += 3
    data = TensorDataset(inputs[:400], targets[:400])
    metrics = ForgettingMetrics([(inputs[:8], targets[:8])], [(inputs[400:], targets[400:])])

    def train(dataset, *callbacks) -> Regressor:
        model = Regressor()
        L.Trainer(max_epochs=80, devices=1, callbacks=list(callbacks), **QUIET).fit(
            model, DataLoader(dataset, 16, True)
        )
        return model

    with tempfile.TemporaryDirectory() as store:
        model = train(data, AmnesiacCallback(store, groups=clinics, keep="snapshots"))
        results = {"trained": metrics.evaluate(model)}
        print(Unlearner(store).unlearn(model, groups=["clinic-0"], method="auto"))
    results["unlearned"] = metrics.evaluate(model)
    results["retrained"] = metrics.evaluate(train(Subset(data, range(8, 400))))
    print(f"{'squared error':14}{'clinic-0':>9}{'test':>7}")
    for name, values in results.items():
        print(f"{name:14}{values['forget_loss']:9.2f}{values['retain_loss']:7.2f}")


if __name__ == "__main__":
    main()
