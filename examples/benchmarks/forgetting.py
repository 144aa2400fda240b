"""Default requests and their rivals, judged against retrained models: python -m examples.benchmarks.forgetting

Every result is cached, so the command resumes, and copies of it can run different --tasks side by side.
"""

import csv
import math
from functools import partial

import torch

from examples.benchmarks.rivals import OURS, PUSHES, RIVALS, neggrad
from examples.benchmarks.runs import RETRAINING, Runs, arguments
from examples.benchmarks.tasks import TASKS
from examples.classifier import cached

SEEDS = (0, 1, 2)
COLUMNS = [
    "task",
    "size",
    "samples",
    "training_steps",
    "method",
    "residual",
    "noise",
    "later",
    "distance",
    "points",
    "steps",
    "time",
    "strength",
    "fade",
]


def result(runs: Runs, name: str, method, count: int, seed: int) -> dict:
    def run() -> dict:
        folder, state = runs.recorded(seed)
        model = runs.task.model(state, seed)
        return method(runs.task, model, folder, count) | runs.measure(model, count, later=name in OURS)

    return cached(runs.folder / f"result-{name}-{count}-{seed}.pt", run)


def best_push(runs: Runs, count: int) -> float:
    """By the sum of the distance and the points lost."""

    def badness(push: float) -> float:
        found = runs.score({0: result(runs, f"neggrad-{push}", partial(neggrad, push=push), count, 0)}, count)
        return torch.tensor(found["distance"] + max(found["points"], 0)).nan_to_num(math.inf).item()

    return min(PUSHES, key=badness)


def cells(name: str, runs: Runs):
    for size, count in runs.task.sizes.items():
        found = {"untouched": {seed: runs.untouched(count, seed) for seed in SEEDS}}
        found["retraining"] = dict.fromkeys(SEEDS, runs.oracle(count, RETRAINING))
        for method, function in (OURS | RIVALS).items():
            found[method] = {seed: result(runs, method, function, count, seed) for seed in SEEDS}
        push = best_push(runs, count)
        found["neggrad+"] = {
            seed: result(runs, f"neggrad-{push}", partial(neggrad, push=push), count, seed) for seed in SEEDS
        }
        for method, results in found.items():
            scores = runs.score(results, count)
            if "seconds" in scores:
                scores["time"] = scores.pop("seconds") / runs.seconds()
            scores = {key: round(value, 3) if isinstance(value, float) else value for key, value in scores.items()}
            yield {
                "task": name,
                "size": size,
                "samples": count,
                "training_steps": runs.task.steps,
                "method": method,
            } | scores


def main() -> None:
    args = arguments(__doc__, list(TASKS)).parse_args()
    for name in args.tasks:
        rows = list(cells(name, Runs(name, args)))
        with (args.out / name / "results.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
        print(f"Wrote {file.name}", flush=True)


if __name__ == "__main__":
    main()
