import gc
import logging
import os
import runpy
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_amnesia.cli import main
from tests import shortcuts

torch.set_num_threads(1)
for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)
shortcuts.remember_entry_points()
shortcuts.remember_the_gpus()
shortcuts.skip_waiting_for_the_disk()
import_module("lightning_amnesia.requests.serve")  # a module that was first imported under a patch would keep it


def pytest_collection_finish():
    shortcuts.remember_frames_without_a_file()
    gc.collect()
    gc.freeze()  # the imported libraries stay to the end, so later collections need not go through them
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """Runs a line of a shell script in a copy of examples/desk, in this process. Returns its exit code."""

    def run(line):
        program, *arguments = shlex.split(line, comments=True) or [None]
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        return main(arguments) if program == "amnesia" else 0

    shutil.copytree(Path(__file__).parents[1] / "examples/desk", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(os.environ):  # LightningCLI leaves its seed there
        yield run
    sys.modules.pop("main", None)
