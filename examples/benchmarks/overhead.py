"""What recording costs in time, disk and memory: python -m examples.benchmarks.overhead

Parts are cached under --out, so an interrupted run resumes. Run it on a quiet machine.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from examples.benchmarks.tasks import perceptron
from examples.benchmarks.timing import CloneAndPickle, added, noise, timed_fit
from examples.classifier import Classifier, cached, quieten, resnet18
from examples.datasets import batches
from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner

MODEL_BYTES = 4 * 11_227_812  # ResNet-18 with 100 classes, in float32
CIFAR_STEPS = 7820  # ten epochs of CIFAR-100 at batch 64
VARIANTS = {
    "plain": lambda folder, watch: [],
    "clone and pickle": lambda folder, watch: [CloneAndPickle(folder)],
    "every step": lambda folder, watch: [AmnesiacCallback(folder)],
    "5% of steps": lambda folder, watch: [AmnesiacCallback(folder, watch=watch)],
    "snapshots": lambda folder, watch: [AmnesiacCallback(folder, keep="snapshots")],
}


def scratch(args):
    return tempfile.TemporaryDirectory(dir=args.out)


def compare(args, network, shape, steps: int, variants=VARIANTS) -> dict[str, dict]:
    data, runs = noise(64 * steps, shape, 10), {}
    timed_fit(network(), data, [], max_steps=3, accelerator=args.accelerator)  # warms up
    for name in variants:
        with scratch(args) as folder:
            callbacks = VARIANTS[name](Path(folder), range(max(1, steps // 20)))
            runs[name] = timed_fit(network(), data, callbacks, max_epochs=1, accelerator=args.accelerator)
    return runs


def show(title: str, runs: dict[str, dict]) -> None:
    plain = runs["plain"]
    print(f"\n{title}: {plain['steps']:,} steps of {1000 * plain['total'] / plain['steps']:.1f} ms")
    print(f"  {'':18}{'added':>8}{'ms a step':>11}{'other threads':>15}{'end to end':>12}")
    for name, run in list(runs.items())[1:]:
        share, others = added(run, plain), (run["other threads"] - plain["other threads"]) / run["work"]
        each, whole = 1000 * share * plain["total"] / plain["steps"], run["total"] / plain["total"] - 1
        print(f"  {name:18}{share:8.1%}{each:11.2f}{others:15.1%}{whole:12.1%}")


def small_network() -> nn.Module:
    return nn.Linear(16, 10)


def long_run(args) -> dict:
    """100,000 steps of 100 samples, and then looking up one sample among those 10⁷ pairs."""
    data = noise(500_000, (16,), 10)
    plain = timed_fit(small_network(), data, [], 100, max_epochs=1)
    with scratch(args) as folder:
        run = timed_fit(small_network(), data, [AmnesiacCallback(folder)], 100, max_epochs=20)
        files = sorted(Path(folder).glob("index-*"))

        def seconds(work, evict: bool) -> float:
            for file in Path(folder).iterdir() if evict and hasattr(os, "posix_fadvise") else ():
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        def ratio(evict: bool) -> float:
            find, read = (lambda: DeltaStore(folder).steps_of(4242)), (lambda: [file.read_bytes() for file in files])
            return statistics.median(seconds(find, evict) / seconds(read, evict) for _ in range(9))

        lookups = {"from disk": ratio(True), "from the page cache": ratio(False)}
        start = time.perf_counter()
        Unlearner(folder).plan(range(10))
        planning = time.perf_counter() - start
    return {"runs": {"plain": plain, "every step": run}, "lookup": lookups, "plan": planning}


def snapshot_store(args) -> dict:
    """A full-length run's number of snapshots and its index do not depend on the model, so a small one gives them."""
    with scratch(args) as folder:
        timed_fit(
            small_network(), noise(50_000, (16,), 10), [AmnesiacCallback(folder, keep="snapshots")], max_epochs=10
        )
        count, index = (
            len(list(Path(folder).glob("snapshot-*"))),
            sum(f.stat().st_size for f in Path(folder).glob("index-*")),
        )
    with scratch(args) as folder:
        timed_fit(resnet18(100), noise(2, (3, 32, 32), 10), [AmnesiacCallback(folder, keep="snapshots")], max_steps=1)
        size = next(Path(folder).glob("snapshot-*")).stat().st_size
    return {"count": count, "model sizes": (count * size + index) / MODEL_BYTES}


