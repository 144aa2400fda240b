"""A check that breaks refuses the request. One that only lacks something blocks no method."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_amnesia import AmnesiacCallback, RequestError, Unlearner
from tests.kit import Net, assert_same, contents, dataset, fit, loader, reloaded, reports_checks, weights
from tests.requests.test_certificate_facts import page

pytestmark = reports_checks
METHODS = [{}, {"repair": 0}, {"method": "finetune"}, {"method": "rewind"}]
UNSEEN = dataset(64, seed=1, first=100)
CHECKS = ["forgetting", "retained", "validation"]


class Fragile(Net):
    """Raises where `fails` says: on the "unseen" rows, on the request's "own" row, or in "validation_step"."""

    fails = None

    def training_step(self, batch, batch_idx):
        rows = {"unseen": batch[2] >= 100, "own": batch[2] == 3}.get(type(self).fails)
        if rows is not None and rows.any() and not self.trainer.training:
            raise RuntimeError("Ann Other does not fit in memory")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        if type(self).fails == "validation_step":
            raise RuntimeError("Ann Other does not fit in memory")
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("fails", ["unseen", "own", "validation_step"])
def test_an_exception_in_a_check_refuses_and_changes_nothing(path, monkeypatch, fails, options):
    fit(model := Fragile(), loader(), AmnesiacCallback(path))
    before = weights(model)
    files = contents(path)
    monkeypatch.setattr(Fragile, "fails", fails)
    with pytest.raises(RequestError, match="does not fit in memory") as refusal:
        Unlearner(path).unlearn(model, 3, validation=loader(UNSEEN), accept=CHECKS, **options)
    assert isinstance(refusal.value.__cause__, RuntimeError)
    assert_same(model, before)
    assert contents(path) == files


def test_a_loader_that_breaks_refuses_until_that_is_accepted(path):
    class Unreadable(Net):
        def val_dataloader(self):
            raise FileNotFoundError("Ann Other.csv")

    fit(model := Unreadable(), loader(), AmnesiacCallback(path))
    with pytest.raises(RequestError, match="name 'broken-check' in `accept`"):
        Unlearner(path).unlearn(model, 3)
    receipt = Unlearner(path).unlearn(model, 3, accept="broken-check")
    assert receipt.accepted == ["broken-check"]
    assert [check.passed for check in receipt.checks.values()] == [None, True, None]
    assert "Applied against a check" in page(path, 3) and "Ann" not in page(path, 3)


@pytest.mark.parametrize("options", METHODS)
def test_validation_that_logs_only_a_metric_blocks_no_method(path, options):
    class Generating(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_confidence", self(batch["prompt"]).softmax(1).max())

    prompts = DataLoader([{"prompt": row} for row in UNSEEN.tensors[0]], 8)
    fit(model := Generating(), loader(), AmnesiacCallback(path))
    receipt = Unlearner(path).unlearn(model, 3, validation=prompts, **options)
    assert (receipt.number, receipt.checks["validation"].passed) == (1, None)
    assert "`validation_step` gives no loss" in receipt.checks["validation"].reason


def test_a_step_gets_what_the_hooks_before_it_set_up(path):
    class Collecting(Net):
        def on_validation_epoch_start(self):
            self.losses = []
            torch.set_grad_enabled(True)

        def validation_step(self, batch, batch_idx):
            inputs = batch[0].requires_grad_()
            self.losses.append(cross_entropy(self(inputs), batch[1]))
            torch.autograd.grad(self.losses[-1], inputs)
            self.log("val_loss", 2 * self.losses[-1])

    fit(model := Collecting(), loader(), AmnesiacCallback(path))
    inputs, labels, _ = UNSEEN.tensors
    expected = 2 * cross_entropy(model(inputs), labels).item()
    model = reloaded(model)
    receipt = Unlearner(path).unlearn(model, 3, data=loader(), validation=loader(UNSEEN))
    assert receipt.validation["before"] == pytest.approx(expected)
    assert not hasattr(model, "losses")


def test_validation_samples_of_different_shapes_keep_their_batches_of_one(path):
    class Pooling(Net):
        def forward(self, inputs):
            return self.layers(inputs).mean(1)

    inputs, labels, _ = dataset().tensors
    fit(model := Pooling(), loader(TensorDataset(inputs[:, None], labels)), AmnesiacCallback(path))
    volumes = [(row.expand(1 + place % 3, 8), label) for place, (row, label, _) in enumerate(UNSEEN)]
    assert Unlearner(path).unlearn(model, 3, validation=DataLoader(volumes)).checks["forgetting"].after is not None
