"""How close does unlearning come to retraining? python -m examples.benchmarks.forgetting

Every trained model, oracle and request is cached under --out, so an interrupted run resumes, and two processes can
share the work with --suites and --optimizers. After changing the library, delete the methods' and the costs' files.
"""

import argparse
import csv
from pathlib import Path

import torch

from examples.benchmarks.cells import cell, costs
from examples.benchmarks.tasks import Task
from examples.classifier import OPTIMIZERS, quieten
from examples.datasets import DATA_HELP

OURS = ("steps", "snapshots")
RIVALS = ("no fade", "repair alone", "paper", "relabel", "neggrad+")
SUITES = {  # task, optimisers, request sizes, seeds. No default was chosen on a held-out suite.
    "cnn": ("cnn", OPTIMIZERS, (1, 10, 200), (0, 1, 2)),
    "mlp": ("mlp", OPTIMIZERS, (1, 10, 200), (0, 1, 2)),
    "transformer": ("transformer", ("adamw",), (1, 10, 200), (3, 4, 5)),
    "resnet": ("resnet", ("adam",), (10,), (3,)),
    "held-out-cnn": ("cnn", ("adam",), (1, 10, 200), (3, 4, 5)),
    "held-out-mlp": ("mlp", ("adam",), (1, 10, 200), (3, 4, 5)),
    "held-out-convnet": ("convnet", ("adam",), (1, 10, 200), (3, 4, 5)),
    "held-out-resnet": ("resnet", ("adam",), (10,), (4,)),
}
COLUMNS = ("suite", "optimizer", "size", "method", "setting", "strength", "residual", "distance", "lost", "auc", "cost")
COLUMNS += ("later_residual", "later_distance", "later_lost", "later_auc", "misses")


def misses(row: dict) -> str:
    """The targets that a cell does not reach."""
    reached = {
        "residual": abs(row["residual"]) <= 0.15,
        "distance": row["distance"] <= 1.25,
        "accuracy": row["lost"] <= 1,
        "cost": row.get("cost", 0) <= (0.15 if row["size"] > 10 else 0.12),
        "comeback": row["later_residual"] <= 0.15,
    }
    return " ".join(name for name, good in reached.items() if not good)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", help=DATA_HELP)
    parser.add_argument("--cifar100", help=DATA_HELP)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--sizes", nargs="+", type=int, choices=(1, 10, 200), default=(1, 10, 200))
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument("--no-costs", action="store_true", help="costs need a quiet machine")
    parser.add_argument("--out", type=Path, default=Path("runs/forgetting"))
    args = parser.parse_args()
    quieten()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    rows = []
    for suite in args.suites:
        name, optimizers, sizes, seeds = SUITES[suite]
        for optimizer in (optimizer for optimizer in optimizers if optimizer in args.optimizers):
            task = Task(name, optimizer, args.out, {"mnist": args.mnist, "cifar100": args.cifar100})
            prices = {} if args.no_costs else costs(task, sizes, seeds[0])
            for size in (size for size in sizes if size in args.sizes):
                rivals = RIVALS if size > 1 and not args.no_rivals and suite in ("cnn", "mlp") else ()
                for method in (*OURS, *rivals, "retraining"):
                    row = cell(task, size, method, seeds) | {"suite": suite}
                    row |= {"cost": prices[f"{method}-{size}"]} if f"{method}-{size}" in prices else {}
                    rows.append({key: round(v, 3) if isinstance(v, float) else v for key, v in row.items()})
                    rows[-1]["misses"] = misses(row)
                    print(*(f"{key}={rows[-1][key]}" for key in COLUMNS if rows[-1].get(key) is not None), flush=True)
    with (args.out / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Written to {args.out / 'results.csv'}; python -m examples.benchmarks.summary turns it into tables.")


if __name__ == "__main__":
    main()
