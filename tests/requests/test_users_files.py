"""No trial, crash or clean-up costs the user a model, and a refused request leaves the module as it was."""

import copy
import os
import shutil
import signal
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.store import disk
from tests.kit import At, Net, assert_same, contents, dataset, fit, loader, reloaded, reports_checks, throw, weights

pytestmark = reports_checks


def rewind(path, model, sample=5, **options):
    return Unlearner(path).unlearn(model, sample, data=loader(), method="rewind", accept="retained", **options)


def with_a_checkpoint(path, saver):
    fit(model := Net(), loader(), AmnesiacCallback(path), saver, enable_checkpointing=True)
    return model


def test_a_fast_dev_run_changes_nothing_and_is_checked_as_a_real_fit(path):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    rewind(path, model)
    fit(model, loader(), AmnesiacCallback(path, skip_forgotten=True))
    files, before = contents(path), weights(model)
    fit(model, loader(), AmnesiacCallback(path, skip_forgotten=True), fast_dev_run=3)
    fit(
        Net(), loader(), AmnesiacCallback(path, skip_forgotten=True), fast_dev_run=True, ckpt_path=path / "current.ckpt"
    )
    with pytest.raises(SetupError, match="forgotten samples"):
        fit(model, loader(), AmnesiacCallback(path), fast_dev_run=True)
    assert contents(path) == files
    assert_same(model, before)
    fit(model, loader(), AmnesiacCallback(path, skip_forgotten=True))
    assert rewind(path, model, 6).exact


@pytest.mark.parametrize("saves", [False, True])
def test_a_fit_that_died_blocks_a_request_only_if_it_left_a_checkpoint(path, saves):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    rewind(path, model)
    callbacks = AmnesiacCallback(path, skip_forgotten=True), At(8, throw(MemoryError()))
    with pytest.raises(MemoryError):
        fit(reloaded(model), loader(), *callbacks, enable_checkpointing=saves)
    if saves:
        with pytest.raises(RequestError, match="older-weights"):
            rewind(path, model, 6)
    else:
        assert rewind(path, model, 6).exact


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
def test_a_killed_adoption_can_be_repeated(path):
    fit(model := Net(), loader())
    if not os.fork():
        try:
            disk.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            Unlearner.adopt(path, model, data=loader())
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.wait()[1]) and list(path.glob("index-*"))
    Unlearner.adopt(path, model, data=loader())
    DeltaStore(path).verify()
    assert (len(list(path.glob("index-*"))), list(path.glob("staged-*"))) == (1, [])


@pytest.mark.parametrize("when", ["before the request", "after it"])
@pytest.mark.parametrize("newer", ["unlearned", "another model", "anything"])
def test_a_file_that_has_taken_an_old_checkpoints_name_is_not_deleted(path, newer, when):
    model = with_a_checkpoint(path, saver := ModelCheckpoint("models", "model"))
    if when == "after it":
        rewind(path, model)
    state = {"unlearned": model if when == "after it" else Net(seed=2), "another model": Net(seed=1)}.get(newer)
    torch.save({"state_dict": state.state_dict()} if state else {"notes": "the only copy"}, saver.best_model_path)
    if when != "after it":
        rewind(path, model)
    entry = Unlearner(path).record_deletion(remove=True)
    assert os.path.exists(saver.best_model_path)
    assert (entry.checked, entry.unchecked) == ([], [saver.best_model_path])


def test_old_weights_are_deleted_though_they_were_saved_anew_or_their_fit_died(path):
    model = with_a_checkpoint(path, saver := ModelCheckpoint("models", "model"))
    torch.save({"state_dict": model.state_dict()}, saver.best_model_path)
    with pytest.raises(MemoryError):
        callbacks = AmnesiacCallback(path), ModelCheckpoint("died"), At(8, throw(MemoryError()))
        fit(model, loader(), *callbacks, enable_checkpointing=True)
    Unlearner(path).unlearn(model, 5, repair=0)
    assert len(Unlearner(path).record_deletion(remove=True).checked) == 2
    assert os.listdir("models") == os.listdir("died") == []


