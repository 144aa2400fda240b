"""Every request measures what is left of the samples, and what it did to everybody else."""

import shutil
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, TensorDataset

from lightning_amnesia import (
    AmnesiacCallback,
    AmnesiaWarning,
    CheckFailed,
    DeltaStore,
    Method,
    RequestError,
    Result,
    Unlearner,
)
from tests.kit import Net, assert_same, contents, dataset, fit, loader, reloaded, weights

EPOCHS = 40
SAMPLES = list(range(8))


def learnable(size, seed, wrong=()):
    """Return data whose label is the largest of three inputs. The rows in `wrong` are mislabelled."""
    inputs, _, ids = dataset(size, seed).tensors
    inputs = inputs * torch.tensor([1.0, 1, 1, 2, 2, 2, 2, 2])
    labels = inputs[:, :3].argmax(1)
    labels[list(wrong)] = inputs[list(wrong), :3].argmin(1)
    return TensorDataset(inputs, labels, ids)


TRAINING = learnable(256, 0, wrong=SAMPLES)
UNSEEN = learnable(512, 1)
RETAINED = Subset(TRAINING, range(len(SAMPLES), len(TRAINING)))
DATA = {"data": loader(TRAINING, batch_size=32), "validation": loader(UNSEEN, shuffle=False)}


def trained(data, *callbacks, seed=0):
    fit(model := Net(width=128, seed=seed), loader(data, batch_size=32), *callbacks, max_epochs=EPOCHS, seed=seed)
    return model


@torch.no_grad()
def accuracy(model, data):
    inputs, labels, _ = data[:]
    return float((model(inputs).argmax(1) == labels).float().mean())


@dataclass(frozen=True)
class Load(Method):
    name = "load"
    description = "Other weights were loaded"
    source: nn.Module

    def run(self, plan, session):
        session.model.load_state_dict(self.source.state_dict())
        return Result()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks") / "store"
    model = trained(TRAINING, AmnesiacCallback(folder))
    assert accuracy(model, Subset(TRAINING, SAMPLES)) == 1
    return folder, model


@pytest.fixture
def model(run, path):
    shutil.copytree(run[0], path)
    return reloaded(run[1])


def verdicts(result):
    return {name: check.passed for name, check in result.checks.items()}


def test_the_default_forgets_the_samples_and_nobody_else(path, model):
    receipt = Unlearner(path).unlearn(model, SAMPLES, **DATA)
    assert verdicts(receipt) == {"forgetting": True, "retained": True, "validation": True}
    assert (accuracy(model, Subset(TRAINING, SAMPLES)), receipt.batch_mates) == (0, 0)
    assert accuracy(model, RETAINED) >= 0.98
    assert DeltaStore(path).receipts()[0].checks == receipt.checks
    assert all(str(check) in str(receipt) for check in receipt.checks.values())


@pytest.mark.parametrize("seed", [1, 2])
def test_a_true_retraining_passes(path, model, seed):
    receipt = Unlearner(path).unlearn(model, SAMPLES, method=Load, source=trained(RETAINED, seed=seed), **DATA)
    assert set(verdicts(receipt).values()) == {True}
    check = receipt.checks["forgetting"]
    assert abs(check.after) < check.interval_after < check.before


def test_a_method_that_leaves_the_samples_is_refused_until_that_is_accepted(path, model):
    before = weights(model)
    files = contents(path)
    options = DATA | {"method": Load, "source": reloaded(model)}
    with pytest.raises(CheckFailed, match=r"(?s)Nothing was changed.*without the samples, in 320 steps") as refusal:
        Unlearner(path).unlearn(model, SAMPLES, accept="retained", **options)
    assert verdicts(refusal.value) == {"forgetting": False, "retained": True, "validation": True}
    check = refusal.value.checks["forgetting"]
    assert (check.after, check.finding) == (pytest.approx(check.before), "left")
    assert_same(model, before)
    assert contents(path) == files

    receipt = Unlearner(path).unlearn(model, SAMPLES, accept="forgetting", **options)
    assert receipt.accepted == DeltaStore(path).receipts()[0].accepted == ["forgetting"]
    assert "Not fully removed" in Unlearner(path).certificate("page.html", SAMPLES).read_text(encoding="utf-8")


@pytest.mark.parametrize("validates", [True, False])
def test_forgetting_everybody_is_refused(path, model, validates):
    options = DATA if validates else {"data": DATA["data"]}
    blank = Net(width=128)
    with pytest.raises(CheckFailed, match="'retained' FAILED") as refusal:
        Unlearner(path).unlearn(model, SAMPLES, method=Load, source=blank, **options)
    check = refusal.value.checks["retained"]
    assert check.points == pytest.approx(100 * (accuracy(model, RETAINED) - accuracy(blank, RETAINED)), abs=10)
    if not validates:
        assert verdicts(refusal.value) == {"forgetting": None, "retained": False, "validation": None}
        assert "no validation data" in refusal.value.checks["forgetting"].reason


def test_the_points_are_those_of_a_plain_count(path, model):
    other = trained(Subset(TRAINING, range(8, 72)), seed=1)
    unseen = Subset(UNSEEN, range(400))  # as many as the checks of this short run read
    lost = 100 * (accuracy(model, unseen) - accuracy(other, unseen))
    with pytest.warns(AmnesiaWarning):
        options = DATA | {"validation": loader(unseen), "commit": False}
        receipt = Unlearner(path).unlearn(model, SAMPLES, method=Load, source=other, **options)
    assert receipt.checks["validation"].points == pytest.approx(lost, abs=1e-3)


