"""Audits, rehearsals and metrics see a model as its run did, and pages show what the checks found."""

import copy
import json

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import MeanMetric

from lightning_amnesia import AmnesiacCallback, ForgettingMetrics, Unlearner, Verdict, audit
from lightning_amnesia.requests.checks import NAMES
from tests.kit import QUIET, Net, dataset, fit, loader, reloaded

pytestmark = pytest.mark.filterwarnings("ignore::lightning_amnesia.AmnesiaWarning")


def sets():
    parts = {
        "forget": Subset(dataset(), range(16)),
        "retain": Subset(dataset(), range(16, 48)),
        "unseen": dataset(seed=1),
    }
    return {name: loader(part, shuffle=False) for name, part in parts.items()}


class Doubling:
    def on_after_batch_transfer(self, batch, dataloader_idx):
        noise = torch.randn_like(batch[0]) if self.trainer.training else 0
        return 2 * batch[0] + noise, *batch[1:]


class DoublingNet(Doubling, Net):
    pass


class DoublingData(Doubling, L.LightningDataModule):
    def train_dataloader(self):
        return loader()


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_transfer_hooks_run_without_their_augmentation(path, owner):
    model, data = (DoublingNet(), loader()) if owner == "module" else (Net(), DoublingData())
    fit(model, data, AmnesiacCallback(path))
    inputs, labels, _ = dataset(seed=1).tensors
    expected = pytest.approx(cross_entropy(model(2 * inputs), labels).item())
    unseen, given = sets()["unseen"], {} if owner == "module" else {"datamodule": DoublingData()}
    assert audit(model, **sets()).performance["model"]["unseen_loss"] == expected
    assert audit(reloaded(model), **sets(), **given).performance["model"]["unseen_loss"] == expected
    metrics = ForgettingMetrics(unseen, unseen)
    assert metrics.evaluate(model)["forget_loss"] == expected
    for given_model in (model, reloaded(model)):
        report = Unlearner(path).rehearse(given_model, data=data, validation=unseen, count=4, size=4)
        assert [report.rehearsal["loss_before"], report.checks[0]["validation"].before] == [expected, expected]
    receipt = Unlearner(path).unlearn(reloaded(model), 1, data=data, metrics=metrics, repair=0)
    assert receipt.metrics["before"]["forget_loss"] == expected


