"""examples/desk, line by line: YAML and the command alone."""

import html
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from lightning_amnesia import DeltaStore
from lightning_amnesia.cli import main
from lightning_amnesia.weights import weights_hash

pytestmark = pytest.mark.filterwarnings("ignore")


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", Path(page).read_text().partition("<body>")[2])).split())


def test_six_months_and_ten_tickets(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "examples/desk", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("os.environ", dict(sys.modules["os"].environ))
    for line in Path("cycle.sh").read_text().splitlines():
        program, *arguments = shlex.split(line.partition("||")[0], comments=True) or [None]
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        elif program:
            assert main(arguments) == (6 if "||" in line else 0), line
    sys.modules.pop("main")

    store = DeltaStore("amnesia")
    receipts, current = store.receipts(), torch.load("amnesia/current.ckpt")["state_dict"]
    assert {receipt.checkpoint for receipt in receipts} == {store.checkpoint} == {tmp_path / "amnesia/current.ckpt"}
    assert weights_hash(current) == receipts[-1].weights_after
    assert [receipt.exact for receipt in receipts] == [False, False, False, True, False]
    assert len({ticket["ticket"] for ticket in store.manifest.tickets}) == 10
    for receipt in receipts:  # nobody was trained on again, apart from the corrected row
        again = [key for key in receipt.samples if max(store.steps_of(key), default=0) >= receipt.total_steps]
        assert again == (["L7"] if receipt.note == "wrong label" else [])
    assert "L7" in receipts[-1].samples

    first, validated, exact, stranger = (text_of(f"certificates/{name}.html") for name in ("C1", "C8", "C501", "C999"))
    assert "Model Credit default model Controller Example Bank Ticket T-101 , received 2026-02-03, served" in first
    assert re.findall(r"\b(?:T-|C)\d+", first) == ["C1", "T-101"]
    assert "Removed approximately" in first and "seen to be gone" in first
    assert "used for validation" in validated and "Not in the training data" not in validated
    assert "Removed exactly" in exact
    assert "Not in the training data" in stranger and "had none of it either" in stranger
    assert Path("audit.html").exists()
