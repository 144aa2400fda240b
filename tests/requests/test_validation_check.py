"""A request measures its own harm before it commits."""

import shutil
from functools import partial

import lightning as L
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiacCallback, CheckFailed, DeltaStore, RequestError, Unlearner
from tests.kit import Net, assert_same, contents, dataset, fit, loader, reloaded, weights
from tests.requests.test_checks import Load

CHECKS = "forgetting", "retained", "validation"


def learnable(size, seed):
    inputs, _, ids = dataset(size, seed).tensors
    return TensorDataset(inputs, inputs[:, :3].argmax(1), ids)


TRAINING = learnable(160, 0)
UNSEEN = learnable(50, 1)  # the last batch is short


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
    """Return a model that was trained for 400 steps, and its store."""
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
    before = weights(model)
    files = contents(path)
    with pytest.raises(RequestError, match=message):
        Unlearner(path).unlearn(model, 5, **{"validation": loader(UNSEEN)} | options)
    assert_same(model, before)
    assert contents(path) == files


@pytest.mark.parametrize(
    ("names", "factor"),
    [
        (("kl_loss", "val_loss"), 3),
        (("kl_loss", "validation/total_loss"), 3),
        (("val_acc", "val_ce_loss"), 3),
        (("kl_loss", "recon_loss"), 1),  # only parts, so `training_step` gives the whole
    ],
)
def test_the_loss_is_the_whole_and_not_a_part(path, model, names, factor):
    class Logging(Net):
        def validation_step(self, batch, batch_idx):
            self.log_dict(dict(zip(names, (7.0, 3 * cross_entropy(self(batch[0]), batch[1])), strict=True)))

    logging = Logging()
    logging.load_state_dict(model.state_dict())
    receipt = Unlearner(path).unlearn(logging, 5, data=loader(TRAINING), validation=loader(UNSEEN))
    assert receipt.validation["before"] == pytest.approx(factor * unseen_loss(model), rel=1e-5)


def test_the_modules_hook_chooses_the_mode_as_in_a_trainer(path):
    class Doubling(torch.nn.Module):
        def forward(self, logits):
            return logits if self.training else 2 * logits

    class Hooked(Validating):
        def __init__(self):
            super().__init__()
            self.layers.append(Doubling())

        def on_validation_model_eval(self):
            super().on_validation_model_eval()
            self.layers[-1].train()

    own = fit(model := Hooked(), Data(), AmnesiacCallback(path)).callback_metrics["val_loss"].item()
    assert Unlearner(path).unlearn(model, 5).validation["before"] == pytest.approx(own, rel=1e-5)
    assert all(part.training for part in model.modules())


def test_a_rare_class_is_judged_by_the_auc(path):
    class Rare(Net):
        def training_step(self, batch, batch_idx):
            return binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1])

    def rows(size, seed):
        inputs = dataset(size, seed).tensors[0]
        return TensorDataset(inputs, (inputs[:, 0] + 2 * dataset(size, seed + 9).tensors[0][:, 0] > 3.5).float())

    fit(model := Rare(), loader(rows(800, 0), batch_size=50), AmnesiacCallback(path), max_epochs=10)
    blind = reloaded(model)
    inputs, labels = rows(400, 1).tensors
    blind.layers[0].weight.data[:, 0] = 0
    auc = [100 * roc_auc_score(labels, each(inputs)[:, 0].detach()) for each in (model, blind)]
    with pytest.raises(CheckFailed, match="AUC fell") as refusal:
        Unlearner(path).unlearn(model, 5, method=Load, source=blind, validation=loader(rows(400, 1)))
    check = refusal.value.checks["validation"]
    assert check.passed is False and abs(check.points) < 1
    assert check.auc_points == pytest.approx(auc[0] - auc[1], abs=1e-3)


def test_the_points_count_every_pixel(path):
    class Segmenting(Net):
        def forward(self, inputs):
            return self.layers(inputs).movedim(-1, 1)

    def images(size, seed):
        inputs = dataset(100 * size, seed).tensors[0].view(size, 10, 10, 8)
        return TensorDataset(inputs, inputs[..., :3].argmax(-1))

    fit(model := Segmenting(), loader(images(48, 0)), AmnesiacCallback(path), max_epochs=5)
    other = reloaded(model)
    inputs, labels = images(24, 1).tensors
    other.layers[2].bias.data[0] += 0.3
    hits = [100 * (each(inputs).argmax(1) == labels).double().mean().item() for each in (model, other)]
    options = {"method": Load, "source": other, "validation": loader(images(24, 1)), "accept": CHECKS}
    assert Unlearner(path).unlearn(model, 5, **options).checks["validation"].points == pytest.approx(hits[0] - hits[1])
