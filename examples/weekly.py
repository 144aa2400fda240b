"""Train week by week, and forget a recent customer exactly: python -m examples.weekly

Each of twelve weeks brings new, made-up customers, and the model trains on those.
"""

import argparse
import contextlib
import copy
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import Subset

from examples.classifier import QUIET, Classifier, accuracy, quieten
from examples.datasets import Rows, batches
from lightning_amnesia import AmnesiacCallback, Unlearner

WEEKS, CUSTOMERS, ROWS = 12, 400, 8  # customers a week, and rows a customer
WEEK = CUSTOMERS * ROWS


def customers(count):
    x = torch.randn(count, 32)
    risk = 1.5 * x[:, 0] * x[:, 1] + 2 * x[:, 2:6].mean(1) + x[:, 6].abs() - x[:, 7].relu() - 0.5
    return Rows(x, torch.bernoulli((2 * risk).sigmoid()).long())


def train(data, seed, without=(), callbacks=list):
    torch.manual_seed(seed)
    hidden = [(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1)) for width in (32, 256)]
    model = Classifier(nn.Sequential(*hidden[0], *hidden[1], nn.Linear(256, 2)))
    for week in range(WEEKS):
        rows = [row for row in range(week * WEEK, (week + 1) * WEEK) if row not in without]
        L.Trainer(max_epochs=4, callbacks=callbacks(), devices=1, **QUIET).fit(
            model, batches(Subset(data, rows), 64, True)
        )
    return model


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 21), metavar="N", help="of retraining")
    parser.add_argument("--curve", action="store_true", help="also time rewinds for other weeks, on a copy")
    args = parser.parse_args()
    quieten()
    torch.manual_seed(0)
    data, test = customers(WEEKS * WEEK), customers(20_000).tensors
    names, own = [f"customer-{row // ROWS}" for row in range(len(data))], range(10 * WEEK, 10 * WEEK + ROWS)

    def recorded(store: Path, seed: int, without=()):
        with contextlib.redirect_stdout(None):  # a forecast a week
            return train(data, seed, without, lambda: [AmnesiacCallback(store, groups=names, keep="snapshots")])

    def rewind(store: Path, model, week: int):
        options = {"groups": names[(week - 1) * WEEK], "data": batches(data), "method": "rewind", "progress": False}
        return timed(lambda: Unlearner(store).unlearn(model, **options))

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        model = recorded(store, 0)
        runs = [timed(partial(recorded, Path(folder, str(seed)), seed, own)) for seed in range(1, args.seeds + 1)]
        retraining, bare = statistics.median(seconds for _, seconds in runs), timed(partial(train, data, 1, own))[1]
        for week in (1, 3, 5, 7, 9, 11, 12) if args.curve else ():
            trial = copy.deepcopy(model)
            receipt, seconds = rewind(shutil.copytree(store, Path(folder, f"week-{week}")), trial, week)
            shares = f"{receipt.repair_steps / receipt.total_steps:4.0%} of the steps, {seconds / retraining:4.0%}"
            print(f"Week {week:2}: {shares} of the time, accuracy {accuracy(trial, *test):.1%}")
        print(Unlearner(store).plan(groups=names[own[0]]))
        receipt, seconds = rewind(store, model, 11)
    print(receipt)
    print(f"The rewind took {seconds:.1f} s, {seconds / retraining:.0%} of a retraining's {retraining:.1f} s.")
    print(f"Against a retraining that records nothing for later requests, it is {seconds / bare:.0%}.")
    others = (f"{accuracy(other, *test):.1%}" for other, _ in runs)
    print(f"Test accuracy: rewound {accuracy(model, *test):.1%}, retrained", *others)


if __name__ == "__main__":
    main()
