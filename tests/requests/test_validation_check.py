"""A request measures its own harm before it commits."""

import shutil
from functools import partial

import lightning as L
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from tests.kit import Net, assert_same, contents, dataset, fit, loader, reloaded, weights


def learnable(size, seed):
    inputs, _, ids = dataset(size, seed).tensors
    return TensorDataset(inputs, inputs[:, :3].argmax(1), ids)


TRAINING, UNSEEN = learnable(160, 0), learnable(50, 1)  # the last batch is short


def unseen_loss(model):
    with torch.no_grad():
        return float(cross_entropy(model(UNSEEN.tensors[0]), UNSEEN.tensors[1]))


class Validating(Net):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_kl_loss": 7.0, "val_loss": 2 * cross_entropy(self(batch[0]), batch[1]), "val_acc": 0.5})


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return loader(TRAINING)

    def val_dataloader(self):
        return loader(UNSEEN, shuffle=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """400 steps."""
    store = tmp_path_factory.mktemp("trained") / "store"
    fit(model := Net(), loader(TRAINING), AmnesiacCallback(store), max_epochs=20)
    return model, store


@pytest.fixture
def model(path, trained):
    shutil.copytree(trained[1], path)
    model = reloaded(trained[0])
    model.train_dataloader = partial(loader, TRAINING)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repair": 0, "strength": 0.3},
        {"method": "finetune"},
        {"method": "retrain", "data": loader(TRAINING), "trainer_kwargs": {"max_epochs": 9}},
    ],
)
def test_the_receipt_has_the_loss_before_and_after(path, model, options):
    before = unseen_loss(model)
    receipt = Unlearner(path).unlearn(model, 5, validation=loader(UNSEEN), tolerance=100, **options)
    assert receipt.validation == pytest.approx({"before": before, "after": unseen_loss(model)}, rel=1e-5)
    assert f"{before:.3g} -> " in str(receipt)
    assert DeltaStore(path).receipts()[0].validation == receipt.validation


def test_the_datamodules_data_and_the_modules_own_step_are_used_unasked(path):
    fit(model := Validating(), Data(), AmnesiacCallback(path))
    before = unseen_loss(model)
    receipt = Unlearner(path).unlearn(model, 5)
    assert receipt.validation == pytest.approx({"before": 2 * before, "after": 2 * unseen_loss(model)}, rel=1e-5)
    assert receipt.warnings == []


def test_without_validation_data_it_says_so_and_a_tolerance_is_refused(path, model):
    with pytest.raises(RequestError, match="`tolerance` needs a loss on validation data"):
        Unlearner(path).unlearn(model, 5, tolerance=0.1)
    receipt = Unlearner(path).unlearn(model, 5)
    assert (receipt.validation, receipt.warning_codes, receipt.repair_steps) == (None, ["not-validated"], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": 20, "repair": 0, "tolerance": 0.5}, "by a `tolerance` of 0.5"),
        ({"strength": 2000, "repair": 0.01, "tolerance": 0.5}, "by a `tolerance` of 0.5"),
        ({"confirm": lambda receipt: False}, "not confirmed"),
        ({"validation": UNSEEN}, "Pass a DataLoader"),
        ({"validation": iter([])}, "only once"),
        ({"validation": [["text"]]}, "Cannot measure a loss"),
        ({"tolerance": -1}, "not a share"),
    ],
)
def test_a_refusal_changes_nothing(path, model, options, message):
    before, files = weights(model), contents(path)
    with pytest.raises(RequestError, match=message):
        Unlearner(path).unlearn(model, 5, **{"validation": loader(UNSEEN)} | options)
    assert_same(model, before)
    assert contents(path) == files
