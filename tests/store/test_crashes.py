"""A failure at every write, fsync and rename, in turn; and real kills."""

import errno
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_amnesia import AmnesiacCallback, DeltaStore, StoreError, Unlearner
from lightning_amnesia.cli import main
from lightning_amnesia.store import disk, segments
from tests import warm
from tests.kit import Net, Witness, assert_close, assert_same, contents, dataset, exact, fit, loader, throw, weights
from tests.store.failures import failing

pytestmark = pytest.mark.filterwarnings("ignore::lightning_amnesia.AmnesiaWarning")


def small():
    return loader(batch_size=16)


@pytest.mark.parametrize(("keep", "lasting"), [("steps", False), ("snapshots", True)])
def test_recording_keeps_every_step_up_to_the_last_checkpoint(tmp_path, keep, lasting, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.recording.callback._COMMIT_FRACTION", 1e-9)  # the same operations every time
    monkeypatch.setattr("lightning_amnesia.recording.schedule._GROWTH", 100)
    for at in count(1, 5 if lasting else 1):
        folder, witness = tmp_path / str(at), Witness()
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1)
        with failing(at, lasting) as fake:
            try:
                fit(Net(), small(), exact(folder / "store", keep=keep), witness, saver, enable_checkpointing=True)
            except StoreError as error:
                assert "disk is full" in str(error)
            else:
                assert fake.count < at > 30
                return
        saved = sorted(folder.glob("*.ckpt"))
        if not (folder / "store" / "manifest.json").exists():
            assert not witness.steps
            fit(Net(), small(), exact(folder / "store", keep=keep), max_epochs=1)  # nothing stands in a new run's way
            continue
        store = DeltaStore(folder / "store")
        store.verify()
        assert len(store) >= 3 * len(saved)
        assert [store.samples_of(step) for step in range(len(store))] == [s for s, _ in witness.steps[: len(store)]]
        if saved and keep == "steps":
            model = Net.load_from_checkpoint(saved[-1])
            expected = witness.without(model, [1], witness.steps[: 3 * len(saved)])
            Unlearner(folder / "store").unlearn(model, 1, repair=0, accept="older-weights")
            assert_close(model, expected)


def few():
    return loader(dataset(16), batch_size=4)


def second_request(path, keep):
    """A store with one request behind it, so that the next also has old weights to remove."""
    model = Net()
    fit(model, few(), exact(path, keep=keep))
    return Unlearner(path).unlearn(model, 0, repair=0.3).checkpoint.name


def assert_all_or_nothing(path, clean, done):
    store = DeltaStore(path)
    applied = len(store.receipts()) == 2
    if store.summary()["erasure_pending"]:
        assert applied
        with pytest.raises(StoreError, match="cut short"):
            store.verify()
    assert main(["verify", "--finish", str(path)]) == 0
    if applied:
        ignored = {"path": None, "checkpoint": None, "bytes": None}
        assert DeltaStore(path).summary() | ignored == done.summary() | ignored
        assert len(contents(path)) == len(contents(done.path))
        assert_same(Net.load_from_checkpoint(store.checkpoint), weights(Net.load_from_checkpoint(done.checkpoint)))
    else:
        assert contents(path) == contents(clean)
    return applied


@pytest.mark.parametrize(("keep", "lasting"), [("steps", False), ("snapshots", True)])
def test_a_request_is_wholly_applied_or_not_at_all(path, tmp_path, keep, lasting, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.recording.schedule._GROWTH", 100)
    checkpoint = second_request(path, keep)
    done = shutil.copytree(path, tmp_path / "done")
    Unlearner(done).unlearn(Net.load_from_checkpoint(path / checkpoint), 1, data=few(), repair=0.3)
    seen = set()
    for at in count(1, 5 if lasting else 1):
        copy, model = shutil.copytree(path, tmp_path / str(at)), Net.load_from_checkpoint(path / checkpoint)
        with failing(at, lasting) as fake:
            try:
                returned = Unlearner(copy).unlearn(model, 1, data=few(), repair=0.3)
            except StoreError as error:
                returned = None
                assert "disk is full" in str(error)
        applied = assert_all_or_nothing(copy, path, DeltaStore(done))
        assert applied == bool(returned)
        assert_same(model, weights(Net.load_from_checkpoint(DeltaStore(copy).checkpoint)))
        seen.add(applied)
        if fake.count < at:
            break
    assert seen == {False, True}


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_real_kills(path, tmp_path):
    checkpoint = second_request(path, "steps")
    done = shutil.copytree(path, tmp_path / "done")
    Unlearner(done).unlearn(Net.load_from_checkpoint(path / checkpoint), 1, data=few(), repair=0.3)
    warm.run(Path(__file__).with_name("kills_script.py"), checkpoint)
    outcomes = [assert_all_or_nothing(copy, path, DeltaStore(done)) for copy in tmp_path.glob("request-*")]
    assert outcomes.count(False) > 3 and outcomes.count(True) > 1
    resumed = 0
    for run in tmp_path.glob("run-*"):
        if saved := sorted(run.glob("*.ckpt")):
            model = Net()
            fit(model, loader(), exact(run / "store"), max_epochs=3, ckpt_path=saved[-1])
            DeltaStore(run / "store").verify()
            Unlearner(run / "store").unlearn(model, range(48), repair=0)
            assert_close(model, weights(Net()))
            resumed += 1
    assert resumed > 2


def test_an_error_in_the_background_writer_stops_training_soon(path, monkeypatch):
    monkeypatch.setattr(segments, "BUFFER_BYTES", 1)
    monkeypatch.setattr(segments, "_header", throw(OSError(errno.ENOSPC, "No space left on device")))
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    model = Net()
    with pytest.raises(StoreError, match="disk is full"):
        fit(model, loader(batch_size=1), AmnesiacCallback(path))
    assert model.trainer.global_step <= 4


@pytest.mark.parametrize("offset", [0, 5, 4096])
def test_a_large_write_lands_whole_at_any_offset(tmp_path, offset):
    data = os.urandom(9_000_001)
    disk.write_file(tmp_path / "file", [bytes(offset), data, b"end"])
    assert (tmp_path / "file").read_bytes() == bytes(offset) + data + b"end"
