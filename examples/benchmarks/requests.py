"""Ten requests in a row: python -m examples.benchmarks.requests

Also measures how much the store's old models still reveal of the samples afterwards.
"""

import shutil
from functools import partial
from pathlib import Path

import torch

from examples.benchmarks.runs import Runs, arguments
from examples.classifier import cached
from lightning_amnesia import DeltaStore, Unlearner
from lightning_amnesia.store import snapshots

REQUESTS = 10


def revealed(runs: Runs, path: Path, state: dict, count: int) -> list[float]:
    """Each old model's membership AUC: how often a forgotten sample has a larger margin than a control."""
    task, store, found = runs.task, DeltaStore(path), []
    for snapshot in store.manifest.snapshots:
        saved = snapshots.read(path, store.manifest, snapshot)
        tensors = {name: flat.view(state[name].shape) for name, flat in (saved.weights | saved.buffers).items()}
        model = task.model(state | tensors).eval()
        with torch.no_grad():
            own = task.margin(model(task.train[0][:count]), task.train[1][:count])
            controls = task.margin(model(task.controls[0]), task.controls[1])
        found.append(float((own[:, None] > controls).float().mean()))
    return found


def in_a_row(runs: Runs, mode: str, seed: int) -> dict:
    """The requests share 1% of the data between them. The oracles lack all of it."""
    task, count, (folder, state) = runs.task, runs.task.sizes["1%"], runs.recorded(seed)
    store, model, history = runs.folder / "in-a-row", task.model(state, seed), []
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(folder / mode, store)
    before = revealed(runs, store, state, count)
    for samples in torch.arange(count).tensor_split(REQUESTS):
        options = {"data": task.loader(), "validation": task.validation_loader(), "progress": False}
        receipt = Unlearner(store).unlearn(model, samples, **options)
        history.append(task.measure(model, count) | {"steps": receipt.repair_steps / task.steps})
    after = revealed(runs, store, state, count)
    shutil.rmtree(store)
    return {"history": history, "before": before, "after": after}


def main() -> None:
    parser = arguments(__doc__, ["tuned", "finetune"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    for name in args.tasks:
        runs = Runs(name, args)
        count = runs.task.sizes["1%"]
        first = slice(len(torch.arange(count).tensor_split(REQUESTS)[0]))
        for mode in ("steps", "snapshots"):
            found = {
                seed: cached(runs.folder / f"in-a-row-{mode}-{seed}.pt", partial(in_a_row, runs, mode, seed))
                for seed in args.seeds
            }
            after = [{seed: one["history"][turn] for seed, one in found.items()} for turn in range(REQUESTS)]
            scores = [runs.score(results, count) for results in after]
            own = [runs.score(results, count, first)["residual"] for results in after]
            print(f"{name}, keep={mode!r}")
            print("  points lost after each request:", *(f"{score['points']:.1f}" for score in scores))
            print("  steps of each request:", *(f"{score['steps']:.0%}" for score in scores))
            print("  the first request's residual after each:", *(f"{residual:.2f}" for residual in own))
            print("  all samples at the end: residual {residual:.2f}, distance {distance:.2f}".format(**scores[-1]))
            for when in ("before", "after"):
                aucs = [auc for one in found.values() for auc in one[when]]
                print(f"  membership AUC of the old models {when}: {min(aucs):.2f} to {max(aucs):.2f}", flush=True)


if __name__ == "__main__":
    main()
