"""Running and scoring one cell of the forgetting benchmark: a task, optimiser, request size and method."""

import os
import shutil
import time
import warnings
from itertools import combinations

import lightning as L
import torch

from examples.benchmarks.rivals import METHODS
from examples.benchmarks.tasks import ORACLES, Task
from examples.classifier import QUIET, cached
from lightning_amnesia import AmnesiaError, AmnesiaWarning, Unlearner


def pool_of(size: int) -> str:
    return "large" if size > 10 else "small"


def fine_tuned(task: Task, model, targets, without, seed: int):
    """A further tenth of the training on retained data, with a fresh optimiser."""
    torch.manual_seed(seed)
    loader = task.loader(targets, without)
    L.Trainer(max_steps=task.epochs * len(loader) // 10, accelerator="cpu", **QUIET).fit(model, loader)
    return model


def outcomes(task: Task, size: int, method: str, setting, seed: int, later: bool = True) -> list[dict]:
    """One per request. A seed's ten samples are requested together, or each alone from the trained weights."""
    targets = task.targets(pool_of(size), seed)

    def serve(samples) -> dict:
        folder, state = task.run(pool_of(size), seed)
        model = task.model(state)
        torch.manual_seed(seed)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", AmnesiaWarning)
                receipt = METHODS[method][0](folder, model, samples, task.loader(targets), setting)
        except AmnesiaError:
            if setting is None:
                raise
            return {"margins": torch.full((len(samples),), torch.nan)}  # a rival's setting that diverges
        result = task.measure(model, samples) | {"strength": receipt and receipt.strength}
        if later:
            result["later"] = task.measure(fine_tuned(task, model, targets, samples, seed), samples)
        return result

    name = f"{method}-{setting}-{size}-{seed}" + "-tuning" * (not later)
    return [
        cached(task.cache / f"{name}-{number}.pt", lambda samples=samples: serve(samples))
        for number, samples in enumerate(targets.split(size))
    ]


def references(task: Task, size: int, seeds) -> dict:
    """What a cell is scored against, over the seeds' samples end to end."""
    pool = pool_of(size)
    samples, oracles = task.pools[pool], task.oracles(pool)

    def later(number: int) -> dict:
        return task.measure(fine_tuned(task, task.model(oracles[number]["state"]), samples, samples, number), samples)

    def trained(seed: int) -> dict:
        return task.measure(task.model(task.run(pool, seed)[1]), task.targets(pool, seed))

    places = torch.cat([torch.isin(samples, task.targets(pool, seed)).nonzero()[:, 0] for seed in seeds])
    tuned = [cached(task.cache / f"oracle-{pool}-{n}-later.pt", lambda n=n: later(n)) for n in range(ORACLES)]
    before = [cached(task.cache / f"trained-{pool}-{seed}.pt", lambda seed=seed: trained(seed)) for seed in seeds]
    return {
        "trained": before,
        "now": [oracle | {"margins": oracle["margins"][places]} for oracle in oracles],
        "later": [oracle | {"margins": oracle["margins"][places]} for oracle in tuned],
    }


def score(results: list[dict], oracles: list[dict], memorised: float, floor: float) -> dict[str, float]:
    got = torch.cat([result["margins"] for result in results])
    gap = got - torch.stack([oracle["margins"] for oracle in oracles])
    if not gap.isfinite().all():
        return dict.fromkeys(("residual", "distance", "lost", "auc"), float("inf"))
    wins = torch.cat([(result["margins"][:, None] > result["unseen"]).float().mean(1) for result in results])
    accuracies = [sum(entry["accuracy"] for entry in group) / len(group) for group in (oracles, results)]
    return {
        "residual": float(gap.mean()) / memorised,
        "distance": float(gap.abs().mean()) / floor,
        "lost": 100 * (accuracies[0] - accuracies[1]),
        "auc": float(wins.mean()),
    }


def scales(known: dict, when: str) -> tuple[float, float]:
    """How much was memorised, and how far apart two retrainings are."""
    trained = torch.cat([run["margins"] for run in known["trained"]])
    memorised = float((trained - torch.stack([oracle["margins"] for oracle in known["now"]])).mean())
    gaps = [(a["margins"] - b["margins"]).abs().mean() for a, b in combinations(known[when], 2)]
    return memorised, float(sum(gaps) / len(gaps))


def best_setting(task: Task, size: int, method: str):
    """A rival may look at the oracles, on seed 0, for each task, optimiser and size. Our defaults may not."""
    settings = METHODS[method][1]
    if len(settings) == 1:
        return settings[0]
    known = references(task, size, [0])
    tries = {setting: outcomes(task, size, method, setting, 0, later=False) for setting in settings}
    return min(tries, key=lambda setting: score(tries[setting], known["now"], *scales(known, "now"))["distance"])


def cell(task: Task, size: int, method: str, seeds) -> dict:
    known, row = references(task, size, seeds), {"task": task.name, "optimizer": task.optimizer, "size": size}
    if method == "retraining":  # one oracle against the other two
        results, known_rest = {when: known[when][:1] for when in ("now", "later")}, 1
    else:
        row["setting"] = best_setting(task, size, method)
        now = [result for seed in seeds for result in outcomes(task, size, method, row["setting"], seed)]
        results, known_rest = {"now": now, "later": [result.get("later", result) for result in now]}, 0
        if method in ("steps", "snapshots"):
            row["strength"] = sum(result["strength"] for result in now) / len(now)
    scores = {when: score(results[when], known[when][known_rest:], *scales(known, when)) for when in results}
    return row | {"method": method} | scores["now"] | {f"later_{key}": value for key, value in scores["later"].items()}


def costs(task: Task, sizes, seed: int) -> dict[str, float]:
    """Committed default requests, as shares of a retraining, a third of which is timed beside them."""

    def measure() -> dict[str, float]:
        loader, shares = task.loader(task.pools["small"], without=task.pools["small"]), {}
        start = time.perf_counter()
        task.train(seed, loader, epochs=task.epochs // 3)
        retraining = 3 * (time.perf_counter() - start)
        for size in sizes:
            (folder, state), targets = task.run(pool_of(size), seed), task.targets(pool_of(size), seed)
            for mode in ("steps", "snapshots"):
                shutil.rmtree(task.cache / "copy", ignore_errors=True)
                copy = shutil.copytree(folder / mode, task.cache / "copy")
                os.sync()  # or the request's fsyncs would pay for writing the copy
                model, data, start = task.model(state), task.loader(targets), time.perf_counter()
                Unlearner(copy).unlearn(model, targets[:size], data=data, progress=False)
                shares[f"{mode}-{size}"] = (time.perf_counter() - start) / retraining
                shutil.rmtree(copy)
        return shares

    return cached(task.cache / f"costs-{seed}.pt", measure)
