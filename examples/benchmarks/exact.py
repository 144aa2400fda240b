"""What it costs to verify an exact deletion: python -m examples.benchmarks.exact

Each figure is a share of one run's CPU time.
"""

import argparse
import contextlib
import copy
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import Subset

from examples import weekly
from examples.benchmarks.overhead import prepare
from examples.benchmarks.timing import noise, timed_fit
from examples.classifier import Classifier, resnet18
from examples.datasets import batches
from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner
from lightning_amnesia.recording.witness import Witnesses
from lightning_amnesia.requests import serve
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.training.replay import verify


@contextlib.contextmanager
def timing(**places):
    """The seconds spent in each (owner, function's name)."""
    seconds = Counter()

    def timed(key, function):
        def call(*args, **kwargs):
            start = time.thread_time()
            result = function(*args, **kwargs)
            seconds[key] += time.thread_time() - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for key, (owner, name) in places.items():
            stack.enter_context(mock.patch.object(owner, name, timed(key, getattr(owner, name))))
        yield seconds


def witnesses(folder: Path):
    loader = batches(noise(64 * 20, (3, 32, 32), 10), 64, True)
    places = {"take": (Witnesses, "take"), "around": (Witnesses, "_step"), "step": (Classifier, "training_step")}
    with timing(**places) as seconds:
        timed_fit(Classifier(resnet18(100)), loader, [AmnesiacCallback(folder, keep="snapshots")], max_epochs=1)
    own = seconds["take"] + seconds["around"] - seconds["step"]
    plain = timed_fit(Classifier(resnet18(100)), loader, [], max_epochs=1)
    yield f"Witnesses add {own / plain:.2%} to a ResNet-18 step of {1000 * plain / len(loader):.0f} ms"


def rewinds(folder: Path):
    data = weekly.customers(weekly.WEEKS * weekly.WEEK)
    model = weekly.train(data, 0, (), lambda: [AmnesiacCallback(folder / "store", keep="snapshots")])
    places = {"control": (verify, "best"), "checks": (Checker, "check"), "start": (serve, "check_start")}
    for week in (1, 7, 12):
        store, start = shutil.copytree(folder / "store", folder / str(week)), time.thread_time()
        with timing(**places) as seconds:
            receipt = Unlearner(store).unlearn(
                copy.deepcopy(model), (week - 1) * weekly.WEEK, data=batches(data), method="rewind", progress=False
            )
        rest = time.thread_time() - start - seconds.total()
        yield (
            f"Week {week}, {receipt.repair_steps} steps, {receipt.verification.level}: verifying adds "
            f"{(seconds['control'] + seconds['start']) / rest:.0%}, and the checks {seconds['checks'] / rest:.0%}"
        )


def sizes(folder: Path):
    """Of snapshots and restore points, against the trainable weights."""
    cases = {"10 epochs": (1, 10, 90), "1 epoch": (1, 1, 700), "12 fits": (12, 2, 30), "a frozen base": (1, 1, 700)}
    for name, (fits, epochs, per_epoch) in cases.items():
        model, data = (
            Classifier(nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256))),
            noise(fits * per_epoch, (256,), 10),
        )
        if name == "a frozen base":
            model.network.insert(0, nn.Sequential(nn.Linear(256, 4096), nn.Linear(4096, 256)).requires_grad_(False))
        for part in torch.arange(len(data)).split(per_epoch):
            callback = AmnesiacCallback(folder / name, keep="snapshots")
            timed_fit(model, batches(Subset(data, part.tolist()), 1), [callback], max_epochs=epochs)
        content = DeltaStore(folder / name).manifest
        files = *content.snapshots, *content.restore_points, *content.first_values
        share = sum(file.size for file in files) / sum(p.nbytes for p in model.parameters() if p.requires_grad)
        yield f"{name}: {len(content.snapshots)} snapshots, {len(content.restore_points)} points, {share:.1f} times"


PARTS = {part.__name__: part for part in (witnesses, rewinds, sizes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    prepare()
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            lines = list(PARTS[name](Path(folder)))
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
