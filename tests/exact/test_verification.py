"""What a receipt's verification says, and what the store keeps for it."""

import copy
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, RequestError, Unlearner
from lightning_amnesia.cli import main
from tests import kit, warm
from tests.exact import parts
from tests.exact.catalogue import Stream, shuffled
from tests.exact.parts import Plain, rows
from tests.kit import Seen, contents, fit

pytestmark = pytest.mark.filterwarnings("ignore:Something other than")


def rewind(path, model, sample=41, data=None, **options):
    options = {"method": "rewind", "accept": ("retained", "forgetting")} | options
    return Unlearner(path).unlearn(model, sample, data=shuffled(rows()) if data is None else data, **options)


def like(model):
    new = type(model)()
    new.load_state_dict(model.state_dict())
    return new


def test_the_first_step_that_differs_is_named(path):
    shifts = iter([0.0] * 18)

    class Shifted(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] + (batch_idx >= 3) * next(shifts, 1), batch[1]), batch_idx)

    fit(model := Shifted(), shuffled(rows()), AmnesiacCallback(path), max_epochs=3)
    found = rewind(path, model).verification
    assert found.level == "unverified"
    assert "differs from the record at step 3, in its weights" in found.reasons[0]


def test_kernels_that_are_not_deterministic_give_a_close_result(path):
    chance = torch.Generator().manual_seed(0)

    class Jittery(Plain):
        def forward(self, inputs):
            return self.net(inputs * (1 + 1e-7 * torch.randn(inputs.shape, generator=chance)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    fit(model := Jittery(), shuffled(rows()), AmnesiacCallback(path))
    receipt = rewind(path, model)
    assert (receipt.verification.level, receipt.exact) == ("close", True)
    assert "within the rounding" in Unlearner(path).certificate("page.html", 41).read_text()


def test_a_callback_that_is_not_at_hand_is_an_error_only_if_it_matters(tmp_path):
    fit(model := Plain(), shuffled(rows()), AmnesiacCallback("needed"), parts.Warmup(lambda step: 0.9**step))
    model, files = like(model), contents(tmp_path / "needed")
    with pytest.raises(RequestError, match="callback 'Warmup', which the store does not hold"):
        rewind("needed", model)
    assert contents(tmp_path / "needed") == files
    assert rewind("needed", model, trainer_kwargs={"callbacks": [parts.Warmup(lambda step: 0.9**step)]}).exact
    fit(model := Plain(), shuffled(rows()), AmnesiacCallback("harmless"), kit.At(2, lambda *_: None))
    assert rewind("harmless", like(model)).verification.level == "bitwise"


def test_a_trained_start_is_named_by_every_method_until_it_is_declared(path):
    model = parts.with_new_head(parts.pretrained())
    fit(model, shuffled(rows()), AmnesiacCallback(path))
    assert [choice.exact for choice in Unlearner(path).plan(1).choices] == [False] * 3
    with pytest.warns(AmnesiaWarning, match="not covered.*start='unrelated'"):
        assert rewind(path, model, 1, method="amnesiac").verification is None
    assert "before the recording, which this does not cover" in Unlearner(path).certificate("1.html", 1).read_text()
    with pytest.warns(AmnesiaWarning, match="show earlier training"):
        assert not rewind(path, model, 2).exact
    assert "Removed exactly" not in Unlearner(path).certificate("2.html", 2).read_text()

    with pytest.raises(RequestError, match="Pass 'unrelated'"):
        Unlearner(path).declare_start("public")
    assert main(["declare-start", str(path), "unrelated", "--note", "a public base"]) == 0
    assert [(entry.kind, entry.note) for entry in DeltaStore(path).manifest.entries] == [("declared", "a public base")]
    assert rewind(path, model, 2).exact
    page = Unlearner(path).certificate("2.html", 2).read_text()
    assert "Removed exactly" in page and "The operator has declared that" in page


def test_witnesses_go_from_the_samples_first_step_on(path):
    fit(model := Plain(), DataLoader(rows(), 8), AmnesiacCallback(path))
    rewind(path, model, 20, method="amnesiac")
    assert [serial for chunk in DeltaStore(path).index for serial in chunk.witnesses["serial"]] == [0, 1]


@pytest.mark.parametrize("change", ["deleted", "overwritten"])
def test_a_rewind_is_verified_after_the_rows_have_gone(path, change):
    fit(model := Plain(), DataLoader(rows(), 8), AmnesiacCallback(path, sample_ids=range(48)))
    twin, left = like(model), [row for row in range(48) if row != 41 or change == "overwritten"]
    rewind(path, twin, data=DataLoader(rows(), 8), sample_ids=range(48), commit=False)
    found = rewind(
        path,
        model,
        data=DataLoader(TensorDataset(*rows(changed=[41])[left]), 8),
        sample_ids=left,
        check_data=change == "deleted",
    )
    assert (found.verification.level, found.verification.steps) == ("bitwise", 5)
    kit.assert_same(model, kit.weights(twin))


def test_a_restore_point_of_format_3_serves_as_unverified(path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-3/snapshots", path)
    model, data = kit.Net.load_from_checkpoint(DeltaStore(path).checkpoint), kit.dataset(16)
    assert not any(choice.exact for choice in Unlearner(path).plan(9).choices)
    found = rewind(path, model, 9, DataLoader(data, 4)).verification
    assert (found.level, "earlier release" in found.reasons[0]) == ("unverified", True)
    expected = kit.Net(options={"lr": 0.1}, width=2)
    batches = [[row for row in range(at, at + 4) if row not in (1, 9)] for at in range(0, 16, 4)]
    fit(expected, DataLoader(data, batch_sampler=batches), max_epochs=1)
    kit.assert_same(model, kit.weights(expected))
    DeltaStore(path).verify()


def test_a_plan_recommends_no_rewind_of_a_stream(path):
    fit(Plain(), DataLoader(Stream(rows()), 8), AmnesiacCallback(path, ids_from_batch=2))
    plan = Unlearner(path).plan(41)
    assert "needs-dataset" in plan.warning_codes
    assert "rewind" not in [plan.recommended, *(choice.method for choice in plan.choices)]


def test_a_retraining_never_learns_from_held_out_rows(path):
    fit(model := Plain(), DataLoader(rows(), 8, sampler=SubsetRandomSampler(range(16, 48))), AmnesiacCallback(path))
    assert rewind(path, model, method="retrain", trainer_kwargs={"callbacks": [seen := Seen()]}).exact
    assert set(seen.ids) == set(range(16, 48)) - {41}


def test_a_refusal_puts_back_the_attributes_too(path):
    fit(model := parts.KeepsAttributes(parts.network()), shuffled(rows()), AmnesiacCallback(path))
    scale, before = model.scale, kit.weights(model)
    with pytest.raises(RequestError, match="not confirmed"):
        rewind(path, model, confirm=lambda _: False)
    assert model.scale == scale
    kit.assert_same(model, before)


@pytest.mark.parametrize("copied", [False, True])
def test_where_no_step_can_be_compared_only_a_new_module_is_exact(path, copied):
    """The first request erases the witnesses from the first step on."""
    make = (lambda: parts.Given(parts.network())) if copied else Plain
    fit(model := make(), data := DataLoader(rows(), 8), AmnesiacCallback(path))
    rewind(path, model, 0, data, method="amnesiac")
    found = rewind(path, copy.deepcopy(model), data=data, commit=False).verification
    assert (found.level, found.steps) == ("unverified" if copied else "fresh", 0)
    assert rewind(path, model, data=data, model_factory=make).exact


def test_a_setting_that_differs_from_the_record_is_named(path):
    fit(model := parts.Given(parts.network()), shuffled(rows()), AmnesiacCallback(path))
    model.lr = 0.01
    fit(model, shuffled(rows()), AmnesiacCallback(path))
    assert "not-carried-over" in rewind(path, copy.deepcopy(model), commit=False).warning_codes
    model.lr = 0.02 + 1e-9
    assert any("other values of 'module.lr'" in reason for reason in rewind(path, model).verification.reasons)


def test_a_model_with_a_closure_over_itself_is_not_copied(path):
    model = parts.Given(parts.network())
    model.forward = lambda inputs: model.net(inputs)
    fit(model, shuffled(rows()), AmnesiacCallback(path))
    with pytest.raises(RequestError, match=r"closure over the model.*`model_factory`"):
        rewind(path, model)


def test_another_models_rounding_is_close_and_another_loss_is_not(path, monkeypatch):
    fit(model := Plain(), DataLoader(rows(), 8), AmnesiacCallback(path))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")

    def level(scale):
        def linear(layer, inputs):  # the same product, summed in another order
            return scale * inputs[:, :4] @ layer.weight[:, :4].T + inputs[:, 4:] @ layer.weight[:, 4:].T + layer.bias

        monkeypatch.setattr(nn.Linear, "forward", linear)
        return rewind(path, like(model), data=DataLoader(rows(), 8), commit=False).verification.level

    assert (level(1), level(1.5)) == ("close", "unverified")


def test_a_frozen_base_is_in_no_restore_point(path):
    model = parts.with_adapters(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 2)))
    fit(model, DataLoader(rows(240), 4), AmnesiacCallback(path, keep="snapshots"), max_epochs=1)
    found = DeltaStore(path).summary()
    assert found["restore_points"] > 1
    assert found["bytes"] < sum(p.nbytes for p in model.parameters() if not p.requires_grad)


def test_spawned_processes_repeat_their_record(path):
    with warm.spawning():
        trainer = L.Trainer(
            callbacks=[AmnesiacCallback(path)], max_epochs=1, devices=2, strategy="ddp_spawn", **kit.QUIET
        )
        trainer.fit(model := Plain(), shuffled(rows()))
        found = rewind(path, model).verification
    assert (found.level, found.steps) == ("bitwise", 3)


class Validated(Plain):
    def validation_step(self, batch, batch_idx):
        self.log("held_out", nn.functional.cross_entropy(self(batch[0]), batch[1]))


def fit_with_early_stopping(path, data, validation):
    stopping = L.pytorch.callbacks.EarlyStopping("held_out", min_delta=10, patience=2)
    trainer = L.Trainer(callbacks=[AmnesiacCallback(path), stopping], max_epochs=9, **kit.QUIET)
    trainer.fit(model := Validated(), data, validation)
    return model, trainer.global_step


def test_early_stopping_without_its_validation_data_gives_the_recorded_length_and_is_not_exact(path):
    model, steps = fit_with_early_stopping(path, shuffled(rows()), DataLoader(rows(32, seed=1), 16))
    receipt = rewind(path, like(model))
    assert (receipt.exact, receipt.repair_steps) == (False, steps)
    assert any("Pass `validation`" in reason for reason in receipt.verification.reasons)


def test_a_sample_that_steered_early_stopping_as_validation_data_is_not_removed_exactly(path):
    data = rows()
    model, _ = fit_with_early_stopping(path, shuffled(data), DataLoader(Subset(data, range(32, 48)), 16))
    receipt = rewind(path, model, data=shuffled(data))
    assert not receipt.exact
    assert any("EarlyStopping went by the validation data" in reason for reason in receipt.verification.reasons)
