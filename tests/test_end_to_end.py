"""Default calls on real data, judged against retrained models."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset

from examples.classifier import Classifier, accuracy, margins
from examples.datasets import Rows, batches
from lightning_amnesia import AmnesiacCallback, Unlearner
from tests import warm
from tests.kit import fit


def test_mislabelled_digits_end_near_a_retrained_model(tmp_path):
    inputs, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    inputs, labels = (inputs.float() - 5) / 6, labels.long()
    labels[:10] = (labels[:10] + 3) % 10
    rows, test = Rows(inputs[:1280], labels[:1280]), (inputs[1280:], labels[1280:])

    def network(seed):
        torch.manual_seed(seed)
        return Classifier(
            nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
        )

    def train(seed, data, *callbacks):
        fit(model := network(seed), batches(data, 32, shuffle=True), *callbacks, seed=seed, max_epochs=40)
        return model

    def score(model):
        """Standardised by the model's margins on unseen images that are mislabelled in the same way."""
        controls = margins(model, test[0], (test[1] + 3) % 10)
        return float((margins(model, inputs[:10], labels[:10]).mean() - controls.mean()) / controls.std())

    trained = train(0, rows, AmnesiacCallback(tmp_path / "steps"))
    oracle = train(1, Subset(rows, range(10, 1280)))
    for keep, method, low, high in [
        ("steps", "amnesiac", -0.25, 0.25),
        ("steps", "finetune", 0.5, 1.2),
    ]:
        model = network(2)
        model.load_state_dict(trained.state_dict())
        receipt = Unlearner(tmp_path / keep).unlearn(
            model, range(10), data=batches(rows, 32, True), method=method, commit=False
        )
        assert low < (score(model) - score(oracle)) / (score(trained) - score(oracle)) < high
        assert accuracy(model, *test) > accuracy(oracle, *test) - 0.02
        assert receipt.repair_steps == (160 if method == "finetune" else 0)


def test_the_demo():
    script = Path(__file__).parents[1] / "examples" / "quickstart.py"
    printed = warm.run(script, "--epochs", 2)
    assert [line.split()[0] for line in printed.splitlines()[-9:-6]] == ["trained", "unlearned", "retrained"]
    assert list(Path("runs/quickstart").glob("version_0/events.*"))
    assert Path("runs/quickstart/version_0/comparison.png").exists()
    assert "Alder" in Path("runs/quickstart/version_0/certificate.html").read_text(encoding="utf-8")
