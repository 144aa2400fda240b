"""The methods that the benchmark compares. Each changes a trained model, and leaves the stores as they are."""

import math
import time
from functools import partial

import torch

from examples.benchmarks.task import Task
from lightning_amnesia import Unlearner

PUSHES = (1, 4, 16)  # NegGrad+ gets the best of these, judged against the oracles on the first seed


def request(store: str, task: Task, model, folder, count: int, validate: bool = True) -> dict:
    validation, start = task.validation_loader() if validate else None, time.process_time()
    receipt = Unlearner(folder / store).unlearn(
        model, range(count), data=task.loader(), validation=validation, commit=False, progress=False
    )
    cost = {"steps": receipt.repair_steps / task.steps, "seconds": time.process_time() - start}
    return cost | {"strength": receipt.strength, "fade": receipt.fade, "validation": receipt.validation}


def from_scratch(task: Task, model, folder, count: int) -> dict:
    """An exact retraining on a request's budget."""
    model.load_state_dict(task.model(seed=int(torch.randint(1000, ()))).state_dict())
    task.train_briefly(model, count, 2.0)
    return {"steps": 0.1}


def neggrad(task: Task, model, folder, count: int, push: float) -> dict:
    """NegGrad+: ascent on the samples beside descent on the rest, then descent alone.

    Over the first half, each sample is pushed away `push` times as hard as one training visit pulled it.
    """
    half, guests = math.ceil(task.steps / 20), max(1, min(count, task.batch // 8))

    def change(step: int, batch: torch.Tensor):
        weights = torch.ones(len(batch))
        if step < half:
            batch[:guests], weights[:guests] = (
                (step * guests + torch.arange(guests)) % count,
                -push * count / (guests * half),
            )
        return batch, weights

    task.train_briefly(model, count, task.schedule(2 / 3), change)
    return {"steps": 0.1}


OURS = {mode: partial(request, mode) for mode in ("steps", "snapshots")}
RIVALS = {
    "steps, no validation": partial(request, "steps", validate=False),
    "paper": partial(request, "paper"),
    "tenth": from_scratch,
}
