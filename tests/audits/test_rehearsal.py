"""A rehearsal passes a method that works, and fails one that does nothing or too much."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiacCallback, RequestError, Unlearner, Verdict
from tests.kit import Net, Seen, assert_same, contents, fit, loader, weights


class Wide(Net):
    def __init__(self):
        super().__init__(options={"lr": 0.003})
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 3))


def noisy(size, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 64, generator=generator)
    labels = (inputs[:, :3] + torch.randn(size, 3, generator=generator)).argmax(1)
    return loader(TensorDataset(inputs, labels, torch.arange(size)), batch_size=32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("rehearsal") / "store", Wide()
    fit(model, noisy(1200, 0), AmnesiacCallback(path, keep="snapshots"), max_epochs=10)
    return Unlearner(path), model


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"method": "retrain", "size": 300}, Verdict.CONSISTENT),
        ({"method": "finetune"}, Verdict.REMEMBERED),
        ({"strength": 2, "repair": 0}, Verdict.OVER_FORGOTTEN),
    ],
)
def test_verdicts(run, options, verdict):
    unlearner, model = run
    report = unlearner.rehearse(
        model, data=noisy(1200, 0), validation=noisy(1000, 1), count=300, **{"size": 60} | options
    )
    assert report.verdict == verdict
    assert report.controls["loss"].low > 0.65
    assert "original=" not in str(report)


def test_it_changes_nothing_and_certificates_cite_it(path, tmp_path):
    model, seen = Wide(), Seen()
    fit(model, noisy(200, 0), AmnesiacCallback(path, groups=[row // 10 for row in range(200)]))
    receipt = Unlearner(path).unlearn(model, groups=0, repair=1)
    before, files, state = weights(model), contents(path), torch.get_rng_state()
    with pytest.raises(RequestError, match="as `validation`"):
        Unlearner(path).rehearse(model, data=None)
    options = {"validation": noisy(100, 1), "count": 30, "repair": 1, "trainer_kwargs": {"callbacks": [seen]}}
    report = Unlearner(path).rehearse(model, data=None, **options)
    assert_same(model, before)
    assert torch.equal(state, torch.get_rng_state())
    assert {name: data for name, data in contents(path).items() if name != "rehearsals.json"} == files
    assert (report.rehearsal["requests"], report.sizes["forget"], min(seen.ids)) == (3, 30, 10)
    assert report.weights_hash == receipt.weights_after
    page = Unlearner(path).certificate(tmp_path / "page.html", group=0).read_text()
    assert f"{report.membership_auc:.2f} (95% interval" in page
    assert report.verdict.value.capitalize() in page
