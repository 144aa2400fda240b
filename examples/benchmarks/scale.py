"""How memory and time grow with a store: python -m examples.benchmarks.scale

Memory is measured on Linux only. Run it on a quiet machine.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from examples.benchmarks.overhead import prepare
from examples.benchmarks.timing import noise, timed_fit
from examples.classifier import Classifier, cached, resnet18
from examples.datasets import batches
from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, Unlearner
from lightning_amnesia.training import checker
from lightning_amnesia.training.reference import train_reference

RESNET_BYTES = 4 * 11_227_812
COMMAND = "import sys; from lightning_amnesia.cli import main; main(); print(open('/proc/self/status').read())"


def linear() -> Classifier:
    return Classifier(nn.Linear(4, 10))


def peak(status: str | None = None) -> int:
    """getrusage would not do: a child inherits its parent's peak."""
    return 1024 * int((status or Path("/proc/self/status").read_text()).split("VmHWM:")[1].split()[0])


def apart(function, *arguments):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # so that glibc gives freed memory back, and peaks are real
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare) as pool:
        return pool.submit(function, *arguments).result()


def record_resnet(store: Path, keep: str | None) -> int:
    model, callbacks = Classifier(resnet18(100)), [AmnesiacCallback(store, keep=keep)] if keep else []
    timed_fit(model, batches(noise(20, (3, 32, 32), 10), 2), callbacks, max_epochs=2)
    found = peak()
    torch.save(model.state_dict(), f"{store}.pt")
    return found


def subtract_resnet(store: Path) -> int:
    model = Classifier(resnet18(100))
    model.load_state_dict(torch.load(f"{store}.pt"))
    timed_fit(linear(), batches(noise(2, (4,), 10)), [], max_steps=1)  # what Lightning and torch load on first use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, data = peak(), batches(noise(20, (3, 32, 32), 10), 2)
    Unlearner(store).unlearn(model, range(2), data=data, repair=0, progress=False, check_data=False)
    return peak() - before


def memory(folder: Path):
    plain = apart(record_resnet, folder / "plain", None)
    for keep in ("steps", "snapshots"):
        extra = apart(record_resnet, folder / keep, keep) - plain, apart(subtract_resnet, folder / keep)
        yield "ResNet-18, keep={!r}: recording adds {:.1f} model sizes, and subtracting {:.1f}".format(
            keep, *(size / RESNET_BYTES for size in extra)
        )


def record_ids(store: Path | None, count: int) -> int:
    ids, people = [f"row-{row:09}" for row in range(count)], [f"user-{row // 20:07}" for row in range(count)]
    callbacks = [AmnesiacCallback(store, sample_ids=ids, groups=people)] if store else []
    timed_fit(linear(), batches(noise(count, (4,), 10), 4096), callbacks, max_epochs=1)
    return peak()


def ids(folder: Path, count: int = 10**7):
    extra = apart(record_ids, folder, count) - apart(record_ids, None, count)
    yield f"{count:,} string ids in groups of 20: recording adds {extra / count:.0f} bytes a sample"
    for command in (["inspect"], ["plan", "--group", "user-0000042"]):
        start, call = time.perf_counter(), [sys.executable, "-c", COMMAND, command[0], folder, *command[1:]]
        status = subprocess.run(call, capture_output=True, text=True, check=True).stdout
        yield f"  amnesia {command[0]}: {time.perf_counter() - start:.1f} s and {peak(status) / 1e6:.0f} MB"


def growth(seconds: list[float]) -> str:
    tenth = len(seconds) // 10
    first, second, last = (
        statistics.median(part) for part in (seconds[:tenth], seconds[tenth : 2 * tenth], seconds[-tenth:])
    )
    return f"first tenth {1000 * first:.0f} ms each, second {second / first:.1f} times that, last {last / first:.1f}"


class Ticks(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_) -> None:
        self.times.append(time.process_time())


def checkpoints(folder: Path):
    ticks, saver = Ticks(), ModelCheckpoint(folder / "saved", every_n_train_steps=1, save_top_k=-1)
    callbacks = [ticks, AmnesiacCallback(folder / "store"), saver]
    timed_fit(linear(), batches(noise(8008, (4,), 10), 8), callbacks, max_epochs=1, enable_checkpointing=True)
    yield f"1,000 checkpoints: {growth(torch.tensor(ticks.times, dtype=torch.float64).diff().tolist())}"


class Steps(L.Callback):
    """The time from each batch's start to its end. The request's own hooks come before both."""

    seconds = 0.0

    def on_train_batch_start(self, *_) -> None:
        self.start = time.process_time()

    def on_train_batch_end(self, *_) -> None:
        self.seconds += time.process_time() - self.start


def outside_steps(store: Path, model, sample: int, loader, **options) -> float:
    steps, start = Steps(), time.process_time()
    options |= {"data": loader, "trainer_kwargs": {"callbacks": [steps]}, "accept": "retained", "progress": False}

    def timed_reference(fit):
        steps.on_train_batch_start()
        weights = train_reference(fit)
        steps.on_train_batch_end()
        return weights

    with mock.patch.object(checker, "train_reference", timed_reference):  # its steps count as training too
        Unlearner(store).unlearn(model, sample, **options)
    return time.process_time() - start - steps.seconds


def requests(folder: Path):
    """Every repair has 100 steps, so that only the history differs."""
    warnings.simplefilter("ignore", AmnesiaWarning)
    loader, seconds = batches(noise(4000, (4,), 10), 32, True), {}
    for epochs, count in ((8, 110), (80, 5)):
        model, store = Classifier(nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 10))), folder / str(epochs)
        timed_fit(model, loader, [AmnesiacCallback(store)], max_epochs=epochs)
        seconds[epochs] = [outside_steps(store, model, each, loader, repair=0.8 / epochs) for each in range(count)]
    first, last, long = map(statistics.median, (seconds[8][:5], seconds[8][100:], seconds[80]))
    yield f"Outside its training steps, a request takes {1000 * first:.0f} ms"
    yield f"  {last / first:.2f} times that after 100 requests, and {long / first:.2f} on ten times the history"


PARTS = {part.__name__: part for part in (memory, ids, checkpoints, requests)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("runs/scale"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    prepare()
    for name in args.parts:
        with tempfile.TemporaryDirectory(dir=args.out) as folder:
            lines = cached(args.out / f"{name}.pt", lambda name=name, folder=folder: list(PARTS[name](Path(folder))))
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
