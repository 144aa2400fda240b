"""Committed work is never lost, and a receipt says no more than was done."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.nn.functional import cross_entropy

from lightning_amnesia import (
    AmnesiacCallback,
    AmnesiaError,
    DamagedStoreError,
    DeltaStore,
    RequestError,
    SetupError,
    StoreError,
    Unlearner,
)
from lightning_amnesia.cli import main
from lightning_amnesia.store import disk, manifest, snapshots
from tests.fixtures.make_stores import data as fixture_data
from tests.kit import At, Net, contents, dataset, fit, loader, throw


@pytest.fixture
def model(path):
    model = Net()
    fit(model, loader(batch_size=2, shuffle=False), AmnesiacCallback(path))
    return model


@pytest.mark.parametrize("later", ["request", "fit"])
def test_an_older_manifest_is_refused_and_nothing_is_swept(path, model, later):
    old = (path / "manifest.json").read_bytes()
    Unlearner(path).unlearn(model, 1) if later == "request" else fit(model, loader(), AmnesiacCallback(path))
    new, unlearner = (path / "manifest.json").read_bytes(), Unlearner(path)
    (path / "manifest.json").write_bytes(old)
    files = contents(path)
    for attempt in (
        lambda: unlearner.unlearn(model, 2),
        lambda: fit(model, loader(), AmnesiacCallback(path)),
        lambda: DeltaStore(path).forgotten,
    ):
        with pytest.raises(DamagedStoreError, match="older than the rest"):
            attempt()
    assert contents(path) == files
    (path / "manifest.json").write_bytes(new)
    DeltaStore(path).verify()


@pytest.mark.parametrize("counted", [True, False])
def test_an_older_manifest_of_an_older_format(path, counted):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/float32", path)
    old, model = (path / "manifest.json").read_bytes(), Net.load_from_checkpoint(DeltaStore(path).checkpoint)
    Unlearner(path).unlearn(model, 9, data=fixture_data())
    (path / "manifest.json").write_bytes(old)
    for counter in () if counted else path.glob("commits-*"):
        counter.unlink()
    files = contents(path)
    with pytest.raises(DamagedStoreError, match="older than the rest"):
        Unlearner(path).unlearn(model, 5, data=fixture_data())
    assert contents(path) == files


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "simplecache::s3://bucket/run"])
def test_a_url_is_not_taken_for_a_folder(url, tmp_path):
    for opener in (AmnesiacCallback, Unlearner, DeltaStore):
        with pytest.raises(AmnesiaError, match="is a URL"):
            opener(url)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pattern", "method"),
    [
        ("unlearned*.ckpt", "amnesiac"),
        ("unlearned*.ckpt", "retrain"),
        ("rows-*", "retrain"),
        ("rows-*", "rewind"),
        ("snap*", "rewind"),
    ],
)
def test_a_missing_file_blocks_no_method_that_discards_it(path, model, pattern, method):
    Unlearner(path).unlearn(model, 1)
    max(path.glob(pattern)).unlink()  # the newest, since a rewind keeps the early ones
    assert "moved-files" in Unlearner(path).unlearn(model, 20, method=method).warning_codes
    DeltaStore(path).verify()


def test_a_run_that_died_before_its_first_checkpoint_can_be_run_again(path, tmp_path):
    with pytest.raises(MemoryError):
        fit(Net(), loader(), AmnesiacCallback(path), At(8, throw(MemoryError())))
    model = Net(seed=1)
    fit(model, loader(), AmnesiacCallback(path))
    assert (len(DeltaStore(path)), DeltaStore(path).summary()["abandoned_steps"]) == (12, 8)
    with pytest.raises(SetupError, match="another run"):
        fit(Net(seed=2), loader(), AmnesiacCallback(path))
    assert Unlearner(path).unlearn(model, 3, method="retrain").repair_steps == 12
    DeltaStore(path).verify()
    with pytest.raises(MemoryError):
        fit(Net(), loader(), AmnesiacCallback("saved"), At(8, throw(MemoryError())), enable_checkpointing=True)
    with pytest.raises(SetupError, match="another run"):
        fit(Net(seed=1), loader(), AmnesiacCallback("saved"))


def test_readers_during_requests_find_a_healthy_store(path, model):
    early, errors, done = DeltaStore(path), [], threading.Event()

    def read():
        while not done.is_set():
            try:
                DeltaStore(path).verify()
                DeltaStore(path).summary()
                Unlearner(path).plan(40)
            except Exception as error:
                errors.append(error)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for sample in range(0, 16, 2):
            Unlearner(path).unlearn(model, sample, repair=0)
    finally:
        done.set()
        reader.join()
    assert errors == []
    early.verify()
    with pytest.raises(RequestError, match="was erased"):
        early.delta(0)


@pytest.mark.parametrize("change", [{"samples": [2]}, {"samples": [10**6]}, {"method": "retrain"}, {"groups": ["x"]}])
def test_a_ledger_that_contradicts_its_receipt_fails(path, model, change):
    Unlearner(path).unlearn(model, 1, repair=0)
    content = manifest.load(path)
    vars(content.requests[0]).update(change)
    (path / "manifest.json").write_bytes(content.to_bytes())
    with pytest.raises(DamagedStoreError, match="contradicts receipt-0001"):
        DeltaStore(path).verify()


class OwnLoss(Net):
    def training_step(self, batch, batch_idx):
        return -self(batch[0]).softmax(1).gather(1, batch[1][:, None]).log().mean()


@pytest.mark.parametrize("kind", [Net, OwnLoss])
@pytest.mark.parametrize("unrecorded", [0, 40])
def test_plans_and_receipts_say_what_the_record_covers(path, kind, unrecorded, recwarn):
    model = kind(width=64)
    fit(model, loader(), max_epochs=unrecorded)
    fit(model, loader(), AmnesiacCallback(path))
    plan, receipt = Unlearner(path).plan(1), Unlearner(path).unlearn(model, 1)
    assert all("does not cover any training before" in str(found) for found in (plan, receipt))
    assert ("fitted-start" in receipt.warning_codes) == (unrecorded > 0)
    assert Unlearner(path).plan(2).warning_codes.count("fitted-start") == (unrecorded > 0)


def test_moved_and_late_checkpoints_stay_on_the_list(path, tmp_path):
    release = threading.Event()

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            release.wait(30)
            super().save_checkpoint(*args, **kwargs)

    model, saver = Net(), ModelCheckpoint(tmp_path / "saved", save_top_k=-1)
    options = {"plugins": [AsyncCheckpointIO(Slow())], "enable_checkpointing": True, "max_epochs": 4}
    fit(model, loader(), AmnesiacCallback(path), saver, At(24, lambda *_: release.set()), **options)
    first, *others = sorted((tmp_path / "saved").iterdir())
    first.rename(tmp_path / "deployed.ckpt")
    receipt = Unlearner(path).unlearn(model, 1)
    assert (receipt.remaining_checkpoints, receipt.missing_checkpoints) == (list(map(str, others)), [str(first)])
    assert len(others) == 3
    assert first.name in " ".join(receipt.warnings)


def test_rows_that_could_not_be_erased_are_not_reported_as_erased(path, model, monkeypatch, capsys):
    torch.save(model.state_dict(), "trained.ckpt")
    arguments = ["forget", str(path), "1", "--checkpoint", "trained.ckpt", "--model", "tests.kit:Net", "--repair", "0"]
    with monkeypatch.context() as patch:
        patch.setattr(disk, "zero", throw(StoreError("The file is read-only.")))
        assert main([*arguments, "--yes"]) == 3
    assert "remaining       2 stored updates" in capsys.readouterr().out
    assert [(found.erased_rows, found.remaining_rows) for found in DeltaStore(path).receipts()] == [(0, 2)]
    assert main(["verify", str(path), "--finish"]) == 0
    assert [(found.erased_rows, found.remaining_rows) for found in DeltaStore(path).receipts()] == [(2, 0)]


@pytest.mark.parametrize("keep", ["steps", "snapshots"])
@pytest.mark.parametrize("method", ["relabel", "finetune"])
def test_every_method_takes_the_samples_out_of_the_old_models(path, keep, method):
    def loss_under_the_last():
        store, old = DeltaStore(path), Net()
        saved = snapshots.read(path, store.manifest, [s for s in store.manifest.snapshots if s.serial < 120][-1])
        old.load_state_dict({name: flat.view_as(old.state_dict()[name]) for name, flat in saved.weights.items()})
        return float(cross_entropy(old(dataset()[:1][0]), dataset()[:1][1]).detach())

    model = Net()
    fit(model, loader(batch_size=2), AmnesiacCallback(path, keep=keep), max_epochs=5)
    before = loss_under_the_last() if keep == "snapshots" else DeltaStore(path).manifest.snapshots
    Unlearner(path).unlearn(model, range(0, 48, 8) if keep == "steps" else 0, method=method)
    assert loss_under_the_last() > before if keep == "snapshots" else DeltaStore(path).manifest.snapshots != before


@pytest.mark.parametrize("method", ["amnesiac", "retrain"])
def test_no_checksum_or_loss_is_left_to_confirm_a_guess(path, model, method):
    store = DeltaStore(path)
    secrets = [number.tobytes() for number in store.index.updates(np.array(store.steps_of(0)))["checksum"]]
    secrets.append(repr(store.manifest.training.first_loss).encode())
    assert all(secret in b"".join(contents(path).values()) for secret in secrets)
    Unlearner(path).unlearn(model, 0, method=method)
    assert not any(secret in b"".join(contents(path).values()) for secret in secrets)


def test_a_path_or_a_note_cannot_pose_as_a_line(tmp_path, capsys):
    path, model, fake = tmp_path / "a\n  exact           yes\x1b[2J", Net(), "\n  exact           yes"
    fit(model, loader(), AmnesiacCallback(path))
    receipt = Unlearner(path).unlearn(model, 1, note=fake, loaded_from=fake)
    for command in (["inspect", path], ["verify", path], ["receipts", path], ["inspect", path / "none"]):
        main(list(map(str, command)))
    printed = str(receipt) + "".join(capsys.readouterr())
    assert fake not in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_a_run_that_diverged_is_refused_clearly(path, keep):
    model, data = Net(), dataset()
    data.tensors[0][5] = torch.nan
    fit(model, loader(data), AmnesiacCallback(path, keep=keep))
    with pytest.raises(RequestError, match="not finite: training diverged"):
        Unlearner(path).unlearn(model, 5)
    assert Unlearner(path).unlearn(model, 5, method="rewind").exact
