"""Experiment 3: model inversion of the digit 3, scored by another classifier. python -m examples.paper.inversion"""

import torch
from matplotlib.figure import Figure
from torch import nn

from examples.classifier import Classifier, accuracy, cached
from examples.paper.runs import METHODS, Setup, arguments
from lightning_amnesia import invert


def make_judge() -> Classifier:
    layers = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    return Classifier(nn.Sequential(*layers))


def main() -> None:
    parser = arguments(__doc__, ("mnist",))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--restarts", type=int, default=12)
    args = parser.parse_args()
    setup, judge = Setup(args), make_judge()
    everything = setup.members + setup.retained
    judge.load_state_dict(
        cached(setup.folder / "judge.pt", lambda: setup.fit(make_judge(), everything, 10).state_dict())
    )

    def attack(name: str, state: dict) -> dict:
        def run() -> dict:
            options = {"steps": args.steps, "restarts": args.restarts, "process_every": min(500, args.steps // 2)}
            found = invert(setup.model(state), 3, shape=(1, 28, 28), judge=judge, start=-1, **options)
            return {"images": found.images, "score": found.score, "noise": found.noise_score}

        return cached(setup.folder / f"inversion-{args.steps}-{args.restarts}" / f"{name}.pt", run)

    rows = {}
    for method, title in METHODS.items():
        timeline = setup.timeline(method)
        if method in ("finetune", "paper"):
            folder, members, _ = setup.run_for(method)
            rows[f"trained on {len(members)} threes"] = attack(folder.name, timeline["0"])
        for epoch in sorted({1, min(5, args.after), args.after}):
            rows[f"{title}, epoch {epoch}"] = attack(f"{method}-{epoch}", timeline[str(epoch)])
    rows["retrained without threes"] = attack("retrained", setup.retrained)

    figure = Figure((4.2 + 0.42 * args.restarts, 0.45 * len(rows)), layout="constrained")
    for axis, (title, row) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axis.imshow(torch.cat(list(row["images"][:, 0]), 1), cmap="gray", vmin=-1, vmax=1)
        axis.set(xticks=[], yticks=[])
        axis.set_ylabel(f"{title}: {row['score']:.2f}", rotation=0, ha="right", va="center")
    results = {title: round(row["score"], 2) for title, row in rows.items()} | {"noise": round(row["noise"], 2)}
    setup.report(
        "inversion", results | {"judge's accuracy on threes": accuracy(judge, *setup.test["forgotten"])}, figure
    )


if __name__ == "__main__":
    main()
