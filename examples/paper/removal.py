"""Experiment 4: accuracy lost against the share of batches removed, with no repair. python -m examples.paper.removal"""

import random

import torch
from matplotlib.figure import Figure

from examples.classifier import accuracy, cached
from examples.paper.runs import Setup, arguments
from lightning_amnesia import DeltaStore

SHARES = (0.01, 0.05, 0.1, 0.2)
PUBLISHED = {"mnist": (0.04, 0.21, 0.42, 0.68), "cifar100": (0.17, 0.55, 0.68, 0.80)}  # read off the paper's figure


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    setup = Setup(args)
    folder, _, run = setup.run_for("paper")
    trained = run["weights"]
    before = accuracy(setup.model(trained), *setup.test["others"], top=setup.top)

    @torch.no_grad()
    def losses(name: str, repeat: int) -> list[float]:
        store, model, lost, done = DeltaStore(folder / name), setup.model(trained), [], 0
        steps = sorted({step for sample in setup.probes for step in store.steps_of(sample)})
        random.Random(repeat).shuffle(steps)
        for share in SHARES:
            for step in steps[done : (done := max(1, round(share * len(store))))]:
                for key, delta in store.delta(step).items():
                    model.get_parameter(key).sub_(delta)
            lost.append(before - accuracy(model, *setup.test["others"], top=setup.top))
        return lost

    results, figure = {"accuracy before": round(before, 3), "shares": SHARES}, Figure((5, 3.2), layout="constrained")
    axis, percents = figure.subplots(), [100 * share for share in SHARES]
    for name, label, colour in (("diffs", "plain diffs", "C3"), ("momentum", "momentum attribution", "C0")):
        files = [setup.folder / f"removal-{name}-{args.test_samples}-{repeat}.pt" for repeat in range(args.repeats)]
        lost = torch.tensor([cached(file, lambda n=name, r=r: losses(n, r)) for r, file in enumerate(files)])
        results[label] = [round(value, 2) for value in lost.mean(0).tolist()]
        axis.plot(percents, lost.mean(0), "o-", color=colour, label=label)
        axis.fill_between(percents, lost.amin(0), lost.amax(0), color=colour, alpha=0.15)
    axis.plot(percents, PUBLISHED[args.dataset], "k:", label="published")
    axis.set(xlabel="batches removed (%)", ylabel=f"top-{setup.top} accuracy lost", title=args.dataset, xticks=percents)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    setup.report("removal", results, figure)


if __name__ == "__main__":
    main()
