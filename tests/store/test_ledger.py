import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import h5py
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from tests.kit import Net, Witness, assert_close, assert_same, contents, dataset, exact, fit, loader, weights


def stored_rows(path):
    """Every row's bytes by serial, read with h5py alone, as docs/format.md describes."""
    store, rows = json.loads((path / "manifest.json").read_text())["store"], {}
    for index in store["indexes"]:
        with h5py.File(path / index["name"]) as file:
            for serial, segment, row, _ in file["rows"][:].tolist():
                with h5py.File(path / store["segments"][segment]["name"]) as holder:
                    rows[serial] = holder["rows"][row].tobytes()
    return rows


@pytest.mark.parametrize("codec", ["float32", "int8", "int4"])
@pytest.mark.parametrize("samples", [[5], range(40)], ids=["some rows", "whole segments"])
def test_a_byte_search_finds_no_erased_row(path, tmp_path, codec, samples):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path, codec=codec))
    rows = stored_rows(path)
    for file in path.glob("rows-*"):
        os.link(file, tmp_path / file.name)  # a hard link must lose them too
    receipt = Unlearner(path).unlearn(model, samples)
    everything = b"".join([*contents(path).values(), *(file.read_bytes() for file in tmp_path.glob("rows-*"))])
    for step, row in rows.items():
        assert [row[start : start + 16] in everything for start in (0, 32)] == [step not in receipt.steps] * 2
    assert len(receipt.steps) == receipt.erased_rows > 0
    with pytest.raises(RequestError, match="was erased"):
        DeltaStore(path).delta(receipt.steps[0])
    DeltaStore(path).verify()


def test_receipts_are_chained_and_only_the_newest_weights_stay(path):
    model = Net()
    fit(model, loader(batch_size=2), exact(path, sample_ids=[f"id{i}" for i in range(48)]))
    first, second = (Unlearner(path).unlearn(model, sample) for sample in ("id1", "id2"))
    assert DeltaStore(path).receipts() == [first, second]
    assert second.weights_before == first.weights_after
    assert second.previous == hashlib.sha256((path / "receipt-0001.json").read_bytes()).hexdigest()
    assert list(path.glob("unlearned*.ckpt")) == [path / "unlearned-0002.ckpt"]
    saved = torch.load(second.checkpoint, weights_only=True)
    assert not any(map(saved.get, ("optimizer_states", "lr_schedulers", "callbacks")))
    moved = path.rename(path.with_name("moved"))
    assert DeltaStore(moved).receipts()[1].checkpoint.exists()


def test_repeating_is_harmless_and_stale_weights_are_refused(path):
    model, stale = Net(), Net()
    fit(model, loader(batch_size=2), exact(path))
    stale.load_state_dict(model.state_dict())
    receipt = Unlearner(path).unlearn(model, [1, 2])
    files, after = contents(path), weights(model)
    for method in ("amnesiac", "finetune"):
        again = Unlearner(path).unlearn(model, [2], method=method)
        assert (again.repeated, again.number, again.checkpoint) == (True, 1, receipt.checkpoint)
    assert_same(model, after)
    for sample in (1, 3):
        with pytest.raises(RequestError, match=f"stale.*{receipt.checkpoint.name}"):
            Unlearner(path).unlearn(stale, sample, repair=0)
    assert contents(path) == files
    assert Unlearner(path).plan([2, 3]).already_applied == [2]
    assert Unlearner(path).unlearn(model, [2, 3]).samples == [3]


class Ledger(RuleBasedStateMachine):
    """The store against plain dictionaries. A step is {"held": samples, "delta": diff or None once erased}."""

    @initialize()
    def start(self):
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.path, self.model = self.folder / "store", Net()
        self.line, self.all_steps, self.saved, self.forgotten, self.runs = [], [], [], set(), 0
        self.record()

    def data(self):
        return loader(Subset(dataset(16), [i for i in range(16) if i not in self.forgotten]), batch_size=4)

    def note(self, witness):
        new = [{"held": held, "delta": delta} for held, delta in witness.steps]
        self.line, self.all_steps = self.line + new, self.all_steps + new

    def train(self, **options):
        witness, self.runs = Witness(), self.runs + 1
        trainer = fit(self.model, self.data(), exact(self.path), witness, seed=self.runs, **options)
        self.note(witness)
        trainer.save_checkpoint(file := self.folder / f"{self.runs}.ckpt")
        self.saved.append(
            {"file": file, "line": self.line, "epochs": trainer.current_epoch, "forgotten": set(self.forgotten)}
        )

    @rule()
    def record(self):
        self.train(max_epochs=1)

    @rule(choice=st.integers(0, 9))
    def resume(self, choice):
        saved = self.saved[choice % len(self.saved)]
        if saved["forgotten"] != self.forgotten:
            with pytest.raises(Exception, match="from before request"):
                fit(Net(), self.data(), exact(self.path), max_epochs=99, ckpt_path=saved["file"])
            return
        self.line, self.model = saved["line"], Net()
        self.train(max_epochs=saved["epochs"] + 1, ckpt_path=saved["file"])

    @rule()
    def reopen(self):
        self.path = Path(shutil.move(self.path, f"{self.path}x"))
        state, self.model = self.model.state_dict(), Net()
        self.model.load_state_dict(state)

    @precondition(lambda self: len(self.forgotten) < 8)
    @rule(sample=st.integers(0, 15), repair=st.booleans())
    def forget(self, sample, repair):
        hit = [step for step in self.line if sample in step["held"] and step["delta"]]
        witness = Witness()
        expected = witness.without(self.model, [sample], [(step["held"], step["delta"]) for step in hit])
        options = {"data": self.data(), "repair": 0.3 * repair, "trainer_kwargs": {"callbacks": [witness]}}
        receipt = Unlearner(self.path).unlearn(self.model, sample, accept="retained", **options)
        assert receipt.repeated == (sample in self.forgotten)
        self.forgotten.add(sample)
        assert not any(self.forgotten & set(held) for held, _ in witness.steps)
        assert_close(
            self.model, {name: value + sum(d[name] for _, d in witness.steps) for name, value in expected.items()}, 1e-5
        )
        for step in self.all_steps:
            step["delta"] = None if sample in step["held"] else step["delta"]
        self.note(witness)

    @invariant()
    def agrees(self):
        store = DeltaStore(self.path)
        store.verify()
        assert store.forgotten == sorted(self.forgotten)
        assert store.summary()["rows"] == sum(bool(step["delta"]) for step in self.all_steps)
        assert [store.samples_of(step) for step in range(len(store))] == [step["held"] for step in self.line]
        for sample in range(16):
            assert store.steps_of(sample) == [n for n, step in enumerate(self.line) if sample in step["held"]]
        for number, step in enumerate(self.line):
            assert store.has_delta(number) == bool(step["delta"])
            if step["delta"]:
                assert_close(store.delta(number), step["delta"])


TestLedger = Ledger.TestCase
TestLedger.settings = settings(max_examples=10, stateful_step_count=8, deadline=None, derandomize=True, database=None)
