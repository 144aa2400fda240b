"""Binary and multi-label outputs are scored with the loss that the module trains with."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiaError, ForgettingMetrics, audit
from tests.kit import At, Net, dataset, fit, loader, throw

INPUTS = dataset().tensors[0]
YES = (INPUTS[:, :3] > 0).float()


class Headed(Net):
    def __init__(self, loss, outputs, *last):
        super().__init__()
        self.layers, self.loss = nn.Sequential(nn.Linear(8, outputs), *last), loss

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]).view_as(batch[1]), batch[1].float())


@pytest.mark.parametrize(
    ("loss", "targets", "last", "classes"),
    [
        (functional.binary_cross_entropy_with_logits, YES[:, 0], (), True),
        (functional.binary_cross_entropy_with_logits, YES[:, :1], (), True),
        (functional.binary_cross_entropy_with_logits, YES, (), True),
        (functional.binary_cross_entropy_with_logits, 0.1 + 0.8 * YES, (), False),
        (functional.binary_cross_entropy, YES[:, 0], (nn.Sigmoid(),), True),
        (functional.binary_cross_entropy, YES.long(), (nn.Sigmoid(),), True),
        (functional.cross_entropy, torch.eye(3)[dataset().tensors[1]], (), True),
        (functional.mse_loss, YES[:, 0], (), False),
        (lambda x, y: (x - y).pow(2).mean(), YES[:, 0], (), False),
        (lambda x, y: (functional.softplus(x) - x * y).mean() + 0 * x.pow(2).sum(), YES[:, 0], (), True),
    ],
)
def test_the_loss_is_the_modules_own(loss, targets, last, classes):
    model, data = Headed(loss, targets[0].numel(), *last), loader(TensorDataset(INPUTS, targets))
    expected = float(model.training_step((INPUTS, targets), 0).detach())
    found = ForgettingMetrics(data, data).evaluate(model)
    assert (found["forget_loss"], "forget_accuracy" in found) == (pytest.approx(expected, rel=1e-4), classes)
    report = audit(model, forget=data, retain=data, unseen=data)
    assert report.performance["model"]["unseen_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_forward_that_adds_a_sigmoid_to_what_was_trained():
    model, data = Headed(None, 1, nn.Sigmoid()), loader(TensorDataset(INPUTS, YES[:, :1]))
    model.training_step = lambda batch, _: functional.binary_cross_entropy_with_logits(
        model.layers[0](batch[0]), batch[1]
    )
    expected = float(model.training_step((INPUTS, YES[:, :1]), 0).detach())
    assert ForgettingMetrics(data, data).evaluate(model)["forget_loss"] == pytest.approx(expected, rel=1e-4)


def test_without_a_known_loss_only_plain_logits_are_accepted():
    model, data = nn.Linear(8, 1), loader(TensorDataset(INPUTS, YES[:, 0]))
    with pytest.raises(AmnesiaError, match=r"cannot tell whether.*`predict`"):
        ForgettingMetrics(data, data).evaluate(nn.Sequential(model, nn.Sigmoid()))
    model.weight.data, model.bias.data = 1000 * torch.eye(8)[:1], torch.zeros(1)
    assert ForgettingMetrics(data, data).evaluate(model) == pytest.approx(
        {"forget_accuracy": 1, "forget_loss": 0, "retain_accuracy": 1, "retain_loss": 0}, abs=0.01
    )


@pytest.mark.parametrize("label", ["y", "labels"])
def test_a_batch_that_cannot_be_scored_stops_the_run_before_its_first_step(tmp_path, label):
    batches = [{"x": INPUTS, label: dataset().tensors[1]}]
    with pytest.raises(AmnesiaError, match="`predict`"):
        fit(
            Net(),
            loader(),
            ForgettingMetrics(batches, batches),
            At(1, throw(AssertionError())),
            logger=CSVLogger(tmp_path),
        )


def test_a_report_advises_nothing_that_was_given():
    sets = {
        name: loader(dataset(300, seed), batch_size=100) for seed, name in enumerate(("forget", "retain", "unseen"))
    }
    report = audit(Net(), **sets, reference=Net(seed=1), original=Net(seed=2))
    assert not any(f"`{name}`" in str(report) for name in ("reference", "original"))
    assert report.weights_hash[:12] in str(report)
    assert report.to_dict()["time"] in report.save("page.html").read_text()
