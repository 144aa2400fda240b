"""Low precision, quantised weights, torch's switches and odd file systems."""

import copy
import errno
import os
import stat
import tempfile

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_amnesia import (
    AmnesiacCallback,
    DeltaStore,
    ForgettingMetrics,
    SetupError,
    StoreBusyError,
    Unlearner,
    version,
)
from lightning_amnesia.store import disk, lock
from lightning_amnesia.store.writer import StoreWriter
from tests.kit import At, Net, assert_same, fit, loader, reports_checks, throw, weights

pytestmark = reports_checks
ANY = {"accept": ("forgetting", "retained")}


def test_a_half_precision_run_commits_only_what_it_can_hold(path):
    fit(Net(), loader(), AmnesiacCallback(path), precision="bf16-true").save_checkpoint("a.ckpt")
    current = Unlearner(path).unlearn(model := Net.load_from_checkpoint("a.ckpt"), 1, repair=0).checkpoint
    assert all(torch.equal(p, p.bfloat16().float()) for p in model.parameters())
    callback = AmnesiacCallback(path, skip_forgotten=True)
    fit(model := Net.load_from_checkpoint(current), loader(), callback, precision="bf16-true", max_epochs=1)
    assert Unlearner(path).unlearn(model, 2, **ANY).number == 2


@pytest.mark.skipif(torch.__version__ < "2.4", reason="float16 on a CPU")
@pytest.mark.parametrize("size", [1e-8, 30])
def test_float16_gradients_neither_vanish_nor_overflow(path, size):
    class Scaled(Net):
        def training_step(self, batch, batch_idx):
            return size * super().training_step(batch, batch_idx)

    def change(**options):
        own = copy.deepcopy(model)
        Unlearner(path).unlearn(
            own, range(8), data=loader(), repair=0, strength=1, commit=False, trainer_kwargs=options
        )
        return (own.layers[0].weight - model.layers[0].weight).detach()

    model = Scaled(options={"eps": 1e-14})
    fit(model, loader(), AmnesiacCallback(path, keep="snapshots"), plugins=[MixedPrecision("16-mixed", "cpu")])
    right = change(precision="32-true")
    assert (change() - right).norm() < 0.1 * right.norm()


class Float8(nn.Linear):
    def forward(self, inputs):
        return inputs @ self.weight.float().T


def int8():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(base := nn.Sequential(nn.Linear(64, 64)), quantization.Int8WeightOnlyConfig())
    return base


QUANTISED = {
    "float8": lambda: (Float8(64, 64).to(torch.float8_e4m3fn), torch.optim.AdamW),
    "torchao int8": lambda: (int8(), torch.optim.AdamW),
    "torchao's Adam": lambda: (nn.Identity(), pytest.importorskip("torchao.optim").AdamW8bit),
    "nf4": lambda: (pytest.importorskip("bitsandbytes").nn.LinearNF4(64, 64, bias=False).to("cpu"), torch.optim.AdamW),
    "bitsandbytes' Adam": lambda: (nn.Identity(), pytest.importorskip("bitsandbytes").optim.AdamW8bit),
}


@pytest.mark.filterwarnings("ignore:Momentum attribution cannot read")
@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_weights_and_optimisers(path, kind, monkeypatch):
    class Head(Net):
        def __init__(self, base, optimizer):
            super().__init__()
            del self.layers
            self.base, self.make = base.requires_grad_(False), optimizer
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))

        def forward(self, inputs):
            return self.layers(self.base(inputs).float())

        def configure_optimizers(self):
            return self.make(self.layers.parameters(), lr=1e-2)

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # spares torchao a C++ build
    torch.manual_seed(0)
    inputs = torch.randn(96, 64)
    data, model = DataLoader(TensorDataset(inputs, labels := (inputs[:, 0] > 0).long()), 8), Head(*QUANTISED[kind]())
    fit(model, data, AmnesiacCallback(path))
    accuracy = float((model(inputs).argmax(1) == labels).float().mean())
    assert ForgettingMetrics(data, data).evaluate(model)["retain_accuracy"] == pytest.approx(accuracy)
    assert Unlearner(path).unlearn(model, 95, data=data, method="rewind", **ANY).exact
    assert Unlearner(path).unlearn(model, 5, data=data, **ANY).corrections
    DeltaStore(path).verify()


@pytest.mark.parametrize("method", ["amnesiac", "rewind"])
def test_the_runs_kernel_switches_reach_a_request_and_end_with_it(path, method):
    def switches(*_):
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    try:
        fit(model := Net(), loader(), AmnesiacCallback(path), deterministic="warn", benchmark=True)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = False
    seen = set()
    model.register_forward_hook(lambda *_: seen.add(switches()))
    Unlearner(path).unlearn(model, 1, method=method, **ANY)
    assert (seen, switches()) == ({(True, True)}, (False, False))


def test_a_file_system_that_syncs_no_folder_and_has_no_flock(path, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    # Without flock, the request would take other processes' scratch folders for abandoned, and delete them.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(lock.FileLock, "acquire", throw(OSError(errno.ENOLCK, "No locks available")))

    def second_writer(*_):
        with pytest.raises(StoreBusyError):
            StoreWriter(path)

    second = At(3, second_writer)
    fit(model := Net(), loader(), AmnesiacCallback(path), second)
    assert Unlearner(path).unlearn(model, 1, repair=0).number == 1


def test_windows_waits_for_a_reader_to_close_the_manifest(tmp_path, monkeypatch):
    class Windows:
        name, refusals = "nt", 2

        def replace(self, *paths):
            self.refusals -= 1
            return os.replace(*paths) if self.refusals < 0 else throw(PermissionError(errno.EACCES, "in use"))()

    (tmp_path / "new").write_text("new")
    monkeypatch.setattr(disk, "os", Windows())
    disk.replace(tmp_path / "new", tmp_path / "manifest.json")
    assert (tmp_path / "manifest.json").read_text() == "new"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (L.Trainer, "_run"),
        (torch.serialization, "_open_zipfile_writer"),
        (nn.modules.batchnorm, "_BatchNorm"),
    ],
)
def test_a_missing_private_name_is_an_error_that_names_the_tested_versions(path, monkeypatch, owner, name):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    before = weights(model)
    monkeypatch.delattr(owner, name)
    with pytest.raises(SetupError, match=f"has no {name}.*tested up to Lightning {version.NEWEST_TESTED_LIGHTNING}"):
        Unlearner(path).unlearn(model, 1)
    assert_same(model, before)
    assert DeltaStore(path).receipts() == []
