"""What the paper's four experiments share: the set-up, the trained runs, and each method's model after each epoch."""

import argparse
import json
import shutil
import warnings
from functools import cached_property
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import Subset

from examples.classifier import QUIET, Classifier, cached, quieten, resnet18
from examples.datasets import DATA_HELP, Rows, batches, images
from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, Unlearner

METHODS = {
    "finetune": "naive retraining",
    "relabel": "relabelling",
    "paper": "amnesiac, the paper's",
    "ours": "amnesiac, our default",
}
COLOURS = {"finetune": "C1", "relabel": "C2", "paper": "C3", "ours": "C0"}


def arguments(description: str, datasets=("mnist", "cifar100")) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dataset", choices=datasets, default=datasets[0])
    parser.add_argument("--data", help=DATA_HELP)
    parser.add_argument("--samples", type=int, default=60_000, help="use only the first training images")
    parser.add_argument("--test-samples", type=int, default=10_000, help="test images of the other classes")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--after", type=int, default=10, help="epochs after the removal")
    parser.add_argument("--threes", type=int, default=100, help="MNIST's amnesiac runs train on only this many")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    return parser


class ResNet(Classifier):
    def base_optimizer(self):
        return torch.optim.Adam(self.parameters(), 1e-3, fused=True)


class EachEpoch(L.Callback):
    """A request's training is one long epoch, so this counts steps."""

    def __init__(self, steps: int) -> None:
        self.steps, self.states, self.done = steps, [], 0

    def on_train_batch_end(self, trainer, module, *_) -> None:
        self.done += 1
        if self.done % self.steps == 0:
            self.states.append({name: value.to("cpu", copy=True) for name, value in module.state_dict().items()})


class Setup:
    def __init__(self, args: argparse.Namespace) -> None:
        quieten()
        warnings.simplefilter("ignore", AmnesiaWarning)
        torch.set_flush_denormal(True)
        self.args, self.mnist = args, args.dataset == "mnist"
        self.target, self.top = (3, 1) if self.mnist else (81, 10)
        data = images(args.dataset, args.data)
        self.inputs, self.labels = data["x_train"][: args.samples] / 127.5 - 1, data["y_train"][: args.samples]
        self.rows = Rows(self.inputs.contiguous(), self.labels)
        test, truth = data["x_test"] / 127.5 - 1, data["y_test"]
        self.test = {
            name: (test[which][: args.test_samples].contiguous(), truth[which][: args.test_samples])
            for name, which in (("forgotten", truth == self.target), ("others", truth != self.target))
        }
        self.members = (self.labels == self.target).nonzero()[:, 0].tolist()
        self.retained = (self.labels != self.target).nonzero()[:, 0].tolist()
        self.probes = self.retained[
            : max(1, len(self.labels) // 200)
        ]  # watched so that 27% of steps are kept at random
        scale = f"{len(self.labels)}x{args.epochs}+{args.after}" + f"-{args.threes}" * self.mnist
        self.folder = args.out / f"{args.dataset}-{scale}"

    def model(self, state=None) -> ResNet:
        model = ResNet(resnet18(10, 1) if self.mnist else resnet18(100))
        if state:
            model.load_state_dict(state)
        return model

    def fit(self, model, rows: list[int], epochs: int, *callbacks):
        trainer = L.Trainer(max_epochs=epochs, devices=1, callbacks=list(callbacks), **QUIET)
        trainer.fit(model, batches(Subset(self.rows, rows), shuffle=True))
        return model.cpu()

    def run_for(self, method: str) -> tuple[Path, list[int], dict]:
        """The stores' folder, the class's training samples and the trained weights that a method starts from."""
        few = self.mnist and method in ("paper", "ours")  # with every three, nearly every batch would go
        members, folder = (
            self.members[: self.args.threes] if few else self.members,
            self.folder / ("few" if few else "all"),
        )

        def train() -> dict:
            shutil.rmtree(folder, ignore_errors=True)
            torch.manual_seed(0)
            watch = members + self.probes
            callbacks = [AmnesiacCallback(folder / "ours", watch=members[:1] if self.mnist and not few else watch)]
            if few or not self.mnist:
                callbacks.append(AmnesiacCallback(folder / "paper", watch=watch, attribution="step"))
            return self.fit(self.model(), members + self.retained, self.args.epochs, *callbacks).state_dict()

        return folder, members, cached(folder.with_suffix(".pt"), train)

    @cached_property
    def retrained(self) -> dict:
        def train() -> dict:
            torch.manual_seed(1)
            return self.fit(self.model(), self.retained, self.args.epochs).state_dict()

        return cached(self.folder / "retrained.pt", train)

    def timeline(self, method: str) -> dict[str, dict]:
        """Weights by epoch: "0" before the request, "0'" straight after a sudden subtraction, then "1", "2", ..."""
        folder, members, trained = self.run_for(method)

        def unlearn() -> dict:
            torch.manual_seed(2)
            model, states, unlearner = (
                self.model(trained),
                {},
                Unlearner(folder / ("paper" if method == "paper" else "ours")),
            )
            keeper = EachEpoch(len(batches(Subset(self.rows, self.retained), shuffle=True)))
            data = batches(Subset(self.rows, members + self.retained), shuffle=True)
            if method == "paper":
                unlearner.unlearn(model, members, repair=0, commit=False)
                states["0'"] = {name: value.clone() for name, value in model.state_dict().items()}
                self.fit(model, self.retained, self.args.after, keeper)
            else:
                unlearner.unlearn(
                    model,
                    members,
                    data=data,
                    method="amnesiac" if method == "ours" else method,
                    repair=self.args.after * keeper.steps / (self.args.epochs * len(data)),
                    copies=self.args.after,  # as in the paper, each relabelled sample comes once an epoch
                    trainer_kwargs={"callbacks": [keeper]},
                    commit=False,
                )
            return states | {str(epoch): state for epoch, state in enumerate(keeper.states, 1)}

        return {"0": trained} | cached(self.folder / f"{method}.pt", unlearn)

    def report(self, name: str, results: dict, figure) -> None:
        path = self.folder / f"{name}-{self.args.dataset}"
        path.with_suffix(".json").write_text(json.dumps(results, indent=1))
        figure.savefig(path.with_suffix(".png"), dpi=90)
        print(json.dumps(results), f"\nWritten to {path}.json and .png")


def draw_timelines(axis, curves: dict[str, dict[str, float]], retrained: float, title: str) -> None:
    for method, curve in curves.items():
        epochs = [0.15 if epoch == "0'" else int(epoch) for epoch in curve]
        axis.plot(epochs, list(curve.values()), "o-", color=COLOURS[method], label=METHODS[method], markersize=4)
    axis.axhline(retrained, color="black", linestyle=":", label="retrained without them")
    axis.set(title=title, xlabel="epochs after the request", ylim=(-0.04, 1.04))
    axis.xaxis.get_major_locator().set_params(integer=True)
