"""A task's recorded runs and oracles, cached on disk, and the measures that compare a model with them."""

import argparse
import shutil
import time
import warnings
from itertools import combinations
from pathlib import Path

import torch

from examples.benchmarks.held_out import HELD_OUT
from examples.benchmarks.tasks import TASKS
from examples.classifier import cached, quieten
from examples.datasets import DATA_HELP
from lightning_amnesia import AmnesiacCallback, AmnesiaWarning

ORACLES, RETRAINING = (100, 101, 102), 103  # seeds
STORES = {"steps": {}, "snapshots": {"keep": "snapshots"}, "paper": {"attribution": "step"}}


def arguments(description: str, tasks: list[str]) -> argparse.ArgumentParser:
    quieten()
    warnings.simplefilter("ignore", AmnesiaWarning)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *HELD_OUT], default=tasks)
    parser.add_argument("--mnist", help=DATA_HELP)
    parser.add_argument("--cifar100", help=DATA_HELP)
    parser.add_argument("--fortunes", default="/usr/share/games/fortunes", help="the folder of Debian's `fortunes`")
    parser.add_argument("--out", type=Path, default=Path("runs/forgetting"))
    return parser


class Runs:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.task, self.folder = (TASKS | HELD_OUT)[name](args), args.out / name

    def recorded(self, seed: int) -> tuple[Path, dict]:
        """The folder of one run's three stores, and its weights."""
        folder, watch = self.folder / f"seed-{seed}", range(max(self.task.sizes.values()))

        def record() -> dict:
            shutil.rmtree(folder, ignore_errors=True)
            stores = [AmnesiacCallback(folder / name, watch=watch, **options) for name, options in STORES.items()]
            return self.task.fit(seed, callbacks=stores)

        return folder, cached(folder / "trained.pt", record)

    def retrained(self, count: int, seed: int) -> dict:
        return cached(self.folder / f"without-{count}-{seed}.pt", lambda: self.task.fit(seed, count))

    def seconds(self) -> float:
        """Of CPU time, for a retraining."""

        def measure() -> float:
            start = time.process_time()
            self.task.fit(RETRAINING)
            return time.process_time() - start

        return cached(self.folder / "seconds.pt", measure)

    def measure(self, model, count: int, later: bool = False) -> dict:
        """With `later`, also after a further tenth of training, at the rate of two thirds of the way through."""
        found = self.task.measure(model, count)
        if later:
            torch.manual_seed(2)
            self.task.train_briefly(model, count, self.task.schedule(2 / 3))
            found["later"] = self.task.measure(model, count)["margins"]
        return found

    def oracle(self, count: int, seed: int) -> dict:
        def measure() -> dict:
            return self.measure(self.task.model(self.retrained(count, seed)), count, later=True)

        return cached(self.folder / f"oracle-{count}-{seed}.pt", measure)

    def untouched(self, count: int, seed: int) -> dict:
        def measure() -> dict:
            return self.measure(self.task.model(self.recorded(seed)[1]), count)

        return cached(self.folder / f"untouched-{count}-{seed}.pt", measure)

    def score(self, results: dict[int, dict], count: int, samples: slice = slice(None)) -> dict:
        """Pools the results of some seeds. docs/benchmarks.md defines the measures."""
        oracles = [self.oracle(count, seed) for seed in ORACLES]

        def gaps(found, key="margins"):
            return torch.stack([(one[key] - oracle[key])[samples] for one in found for oracle in oracles])

        apart = torch.stack([(a["margins"] - b["margins"])[samples] for a, b in combinations(oracles, 2)]).abs().mean()
        memorised = gaps([self.untouched(count, seed) for seed in results]).mean()
        found = list(results.values())
        scores = {
            "residual": float(gaps(found).mean() / memorised),
            "noise": bool(memorised < 2 * apart),
            "distance": float(gaps(found).abs().mean() / apart),
            "points": _mean(found, "error") - _mean(oracles, "error"),
        }
        if "later" in found[0]:
            scores["later"] = float(gaps(found, "later").mean() / memorised)
        return scores | {key: _mean(found, key) for key in ("steps", "seconds", "strength", "fade") if key in found[0]}


def _mean(results: list[dict], key: str) -> float:
    return sum(result[key] for result in results) / len(results)
