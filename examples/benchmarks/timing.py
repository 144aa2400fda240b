"""Timing whole fits, with and without recording."""

import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lightning as L
import torch

from examples.classifier import QUIET
from examples.datasets import Rows


class CloneAndPickle(L.Callback):
    """Recording as the paper's code does it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_batch_start(self, trainer, module, *_) -> None:
        self.before = {name: value.clone() for name, value in module.state_dict().items()}

    def on_train_batch_end(self, trainer, module, *_) -> None:
        after = {name: value.clone() for name, value in module.state_dict().items()}
        with (self.folder / f"{trainer.global_step}.pkl").open("wb") as file:
            pickle.dump({name: after[name] - self.before[name] for name in after}, file)


def noise(count: int, shape: tuple[int, ...], classes: int) -> Rows:
    """Speed does not depend on what the images show."""
    return Rows(torch.randn(count, *shape), torch.randint(classes, (count,)))


def clock(accelerator: str) -> float:
    """The CPU time of all threads, the kernel's writing included. On a GPU it is the time on the wall."""
    if accelerator == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed_fit(model, loader, callbacks, accelerator: str = "cpu", **options) -> float:
    trainer = L.Trainer(accelerator=accelerator, devices=1, callbacks=callbacks, **QUIET | options)
    os.sync()
    start = clock(accelerator)
    trainer.fit(model, loader)
    return clock(accelerator) - start


def in_turns(args, make: Callable, loader, variants: dict[str, Callable], **options) -> dict[str, list[float]]:
    """Seconds of each variant's fits. They take turns, so that a drift in the machine's speed falls on all alike."""
    timed_fit(make(), loader, [], args.accelerator, max_steps=3)  # warms up
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(args.repeats):
        for name, callbacks in variants.items():
            with tempfile.TemporaryDirectory(dir=args.out) as folder:
                own = {"default_root_dir": folder} | options
                seconds[name].append(timed_fit(make(), loader, callbacks(Path(folder)), args.accelerator, **own))
    return seconds


def show(title: str, seconds: dict[str, list[float]], steps: int) -> None:
    plain = seconds["plain"]
    print(f"\n{title}: {steps:,} steps of {1000 * statistics.median(plain) / steps:.2f} ms")
    for name, own in list(seconds.items())[1:]:
        added = [one / other - 1 for one, other in zip(own, plain, strict=True)]
        spread = f"{min(added):.1%} to {max(added):.1%}"
        each = 1000 * statistics.median(one - other for one, other in zip(own, plain, strict=True)) / steps
        print(f"  {name:18}{statistics.median(added):6.1%} added ({spread}), {each:.2f} ms a step")
