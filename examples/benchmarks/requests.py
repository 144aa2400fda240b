"""Ten requests in a row: python -m examples.benchmarks.requests

Also measures how much the store's old models still reveal of the samples afterwards.
"""

import shutil
from functools import partial
from pathlib import Path
from statistics import median

import torch

from examples.benchmarks.rivals import OURS, request
from examples.benchmarks.runs import Runs, arguments
from examples.classifier import cached
from lightning_amnesia import DeltaStore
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
            own, controls = task.margins(model, task.rows(slice(count))), task.margins(model, task.controls)
        found.append(float((own[:, None] > controls).float().mean()))
    return found


def in_a_row(runs: Runs, mode: str, seed: int) -> dict:
    """The requests share 1% of the data between them. The oracles lack all of it.

    A request that is refused leaves the model as it was, and the next one goes on from there.
    """
    task, count, state, recorded = runs.task, runs.task.sizes["1%"], runs.trained(seed), runs.store(mode, seed)
    store, model, history = runs.folder / "stores" / "in-a-row", task.model(state, seed), []
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(recorded, store)
    before = revealed(runs, store, state, count)
    for samples in torch.arange(count).tensor_split(REQUESTS):
        history.append(request(task, model, samples, store, commit=True) | task.measure(model, count))
    after = revealed(runs, store, state, count)
    shutil.rmtree(store)
    return {"history": history, "before": before, "after": after}


def main() -> None:
    args = arguments(__doc__, ["tuned", "finetune"]).parse_args()
    for name in args.tasks:
        runs = Runs(name, args)
        if (count := runs.task.sizes.get("1%", 0)) < REQUESTS:
            raise SystemExit(f"{name} has no request for 1% of its data that could be split into {REQUESTS}.")
        first = slice(len(torch.arange(count).tensor_split(REQUESTS)[0]))
        for mode in OURS:
            folder = runs.folder / "requests"
            found = {
                seed: cached(folder / f"in-a-row-{mode}-{seed}.pt", partial(in_a_row, runs, mode, seed))
                for seed in args.seeds
            }
            after = [{seed: one["history"][turn] for seed, one in found.items()} for turn in range(REQUESTS)]
            scores = [runs.score(results, count) for results in after]
            own = [runs.score(results, count, first)["residual"] for results in after]
            print(f"{name}, keep={mode!r}")
            print("  points lost after each request:", *(f"{score['points']:.1f}" for score in scores))
            print("  and on the retained samples:", *(f"{score['retained']:.1f}" for score in scores))
            steps = [score.get("steps") for score in scores]
            print("  steps of each request:", *("refused" if share is None else f"{share:.0%}" for share in steps))
            if later := [share for share in steps[1:] if share is not None]:
                print(f"  the median of the later requests: {median(later):.0%}; the target is 15%")
            print("  the first request's residual after each:", *(f"{residual:.2f}" for residual in own))
            print("  all samples at the end: residual {residual:.2f}, distance {distance:.2f}".format(**scores[-1]))
            for when in ("before", "after"):
                aucs = [auc for one in found.values() for auc in one[when]]
                print(f"  membership AUC of the old models {when}: {min(aucs):.2f} to {max(aucs):.2f}", flush=True)


if __name__ == "__main__":
    main()
