import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiaError, ShadowModels, Verdict, audit
from lightning_amnesia.audits.membership import OFFLINE_THRESHOLD, offline_lira, online_lira
from lightning_amnesia.audits.observation import keys_of

from .task import FORGET, RETAIN, UNSEEN, Classifier, ascend, draw, join, loader, retrained, sets, untouched

SMALL = draw(40, 9)
PAIR = {"forget": [FORGET], "unseen": [UNSEEN]}


def quick(model, batches):
    (batch,), optimizer = batches, model.configure_optimizers()
    for _ in range(40):
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        optimizer.step()


def small(path, **options):
    defaults = {"make_model": Classifier, "data": loader(SMALL), "trainer_kwargs": {"max_epochs": 1}, "count": 4}
    return ShadowModels(cache=path, progress=False, **defaults | options)


@pytest.fixture(scope="module")
def shadows(tmp_path_factory):
    pool, cache = TensorDataset(*join(RETAIN, FORGET, UNSEEN)), tmp_path_factory.mktemp("shadows")
    return ShadowModels(Classifier, pool, cache=cache, count=8, train=quick, batch_size=750, progress=False)


def test_attacks_find_members_and_nothing_else(shadows):
    state = torch.get_rng_state()
    shadows.shadow_attack(shadows.model(0), **PAIR)
    assert torch.equal(state, torch.get_rng_state())
    report = audit(untouched(), **sets(), shadows=shadows)
    assert report.verdict is Verdict.REMEMBERED
    assert report.attacks["lira"].auc.low > report.attacks["loss"].auc.high
    assert report.attacks["shadow"].recall.low > report.attacks["shadow"].false_positive_rate.high
    assert shadows.shadow_attack(untouched(), **PAIR).auc == report.attacks["shadow"].auc
    shuffled = shadows.lira(untouched(), forget=loader(FORGET, shuffle=True), unseen=loader(UNSEEN, shuffle=True))
    assert shuffled.auc.value == pytest.approx(report.attacks["lira"].auc.value, abs=1e-3)
    assert audit(retrained(), **sets(), shadows=shadows).verdict is Verdict.CONSISTENT
    assert audit(ascend(untouched(), FORGET, RETAIN), **sets(), shadows=shadows).verdict is Verdict.OVER_FORGOTTEN


def test_lira_outside_the_pool(shadows):
    fresh = draw(700, 10)
    report = audit(retrained(), **sets(unseen=fresh), shadows=shadows)
    assert "offline" in report.notes[-1]
    assert report.attacks["lira"].auc.low < 0.5 < report.attacks["lira"].auc.high
    assert shadows.lira(untouched(), forget=[FORGET], unseen=[fresh]).auc.low > 0.7


def test_lira_is_a_gaussian_likelihood_ratio():
    inside, outside, margin = np.array([[4.0], [6], [8]]), np.array([[-1.0], [1], [3]]), np.array([5.0])
    expected = stats.norm.logpdf(5, 6, 2) - stats.norm.logpdf(5, 1, 2)
    assert online_lira(margin, inside, outside) == pytest.approx(expected)
    assert offline_lira(margin, outside) == pytest.approx(2 / (1 + 1 / 3) ** 0.5)


def test_an_interrupted_run_resumes_to_the_same_models(tmp_path):
    trained, stop = [], [2]

    def train(model, batches):
        if len(trained) in stop:
            stop.clear()
            raise KeyboardInterrupt
        trained.append({tuple(row.tolist()) for x, _ in batches for row in x})
        quick(model, batches)

    def build(name, count=4):
        return small(tmp_path / name, train=train, trainer_kwargs=None, count=count)

    with pytest.raises(KeyboardInterrupt):
        build("a").fit()
    resumed = build("a").fit()
    assert trained == [{tuple(row) for row in SMALL[0][half].tolist()} for half in resumed.membership]
    assert (resumed.membership.sum(0) == 2).all()
    build("a", count=6).fit()
    assert len(trained) == 6
    assert torch.equal(resumed.model(3).layers[0].weight, build("b").model(3).layers[0].weight)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    return small(tmp_path_factory.mktemp("filled")).fit().path


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": loader((SMALL[0], SMALL[1].roll(1)))}, "data"),
        ({"trainer_kwargs": {"max_epochs": 2}}, "trainer_kwargs"),
        ({"make_model": lambda: Classifier(lr=0.5)}, "model settings"),
        ({"make_model": lambda: Classifier(outputs=5)}, "initial weights"),
        ({"recipe": "v2"}, "recipe"),
        ({"seed": 1}, "seed"),
    ],
)
def test_the_cache_refuses_another_recipe(filled, change, named):
    small(filled).fit()
    with pytest.raises(AmnesiaError, match=f"{named}: cached"):
        small(filled, **change).fit()


def test_damaged_and_pickled_files_are_refused(filled, tmp_path):
    file = shutil.copytree(filled, tmp_path / "copy") / "weights-1.pt"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(AmnesiaError, match="damaged"):
        small(file.parent).model(1)
    torch.save(Classifier(), file)
    with pytest.raises(AmnesiaError, match="more than tensors"):
        small(file.parent).model(1)
    file.unlink()
    assert torch.equal(small(file.parent).model(1).layers[0].weight, small(filled).model(1).layers[0].weight)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(()), y


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 5}, "even"),
        ({"trainer_kwargs": None}, "max_epochs"),
        ({"train": quick}, "one of them"),
        ({"make_model": Classifier()}, "factory"),
        ({"data": Jittered(*SMALL)}, "augmented"),
    ],
)
def test_bad_input(tmp_path, options, message):
    with pytest.raises(AmnesiaError, match=message):
        small(tmp_path, **options).fit()


def test_padding_does_not_change_a_samples_key():
    short, long = torch.tensor([[5, 6], [5, 7]]), torch.tensor([[5, 6, 0, 0]])
    first, second = (keys_of({"input_ids": ids, "attention_mask": ids != 0}, len(ids)) for ids in (short, long))
    assert second[0] == first[0] != first[1]


@pytest.mark.parametrize("outside", [2, 8])
def test_offline_lira_accuses_one_in_twenty(outside):
    margins = np.random.default_rng(0).normal(size=(outside + 1, 20_000))
    assert (offline_lira(margins[0], margins[1:]) > OFFLINE_THRESHOLD).mean() == pytest.approx(0.05, abs=0.007)
