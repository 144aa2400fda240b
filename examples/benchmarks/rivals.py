"""The methods that the benchmark compares. Each changes `model` in place and leaves the stores as they are."""

import torch
from torch.nn.functional import cross_entropy

from lightning_amnesia import DeltaStore, Unlearner


def budget(samples) -> float:
    """A share of the training steps. Our default repair takes a little less, as it also reads the store."""
    return 0.12 if len(samples) > 10 else 0.09


def request(store, model, samples, loader, **options):
    return Unlearner(store).unlearn(model, samples, data=loader, commit=False, progress=False, **options)


def ours(mode, **options):
    return lambda folder, model, samples, loader, _: request(folder / mode, model, samples, loader, **options)


def repair_alone(folder, model, samples, loader, _):
    return request(folder / "steps", model, samples, loader, method="finetune", repair=budget(samples))


def paper(folder, model, samples, loader, strength):
    return request(folder / "paper", model, samples, loader, strength=strength, repair=budget(samples))


def relabel(folder, model, samples, loader, copies):
    return request(folder / "steps", model, samples, loader, method="relabel", copies=copies, repair=budget(samples))


def neggrad(folder, model, samples, loader, push):
    """NegGrad+: ascent on the samples beside descent on the rest, then descent alone, as the rate falls to 0.

    Over the first half, each sample is pushed away `push` times as hard as one training visit pulled it.
    """
    steps, (inputs, labels) = round(budget(samples) * len(DeltaStore(folder / "steps"))), loader.dataset.tensors
    retained = torch.arange(len(labels))[~torch.isin(torch.arange(len(labels)), samples)]
    optimizer, guests = model.base_optimizer(), min(len(samples), 8)
    rate, weight = optimizer.param_groups[0]["lr"], push * len(samples) / (guests * (steps // 2))
    order = torch.cat([retained[torch.randperm(len(retained))] for _ in range(1 + 64 * steps // len(retained))])
    for step, batch in enumerate(order.split(64)[:steps]):
        signs = torch.ones(64)
        if step < steps // 2:
            batch[:guests], signs[:guests] = samples[(step * guests + torch.arange(guests)) % len(samples)], -weight
        optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 10, (1 - step / steps) / 0.75)
        optimizer.zero_grad()
        (signs * cross_entropy(model(inputs[batch]), labels[batch], reduction="none")).mean().backward()
        optimizer.step()


METHODS = {  # name: (function, the settings to tune over)
    "steps": (ours("steps"), [None]),
    "snapshots": (ours("snapshots"), [None]),
    "no fade": (ours("steps", fade=0), [None]),
    "repair alone": (repair_alone, [None]),
    "paper": (paper, [1, 2, 4]),
    "relabel": (relabel, [2, 6, 18]),
    "neggrad+": (neggrad, [1.5, 3, 6, 12]),
}
