"""What recording adds to a training step.

Whole runs on a shared machine differ by more than the 1% that we want to see. So each run times its own work
(forward, backward and the optimiser's update) and everything else, and the figure is their ratio, less the same
ratio of a plain run.
"""

import os
import pickle
import time
from pathlib import Path

import lightning as L
import torch

from examples.classifier import QUIET, Classifier
from examples.datasets import Rows, batches


class Timed(Classifier):
    work = 0.0

    def training_step(self, batch, batch_idx):
        self.started = time.perf_counter()
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = self.base_optimizer()
        optimizer.register_step_post_hook(self.stop)  # runs before the recorder's hook
        return optimizer

    def stop(self, *_) -> None:
        self.work += time.perf_counter() - self.started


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


def timed_fit(network, data: Rows, callbacks, batch_size: int = 64, accelerator: str = "cpu", **options) -> dict:
    """Seconds of the whole fit, of the model's own work within it, and of CPU time on other threads."""
    model, loader = Timed(network), batches(data, batch_size, shuffle=True)
    trainer = L.Trainer(accelerator=accelerator, devices=1, callbacks=callbacks, **QUIET, **options)
    os.sync()
    start, others = time.perf_counter(), time.process_time() - time.thread_time()
    trainer.fit(model, loader)
    return {
        "total": time.perf_counter() - start,
        "work": model.work,
        "other threads": time.process_time() - time.thread_time() - others,
        "steps": trainer.global_step,
    }


def added(run: dict, plain: dict) -> float:
    return (run["total"] / run["work"]) / (plain["total"] / plain["work"]) - 1
