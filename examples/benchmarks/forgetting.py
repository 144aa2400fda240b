"""Default requests and their rivals, judged against retrained models: python -m examples.benchmarks.forgetting

Every result is cached, so the command resumes, and copies of it can run different --tasks side by side. A task's
results.csv holds all that is cached for the --seeds, also for other --methods than those that were run.
"""

import csv
import math
from collections.abc import Callable, Collection
from pathlib import Path

from examples.benchmarks.long_runs import LONG_RUNS
from examples.benchmarks.memory import MEMORY
from examples.benchmarks.rivals import (
    CHECK_FIELDS,
    CHECKS,
    METHODS,
    OURS,
    REQUESTS,
    TUNED,
    finetune,
    from_scratch,
    request,
)
from examples.benchmarks.runs import RETRAINING, Runs, arguments, pool
from examples.benchmarks.tasks import TASKS
from examples.benchmarks.tofu import read
from examples.classifier import cached

FEW_ROWS = 8  # samples, which are also forgotten one and four at a time
INDEPENDENT_ROWS = ("mlp", "convnet", "cnn", "regression", "facts", *LONG_RUNS)  # one row teaches little of the next
MEASURES = ["residual", "distance", "points", "retained"]
OWN_MEASURES = [
    "obey",
    "forgotten_loss",
    "retained_loss",
    "unseen_loss",
    "retained_loss_rise",
    "forget_quality",
    "rouge",
]
COLUMNS = [
    *("task", "size", "samples", "training_steps", "method", "setting"),
    *MEASURES,
    *("noise", "later", "work", "steps", "time", "strength"),
    *OWN_MEASURES,
    *(f"check_{name}_{field}" for name in CHECKS for field in CHECK_FIELDS),
    "refused",
]


class Cell:
    """The methods' results for one task and request. With `each`, the first samples are requests of so many rows."""

    def __init__(self, runs: Runs, count: int, seeds: list[int], each: int | None = None) -> None:
        self.runs, self.count, self.seeds, self.each = runs, count, seeds, each
        self.scored = slice(FEW_ROWS if each else None)

    def file(self, method: str, seed: int, setting: float | None = None) -> Path:
        if method == "retraining":
            return self.runs.folder / f"oracle-{self.count}-{RETRAINING}.pt"
        name = method if setting is None else f"{method}-{setting:g}"
        name += f"-by-{self.each}" if self.each and method in REQUESTS else ""
        folder = "requests" if method in REQUESTS else "" if method == "untouched" else "rivals"
        return self.runs.folder / folder / f"{name}-{self.count}-{seed}.pt"

    def result(self, method: str, seed: int, setting: float | None = None) -> dict:
        runs, task, count = self.runs, self.runs.task, self.count
        if method == "untouched":
            return runs.untouched(count, seed)
        if method == "retraining":
            return runs.oracle(count, RETRAINING)

        def run(samples: range = range(count)) -> dict:
            store = runs.store(REQUESTS[method][0], seed) if method in REQUESTS else None
            model = task.model(runs.trained(seed), seed)
            if store:
                found = request(task, model, samples, store, **REQUESTS[method][1])
            elif method in TUNED:
                found = TUNED[method][0](task, model, count, setting)
            else:
                found = (finetune if method == "finetune" else from_scratch)(task, model, count)
            return found if "refused" in found else found | runs.measure(model, count, later=method == OURS)

        def run_apart() -> dict:
            """Each request starts from the trained model, and each sample is measured on its own request's result."""
            requests = [range(first, first + self.each) for first in range(0, min(FEW_ROWS, count), self.each)]
            results = list(map(run, requests))
            if refused := [found for found in results if "refused" in found]:
                return refused[0]
            found = {key: pool(results, key) for key in results[0] if key not in ("margins", "later")}
            for key in results[0].keys() & {"margins", "later"}:
                found[key] = results[0][key].clone()
                for samples, result in zip(requests, results, strict=True):
                    found[key][samples] = result[key][samples]
            return found

        return cached(self.file(method, seed, setting), run_apart if self.each else run)

    def best_setting(self, method: str, show: Callable[[dict], None]) -> float:
        seed, badness = self.seeds[0], {}
        for setting in TUNED[method][1]:
            found = self.runs.score({seed: self.result(method, seed, setting)}, self.count)
            show({"method": f"{method} (trial)", "setting": setting} | found)
            badness[setting] = math.inf if math.isnan(found["distance"]) else self.runs.task.badness(found)
        return min(badness, key=badness.get)

    def row(self, method: str, run: bool, show: Callable[[dict], None]) -> dict | None:
        """Without `run`, only from results that are cached, and None if there are none."""
        setting = None
        if method in TUNED:
            if not run and not all(self.file(method, self.seeds[0], each).exists() for each in TUNED[method][1]):
                return None
            setting = self.best_setting(method, show if run else lambda row: None)
        if not run and not all(self.file(method, seed, setting).exists() for seed in self.seeds):
            return None
        results = {seed: self.result(method, seed, setting) for seed in self.seeds}
        if refusals := [result["refused"] for result in results.values() if "refused" in result]:
            scores = dict.fromkeys(MEASURES, math.nan) | {"refused": " ".join(refusals[0].split())}
        else:
            scores = self.runs.score(results, self.count, self.scored)
        if "seconds" in scores:
            scores["time"] = scores.pop("seconds") / self.runs.seconds()
        row = {"method": method, "setting": setting} | scores
        if run:
            show(row)
        return row