def test_the_comeback_trains_through_the_datamodules_hooks():
    class Renamed(L.LightningDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch["x"], batch["y"]

    parts = {name: [{"x": batch[0], "y": batch[1]} for batch in batches] for name, batches in sets().items()}
    found = audit(Net(), **parts, datamodule=Renamed(), comeback=2, progress=False).performance
    assert found["after comeback"]["retain_loss"] < found["model"]["retain_loss"]


def test_the_runs_precision_is_used(path):
    model, (inputs, labels, _) = Net(), dataset(seed=1).tensors
    fit(model, loader(), AmnesiacCallback(path), precision="bf16-mixed", max_epochs=1)
    with torch.autocast("cpu"):
        expected = pytest.approx(cross_entropy(model(inputs).float(), labels).item())
    assert cross_entropy(model(inputs), labels).item() != expected
    assert audit(model, **sets()).performance["model"]["unseen_loss"] == expected
    assert audit(reloaded(model), **sets(), precision="bf16-mixed").performance["model"]["unseen_loss"] == expected


class Towers(L.LightningModule):
    """Its `forward` only encodes, and its step counts itself in a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.query, self.document = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, queries):
        return self.query(queries)

    def losses(self, batch):
        scores = 5 * normalize(self(batch[0])) @ normalize(self.document(batch[1])).T
        return cross_entropy(scores, torch.arange(len(scores)), reduction="none")

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return self.losses(batch).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def pairs(count, seed):
    queries, noise = torch.randn(2, count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(queries, queries + noise)


@pytest.mark.parametrize("predict", [None, Towers.losses])
@pytest.mark.parametrize("held", [iter, list, lambda batches: batches])
def test_an_audit_of_in_batch_negatives_ignores_the_loaders_sizes(predict, held):
    model = Towers()
    fit(model, DataLoader(pairs(64, 0), 16))
    reports = [
        audit(
            model,
            forget=held(DataLoader(pairs(100, 1), forget)),
            retain=held(DataLoader(pairs(64, 0), 16)),
            unseen=held(DataLoader(pairs(150, 2), unseen)),
            predict=predict,
        )
        for forget, unseen in ((4, 128), (128, 4))
    ]
    assert reports[0].membership_auc == reports[1].membership_auc == pytest.approx(0.5, abs=0.1)
    assert (reports[0].sizes, model.steps) == ({"forget": 100, "retain": 64, "unseen": 150}, 8)


def test_batches_that_cannot_be_made_alike_give_no_verdict():
    def padded(count, seed, size):
        batches = DataLoader(pairs(count, seed), size)
        return [[*batch, torch.zeros(len(batch[0]), number)] for number, batch in enumerate(batches)]

    report = audit(Towers(), forget=padded(64, 1, 4), retain=padded(64, 0, 16), unseen=padded(64, 2, 32))
    assert report.verdict == Verdict.CANNOT_TELL
    assert "depends on its batch" in report.reasons[0]


def test_a_rehearsal_batches_its_sets_alike(path):
    model, data = Towers(), DataLoader(pairs(64, 0), 16, shuffle=True)
    fit(model, data, AmnesiacCallback(path))
    options = {"data": data, "method": "rewind", "count": 20, "size": 20}
    small, large = (Unlearner(path).rehearse(model, validation=DataLoader(pairs(70, 1), n), **options) for n in (4, 64))
    assert (small.performance, small.sizes) == (large.performance, {"forget": 20, "retain": 44, "unseen": 70})


def test_flattened_tokens_are_scored_by_sample():
    class Language(Towers):
        def training_step(self, tokens, batch_idx):
            logits = self.query(torch.eye(8)[tokens[:, :-1]])
            return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    model, tokens = Language(), torch.randint(8, (6, 5), generator=torch.Generator().manual_seed(0))
    report = audit(model, forget=[tokens], retain=[tokens], unseen=[tokens])
    expected = [-model.training_step(row[None], 0).item() for row in tokens]
    assert report.attacks["loss"].forget_scores.tolist() == pytest.approx(expected)


class Validated(Net):
    batches = 0

    def validation_step(self, batch, batch_idx):
        self.batches += 1


class Ranked(Net):
    def on_validation_epoch_start(self):
        self.rows = []

    def validation_step(self, batch, batch_idx):
        self.rows += batch[2].tolist()

    def on_validation_epoch_end(self):
        assert self.rows == list(range(48))


class Counter(L.Callback):
    batches = 0

    def on_validation_batch_end(self, *_):
        self.batches += 1


@pytest.mark.parametrize("method", ["finetune", "rewind", "retrain"])
def test_hooks_that_sum_up_validation_get_all_of_it(path, method):
    model, counter, options = Ranked(), Counter(), {"max_epochs": 2, "num_sanity_val_steps": 0}
    L.Trainer(callbacks=[AmnesiacCallback(path)], **options, **QUIET).fit(model, loader(), sets()["unseen"])
    Unlearner(path).unlearn(model, 3, method=method, accept=NAMES, trainer_kwargs={"callbacks": [counter]})
    assert counter.batches == (6 if method == "finetune" else 12)


@pytest.mark.parametrize(("limit", "batches"), [(1.0, 2 + 48), (5, 2 + 5)])
def test_a_repair_validates_as_the_training_did(path, limit, batches):
    model, counter = Validated(), Counter()
    trainer = L.Trainer(max_epochs=2, limit_val_batches=limit, callbacks=[AmnesiacCallback(path)], **QUIET)
    trainer.fit(model, loader(), loader(batch_size=1))
    Unlearner(path).unlearn(model, 3, repair=1, accept=NAMES, trainer_kwargs={"callbacks": [counter]})
    assert counter.batches == batches


class Cached(Net):
    """Testing leaves inference tensors in a metric, a cache and a buffer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mean, self.cache = MeanMetric(), {"scale": torch.ones(3)}
        self.register_buffer("count", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[0])
        self.count += 1
        return cross_entropy(self(batch[0]) * self.cache["scale"], batch[1])

    def test_step(self, batch, batch_idx):
        self.cache["scale"], self.count = torch.ones(3), self.count + 1
        self.mean.update(batch[0])
        self.log("mean", self.mean)


@pytest.mark.parametrize("options", [{}, {"repair": 0}, {"method": "rewind", "unrelated": "count"}])
def test_a_request_can_follow_a_test(path, options):
    model = Cached()
    fit(model, loader(), AmnesiacCallback(path)).test(model, sets()["unseen"], verbose=False)
    inputs, labels, _ = dataset(seed=1).tensors
    before = cross_entropy(model(inputs), labels).item()
    receipt = Unlearner(path).unlearn(model, 1, data=loader(), validation=sets()["unseen"], accept=NAMES, **options)
    assert receipt.validation["before"] == pytest.approx(before)
    assert receipt.checks["retained"].after is not None


@pytest.fixture
def memorised(path):
    """Random labels, and the model from before it learnt them."""
    model, data = Net(width=64), loader(dataset(96), batch_size=32)
    start = copy.deepcopy(model)
    fit(model, data, AmnesiacCallback(path, groups=[f"person-{row // 16}" for row in range(96)]), max_epochs=30)
    return model, start, {"data": data, "validation": loader(dataset(256, 1), batch_size=32)}


def test_forgetting_everybody_fails_an_audit_and_a_rehearsal(path, tmp_path, memorised):
    model, start, data = memorised
    parts = {"forget": [dataset(96)[:32]], "retain": [dataset(96)[32:]], "unseen": data["validation"]}
    assert "retained samples were harmed" in " ".join(audit(start, original=model, **parts).reasons)
    assert "harmed" not in " ".join(audit(model, original=model, **parts).reasons)

    report = Unlearner(path).rehearse(model, **data, count=16, size=16, strength=5, repair=0, tolerance=0.01)
    assert report.verdict != Verdict.CONSISTENT
    assert "the check `retained` failed in 1 of 1 request" in " ".join(report.reasons)
    check = report.checks[0]["retained"]
    assert str(check) in str(report)
    assert check.reason in report.save(tmp_path / "report.html").read_text()
    assert json.loads(report.save(tmp_path / "report.json").read_text())["checks"][0]["retained"]["passed"] is False


@pytest.mark.parametrize(("accept", "words"), [("forgetting", "operator accepted"), ((), "only reports its checks")])
def test_a_certificate_owns_up_to_a_failed_check(path, tmp_path, memorised, accept, words):
    model, _, data = memorised
    people = ["person-0", "person-1"]
    Unlearner(path).unlearn(model, groups=people, **data, strength=0.001, repair=0, accept=accept)
    page = Unlearner(path).certificate(tmp_path / "page.html", group="person-0").read_text()
    assert [
        text for text in ("Not fully removed", words, "can still single them out", "Yes: passed") if text not in page
    ] == []
    assert [text for text in ("Removed", "nothing has measured", "person-1") if text in page] == []
