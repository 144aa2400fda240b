"""Bad configs, and failures around a commit."""

import io
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner
from lightning_amnesia.cli import config, main
from lightning_amnesia.store.writer import StoreWriter
from tests.kit import At, Net, fit, loader, throw

FORGET = ["forget", "store", "--model", "tests.kit:Net", "--repair", "0", "--yes"]
LAUGHS = "a0: &a0 [x, x]\na1: &a1 [*a0, *a0]\nmodel: {width: *a1}"


@pytest.fixture
def model(path):
    callback = AmnesiacCallback(path, groups=["张伟"] * 4 + ["others"] * 44)
    fit(model := Net(), loader(), callback, ModelCheckpoint("saved", save_top_k=-1), enable_checkpointing=True)
    return model


def test_a_broken_config_gets_a_message(model, capsys):
    for text, message in [
        ("when: 2024-13-45", "Could not read the config"),
        ("fit: 3", "not a LightningCLI config"),
        ("model: 3", "not a mapping"),
        ("model: {class_path: nowhere.Net}", "Could not import"),
        ("model: {colour: red}", "Could not build"),
        ("model: " + "[" * 200 + "]" * 200, "levels deep"),
        (LAUGHS, "holds aliases"),
        ("model: &a {width: *a}", "holds aliases"),
        ("a: &a [" + "1," * 2000 + "]\nb: [" + "*a," * 2000 + "]", "expand past"),
        ("#" * (config.MAX_BYTES + 1), "larger than the limit"),
    ]:
        Path("config.yaml").write_text(text)
        assert main([*FORGET, "5", "--config", "config.yaml"]) == 1
        assert message in capsys.readouterr().err


def test_the_newest_checkpoint_is_found_and_a_console_without_the_letters_is_no_failure(model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert main([*FORGET, "--group", "张伟"]) == 0
    assert rb"\u5f20\u4f1f" in printed.getvalue()
    assert DeltaStore("store").receipts()[0].total_steps == 12


def test_a_closed_pipe_is_no_failure(model, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main([*FORGET, "5"]) == 0
    assert DeltaStore("store").forgotten == [5]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError()])
def test_nothing_after_the_commit_is_a_failure(model, monkeypatch, error):
    close = StoreWriter.close
    monkeypatch.setattr(StoreWriter, "close", lambda writer: (close(writer), throw(error)()))
    assert main([*FORGET, "5"]) == 0
    assert DeltaStore("store").forgotten == [5]


def test_a_part_that_setup_compiled_is_loaded(model):
    saved = torch.load(newest := max(Path("saved").iterdir()))
    saved["state_dict"] = {name.replace("layers.", "layers._orig_mod."): t for name, t in saved["state_dict"].items()}
    torch.save(saved, newest)
    assert main([*FORGET, "5"]) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_requests_folder_is_cleared_by_the_next_and_a_running_ones_is_not(model, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    if not os.fork():
        try:
            kill = At(14, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            Unlearner("store").unlearn(model, 1, repair=1, trainer_kwargs={"callbacks": [kill]})
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.wait()[1])
    (left,), during = temporary.glob("amnesia-*"), []

    def confirm(_):
        Unlearner("store").unlearn(Net.load_from_checkpoint(max(Path("saved").iterdir())), 2, repair=0, commit=False)
        during.extend(temporary.glob("amnesia-*"))
        return True

    Unlearner("store").unlearn(model, 1, repair=0, confirm=confirm)
    assert len(during) == 1 and left not in during and not list(temporary.glob("amnesia-*"))
