"""The methods that the benchmark compares. Each changes a trained model, and leaves the stores as they are."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from examples.benchmarks.task import Model, Task
from examples.benchmarks.tofu import Tofu
from lightning_amnesia import AmnesiaError, Receipt, Unlearner

CHECKS, CHECK_FIELDS = (
    ("forgetting", "retained", "validation", "score"),
    ("before", "after", "limit", "passed", "points"),
)


def check_columns(receipt: Receipt) -> dict[str, float | bool | None]:
    columns = {}
    for name, check in receipt.checks.items():
        for field in CHECK_FIELDS:
            value, kind = getattr(check, field), bool if field == "passed" else float
            columns[f"check_{name}_{field}"] = None if value is None else kind(value)
    return columns | {"check_forgetting_finding": receipt.checks["forgetting"].finding}


@contextmanager
def counting(task: Task, model: Model) -> Iterator[list[float]]:
    """Notes the steps' worth of each pass: its rows over the batch size, a third forward and two thirds backward."""
    passes = []

    def forward(module, inputs, outputs) -> None:
        batches = len(inputs[0]) / task.batch
        passes.append(batches / 3)
        if outputs.requires_grad:
            outputs.register_hook(lambda _: passes.append(2 * batches / 3))

    with model.network.register_forward_hook(forward):
        yield passes


def request(
    task: Task,
    model: Model,
    samples,
    store: Path,
    validate: bool = True,
    deleted: bool = False,
    commit: bool = False,
    **options,
) -> dict:
    """A default request. Its `work` counts every pass, the checks' too. With `deleted`, its rows have left the data."""
    options |= {"data": task.loader(len(samples) if deleted else 0), "commit": commit, "progress": False}
    options["validation"] = task.validation_loader() if validate else None
    start = time.process_time()
    with counting(task, model) as passes:
        try:
            receipt = Unlearner(store).unlearn(model, samples, **options)
        except AmnesiaError as error:
            return {"refused": f"{type(error).__name__}: {error}"}
    found = {"work": sum(passes), "steps": sum(passes) / task.steps, "seconds": time.process_time() - start}
    return found | {"strength": float(receipt.strength or 0)} | check_columns(receipt)


def from_scratch(task: Task, model: Model, count: int) -> dict:
    """An exact retraining on a request's budget."""
    model.load_state_dict(task.model(seed=int(torch.randint(1000, ()))).state_dict())
    task.train_briefly(model, count, 2.0)
    return {"steps": 0.1}


def finetune(task: Task, model: Model, count: int) -> dict:
    """Training on without the samples."""
    task.train_briefly(model, count, task.schedule(2 / 3))
    return {"steps": 0.1}


def neggrad(task: Task, model: Model, count: int, push: float) -> dict:
    """NegGrad+: ascent on the samples beside descent on the rest, then descent alone.

    Over the first half, each sample is pushed away `push` times as hard as one training visit pulled it.
    """
    half, pushed = math.ceil(task.steps / 20), max(1, min(count, task.batch // 8))

    def objective(step: int, batch: Tensor) -> Tensor:
        weights = torch.ones(len(batch))
        if step < half:
            batch[:pushed] = (step * pushed + torch.arange(pushed)) % count
            weights[:pushed] = -push * count / (pushed * half)
        return (weights * task.losses(model, task.rows(batch))).mean()

    task.train_briefly(model, count, task.schedule(2 / 3), objective)
    return {"steps": 0.1}


def with_penalty(task: Tofu, model: Model, count: int, rate: float, penalty) -> dict:
    """Adds `penalty(indices, summed losses, lengths)` of a batch of forgotten answers to each retained batch's loss."""

    def objective(step: int, batch: Tensor) -> Tensor:
        forgotten = torch.randperm(count)[: task.batch]
        summed, _, lengths = task.answers(model, task.rows(forgotten))
        return model.training_step(task.rows(batch), step) + penalty(forgotten, summed, lengths).mean()

    task.train_briefly(model, count, rate / model.base_optimizer().defaults["lr"], objective)
    return {"steps": 0.1}


def npo(task: Tofu, model: Model, count: int, rate: float, beta: float = 0.1) -> dict:
    """Negative preference optimisation, as defined in locuslab/open-unlearning."""
    with torch.no_grad():
        before = task.answers(model, task.rows(slice(count)))[0]

    def penalty(rows: Tensor, summed: Tensor, lengths: Tensor) -> Tensor:
        return -2 / beta * logsigmoid(beta * (summed - before[rows]))

    return with_penalty(task, model, count, rate, penalty)


def simnpo(task: Tofu, model: Model, count: int, rate: float, beta: float = 4.5, weight: float = 0.125) -> dict:
    """NPO without a reference model, on the loss per token, as defined there too."""

    def penalty(rows: Tensor, summed: Tensor, lengths: Tensor) -> Tensor:
        return -weight * 2 / beta * logsigmoid(beta * summed / lengths)

    return with_penalty(task, model, count, rate, penalty)


ORDINARY = "ordinary rows"  # default requests that no oracle judges
OURS = "snapshots"  # a store of steps gives the same weights
# The library's requests: the store that each reads, and its options for `request`.
REQUESTS = {
    OURS: ("snapshots", {}),
    "no validation": ("snapshots", {"validate": False}),
    "rows deleted": ("steps", {"deleted": True}),
    "paper": ("paper", {}),
    "adopted": ("adopted", {}),
}
# These get the best of their settings, judged against the oracles on the first seed.
RATES = (1e-4, 3e-4, 1e-3)
TUNED = {"neggrad+": (neggrad, (1, 4, 16)), "npo": (npo, RATES), "simnpo": (simnpo, RATES)}
METHODS = ("untouched", "retraining", "tenth", "finetune", *TUNED, *REQUESTS)
