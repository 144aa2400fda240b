"""A request's time, against its own steps, a retraining and the plan: python -m examples.benchmarks.speed

Run it on a quiet machine.
"""

import tempfile
import time
from importlib import import_module

from examples.benchmarks.rivals import request
from examples.benchmarks.runs import Runs, arguments
from examples.benchmarks.task import Task
from examples.classifier import cached
from lightning_amnesia import AmnesiacCallback, Unlearner


def measure(task: Task) -> list[str]:
    start = time.process_time()
    task.fit(0)
    training, samples = time.process_time() - start, range(min(task.sizes.values()))
    with tempfile.TemporaryDirectory() as store:
        model = task.model(task.fit(0, callbacks=[AmnesiacCallback(store, start="unrelated")]))
        planned = Unlearner(store).plan(samples).choices[0]
        found = request(task, model, samples, store, commit=True)
    if "refused" in found:
        return [found["refused"]]
    share, (low, high) = found["seconds"] / training, planned.seconds_range
    return [
        f"{found['seconds']:.1f} s",
        f"{share:.0%} of a retraining's {training:.1f} s",
        f"{share / found['steps']:.1f} times its {found['steps']:.0%} of the steps",
        f"planned {planned.seconds:.1f} s ({low:.1f} to {high:.1f})",
    ]


def main() -> None:
    args = arguments(__doc__, ["mlp", "regression", "recommender", "facts", "retrieval", "convnet"]).parse_args()
    import_module("lightning_amnesia.requests.serve")  # or the first request would pay for that
    for name in args.tasks:
        runs = Runs(name, args)
        print(f"{name:12}" + "; ".join(cached(runs.folder / "speed.pt", lambda runs=runs: measure(runs.task))))


if __name__ == "__main__":
    main()