def test_a_last_checkpoint_that_is_a_copy_is_listed_and_deleted(path, monkeypatch):
    monkeypatch.setattr(os, "symlink", throw(OSError("A required privilege is not held")))
    model = with_a_checkpoint(path, ModelCheckpoint("models", save_last="link"))
    if not os.path.exists("models/last.ckpt"):
        pytest.skip("this Lightning makes no copy")
    assert os.path.abspath("models/last.ckpt") in rewind(path, model).remaining_checkpoints
    Unlearner(path).record_deletion(remove=True)
    assert os.listdir("models") == []


def test_checkpoints_at_a_url_are_deleted(path, tmp_path):
    model = with_a_checkpoint(path, saver := ModelCheckpoint(f"memory://{tmp_path.name}/run"))
    assert rewind(path, model, loaded_from=saver.best_model_path).remaining_checkpoints == [saver.best_model_path]
    with pytest.raises(RequestError, match="still hold forgotten samples"):
        Unlearner(path).record_deletion()
    assert Unlearner(path).record_deletion(remove=True).checked == [saver.best_model_path]
    assert fsspec.filesystem("memory").find(f"/{tmp_path.name}") == []


class Stateful(Net):
    """Its steps and hooks change attributes of several kinds, and its layers' modes."""

    def __init__(self, **options):
        super().__init__(**options)
        self.count, self.total, self.recent, self.nested = 0, torch.zeros(8), deque(maxlen=3), {"losses": []}
        self.helper, self.chance, self.dropout = SimpleNamespace(steps=0), np.random.default_rng(0), nn.Dropout()

    def training_step(self, batch, batch_idx):
        self.count += 1
        self.helper.steps += 1
        self.total.add_(batch[0].sum(0))
        self.recent.append(self.chance.random())
        self.nested["losses"].append(self.count)
        setattr(self, f"seen_{self.count}", True)
        self.dropout.train()
        return super().training_step(batch, batch_idx)

    def state(self):
        values = self.count, self.total.tolist(), self.recent, self.nested, self.helper, self.chance.bit_generator.state
        return copy.deepcopy(values), sorted(vars(self)), [part.training for part in self.modules()]


@pytest.mark.parametrize("options", [{}, {"repair": 1}, {"method": "relabel"}, {"method": "rewind"}])
def test_a_refused_request_leaves_the_modules_attributes_and_modes(path, options):
    fit(model := Stateful(), loader(), AmnesiacCallback(path))
    model.dropout.eval()
    before, given = model.state(), weights(model)

    def finish(model):
        model.threshold, model.extra = 0.5, nn.Linear(1, 1)

    with pytest.raises(RequestError, match="not confirmed"):
        accepted = "retained", "forgetting"
        Unlearner(path).unlearn(model, 5, accept=accepted, finish=finish, confirm=lambda _: False, **options)
    assert model.state() == before
    assert_same(model, given)


def test_the_guard_copies_no_file_that_is_mapped_or_overwritten(tmp_path):
    dataset().tensors[0].numpy().tofile("rows.bin")
    np.save("rows.npy", np.ones(9))
    Path("note.txt").write_text("old")
    shutil.copy("note.txt", "other.txt")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    (scratch := tmp_path / "scratch").mkdir()
    with FileGuard(str(scratch), tmp_path / "store").all_files():
        rows, saved = np.memmap("rows.bin", np.float32, shape=(48, 8)), np.load("rows.npy", mmap_mode="r+")
        assert np.array_equal(rows, dataset().tensors[0])
        rows[0], saved[0] = 0, 0
        Path("note.txt").write_text("new")
        assert Path("note.txt").read_text() == "new"
        with open("other.txt", "r+") as file:
            assert (file.read(), file.write("er")) == ("old", 2)
        Path("rows.npy").unlink()
    assert sorted(file.name for file in scratch.rglob("*.*")) == ["note.txt", "other.txt"]
    assert {file: file.read_bytes() for file in before} == before
    assert np.memmap("rows.bin", np.float32).mode == "r+"