@pytest.mark.parametrize("options", [{"repair": 0}, {"repair": 0.01, "commit": False}])
def test_the_papers_formula_and_trials_only_report(path, model, options):
    with pytest.warns(AmnesiaWarning) as caught:
        receipt = Unlearner(path).unlearn(model, SAMPLES, strength=30, **DATA, **options)
    assert (receipt.checks["retained"].passed, receipt.accepted) == (False, [])
    assert "others-harmed" in [getattr(warning.message, "code", None) for warning in caught]
    assert len(DeltaStore(path).receipts()) == options.get("commit", True)


def test_the_users_score_is_a_check(path, model):
    def score(model):
        return 1 + accuracy(model, Subset(TRAINING, SAMPLES))

    with pytest.raises(CheckFailed, match="'score' FAILED: 2 -> 1 "):
        Unlearner(path).unlearn(model, SAMPLES, score=score, **DATA)
    with pytest.raises(RequestError, match="takes the names of checks"):
        Unlearner(path).unlearn(model, SAMPLES, score=score, accept="scores", **DATA)
    assert Unlearner(path).unlearn(model, SAMPLES, score=score, accept=["score"], **DATA).accepted == ["score"]


def test_a_whole_class_may_go(path):
    data = learnable(256, 0)
    model = trained(data, AmnesiacCallback(path))
    members = (data.tensors[1] == 2).nonzero()[:, 0]
    receipt = Unlearner(path).unlearn(model, members, method="rewind", validation=DATA["validation"])
    assert accuracy(model, UNSEEN) < 0.7
    assert receipt.exact and False not in verdicts(receipt).values()


def test_a_retained_duplicate_does_not_refuse_an_exact_result(path):
    inputs, labels, ids = (tensor.clone() for tensor in TRAINING.tensors)
    inputs[8:16] = inputs[:8]
    labels[8:16] = labels[:8]
    model = trained(TensorDataset(inputs, labels, ids), AmnesiacCallback(path))
    receipt = Unlearner(path).unlearn(model, SAMPLES, method="rewind", validation=DATA["validation"])
    check = receipt.checks["forgetting"]
    assert (receipt.exact, check.passed) == (True, None)
    assert check.after > 0.5 and "duplicate" in check.reason


def test_an_exact_method_that_ruins_the_model_is_refused(path, model):
    class Sabotage(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.zero_grad(set_to_none=False)

    with pytest.raises(CheckFailed, match=r"(?s)'retained' FAILED.*the run's callbacks"):
        Unlearner(path).unlearn(model, SAMPLES, method="rewind", trainer_kwargs={"callbacks": [Sabotage()]}, **DATA)


def test_whole_steps_serve_samples_that_have_left_the_data(path, model):
    options = DATA | {"data": loader(RETAINED, batch_size=32)}
    receipt = Unlearner(path).unlearn(model, SAMPLES[0], accept=["retained"], **options)
    assert receipt.batch_mates > 0
    assert verdicts(receipt)["forgetting"] is None and "left the data" in receipt.checks["forgetting"].reason


class Facts(L.LightningModule):
    """Each person has a random code, which can only be learnt by heart. Forgetting everybody helps on unseen ones."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-3)


def test_a_model_of_facts_keeps_everybody_elses_in_both_modes(path, tmp_path):
    inputs, _, ids = dataset(400).tensors
    codes = torch.randint(10, (400,), generator=torch.Generator().manual_seed(1))
    known = TensorDataset(inputs[:120], codes[:120], ids[:120])
    unseen = TensorDataset(inputs[120:], codes[120:], ids[120:])
    callbacks = AmnesiacCallback(path), AmnesiacCallback(tmp_path / "snapshots", keep="snapshots")
    fit(model := Facts(), data := loader(known, batch_size=12), *callbacks, max_epochs=60)
    twin = Facts()
    others = Subset(known, range(4, 120))
    twin.load_state_dict(model.state_dict())
    assert accuracy(model, known) == 1
    Unlearner(path).unlearn(model, range(4), validation=loader(unseen))
    Unlearner(tmp_path / "snapshots").unlearn(twin, range(4), data=data, validation=loader(unseen))
    assert_same(twin, weights(model))
    assert accuracy(model, Subset(known, range(4))) <= 0.25
    assert accuracy(model, others) >= 0.98


def test_small_losses_cannot_add_up_unseen(path, model):
    """Each request makes the model a little fonder of one class."""

    @dataclass(frozen=True)
    class Tilt(Method):
        name = "tilt"
        description = "A bias was raised"

        def run(self, plan, session):
            session.model.layers[2].bias.data[0] += 1
            return Result()

    start = accuracy(model, UNSEEN)
    with pytest.raises(CheckFailed, match=r"'validation' FAILED.*lost by earlier requests") as refusal:
        for sample in range(20, 60):
            Unlearner(path).unlearn(model, sample, method=Tilt, accept=["forgetting", "retained"], **DATA)
    assert refusal.value.checks["validation"].points < 3
    assert start - accuracy(model, UNSEEN) <= 0.03
