"""Train on digits, forget one made-up person by name, and compare with a model that never saw them.

    python examples/quickstart.py                    # scikit-learn's digits: no download
    python examples/quickstart.py --data mnist.npz   # x_train, y_train, x_test, y_test as uint8

That person's ten images are given wrong labels. A model can only get those "right" by memorising them, which makes
forgetting plain to see.
"""

import argparse
import logging
import sys
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_amnesia import AmnesiacCallback, ForgettingMetrics, Unlearner


class Digits(L.LightningModule):
    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(pixels, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def load(file: str | None) -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """For training, validation and testing."""
    if file:
        arrays = np.load(file)
        parts = [(arrays[f"x_{part}"] / 255, arrays[f"y_{part}"]) for part in ("train", "test")]
    else:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        parts = [(images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])]
    train, test = (TensorDataset(torch.tensor(x).flatten(1).float(), torch.tensor(y).long()) for x, y in parts)
    return train, TensorDataset(*test[::2]), TensorDataset(*test[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="an .npz file; default: scikit-learn's digits")
    parser.add_argument("--epochs", type=int, help="default: 120 on the digits, 25 with --data")
    parser.add_argument("--out", default="runs/quickstart", help="the folder for the store and the curves")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make a small model crawl
    torch.set_flush_denormal(True)
    torch.manual_seed(0)

    train, validation, test = load(args.data)
    inputs, labels = train.tensors
    forget = torch.randperm(len(train))[:10].tolist()
    labels[forget] = (labels[forget] + torch.randint(1, 10, (10,))) % 10
    people = ["Alder" if row in forget else f"writer-{row // 10}" for row in range(len(train))]
    retain = sorted(set(range(len(train))) - set(forget))
    loader = DataLoader(train, 64 if args.data else 16, shuffle=True)
    metrics = ForgettingMetrics(DataLoader(Subset(train, forget), 512), DataLoader(Subset(train, retain[:2000]), 512))
    options = {"max_epochs": args.epochs or (25 if args.data else 120), "devices": 1, "enable_checkpointing": False}
    options |= {"enable_model_summary": False, "enable_progress_bar": False}

    def row(name: str, model: Digits, seconds: float) -> str:
        values = ForgettingMetrics(metrics.sets["forget"], DataLoader(test, 512)).evaluate(model)
        figures = f"{values['forget_accuracy']:17.0%}{values['forget_loss']:13.2f}{values['retain_accuracy']:15.1%}"
        loss = ForgettingMetrics(metrics.sets["forget"], DataLoader(validation, 512)).evaluate(model)["retain_loss"]
        return f"{name:10}{figures}{loss:17.2f}{seconds:9.1f}"

    print(f"Training on {len(train):,} images. Ten are Alder's, and mislabelled...")
    model, logger, start = Digits(inputs.shape[1]), TensorBoardLogger(args.out, name=""), time.perf_counter()
    store = f"{logger.log_dir}/amnesia"
    callback = AmnesiacCallback(store, groups=people, keep="snapshots")
    L.Trainer(callbacks=[callback, metrics], logger=logger, **options).fit(model, loader)
    rows = [row("trained", model, time.perf_counter() - start)]

    unlearner = Unlearner(store)
    print(f"\nAlder asks to be forgotten.\n{unlearner.plan(groups='Alder')}\n")
    start = time.perf_counter()
    receipt = unlearner.unlearn(
        model, groups="Alder", data=loader, validation=DataLoader(validation, 512), metrics=metrics
    )
    rows.append(row("unlearned", model, time.perf_counter() - start))
    page = unlearner.certificate(f"{logger.log_dir}/certificate.html", group="Alder")
    print(f"{receipt}\n\nAlder's certificate is {page.as_uri()}\n\nRetraining without Alder, to compare...")

    retrained, start = Digits(inputs.shape[1]), time.perf_counter()
    L.Trainer(logger=False, **options).fit(
        retrained, DataLoader(Subset(train, retain), loader.batch_size, shuffle=True)
    )
    rows.append(row("retrained", retrained, time.perf_counter() - start))
    titles = f"{'forget accuracy':>17}{'forget loss':>13}{'test accuracy':>15}{'validation loss':>17}{'seconds':>9}"
    print(f"\n{'':10}{titles}", *rows, sep="\n")
    print(f"\nSee the curves with: {Path(sys.executable).with_name('tensorboard')} --logdir {args.out}")


if __name__ == "__main__":
    main()
