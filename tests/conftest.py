import gc
import logging

import pytest
import torch

from tests import shortcuts

torch.set_num_threads(1)
for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)
shortcuts.remember_entry_points()


def pytest_collection_finish():
    shortcuts.remember_frames_without_a_file()
    gc.collect()
    gc.freeze()  # the imported libraries stay to the end, so later collections need not go through them


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"
