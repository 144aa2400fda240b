"""State that no optimiser wrote: one rule for all methods, by when each tensor changed."""

import copy
import re
import shutil
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

import lightning_amnesia
from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from lightning_amnesia.cli import main
from tests.kit import Net, assert_same, contents, dataset, fit, loader, reloaded, reports_checks, weights

pytestmark = reports_checks
ROWS, PERSON = dataset().tensors[0], 41
RETAINED = ROWS * (torch.arange(48) != PERSON)[:, None]
CHECKS = "forgetting", "retained", "validation"
BEFORE_STEPS = (
    *("setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"),
    *("on_before_backward", "on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end"),
    *("on_validation_start", "on_validation_epoch_end"),
)
AFTER_STEPS = "on_train_end", "on_fit_end", "teardown", "the user's code"


class Remembers(L.LightningModule):
    """`fill` copies the data into a buffer: all rows, or with `vector` their mean."""

    def __init__(self, vector: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(8, 3)
        self.register_buffer("bank", torch.zeros(8 if vector else (48, 8)))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    def fill(self, *_, rows=ROWS, **__):
        self.bank.copy_(rows if self.bank.ndim == 2 else rows.mean(0))

    def validation_step(self, batch, batch_idx):
        pass

    def val_dataloader(self):
        return loader(dataset(seed=1), shuffle=False)


class InStep(Remembers):
    def training_step(self, batch, batch_idx):
        self.bank[batch[2]] = batch[0]
        return super().training_step(batch, batch_idx)


class AtTheEnd(Remembers):
    on_fit_end = Remembers.fill


def refill(model):
    model.fill(rows=RETAINED)


def trained(path, hook, vector=False, **recording):
    model = type("Hooked", (Remembers,), {hook: Remembers.fill})(vector)
    fit(model, loader(), AmnesiacCallback(path, **recording))
    if hook == "the user's code":
        model.fill()
    return model


def forget(path, model, method="amnesiac", accept=(), **options):
    return Unlearner(path).unlearn(model, PERSON, data=loader(), method=method, accept=(*CHECKS, *accept), **options)


def files_with_the_row(path):
    return [name for name, data in contents(path).items() if ROWS[PERSON].numpy().tobytes() in data]


def assert_refused(path, model, method):
    files, before = contents(path), copy.deepcopy(model.state_dict())
    with pytest.raises(RequestError, match=r"(?s)'bank'.*`finish`.*`unrelated`.*'other-state' in `accept`"):
        forget(path, model, method)
    assert contents(path) == files
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("hook", BEFORE_STEPS)
def test_a_change_before_or_between_steps_is_unverified_and_a_matrix_is_not_left(path, hook):
    model = trained(path, hook)
    assert_refused(path, model, "amnesiac")
    found = forget(path, copy.deepcopy(model), "rewind", commit=False).verification
    assert (found.level, "'bank'" in found.reasons[0]) == ("unverified", True)
    forget(path, model, finish=refill)
    assert torch.equal(model.bank, RETAINED)  # no hook that the checks ran has filled it again


@pytest.mark.parametrize("method", ["amnesiac", "finetune", "rewind", "retrain"])
@pytest.mark.parametrize("hook", AFTER_STEPS)
def test_a_change_after_the_last_step_is_refused_until_finish_mends_it(path, hook, method):
    model = trained(path, hook)
    assert_refused(path, model, method)
    receipt = forget(path, model, method, finish=refill)
    assert (receipt.other_state, receipt.exact) == ({"bank": "finished"}, method in ("rewind", "retrain"))
    assert torch.equal(model.bank, RETAINED)
    assert torch.equal(torch.load(receipt.checkpoint)["state_dict"]["bank"], RETAINED)
    assert files_with_the_row(path) == []


@pytest.mark.parametrize("method", ["amnesiac", "rewind"])
@pytest.mark.parametrize("how", ["accept", "unrelated"])
def test_what_is_accepted_or_declared_keeps_its_value_and_is_on_the_certificate(path, method, how):
    model = trained(path, "on_train_end")
    receipt = forget(path, model, method, **{"accept": ["other-state"]} if how == "accept" else {"unrelated": "ba*"})
    assert torch.equal(model.bank, ROWS)
    assert receipt.other_state == {"bank": "left" if how == "accept" else "unrelated"}
    assert receipt.exact == (method == "rewind" and how == "unrelated")
    page = Unlearner(path).certificate("page.html", PERSON).read_text()
    assert "bank" in page and ("Removed exactly" in page) == receipt.exact


class Elsewhere(Remembers):
    """Keeps the rows in something other than an ordinary buffer."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        del self.bank
        if place == "a buffer that was None":
            self.register_buffer("bank", None)
        elif "parameter" in place:
            self.bank = nn.Parameter(torch.zeros(48, 8), requires_grad="frozen" not in place)

    def fill(self, *_, rows=ROWS, **__):
        if "parameter" in self.place:
            self.bank.data.copy_(rows)
        elif self.place == "a new buffer":
            self.register_buffer("bank", rows.clone())
        else:
            self.bank = rows.clone()

    on_train_end = fill


class InExtraState(Elsewhere):
    def get_extra_state(self):
        return {"bank": getattr(self, "bank", None)}

    def set_extra_state(self, state):
        self.bank = state["bank"]


@pytest.mark.parametrize("method", ["amnesiac", "rewind"])
@pytest.mark.parametrize(
    "place", ["a buffer that was None", "a new buffer", "a parameter with no gradient", "a frozen parameter", "extra"]
)
def test_the_rule_covers_every_tensor_of_the_state_dict(path, place, method):
    fit(model := (InExtraState if place == "extra" else Elsewhere)(place), loader(), AmnesiacCallback(path))
    with pytest.raises(RequestError, match="'other-state' in `accept`"):
        forget(path, model, method)
    assert not forget(path, model, method, accept=["other-state"]).exact
    assert torch.equal(model.bank, ROWS)


def test_an_empty_configure_model_excuses_nothing_that_setup_did(path):
    class Made(Remembers):
        def setup(self, stage):
            self.register_buffer("rows", ROWS.clone())

        def configure_model(self):
            self.base = nn.BatchNorm1d(8).requires_grad_(False)
            self.base.register_buffer("table", torch.randn(4, 4))

    fit(model := Made(), loader(), AmnesiacCallback(path))
    assert forget(path, model, accept=["other-state"]).other_state == {"rows": "left"}


def test_a_finish_that_misses_a_tensor_mends_nothing(path):
    with pytest.raises(RequestError, match="'bank'"):
        forget(path, trained(path, "on_train_end"), finish=lambda model: None)


def test_a_vector_is_listed_and_is_no_reason_to_refuse(path):
    receipt = forget(path, trained(path, "on_train_end", vector=True))
    assert (receipt.other_state, receipt.accepted.count("other-state")) == ({"bank": "left"}, 0)
    assert "bank" in Unlearner(path).certificate("page.html", PERSON).read_text()


def test_a_memory_bank_is_replayed_by_an_exact_method(path):
    fit(model := InStep(), loader(), AmnesiacCallback(path))
    assert_refused(path, reloaded(model), "amnesiac")
    assert forget(path, model, "rewind").exact
    assert torch.equal(model.bank, RETAINED)
    assert files_with_the_row(path) == []


@pytest.mark.parametrize("options", [{}, {"repair": 0.5}])
def test_the_stores_old_models_lose_their_copies_of_a_memory_bank(path, options):
    fit(model := InStep(), loader(), AmnesiacCallback(path, finish=refill))
    assert any(name.startswith("snapshot") for name in files_with_the_row(path))
    assert forget(path, model, **options).other_state == {"bank": "finished"}
    assert files_with_the_row(path) == []
    assert Unlearner(path).unlearn(model, 3, data=loader(), accept=CHECKS).number == 2
    DeltaStore(path).verify()


def test_an_adopted_models_memory_bank_is_found(path):
    class Queue(Remembers):
        def training_step(self, batch, batch_idx):
            self.bank = torch.cat([batch[0], self.bank[:-8]])
            return super().training_step(batch, batch_idx)

    saver = L.pytorch.callbacks.ModelCheckpoint("old", save_top_k=-1)
    fit(model := Queue(), loader(), saver, max_epochs=10, enable_checkpointing=True)
    Unlearner.adopt(path, model, data=loader(), checkpoints=sorted(Path("old").iterdir()))
    assert_refused(path, model, "amnesiac")


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return loader()


@pytest.mark.parametrize(
    ("recording", "flags", "expected"),
    [
        ({"finish": f"{__name__}.refill"}, [], RETAINED),
        ({"unrelated": ["bank"]}, [], ROWS),
        ({}, ["--finish", f"{__name__}.refill"], RETAINED),
        ({}, ["--unrelated", "bank"], ROWS),
    ],
)
def test_yaml_and_the_command_say_the_same(recording, flags, expected, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    callback = {"class_path": "lightning_amnesia.AmnesiacCallback", "init_args": {"path": "store"} | recording}
    trainer = {"max_epochs": 2, "accelerator": "cpu", "logger": False, "callbacks": [callback]}
    classes = {"model": {"class_path": f"{__name__}.AtTheEnd"}, "data": {"class_path": f"{__name__}.Data"}}
    LightningCLI(args={"fit": classes | {"trainer": trainer}}, seed_everything_default=False)
    command = ["forget", "store", str(PERSON), "--method", "rewind", "--config", "config.yaml", "-y"]
    assert main([*command, *flags]) == 0
    assert DeltaStore("store").receipts()[0].exact
    assert torch.equal(torch.load("store/current.ckpt")["state_dict"]["bank"], expected)


def test_no_attributes_value_is_stored_and_an_empty_array_is_no_obstacle(path):
    model = Net()
    model.config, model.reviewers = {"service": {"api_key": "sk-live-31337"}}, ["patient-7"]
    model.pin, model.test_rows, model.table = 987654321, np.arange(0), torch.zeros(0, 3)
    fit(model, loader(), AmnesiacCallback(path))
    assert forget(path, model, "rewind").exact
    found = b"".join(contents(path).values())
    assert [text for text in (b"sk-live", b"patient-", b"987654321") if text in found] == []


def test_a_store_of_format_4_loses_its_attribute_values_at_its_next_write(path):
    def files_with_attributes():
        return [name for name, data in contents(path).items() if re.search(rb"(?<!changed_)attributes", data)]

    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-4/snapshots", path)
    assert len(files_with_attributes()) == 2
    model = Net.load_from_checkpoint(DeltaStore(path).checkpoint)
    Unlearner(path).declare_start("unrelated")
    assert files_with_attributes() == []
    DeltaStore(path).verify()
    Unlearner(path).unlearn(model, 9, data=loader(dataset(16), batch_size=4, shuffle=False), method="rewind")
    expected = Net(options={"lr": 0.1}, width=2)
    batches = [[row for row in range(at, at + 4) if row not in (1, 9)] for at in range(0, 16, 4)]
    fit(expected, torch.utils.data.DataLoader(dataset(16), batch_sampler=batches), max_epochs=1)
    assert_same(model, weights(expected))


def test_no_code_tests_for_a_tensors_exact_type_which_the_imitation_of_cuda_would_skip():
    files = Path(lightning_amnesia.__file__).parent.rglob("*.py")
    exact_type = re.compile(r"type\([\w.]+\) (is|is not|in|not in|==) \(?(torch\.|nn\.)?(Tensor|Parameter)\b")
    assert [file.name for file in files if exact_type.search(file.read_text(encoding="utf-8"))] == []


class Annealed(Net):
    """Has a temperature and a running variance, each of which moves towards a parameter of its shape by chance."""

    def __init__(self, with_teacher):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.offset = nn.Parameter(torch.zeros(1))
        self.register_buffer("temperature", torch.full((1,), 5.0))
        self.register_buffer("variance", torch.zeros(8))
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False) if with_teacher else nn.Identity()

    def forward(self, inputs):
        return self.layers(self.norm(inputs) + self.offset) / self.temperature

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.temperature *= 0.99
        self.variance.lerp_(torch.ones(8), 0.02)
        for average, parameter in zip(self.teacher.parameters(), self.layers.parameters(), strict=False):
            average.lerp_(parameter, 0.3)


@pytest.mark.parametrize("with_teacher", [False, True])
def test_a_vector_that_happens_to_move_towards_a_parameter_is_not_taken_for_its_average(path, with_teacher):
    fit(model := Annealed(with_teacher), loader(), AmnesiacCallback(path))
    before = copy.deepcopy(dict(model.named_buffers()))
    receipt = Unlearner(path).unlearn(model, 3, accept=("forgetting", "retained"))
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    assert receipt.other_state == {"temperature": "left", "variance": "left"}
    for average, parameter in zip(model.teacher.parameters(), model.layers.parameters(), strict=False):
        assert torch.equal(average, parameter)
