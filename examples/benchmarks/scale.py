"""How memory and time grow with a store: python -m examples.benchmarks.scale

Memory is measured on Linux only. Run it on a quiet machine.
"""

import argparse
import cProfile
import multiprocessing
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from examples.benchmarks.overhead import prepare
from examples.benchmarks.timing import noise, timed_fit
from examples.classifier import Classifier, cached, resnet18
from examples.datasets import Rows, batches
from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, Unlearner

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


def request_seconds(store: Path, model, sample: int, loader, unseen) -> float:
    start, accept = time.process_time(), ("forgetting", "retained", "validation")
    Unlearner(store).unlearn(model, sample, data=loader, validation=unseen, accept=accept, progress=False)
    return time.process_time() - start


def requests(folder: Path):
    """A small MLP, whose passes are so quick that any work on the history shows. The stores take seven turns."""
    warnings.simplefilter("ignore", AmnesiaWarning)
    unseen = batches(noise(1000, (64,), 10), 32)

    def record(name: str, rows: int, epochs: int, keep: str = "snapshots"):
        """Returns a function that serves the next request, and gives its seconds."""
        loader, samples = batches(noise(rows, (64,), 10), 32, True), iter(range(rows))
        model = Classifier(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))
        timed_fit(model, loader, [AmnesiacCallback(folder / name, keep=keep)], max_epochs=epochs)
        return lambda: request_seconds(folder / name, model, next(samples), loader, unseen)

    stores = {
        "base": record("base", 4000, 16),
        "after 100 requests": record("used", 4000, 16),
        "on ten times the steps": record("steps", 4000, 160),
        "on ten times the rows, in 2,500 steps": record("rows", 40_000, 2),
        "with 2,000 stored steps, of which it erases 16": record("stored", 4000, 16, "steps"),
        "with 20,000 stored steps, of which it erases 160": record("stored-long", 4000, 160, "steps"),
    }
    for _ in range(100):
        stores["after 100 requests"]()
    turns = [{name: request() for name, request in stores.items()} for _ in range(7)]
    base = statistics.median(turn["base"] for turn in turns)
    yield f"A request on 2,000 steps of 4,000 rows takes {1000 * base:.0f} ms, and this many times that:"
    for name in list(stores)[1:]:
        yield f"  {statistics.median(turn[name] / turn['base'] for turn in turns):.2f} {name}"


def embedding_rows(folder: Path):
    """The search for a person's own rows is one pass over the data, which stops each step after its lookups."""
    for users in (1000, 10_000):
        pairs = torch.stack(
            [torch.arange(users).repeat_interleave(20), torch.randint(users, users + 500, (20 * users,))], 1
        )
        loader = batches(Rows(pairs, torch.randint(2, (len(pairs),))), 256, True)
        model = Classifier(nn.Sequential(nn.Embedding(users + 500, 16), nn.Flatten(), nn.Linear(32, 2)))
        timed_fit(model, loader, [AmnesiacCallback(folder / str(users), keep="snapshots")], max_steps=800)
        profile = cProfile.Profile()
        profile.runcall(Unlearner(folder / str(users)).unlearn, model, range(20), commit=False, progress=False)
        seconds = {key[2]: entry[3] for key, entry in pstats.Stats(profile).stats.items()}
        share = seconds["find_own_rows"] / seconds["unlearn"]
        yield f"{len(pairs):,} ratings: the search for embedding rows is {share:.0%} of a request"


PARTS = {part.__name__: part for part in (memory, ids, checkpoints, requests, embedding_rows)}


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
