"""A store chooses its mode by its size, and grows with what is trained."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner
from tests.exact.catalogue import Combining
from tests.exact.parts import rows
from tests.kit import Net, assert_same, dataset, fit, loader, reports_checks, weights


@pytest.fixture
def small_disk(monkeypatch):
    """Report so little free space that the steps would take over a tenth of it."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3_000_000))


def test_a_small_model_keeps_steps_and_its_store_keeps_that_mode(path, request, capsys):
    fit(model := Net(width=1000), loader(), AmnesiacCallback(path))
    request.getfixturevalue("small_disk")
    fit(model, loader(), AmnesiacCallback(path))
    assert (DeltaStore(path).manifest.keep, "keeps snapshots" in capsys.readouterr().out) == ("steps", False)


def test_a_run_whose_steps_would_be_large_keeps_snapshots_and_says_so(path, small_disk, capsys):
    fit(model := Net(width=1000), loader(), AmnesiacCallback(path))
    assert "keeps snapshots" in (said := capsys.readouterr().out) and "will need the rows" in said
    fit(model, loader(), AmnesiacCallback(path), max_steps=1)
    assert (DeltaStore(path).manifest.keep, list(path.glob("rows-*"))) == ("snapshots", [])
    assert Unlearner(path).unlearn(model, 3, data=loader(), accept="retained").number == 1


def test_a_large_model_keeps_snapshots_in_a_run_of_unknown_length(path):
    stop = type("Stop", (Net,), {"on_train_epoch_end": lambda self: setattr(self.trainer, "should_stop", True)})
    fit(stop(width=20_000), loader(), AmnesiacCallback(path), max_epochs=-1)
    assert DeltaStore(path).manifest.keep == "snapshots"


@pytest.mark.filterwarnings("ignore:Momentum attribution")
@pytest.mark.parametrize("case", ["watch", "attribution", "optimiser", "loaders"])
def test_what_needs_steps_gets_them(path, monkeypatch, case):
    monkeypatch.setattr("lightning_amnesia.recording.forecast._MOST_BYTES", 0)
    options = {"watch": {"watch": [1]}, "attribution": {"attribution": "step"}}.get(case, {})
    model = Combining() if case == "loaders" else Net("RMSprop" if case == "optimiser" else "Adam")
    data = CombinedLoader({"a": (one := loader(rows())), "b": loader(one.dataset)}) if case == "loaders" else loader()
    fit(model, data, AmnesiacCallback(path, **options))
    assert DeltaStore(path).manifest.keep == "steps"


class Adapted(Net):
    """A frozen base, partly in a buffer, under a trained layer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.layers = nn.Sequential(nn.Linear(8, 60_000), nn.Linear(60_000, 64), nn.Linear(64, 300), nn.Linear(300, 3))
        self.layers[:2].requires_grad_(False)
        self.register_buffer("table", torch.randn(100_000))


def size_of(files):
    return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())


@reports_checks
def test_a_frozen_base_is_kept_once_and_twelve_fits_keep_few_copies(path):
    model, weeks = Adapted(), dataset(192)
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    whole = sum(tensor.nbytes for tensor in model.state_dict().values())
    for week in range(12):
        data = loader(Subset(weeks, range(16 * week, 16 * week + 16)))
        fit(model, data, AmnesiacCallback(path, keep="snapshots", start="unrelated"))
        if week == 9:
            before = size_of(path.iterdir())
            Unlearner(path).unlearn(model, 150, data=loader(weeks), repair=0, strength=0.1, accept="retained")
            assert size_of(path.iterdir()) - before < 1.01 * whole
    old_models = size_of([*path.glob("snapshot-*"), *path.glob("restore-*")])
    assert old_models - model.table.nbytes < 20 * trained
    assert size_of(path.iterdir()) - old_models < 1.05 * whole
    assert_same(Adapted.load_from_checkpoint(path / "current.ckpt"), weights(model))
    DeltaStore(path).verify()
