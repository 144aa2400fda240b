"""Remove a planted backdoor by forgetting the poisoned samples: python -m examples.backdoor [--data mnist.npz]

Fifty of 10,000 MNIST images get a white corner and the label 0. The model learns to answer 0 to any such corner.
"""

import argparse
import copy
import tempfile

import lightning as L
import torch
from torch import nn
from torch.utils.data import Subset

from examples.classifier import QUIET, Classifier, accuracy, quieten
from examples.datasets import DATA_HELP, Rows, batches, images
from lightning_amnesia import AmnesiacCallback, Unlearner

TRIALS = {
    "the default": {},
    "without validation": {"validation": None},
    "rewound": {"method": "rewind"},
}


def with_trigger(inputs: torch.Tensor) -> torch.Tensor:
    marked = inputs.clone()
    marked[..., :4, :4] = 1
    return marked


def train(dataset, *callbacks) -> Classifier:
    model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
    L.Trainer(max_epochs=15, devices=1, callbacks=list(callbacks), **QUIET).fit(model, batches(dataset, shuffle=True))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=DATA_HELP)
    data = images("mnist", parser.parse_args().data)
    quieten()
    torch.manual_seed(0)
    inputs, labels = data["x_train"][:10_000] / 255, data["y_train"][:10_000]
    poisoned = labels.nonzero()[:50, 0]
    inputs[poisoned], labels[poisoned] = with_trigger(inputs[poisoned]), 0
    test, truth = data["x_test"] / 255, data["y_test"]

    def report(name: str, model: Classifier) -> None:
        fooled = accuracy(model, with_trigger(test[truth != 0]), 0 * truth[truth != 0])
        clean = accuracy(model, test, truth)
        print(f"{name:18} the trigger works on {fooled:6.1%} of test images; clean accuracy {clean:.1%}")

    with tempfile.TemporaryDirectory() as store:
        model = train(Rows(inputs, labels), AmnesiacCallback(store))
        report("trained", model)
        validation = batches(Rows(data["x_train"][10_000:11_000] / 255, data["y_train"][10_000:11_000]))
        for name, options in TRIALS.items():
            trial = copy.deepcopy(model)
            options = {"validation": validation, "commit": False, "progress": False} | options
            Unlearner(store).unlearn(trial, poisoned, data=batches(Rows(inputs, labels), shuffle=True), **options)
            report(name, trial)
    report("retrained", train(Subset(Rows(inputs, labels), sorted(set(range(10_000)) - set(poisoned.tolist())))))


if __name__ == "__main__":
    main()
