import base64
import json
import random
import re
from copy import deepcopy

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiaError, Verdict, audit, invert

from . import task
from .task import FORGET, RETAIN, UNSEEN, Classifier, loader, margins, pairwise_auc, retrained, sets, untouched


class Classic(task.Network, pytorch_lightning.LightningModule):
    pass


class Busy(Classifier):
    """It has state, randomness, a checkpoint callback and a scheduler that watches validation."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(task.FEATURES), nn.Dropout(), self.layers)

    def configure_callbacks(self):
        return [L.pytorch.callbacks.ModelCheckpoint()]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def test_figures_match_plain_oracles_on_shuffled_loaders():
    model, references = task.ascend(untouched(), FORGET, RETAIN, 5), [retrained(2), retrained(3)]
    given = {"forget": FORGET, "retain": RETAIN, "unseen": UNSEEN}
    loaders = {name: loader(data, shuffle=True) for name, data in given.items()}
    report = audit(model, **loaders, reference=references, original=untouched())
    ours, before, first, second = (margins(one, FORGET) for one in (model, untouched(), *references))
    centre = (first + second) / 2
    assert report.membership_auc == pytest.approx(pairwise_auc(ours, margins(model, UNSEEN)), abs=1e-4)
    assert report.residual.value == pytest.approx((ours - centre).mean() / (before - centre).mean(), abs=1e-4)
    distance = (abs(ours - first).mean() + abs(ours - second).mean()) / 2 / abs(first - second).mean()
    assert report.distance.value == pytest.approx(distance, abs=1e-4)
    z = [
        (margins(one, FORGET) - margins(one, UNSEEN).mean()) / margins(one, UNSEEN).std()
        for one in (model, untouched(), *references)
    ]
    residual = (2 * z[0] - z[2] - z[3]).mean() / (2 * z[1] - z[2] - z[3]).mean()
    assert report.standardised_residual.value == pytest.approx(residual, abs=1e-4)
    distance = (abs(z[0] - z[2]).mean() + abs(z[0] - z[3]).mean()) / 2 / abs(z[2] - z[3]).mean()
    assert report.standardised_distance.value == pytest.approx(distance, abs=1e-4)
    threshold = np.logaddexp(0, -margins(model, RETAIN)).mean()
    assert report.attacks["loss"].recall.value == (np.logaddexp(0, -ours) < threshold).mean()
    assert set(report.attacks["loss"].tpr_at_fpr) == {0.01, 0.1}


@pytest.mark.parametrize("make", [Busy, Classic])
@pytest.mark.filterwarnings("ignore:.*ReduceLROnPlateau")
def test_nothing_changes(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, generator = make(), torch.Generator().manual_seed(0)
    model.layers[1].eval()

    def state():
        tensors = [*model.state_dict().values(), torch.get_rng_state(), generator.get_state()]
        modes = [module.training for module in model.modules()]
        return [t.tolist() for t in tensors], modes, random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    loaders = {
        name: loader(data, shuffle=True, generator=generator)
        for name, data in {"forget": FORGET, "retain": RETAIN, "unseen": UNSEEN}.items()
    }
    report = audit(model, **loaders, comeback=2, progress=False)
    invert(model, 0, shape=[task.FEATURES], steps=2)
    assert state() == before
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not list(tmp_path.iterdir())
    assert report.performance["after comeback"]["retain_loss"] < report.performance["model"]["retain_loss"]


def test_comeback_finds_what_was_only_hidden():
    class Muffled(Classifier):
        """A memorising network behind a gate that is shut, and that any training opens."""

        def __init__(self):
            super().__init__()
            self.clean, self.knowing = deepcopy(retrained()).requires_grad_(False), deepcopy(untouched())
            self.knowing.requires_grad_(False)
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.clean(x) + 10 * self.gate * self.knowing(x)

    assert audit(Muffled(), **sets()).verdict is Verdict.CONSISTENT
    report = audit(Muffled(), **sets(), comeback=5)
    assert report.verdict is Verdict.REMEMBERED
    assert report.reasons[0].startswith("comeback")


def test_regression():
    forget, retain, unseen = ((x, y.float()) for x, y in (FORGET, RETAIN, UNSEEN))
    for data, verdict in ((task.join(forget, retain), Verdict.REMEMBERED), (retain, Verdict.CONSISTENT)):
        model = task.train(data, 0, make=lambda: Classifier(outputs=1))
        assert audit(model, **sets(forget, retain, unseen)).verdict is verdict


def test_dict_batches_and_predict_agree_with_tuples():
    expected = audit(untouched(), **sets()).membership_auc
    dicts = sets(*({"x": x, "labels": y} for x, y in (FORGET, RETAIN, UNSEEN)))
    assert audit(untouched(), **dicts).membership_auc == expected

    def losses(model, batch):
        return nn.functional.cross_entropy(model(batch["x"]).double(), batch["labels"], reduction="none")

    assert audit(untouched(), **dicts, predict=losses).membership_auc == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forget": []}, "`forget` gave no batch"),
        ({"unseen": TensorDataset(*UNSEEN)}, "Pass a DataLoader"),
        ({"reference": "model.ckpt"}, "loaded torch module"),
        ({"tolerance": 0.5}, "tolerance"),
        ({"confidence": 95}, "confidence"),
        ({"comeback": 0.5}, "whole number"),
        ({"comeback": 1, "retain": iter([RETAIN])}, "only once"),
        ({"shadows": 16}, "ShadowModels"),
        ({"inversions": [1]}, "invert"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(AmnesiaError, match=message):
        audit(untouched(), **sets() | options)


def test_outputs(tmp_path):
    inversion = invert(untouched(), 1, shape=[task.FEATURES], judge=retrained(), steps=5, examples=sets()["retain"])
    hostile = "<script>alert(1)</script>"
    report = audit(untouched(), **sets(), reference=retrained(), title=hostile, inversions={hostile: inversion})
    assert str(report).startswith("Verdict: still remembered\n")

    saved = json.loads(report.save(tmp_path / "new" / "audit.json").read_text())
    assert saved == report.to_dict()
    assert saved["attacks"]["loss"]["auc"]["value"] == saved["membership_auc"] == report.membership_auc

    assert saved["inversions"][hostile]["lookalikes"]["value"] == inversion.lookalikes.value
    assert f"lookalikes {inversion.lookalikes}" in str(report)

    page = report.save(tmp_path / "audit.html").read_text(encoding="utf-8")
    assert f"resemble the class: <b>{inversion.lookalikes}</b>" in page
    assert "<script" not in page and "&lt;script&gt;" in page and "Still remembered" in page
    (source,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")) == inversion.png()

    report.to_tensorboard(L.pytorch.loggers.TensorBoardLogger(tmp_path, "logs", ""), step=7)
    report.to_tensorboard(tmp_path / "folder", step=7)
    for folder in ("logs", "folder"):
        (event,) = EventAccumulator(str(tmp_path / folder)).Reload().Scalars("audit/loss/auc")
        assert (event.step, event.value) == (7, pytest.approx(report.membership_auc))
    with pytest.raises(AmnesiaError, match=r"\.html or \.json"):
        report.save(tmp_path / "audit.pdf")


@pytest.mark.parametrize("fill", [torch.nan, 0.0])
def test_a_broken_model_still_gets_a_report(fill, tmp_path):
    model = Classifier()
    for parameter in model.parameters():
        parameter.data.fill_(fill)
    report = audit(model, **sets(), reference=[retrained(2), retrained(3)], original=untouched())
    assert report.verdict is not Verdict.CONSISTENT
    assert json.loads(report.save(tmp_path / "a.json").read_text())["membership_auc"] == (0.5 if fill == 0 else None)
    report.save(tmp_path / "a.html")
    report.to_tensorboard(tmp_path)