def peak() -> int:
    """Linux only. getrusage would not do: a child inherits its parent's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def peak_of_recording(variant: str, folder: str, steps: int) -> int:
    """In a process of its own. A batch of 2 saves time, and what we add does not depend on it."""
    prepare()
    network = resnet18(100)
    timed_fit(network, noise(20, (3, 32, 32), 10), VARIANTS[variant](folder, None), 2, max_steps=steps)
    torch.save(network.state_dict(), f"{folder}.pt")
    return peak()


def peak_of_subtracting(folder: str) -> int:
    prepare()
    model = Classifier(resnet18(100))
    model.network.load_state_dict(torch.load(f"{folder}.pt"))
    data = batches(noise(20, (3, 32, 32), 10), 2)
    timed_fit(small_network(), noise(2, (16,), 10), [], max_steps=1)  # what Lightning and torch load on first use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    Unlearner(folder).unlearn(model, range(2), data=data, repair=0, progress=False, check_data=False)
    return peak() - before


def memory(args) -> dict:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # so that glibc gives freed tensors back, and peaks are real
    results = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool, scratch(args) as root:
        plain = pool.apply(peak_of_recording, ("plain", f"{root}/plain", 10))
        for variant in ("every step", "snapshots"):
            for steps in (10, 100):
                folder = f"{root}/{variant}-{steps}"
                extra = (
                    pool.apply(peak_of_recording, (variant, folder, steps)) - plain,
                    pool.apply(peak_of_subtracting, (folder,)),
                )
                results[f"{variant}, {steps} steps"] = [size / MODEL_BYTES for size in extra]
    return results


def prepare(threads: int = 1) -> None:
    quieten()
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)


def main() -> None:
    parts = ("resnet", "mlp", "size", "memory", "long")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=100, help="of each ResNet-18 run")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accelerator", default="cpu", help="on a GPU only the end-to-end column is meaningful")
    parser.add_argument("--out", type=Path, default=Path("runs/overhead"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    prepare(args.threads)

    def part(name: str, compute):
        return cached(args.out / f"{name}-{args.accelerator}-{args.threads}.pt", compute)

    if "resnet" in args.parts:
        runs = part(f"resnet-{args.steps}", lambda: compare(args, lambda: resnet18(100), (3, 32, 32), args.steps))
        show("ResNet-18, batch 64", runs)
        print(f"  This short run takes about as many snapshots as one of {CIFAR_STEPS:,} steps.")
    if "mlp" in args.parts:
        show("MLP of 118,000 parameters", part("mlp", lambda: compare(args, perceptron, (784,), 1000)))
    if "size" in args.parts:
        size = part("size", lambda: snapshot_store(args))
        print(f"\nSnapshots of {CIFAR_STEPS:,} ResNet-18 steps: {size['count']}, {size['model sizes']:.1f} model sizes")
    if "memory" in args.parts:
        print("\nExtra peak memory, in model sizes")
        for name, (recording, subtracting) in part("memory", lambda: memory(args)).items():
            print(f"  {name:24}recording {recording:.1f}, subtracting {subtracting:.1f}")
    if "long" in args.parts:
        long = part("long", lambda: long_run(args))
        run, plain = long["runs"]["every step"], long["runs"]["plain"]
        each = added(run, plain) * plain["total"] / plain["steps"]
        print(
            f"\n{run['steps']:,} steps of a linear model: {1000 * each:.2f} ms added a step ({added(run, plain):.0%})"
        )
        print(f"  a 10-sample plan takes {long['plan']:.2f} s")
        for name, ratio in long["lookup"].items():
            print(f"  finding a sample's steps {name}: {ratio:.1f} times reading the index")


if __name__ == "__main__":
    main()