def describe(row: dict) -> str:
    """One line. A residual in brackets is noise."""
    method = row["method"] if row["setting"] is None else f"{row['method']} {row['setting']:g}"
    if "refused" in row:
        return f"{method:24} {row['refused']}"
    residual = f"({row['residual']:+.2f})" if row["noise"] else f" {row['residual']:+.2f} "
    parts = [f"residual{residual}", f"distance {row['distance']:4.1f}"]
    parts += [f"test {row['points']:+5.1f}", f"retained {row['retained']:+5.1f}"]
    parts += [f"{key} {row[key]:.2f}" for key in ("later", "strength", *OWN_MEASURES) if key in row]
    parts += [f"work {row['work']:.0f}"] if "work" in row else []
    parts += [f"{key} {row[key]:.0%}" for key in ("steps", "time") if "time" in row]
    for name in CHECKS:
        if f"check_{name}_passed" in row:
            verdict = {True: "passed", False: "FAILED", None: "can't tell"}[row[f"check_{name}_passed"]]
            before, after = (row[f"check_{name}_{field}"] for field in ("before", "after"))
            figures = "" if after is None else f" {before:.3g} -> {after:.3g}"
            if (points := row.get(f"check_{name}_points")) is not None:
                figures += f", {points:+.1f}"
            parts.append(f"[{name} {verdict}{figures}]")
    return f"{method:24} " + "  ".join(parts)


def write(file: Path, rows: list[dict]) -> None:
    with file.open("w", newline="") as opened:
        writer = csv.DictWriter(opened, list(dict.fromkeys([*COLUMNS, *(key for row in rows for key in row)])))
        writer.writeheader()
        for row in rows:
            writer.writerow({key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row.items()})


def run_task(name: str, runs: Runs, methods: Collection[str], seeds: list[int]) -> None:
    task, rows = runs.task, []
    cells = {size: Cell(runs, count, seeds) for size, count in task.sizes.items()}
    if name in INDEPENDENT_ROWS:
        fewest = min(task.sizes.values())
        cells |= {f"{each} at a time": Cell(runs, fewest, seeds, each) for each in (1, 4) if each < fewest}
    for size, cell in cells.items():
        labels = {"task": name, "size": size, "samples": cell.each or cell.count}

        def show(row: dict, labels: dict = labels) -> None:
            print(f"{name:12} {labels['samples']:3} {describe(row)}", flush=True)

        for method in ("untouched", "retraining", OURS) if cell.each else METHODS:
            if method in TUNED and method not in task.tuned_rivals:
                continue
            if row := cell.row(method, method in methods, show):
                rows.append(labels | {"training_steps": task.steps} | row)
    if rows:
        write(runs.folder / "results.csv", rows)
        print(f"{name}: {task.steps:,} steps and {runs.seconds():.0f} s a training", flush=True)


def main() -> None:
    parser = arguments(__doc__, [*TASKS, *MEMORY, *LONG_RUNS])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="default: all that fit the task")
    args = parser.parse_args()
    if "tofu" in args.tasks:
        read(args.tofu)  # say now if its data is missing, and not after the other tasks
    for name in args.tasks:
        run_task(name, Runs(name, args), args.methods, args.seeds)


if __name__ == "__main__":
    main()
