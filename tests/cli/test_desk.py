"""examples/desk, line by line: YAML and the command alone."""

import html
import re
from pathlib import Path

import pytest
import torch

from lightning_amnesia import DeltaStore
from lightning_amnesia.weights import weights_hash

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", Path(page).read_text().partition("<body>")[2])).split())


def test_six_months_and_ten_tickets(desk, tmp_path):
    for line in Path("cycle.sh").read_text().splitlines():
        assert desk(line.partition("||")[0]) == (6 if "||" in line else 0), line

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
    assert "Too little to measure" in first and "seen to be gone" in first
    assert "used for validation" in validated and "Not in the training data" not in validated
    assert "Removed exactly" in exact
    assert "Not in the training data" in stranger and "had none of it either" in stranger
    assert Path("audit.html").exists()
