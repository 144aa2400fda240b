"""Tables and a plot from the forgetting benchmark's results: python -m examples.benchmarks.summary"""

import argparse
import csv
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from examples.benchmarks.held_out import HELD_OUT
from examples.benchmarks.tasks import TASKS

NAMES = {
    "steps": "ours, steps",
    "snapshots": "ours, snapshots",
    "steps, no validation": "ours, steps, no validation data",
    "untouched": "untouched",
    "tenth": "a tenth from scratch",
    "paper": "the paper's formula, repaired",
    "neggrad+": "NegGrad+, tuned on the oracles",
    "retraining": "a true retraining",
}
OURS = ("steps", "snapshots")


def table(header: list[str], lines: list[list]) -> None:
    print("", *("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines]), sep="\n")


def read(file: Path) -> list[dict]:
    with file.open(newline="") as opened:
        return list(csv.DictReader(opened))


def figures(row: dict) -> str:
    residual = f"{float(row['residual']):.2f}"
    residual = f"({residual})" if row["noise"] == "True" else residual
    return f"{residual} / {float(row['distance']):.1f} / {float(row['points']):.1f}".replace("-", "\N{MINUS SIGN}")


def marks(row: dict, untouched: dict) -> dict[str, bool]:
    """A NaN meets no mark."""
    distance, points = float(row["distance"]), float(row["points"])
    residuals = [float(row[key]) for key in ("residual", "later") if row[key] and row["noise"] != "True"]
    good = {
        "Distance ≤ 1.5": distance <= 1.5,
        "≤ 1 point lost": points <= 1,
        "Residual within ±0.15": all(abs(residual) <= 0.15 for residual in residuals),
    }
    return good | {
        "All three": all(good.values()),
        "≤ 2 points lost": points <= 2,
        "No further than untouched": distance <= float(untouched["distance"]),
    }


def report(cases: dict[tuple[str, str], dict[str, dict]]) -> None:
    shown = [*OURS, "untouched", "tenth", "paper", "neggrad+"]
    lines = [[f"`{task}`", count, *(figures(rows[name]) for name in shown)] for (task, count), rows in cases.items()]
    table(["Task", "Samples", *map(NAMES.get, shown)], lines)
    lines = []
    for method, name in NAMES.items():
        met = [marks(rows[method], rows["untouched"]) for rows in cases.values()]
        lines.append([name, *(sum(each[mark] for each in met) for mark in met[0])])
    table([f"Of {len(cases)} cases", *met[0]], lines)
    long = [rows[name] for rows in cases.values() for name in OURS if int(rows[name]["training_steps"]) >= 1000]
    for key in ("steps", "time") if long else ():
        costs = [float(row[key]) for row in long]
        print(f"Runs of 1,000 steps or more, {key}: median {median(costs):.0%}, most {max(costs):.0%}.")


def plot(cases: dict[tuple[str, str], dict[str, dict]], file: Path) -> None:
    styles = {"untouched": ("0.55", "x"), "tenth": ("C1", "+"), "steps": ("C0", "o"), "snapshots": ("C2", "D")}
    figure = Figure((9, 1.3 + 0.25 * len(cases)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axis, key in ((left, "distance"), (right, "points")):
        for method, (colour, marker) in styles.items():
            values = [float(rows[method][key]) for rows in cases.values()]
            axis.scatter(values, range(len(cases)), 22, colour, marker=marker, label=NAMES[method], zorder=2)
        axis.grid(axis="y", color="0.92")
    left.axvline(1, color="0.3", linewidth=0.8)
    right.axvline(0, color="0.3", linewidth=0.8)
    left.set(xscale="log", xlabel="distance from retrained models (1: as near as a retraining)")
    left.set_xticks([1, 1.5, 2, 3, 5, 10, 20], ["1", "1.5", "2", "3", "5", "10", "20"])
    right.set_xscale("symlog", linthresh=2)
    right.set_xticks([-2, -1, 0, 1, 2, 5, 10, 20], ["-2", "-1", "0", "1", "2", "5", "10", "20"])
    right.set_xlabel("points of test accuracy lost")
    labels = [f"{task}{' (held out)' * (task in HELD_OUT)}, {count} samples" for task, count in cases]
    left.set_yticks(range(len(cases)), labels)
    left.set_ylim(len(cases) - 0.5, -0.5)
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=Path("runs/forgetting"))
    folder = parser.parse_args().runs
    files = [folder / task / "results.csv" for task in (*TASKS, *HELD_OUT)]
    rows = [row for file in files if file.exists() for row in read(file)]
    if not rows:
        raise SystemExit(f"{folder} has no results. Run python -m examples.benchmarks.forgetting first.")
    cases: dict[tuple[str, str], dict[str, dict]] = {}
    for row in rows:
        cases.setdefault((row["task"], row["samples"]), {})[row["method"]] = row
    for tasks in (TASKS, HELD_OUT):
        if chosen := {case: found for case, found in cases.items() if case[0] in tasks}:
            report(chosen)
    with (folder / "forgetting.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    plot(cases, folder / "forgetting.png")


if __name__ == "__main__":
    main()
