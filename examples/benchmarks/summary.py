"""Tables and a plot from the forgetting benchmark's results: python -m examples.benchmarks.summary"""

import argparse
import csv
from itertools import groupby
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

NAMES = {
    "repair alone": "repair alone",
    "paper": "the paper's diffs, tuned",
    "relabel": "relabelling, tuned",
    "neggrad+": "NegGrad+, tuned",
    "no fade": "ours, steps, fade=0",
    "steps": "ours, steps",
    "snapshots": "ours, snapshots",
    "retraining": "a true retraining",
}
TASKS = {"cnn": "natural samples, CIFAR-100 CNN", "mlp": "mislabelled samples, MNIST MLP"}
OURS = ("steps", "snapshots")
QUALITY = ("residual", "distance", "accuracy", "comeback")
TARGETS = {name.capitalize(): {name} for name in QUALITY}
TARGETS |= {"These four": {*QUALITY}, "Cost": {"cost"}, "All": {*QUALITY, "cost"}}


def table(header: list[str], lines: list[list]) -> None:
    print("", *("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines]), sep="\n")


def kind_of(row: dict) -> str:
    suite = row["suite"]
    return suite.upper() if suite in TASKS else "held out" if suite.startswith("held-out") else "other"


def figures(rows: list[dict]) -> list[str]:
    def average(key: str, form: str) -> str:
        values = [float(row[key]) for row in rows if row[key]]
        return format(mean(values), form) if values else ""

    residuals = [float(row["residual"]) for row in rows]
    spread = f" ({min(residuals):.2f} to {max(residuals):.2f})" * (len(rows) > 1)
    forms = {"distance": ".2f", "lost": ".1f", "auc": ".2f", "later_residual": ".2f", "cost": ".0%"}
    return [average("residual", ".2f") + spread, *(average(key, form) for key, form in forms.items())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("runs/forgetting/results.csv"))
    results = parser.parse_args().results
    with results.open(newline="") as file:
        rows = list(csv.DictReader(file))
    columns = ["Residual", "Distance", "Points lost", "AUC", "Residual later", "Cost"]

    def pick(suite: str, method: str, sizes=("1", "10", "200")) -> list[dict]:
        return [row for row in rows if (row["suite"], row["method"]) == (suite, method) and row["size"] in sizes]

    groups = ((suite, size, method) for suite in TASKS for size in ("1", "10", "200") for method in NAMES)
    lines = [[s.upper(), n, NAMES[m], *figures(found)] for s, n, m in groups if (found := pick(s, m, [n]))]
    table(["Task", "Samples", "Method", *columns], lines)
    for kind in ("other", "held out"):
        cells = [row for row in rows if kind_of(row) == kind and row["method"] in OURS]
        lines = [[r["suite"].removeprefix("held-out-"), r["size"], r["method"], *figures([r])] for r in cells]
        table([kind.capitalize(), "Samples", "`keep`", *columns], lines)

    lines = []
    for kind, cells in groupby(rows, kind_of):
        cells = list(cells)
        for name, methods in (("ours", OURS), ("a true retraining", ("retraining",))):
            picked = [row for row in cells if row["method"] in methods]
            missed = [set(row["misses"].split()) for row in picked]
            timed = all(row["cost"] for row in picked)  # a cost that was not measured is not a target met
            counts = [
                sum(not misses & group for misses in missed) if timed or "cost" not in group else ""
                for group in TARGETS.values()
            ]
            lines.append([kind, name, len(missed), *counts])
    table(["Task", "Method", "Cells", *TARGETS], lines)

    figure = Figure((9, 3.2), layout="constrained")
    for axis, (suite, title) in zip(figure.subplots(1, 2, sharex=True, sharey=True), TASKS.items(), strict=True):
        axis.axvspan(-0.15, 0.15, color="0.92")
        for place, method in enumerate(NAMES):
            for size, marker, shift in (("10", "o", -0.14), ("200", "x", 0.14)):
                values = [float(row["residual"]) for row in pick(suite, method, [size])]
                colour, label = "C0" if method in OURS else "0.4", f"{size} samples" if not place else None
                axis.scatter(values, [place + shift] * len(values), 22, colour, marker=marker, label=label)
        axis.set(title=title, xlabel="memory left (0: retrained, 1: untouched)", ylim=(len(NAMES) - 0.5, -0.5))
        axis.set_yticks(range(len(NAMES)), NAMES.values())
    axis.legend(loc="upper left", edgecolor="0.4")
    figure.savefig(results.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
