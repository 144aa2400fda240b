import io
import json
import re
import subprocess
import sys

import lightning as L
import pytest
import torch
from torch.utils.data import Subset

from lightning_amnesia import DeltaStore
from lightning_amnesia.cli import main
from lightning_amnesia.store.writer import StoreWriter
from tests.kit import Net, Witness, assert_close, contents, dataset, exact, fit, loader

MODEL = ["--checkpoint", "trained.ckpt", "--model", "tests.kit:Net"]


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        print("noise from the user's code")
        return loader(batch_size=self.batch_size)


def forget_set():
    return loader(Subset(dataset(), range(20)))


def retain_set():
    return loader(Subset(dataset(), range(20, 48)))


def unseen_set():
    return loader(dataset(seed=1))


def unchanged(model):
    trained = Net.load_from_checkpoint("trained.ckpt")
    return float(all(map(torch.equal, model.parameters(), trained.parameters())))


@pytest.fixture
def run(path):
    model, witness = Net(), Witness()
    fit(model, loader(batch_size=2), exact(path, groups=[i // 2 for i in range(48)]), witness).save_checkpoint(
        "trained.ckpt"
    )
    return model, witness


@pytest.fixture
def amnesia(capsys, run):
    def call(*arguments, code=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else err if 0 < code < 6 else out

    return call


def test_an_operators_day(run, amnesia, tmp_path):
    (tmp_path / "ids.csv").write_text("Name;Sample ID\nAnn;9\n")
    assert amnesia("inspect", "store", "--json")["steps"] == 48
    assert "No request yet" in amnesia("receipts", "store")
    plan = amnesia("plan", "store", "--json", 5, "--group", 0, "--ids-file", "ids.csv")
    assert plan["samples"] == [0, 1, 5, 9]
    first = amnesia("forget", "store", *MODEL, "--repair", 0, "--yes", "--json", 0, 1, 5, 9)
    assert first["remaining_checkpoints"] == [str(tmp_path / "trained.ckpt")]
    assert first["steps"] == plan["steps"]
    assert_close(Net.load_from_checkpoint(first["checkpoint"]), run[1].without(run[0], plan["samples"]))
    assert "current.ckpt" in amnesia("forget", "store", 7, *MODEL, "--yes", code=1)
    second = amnesia(
        "forget", "store", 7, *MODEL[2:], "--data", "tests.kit:loader", "--method", "retrain", "-y", "--json"
    )
    assert amnesia("receipts", "store", "--json") == [first, second]
    assert "2 receipts" in amnesia("verify", "store")


def test_a_file_of_people_from_rehearsal_to_certificate(amnesia, tmp_path):
    data = ["--data", "tests.kit:loader", "--validation", f"{__name__}:unseen_set"]
    report = amnesia("rehearse", "store", *MODEL, *data, "--count", 4, "--out", "rehearsal.html", "--json", code=6)
    assert report["rehearsal"]["requests"] == 2
    (tmp_path / "people.csv").write_text("Ticket,User ID\n1,3\n2,99\n")
    request = ["store", "--groups-file", "people.csv"]
    assert "line 3" in amnesia("forget", *request, *MODEL, code=1)
    assert "Not in the recorded data: 99" in amnesia("plan", *request, "--record-unknown")
    receipt = amnesia("forget", *request, *MODEL, *data, "--record-unknown", "--note", "T-1", "-y", "--json")
    assert (receipt["samples"], receipt["absent_groups"], receipt["note"]) == ([6, 7], [99], "T-1")
    assert "trained.ckpt" in amnesia("deleted", "store", code=1)
    (tmp_path / "trained.ckpt").unlink()
    assert "1 seen to be gone" in amnesia("deleted", "store")
    for group, text in ((3, "seen to be gone"), (99, "Not in the training data")):
        amnesia("certificate", "store", "--group", group)
        assert text in (tmp_path / "certificate.html").read_text()
    amnesia("readmit", "store", "--group", 99)
    assert re.search("Request 1.*Not in the.*deleted.*Readmitted", amnesia("receipts", "store"), re.DOTALL)


def test_ids_need_no_python_and_messages_fit_the_command(amnesia, tmp_path):
    fit(Net(), loader(), exact("keyed", ids_from_batch=lambda batch: batch[2])).save_checkpoint("trained.ckpt")
    request = ["forget", "keyed", *MODEL[2:], "--data", "tests.kit:loader", "-y"]
    assert "as `ids_from_batch`" in amnesia(*request, 1, *MODEL[:2], code=1)
    assert "as `validation`." in amnesia(*request, 1, *MODEL[:2], "--ids-from-batch", 2)
    (tmp_path / "rows.txt").write_text("\n".join(map(str, range(48))))
    assert amnesia(*request, 2, "--sample-ids", "rows.txt", "--json")["samples"] == [2]
    for flags in ([], ["--tolerance", 0.1, "--data", "tests.kit:loader"], ["--method", "finetune", "--strength", 1]):
        message = amnesia("forget", "keyed", 3, *MODEL[2:], "-y", "--ids-from-batch", 2, *flags, code=1)
        assert ("`" in message or "'repair'" in message, "=" in message) == (True, False)


def test_a_lightning_cli_config(amnesia, tmp_path):
    (tmp_path / "config.yaml").write_text("""
trainer: {max_epochs: 2}
model: {class_path: tests.kit.Net, init_args: {width: 12}}
data: {batch_size: 4}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1}}
""")
    arguments = ["forget", "store", 3, "--checkpoint", "trained.ckpt", "--config", "config.yaml", "--yes"]
    assert "no data.class_path" in amnesia(*arguments, code=1)
    assert amnesia(*arguments, "--data", f"{__name__}:Data", "--json")["repair_steps"] >= 30
    assert len(DeltaStore("store").samples_of(50)) == 4


@pytest.mark.parametrize(("answer", "code"), [("", 5), ("no\n", 5), ("Y\n", 0)])
def test_it_asks_before_it_erases(amnesia, path, monkeypatch, answer, code):
    files = contents(path)
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    amnesia("forget", "store", 3, *MODEL, "--repair", 0, code=code)
    assert (contents(path) == files) == bool(code)


def test_it_shows_the_validation_loss_before_it_asks(amnesia, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    arguments = ["forget", "store", 3, *MODEL, "--data", "tests.kit:loader", "--validation", f"{__name__}:unseen_set"]
    assert re.search(
        r"Validation loss: [\d.]+ before, [\d.]+ after.*Check retained: .*\[y/N\]",
        amnesia(*arguments, "--accept", "validation", code=5),
        re.DOTALL,
    )
    assert "Nothing was changed" in amnesia(*arguments, "--strength", 99, "--repair", 0, "--tolerance", 0.1, code=1)


def test_a_failed_check_is_printed_and_can_be_accepted(amnesia):
    request = ["forget", "store", 3, *MODEL, "--data", "tests.kit:loader", "-y", "--json", "--score"]
    assert "Name a function" in amnesia(*request, f"{__name__}:MODEL", code=1)["message"]
    refusal = amnesia(*request, f"{__name__}:unchanged", code=1)
    score = refusal["checks"]["score"]
    assert (refusal["error"], score["before"], score["after"], score["passed"]) == ("CheckFailed", 1, 0, False)
    assert (
        "score" in amnesia(*request, f"{__name__}:unchanged", "--accept", "score", "--accept", "retained")["accepted"]
    )


def test_exit_codes(amnesia, path):
    assert amnesia("plan", "store", 99, "--json", code=1)["error"] == "RequestError"
    assert "no store at" in amnesia("inspect", "elsewhere", code=3)
    assert "Could not import" in amnesia("forget", "store", 1, *MODEL[:3], "nowhere:Net", code=1)
    assert "not a checkpoint" in amnesia(
        "forget", "store", 1, "--checkpoint", "store/manifest.json", *MODEL[2:], code=1
    )
    with pytest.raises(SystemExit, match="2"):
        main(["forget", "store", "1"])
    writer = StoreWriter(path)
    assert "Another writer" in amnesia("forget", "store", 1, *MODEL, "--repair", 0, "--yes", code=4)
    writer.close()
    segment = next(path.glob("rows-*"))
    segment.unlink()
    assert segment.name in amnesia("verify", "store", code=3)


def test_audit(amnesia, tmp_path):
    sets = [part for name in ("forget", "retain", "unseen") for part in (f"--{name}", f"{__name__}:{name}_set")]
    report = amnesia("audit", *MODEL, *sets, "--out", "report.html", "--out", "report.json", "--json", code=6)
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] in (tmp_path / "report.html").read_text().lower()


def test_reading_commands_load_neither_lightning_nor_torch(run):
    script = """
import contextlib, sys
from lightning_amnesia.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not any([main(["inspect", "store"]), main(["plan", "store", "1"]), main(["verify", "store"])])
assert not {"lightning", "pytorch_lightning", "torch"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "exit codes" in result.stdout
