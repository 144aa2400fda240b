"""Tables and a plot from the forgetting benchmark's results: python -m examples.benchmarks.summary"""

import argparse
import csv
import math
from collections import Counter
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from examples.benchmarks.held_out import HELD_OUT
from examples.benchmarks.long_runs import LONG_RUNS
from examples.benchmarks.memory import MEMORY
from examples.benchmarks.rivals import CHECKS, ORDINARY, OURS, REQUESTS
from examples.benchmarks.runs import ALL_TASKS
from examples.benchmarks.tasks import TASKS
from examples.benchmarks.tofu import FORGOTTEN, QUALITY, QUESTIONS

NAMES = {
    OURS: "ours",
    "no validation": "ours, no validation data",
    "rows deleted": "ours, rows already deleted",
    "adopted": "ours, adopted",
    "untouched": "untouched",
    "finetune": "fine-tuning",
    "tenth": "a tenth from scratch",
    "paper": "the paper's formula, repaired",
    "neggrad+": "NegGrad+, tuned on the oracles",
    "npo": "NPO, tuned on the oracles",
    "simnpo": "SimNPO, tuned on the oracles",
    "retraining": "a true retraining",
}
Cells = dict[tuple[str, str], dict[str, dict]]  # each method's row, by task and number of samples


def table(header: list[str], lines: list[list]) -> None:
    lines = [header, ["---"] * len(header), *lines]
    print("", *("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n")


def read(file: Path) -> list[dict]:
    with file.open(newline="") as opened:
        return list(csv.DictReader(opened))


def write(file: Path, rows: list[dict]) -> None:
    with file.open("w", newline="") as opened:
        writer = csv.DictWriter(opened, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def number(row: dict | None, key: str) -> float:
    """NaN where there is none, as for a refused request. A NaN meets no mark."""
    return float((row or {}).get(key) or math.nan)


def shown(row: dict, key: str, form: str) -> str:
    return "refused" if row.get("refused") else f"{number(row, key):{form}}".replace("-", "\N{MINUS SIGN}")


def figures(row: dict | None) -> str:
    if row is None or row.get("refused"):
        return "refused" if row else ""
    residual = shown(row, "residual", ".2f")
    others = (shown(row, key, ".1f") for key in ("distance", "points", "retained"))
    return " / ".join([f"({residual})" if row["noise"] == "True" else residual, *others])


def lost_at_most(row: dict, points: float) -> bool:
    return number(row, "points") <= points and number(row, "retained") <= points


def residual_within(row: dict, limit: float, key: str = "residual") -> bool:
    """Where the model had memorised too little to measure, any residual counts as within."""
    return row["noise"] == "True" or abs(number(row, key)) <= limit


def marks(row: dict, untouched: dict | None = None) -> dict[str, bool | None]:
    good = {
        "Residual within ±0.2": residual_within(row, 0.2),
        "Distance ≤ 2": number(row, "distance") <= 2,
        "≤ 1 point lost": lost_at_most(row, 1),
    }
    stays = row["noise"] == "True" or number(row, "later") <= 0.3
    return good | {
        "All three": all(good.values()),
        "And ≤ 0.3 after further training": (all(good.values()) and stays) if row["later"] else None,
        "≤ 2 points lost": lost_at_most(row, 2),
        "No further than untouched": untouched and number(row, "distance") <= number(untouched, "distance"),
    }


def of_method(cells: Cells, *methods: str) -> list[dict]:
    return [rows[method] for rows in cells.values() for method in methods if method in rows]


def named(rows: list[dict]) -> str:
    return ": " + "; ".join("{task} {samples}, {method}".format(**row) for row in rows) if rows else ""


def tables(cells: Cells) -> None:
    methods = [method for method in NAMES if of_method(cells, method)]
    columns = [method for method in methods if method in (OURS, "no validation", "adopted", "untouched")]
    print("The entries are residual / distance / points lost on test data / on the retained samples.")
    lines = [[f"`{task}`", count, *(figures(rows.get(m)) for m in columns)] for (task, count), rows in cells.items()]
    table(["Task", "Samples", *map(NAMES.get, columns)], lines)
    lines = []
    for method in methods:
        met = [marks(rows[method], rows.get("untouched")) for rows in cells.values() if method in rows]
        counts = ([each[mark] for each in met if each[mark] is not None] for mark in met[0])
        lines.append([NAMES[method], len(met), *(sum(known) if known else "" for known in counts)])
    print("Points are lost on test data or on the retained samples, whichever is more.")
    table(["Method", "Cells", *met[0]], lines)


def overview(cells: Cells, methods: list[str]) -> None:
    """Over the cells that have all of these methods. NPO is for text, and has only TOFU's columns."""
    shared = [rows for rows in cells.values() if rows.keys() >= set(methods) - {"npo"}]
    tofu, lines = cells.get(("tofu", "40"), {}), []
    for method in methods if shared else ():
        own = [""] * 3
        if rows := [each[method] for each in shared if method in each]:
            left = median(abs(number(row, "residual")) for row in rows if row["noise"] != "True")
            lost = max(number(row, key) for row in rows for key in ("points", "retained"))
            own = [f"{left:.0%}", f"{median(number(row, 'distance') for row in rows):.1f}", f"{lost:.1f}"]
        text = [shown(tofu[method], key, ".2f") if method in tofu else "" for key in ("residual", "retained_loss")]
        lines.append([NAMES[method], *own, *text])
    header = ["Memory left or overshot", "Distance", "Most points lost", "TOFU: memory left", "TOFU: others' loss"]
    table([f"{len(shared)} cases", *header], lines)


def adoption(cells: Cells) -> None:
    """Each method beside the adopted one, on the cells that it has."""
    lines, cells = [], {cell: rows for cell, rows in cells.items() if "adopted" in rows}
    for method in (OURS, "adopted", "finetune", "neggrad+", "npo"):
        if rows := of_method(cells, method):
            good = sum(residual_within(row, 0.3) and lost_at_most(row, 1.5) for row in rows)
            distances = [number(row, "distance") for row in rows]
            lines.append([NAMES[method], f"{good} of {len(rows)}", f"{median(distances):.1f}", f"{max(distances):.1f}"])
    table(["Method", "Residual within ±0.3, ≤ 1.5 points lost", "Median distance", "Largest"], lines)


def own_table(cells: Cells, task: str, title: str, columns: dict[str, tuple[str, str]]) -> None:
    """`columns` has each column's heading and format."""
    if rows := [row for row in of_method(cells, *NAMES) if row["task"] == task]:
        lines = [[NAMES[row["method"]], *(shown(row, key, form) for key, (_, form) in columns.items())] for row in rows]
        table([title, *(heading for heading, _ in columns.values())], lines)


def target(text: str, met: bool, found: str) -> None:
    print(f"- {'Met' if met else 'MISSED'}: {text}. {found}.")


def targets(cells: Cells, method: str) -> None:
    rows = of_method(cells, method)
    print(f"\nTargets for {NAMES[method]}, with results in {len(rows)} of {len(cells)} cells:")
    harmed = [row for row in rows if not lost_at_most(row, 2)]
    good = sum(bool(marks(row)["And ≤ 0.3 after further training"]) for row in rows)
    distance = median(number(row, "distance") for row in rows)
    target("no cell loses over 2 points", not harmed, f"{len(harmed)} do{named(harmed)}")
    target("80% of cells meet all four marks", good >= 0.8 * len(rows), f"{good} do, or {good / len(rows):.0%}")
    target("the median distance is at most 1.4", distance <= 1.4, f"{distance:.2f}")
    for (task, _), cell in cells.items():
        if (row := cell.get(method)) and task == "backdoor":
            target("at most 5% of stamped inputs obey", number(row, "obey") <= 0.05, shown(row, "obey", ".1%"))
        if row and task == "tofu":
            tofu_targets(row, cell.get("npo"))


def tofu_targets(row: dict, npo: dict | None) -> None:
    quality, rise = number(row, "forget_quality"), abs(number(row, "retained_loss_rise"))
    target("TOFU's residual is within ±0.15", residual_within(row, 0.15), shown(row, "residual", ".2f"))
    target(f"its forget quality is above {QUALITY}", quality > QUALITY, f"{quality:.2g}")
    target("its retained loss is within 0.1 of the oracles'", rise <= 0.1, f"{rise:.2f}")
    if npo:
        theirs = number(npo, "forget_quality"), abs(number(npo, "retained_loss_rise"))
        found = "NPO has {:.2g} and {:.2f}".format(*theirs)
        target("it is ahead of NPO on both", quality > theirs[0] and rise < theirs[1], found)


def checks(title: str, results: list[dict]) -> None:
    """The receipts' checks against the oracles. A result is good if it is a retraining, or meets all three marks."""

    def verdicts(row: dict) -> list[str]:
        return [row.get(f"check_{name}_passed") or "" for name in CHECKS]

    if not (rows := [row for row in results if any(verdicts(row))]):
        return
    good = [row for row in rows if row["method"] in ("retraining", "oracle") or marks(row)["All three"]]
    alarms = [row for row in good if "False" in verdicts(row)]
    bad = [row for row in rows if not lost_at_most(row, 3) or (row["noise"] != "True" and left(row) > 0.5)]
    committed = [row for row in bad if "False" not in verdicts(row)]
    missed = [row for row in committed if row["check_forgetting_passed"] == "True"]
    print(f"\nThe checks of {len(rows)} {title}: {len(good)} are good, and {len(bad)} bad.")
    target("at most 5% of the good ones fail", len(alarms) <= 0.05 * len(good), f"{len(alarms)} do{named(alarms)}")
    target("none passes that lost over 3 points or left over half", not missed, f"{len(missed)} do{named(missed)}")
    unmeasured = [row for row in committed if row not in missed]
    print(f"- {len(unmeasured)} more are committed, since `forgetting` can't tell{named(unmeasured)}.")


def findings(title: str, rows: list[dict]) -> None:
    """What `forgetting` found in these default requests."""
    if rows:
        unsure = [row for row in rows if not row["check_forgetting_passed"]]
        failed = [row for row in rows if "False" in (row.get(f"check_{name}_passed") for name in CHECKS)]
        findings = Counter(row.get("check_forgetting_finding") for row in rows)
        print(f"\nThe findings of {len(rows)} {title}: {dict(findings)}")
        target("at most 5% can't tell", len(unsure) <= 0.05 * len(rows), f"{len(unsure)} do{named(unsure)}")
        print(f"- {len(failed)} are refused{named(failed)}.")


def left(row: dict) -> float:
    """The residual, or the share of stamped inputs that obey a backdoor if that is more."""
    return max(number(row, key) for key in ("residual", "obey") if row.get(key))


def plot(cells: Cells, file: Path) -> None:
    styles = {"untouched": ("0.55", "x"), "tenth": ("C1", "+"), OURS: ("C0", "o"), "adopted": ("C2", "D")}
    figure = Figure((11, 1.5 + 0.25 * len(cells)), layout="constrained")
    axes = dict(zip(("distance", "points", "retained"), figure.subplots(1, 3, sharey=True), strict=True))
    axes["distance"].set_xscale("log")
    for key in ("points", "retained"):
        axes[key].set_xscale("symlog", linthresh=2)
    for key, axis in axes.items():
        ticks = [1, 2, 3, 5, 10, 20] if key == "distance" else [-2, -1, 0, 1, 2, 5, 15, 50]
        axis.set_xticks(ticks, map(str, ticks))
        axis.minorticks_off()
        axis.axvline(1 if key == "distance" else 0, color="0.3", linewidth=0.8)
        axis.grid(axis="y", color="0.92")
        for method, (colour, marker) in styles.items():
            if of_method(cells, method):
                values = [number(rows.get(method), key) for rows in cells.values()]
                axis.scatter(values, range(len(cells)), 22, colour, marker=marker, label=NAMES[method], zorder=2)
    first = axes["distance"]
    first.set_xlabel("distance from retrained models\n(1: as near as a retraining)")
    axes["points"].set_xlabel("points lost on test data")
    axes["retained"].set_xlabel("points lost on the retained samples")
    labels = [f"{task}{' (held out)' if task in HELD_OUT else ''}, {count}" for task, count in cells]
    first.set_yticks(range(len(cells)), labels)
    first.set_ylabel("task, and samples in a request")
    first.set_ylim(len(cells) - 0.5, -0.5)
    figure.legend(*first.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=Path("runs/forgetting"), help="or a forgetting.csv")
    folder = parser.parse_args().runs
    files = [folder] if folder.is_file() else [folder / task / "results.csv" for task in ALL_TASKS]
    rows = [row for file in files if file.exists() for row in read(file)]
    if not rows:
        raise SystemExit(f"{folder} has no results. Run python -m examples.benchmarks.forgetting first.")
    cells: Cells = {}
    for row in rows:
        cells.setdefault((row["task"], row["samples"]), {})[row["method"]] = row
    for tasks in (TASKS | MEMORY | LONG_RUNS, HELD_OUT):
        if chosen := {cell: found for cell, found in cells.items() if cell[0] in tasks}:
            tables(chosen)
    own_table(cells, "backdoor", "Backdoor", {"obey": ("Stamped unseen inputs that obey", ".1%")})
    columns = {f"{kind}_loss": (f"Loss, {kind} authors", ".2f") for kind in ("forgotten", "retained", "unseen")}
    columns["residual"] = "Residual", ".2f"
    columns["forget_quality"] = f"Forget quality, {FORGOTTEN * QUESTIONS} questions", ".2g"
    own_table(cells, "tofu", "TOFU", columns | {"rouge": ("ROUGE-L, retained authors", ".2f")})
    overview(cells, ["retraining", OURS, "adopted", "paper", "neggrad+", "npo"])
    adoption(cells)
    if of_method(cells, OURS):
        targets(cells, OURS)
    checks("requests", of_method(cells, *REQUESTS))
    findings("default requests", [row for row in of_method(cells, OURS) if row["check_validation_before"]])
    files_of_checks = [folder.with_name("checks.csv")] if folder.is_file() else sorted(folder.glob("*/checks.csv"))
    judged = [row for file in files_of_checks if file.exists() for row in read(file)]
    checks("loaded models", [row for row in judged if row["method"] != ORDINARY])
    findings("requests for one to ten ordinary rows", [row for row in judged if row["method"] == ORDINARY])
    if folder.is_file():
        return
    if missing := [file.parent.name for file in files if not file.exists()]:
        print(f"\nNo results for {', '.join(missing)}.")
    write(folder / "forgetting.csv", rows)
    write(folder / "checks.csv", judged)
    plot(cells, folder / "forgetting.png")


if __name__ == "__main__":
    main()
