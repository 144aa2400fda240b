"""Twenty requests in a row on the CIFAR-100 CNN: python -m examples.benchmarks.requests

Also measures how much a snapshot store's old models still reveal of the samples after a request.
"""

import argparse
import shutil
import warnings
from pathlib import Path

import torch

from examples.benchmarks.tasks import Task
from examples.classifier import accuracy, cached, margins, quieten
from examples.datasets import DATA_HELP
from lightning_amnesia import AmnesiaWarning, DeltaStore, Unlearner
from lightning_amnesia.store import snapshots


def in_a_row(task: Task, mode: str, size: int) -> dict:
    """Twenty requests of `size` samples. The oracles lack all of them."""
    pool = "large" if size > 3 else "small"
    (folder, state), samples, oracles = task.run(pool, 0), task.pools[pool], task.oracles(pool)
    shutil.rmtree(task.cache / "in-a-row", ignore_errors=True)
    store, model = shutil.copytree(folder / mode, task.cache / "in-a-row"), task.model(state)
    oracle = torch.stack([entry["margins"] for entry in oracles]).mean(0)
    memorised, history = task.measure(model, samples)["margins"] - oracle, []
    for request in samples.split(size)[:20]:
        receipt = Unlearner(store).unlearn(model, request, data=task.loader(samples), progress=False)
        history.append(task.measure(model, samples) | {"coverage": sum(receipt.coverage.values()) / size})
    shutil.rmtree(store)

    def residual(when: int, part: slice) -> float:
        return float((history[when]["margins"] - oracle)[part].mean() / memorised[part].mean())

    others = ~torch.isin(torch.arange(task.size), samples)
    kept = task.data["x_train"][others][:2000], task.data["y_train"][others][:2000]
    first, last, expected = slice(size), slice(19 * size, 20 * size), sum(o["accuracy"] for o in oracles) / len(oracles)
    return {
        "first request's residual": residual(0, first),
        "the same samples at the end": residual(19, first),
        "last request's residual": residual(19, last),
        "all samples at the end": residual(19, slice(20 * size)),
        "last request's coverage": history[-1]["coverage"],
        "points of accuracy lost at the end": 100 * (expected - history[-1]["accuracy"]),
        "accuracy on training data, before": 100 * accuracy(task.model(state), *kept),
        "accuracy on training data at the end": 100 * accuracy(model, *kept),
        "the most lost after any request": 100 * (expected - min(entry["accuracy"] for entry in history)),
    }


def revealed(task: Task, earlier: int) -> dict:
    """Each snapshot's membership AUC, forgotten against unseen samples, before and after a request of 30."""
    (folder, state), samples = task.run("small", 0), task.pools["small"][:30]
    shutil.rmtree(task.cache / "revealed", ignore_errors=True)
    path = shutil.copytree(folder / "snapshots", task.cache / "revealed")

    def aucs() -> list[float]:
        store, found = DeltaStore(path), []
        for snapshot in store.manifest.snapshots:
            model, saved = task.model(state), snapshots.read(path, store.manifest, snapshot)
            tensors = saved.weights | saved.buffers
            model.load_state_dict({name: flat.view(state[name].shape) for name, flat in tensors.items()}, strict=False)
            measured = margins(model, task.data["x_train"][samples], task.data["y_train"][samples])
            unseen = margins(model, task.data["x_test"][:1000], task.data["y_test"][:1000])
            found.append(round(float((measured[:, None] > unseen).float().mean()), 2))
        return found

    model = task.model(state)
    for request in task.pools["small"][30:].split(10)[:earlier]:
        Unlearner(path).unlearn(model, request, data=task.loader(samples), progress=False)
    before = aucs()
    Unlearner(path).unlearn(model, samples, data=task.loader(samples), progress=False)
    result = {"before": before, "after": aucs()}
    shutil.rmtree(path)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=DATA_HELP)
    parser.add_argument("--size", type=int, choices=range(1, 11), default=10, help="samples in each request")
    parser.add_argument("--out", type=Path, default=Path("runs/forgetting"))
    args = parser.parse_args()
    quieten()
    warnings.simplefilter("ignore", AmnesiaWarning)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = Task("cnn", "adam", args.out, {"cifar100": args.data})
    for mode in ("steps", "snapshots"):
        results = cached(task.cache / f"{mode}-in-a-row-{args.size}.pt", lambda m=mode: in_a_row(task, m, args.size))
        print(f"keep={mode!r}", *(f"  {name:38}{value:6.2f}" for name, value in results.items()), sep="\n")
    for earlier in (0, 3):
        found = cached(task.cache / f"snapshots-revealed-{earlier}.pt", lambda n=earlier: revealed(task, n))
        for when, values in found.items():
            print(f"Membership AUC of each snapshot {when} request {earlier + 1}:", *values)


if __name__ == "__main__":
    main()
