import json
import signal

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import Subset, SubsetRandomSampler, TensorDataset

from lightning_amnesia import AmnesiacCallback, AmnesiaError, RequestError, Unlearner
from tests.kit import (
    At,
    Net,
    Seen,
    Witness,
    assert_close,
    assert_same,
    contents,
    dataset,
    exact,
    fit,
    loader,
    reports_checks,
    throw,
    weights,
)


@pytest.fixture
def run(path):
    model, witness = Net(), Witness()
    fit(model, loader(), exact(path, groups=[f"p{i // 3}" for i in range(48)]), witness)
    return model, witness


def repaired_on(path, model, samples, **options):
    seen = Seen()
    receipt = Unlearner(path).unlearn(model, samples, trainer_kwargs={"callbacks": [seen]}, **{"repair": 1} | options)
    return receipt, set(seen.ids)


@pytest.mark.parametrize("form", [list, set, iter, np.array, torch.tensor, lambda ids: list(torch.tensor(ids))])
def test_the_papers_formula(path, run, form):
    model, witness = run
    expected = witness.without(model, [5, 17])
    receipt = Unlearner(path).unlearn(model, form([5, 17, 5]), repair=0)
    assert_close(model, expected)
    assert receipt.samples == [5, 17]
    assert receipt.steps == [step for step, (held, _) in enumerate(witness.steps) if {5, 17} & set(held)]
    assert receipt.strength == 1
    assert str(receipt.checkpoint) in str(receipt)
    assert_same(Net.load_from_checkpoint(receipt.checkpoint), weights(model))


def test_subtracting_every_step_gives_the_initial_weights(path, run):
    Unlearner(path).unlearn(run[0], range(48), repair=0)
    assert_close(run[0], weights(Net()))


def test_a_plan_counts_what_the_witness_saw_and_changes_nothing(path, run):
    before = contents(path)
    plan = Unlearner(path).plan(7, groups="p1")
    hit = [step for step, (held, _) in enumerate(run[1].steps) if {3, 4, 5, 7} & set(held)]
    assert (plan.samples, plan.steps, plan.share) == ([3, 4, 5, 7], hit, len(hit) / 12)
    assert plan.batch_mates == len({sample for step in hit for sample in run[1].steps[step][0]}) - 4
    assert plan.bytes_to_read == len(hit) * 4 * 256 * 4  # four tensors of one block each
    assert "positions" in str(plan)
    assert json.loads(json.dumps(plan.to_dict()))["steps"] == hit
    assert contents(path) == before
    assert Unlearner(path).plan(7).recommended == "rewind"  # a repair is as long as this whole run
    assert Unlearner(path).plan(range(30)).recommended == "retrain"
    assert "too large" in Unlearner(path).plan(range(30)).advice


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": [48]}, "Unknown samples: 48"),
        ({"samples": [-1]}, "Unknown samples: -1"),
        ({"samples": "5"}, "Unknown samples: '5'"),
        ({"samples": []}, "empty"),
        ({"samples": [1.0]}, "a float"),
        ({"samples": torch.ones(48, dtype=torch.bool)}, "boolean mask"),
        ({"samples": [[1, 2]]}, "flat list"),
        ({"groups": "nobody"}, "no group 'nobody'"),
        ({"method": "magic"}, "'amnesiac'"),
        ({"repair": -1}, "not a share"),
        ({"repair": 200}, "not a count"),
        ({"strength": float("nan")}, "not a share"),
        ({"strength": 0}, "subtract nothing"),
        ({"method": "retrain", "model_factory": 5}, "model_factory"),
        ({"method": "relabel", "repair": 0}, "works by training"),
        ({"data": dataset()}, "is a Dataset"),
        ({"data": loader(Subset(dataset(), [1]))}, "No training sample is left"),
    ],
)
def test_bad_requests_name_their_cause_and_change_nothing(path, run, options, message):
    model, before, files = run[0], weights(run[0]), contents(path)
    with pytest.raises(RequestError, match=message):
        Unlearner(path).unlearn(model, **{"samples": [1]} | options)
    assert_same(model, before)
    assert contents(path) == files


def test_other_weights_and_missing_stores_are_refused(path, run):
    with pytest.raises(RequestError, match="does not know these weights"):
        Unlearner(path).unlearn(Net(seed=1), 1, repair=0)
    with pytest.raises(RequestError, match=r"expected \[12, 8\] and found \[5, 8\]"):
        Unlearner(path).unlearn(Net(width=5), 1, repair=0)
    with pytest.raises(AmnesiaError, match="no store at"):
        Unlearner(path / "nowhere")


def test_unwatched_samples_partly_watched_groups_and_unseen_samples_are_refused(path):
    model = Net()
    fit(model, loader(Subset(dataset(), range(40))), exact(path, watch=[0, 1, 47], groups=np.arange(48) // 3))
    for request, message in [({"samples": 9}, "not watched"), ({"groups": 0}, "partly"), ({"samples": 47}, "in none")]:
        with pytest.raises(RequestError, match=message):
            Unlearner(path).unlearn(model, **request, repair=0)
        with pytest.raises(RequestError, match=message):
            Unlearner(path).plan(**request)


def test_a_group_with_a_validation_member_is_served_and_says_so(path):
    model = Net()
    fit(model, loader(Subset(dataset(), range(40))), exact(path, groups=np.arange(48) // 3))
    receipt = Unlearner(path).unlearn(model, groups=[13], repair=0)
    assert receipt.samples == [39, 40, 41]
    assert any("40, 41 were never trained on" in warning for warning in receipt.warnings)


def test_repair_trains_on_all_but_the_forgotten_and_leaves_the_rest_alone(path, run):
    model = run[0].eval()
    trainer, state = model.trainer, torch.get_rng_state()
    receipt, seen = repaired_on(path, model, [5, 17])
    assert seen == set(range(48)) - {5, 17}
    assert receipt.repair_steps == 12
    assert model.trainer is trainer
    assert not any(module.training for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_the_papers_store_loses_the_whole_amount_before_its_repair(path, run, monkeypatch):
    model, witness = run
    expected = witness.without(model, [5])
    monkeypatch.setattr("lightning_amnesia.training.repair.rate_factor", lambda *_: 0.0)
    Unlearner(path).unlearn(model, 5, repair=2)
    assert_close(model, expected)


def test_repair_keeps_to_the_users_sampler(path):
    model, data = Net(), loader(shuffle=False, sampler=SubsetRandomSampler(range(30)))
    fit(model, data, exact(path))
    assert repaired_on(path, model, 4, repair=2)[1] == set(range(30)) - {4}


def test_without_data_the_error_names_both_ways_out(path, run):
    model = Net()
    model.load_state_dict(run[0].state_dict())
    with pytest.raises(RequestError, match=r"`data`.*`repair` to 0"):
        Unlearner(path).unlearn(model, 1)
    model.train_dataloader = loader
    assert repaired_on(path, model, 1)[1] == set(range(48)) - {1}


def test_repair_uses_the_datamodules_hooks_and_the_runs_precision(path):
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.rows = dataset()

        def train_dataloader(self):
            return loader(self.rows)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, "moved"]

    class Checking(Net):
        def training_step(self, batch, batch_idx):
            assert batch[3] == "moved"
            assert self(batch[0]).dtype == torch.bfloat16
            return super().training_step(batch, batch_idx)

    model = Checking()
    fit(model, Data(), exact(path), precision="bf16-mixed")
    assert repaired_on(path, model, 3, data=Data())[1] == set(range(48)) - {3}


def test_repair_fires_no_checkpoint_callback_and_no_scheduler(path, tmp_path):
    class Saving(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model = Saving()
    fit(model, loader(), exact(path))
    model.configure_callbacks = lambda: [ModelCheckpoint(tmp_path / "own")]
    options = {"callbacks": [ModelCheckpoint(tmp_path / "given"), exact(path)], "max_epochs": 50}
    assert Unlearner(path).unlearn(model, 1, repair=2, trainer_kwargs=options).repair_steps == 24
    assert [entry.name for entry in tmp_path.iterdir()] == ["store"]
    assert len(model.configure_callbacks()) == 1


@pytest.mark.parametrize("error", [ValueError("broken"), KeyboardInterrupt()])
def test_a_failed_or_interrupted_repair_leaves_model_and_store_as_they_were(path, error):
    model = Net()
    model.layers.insert(1, torch.nn.BatchNorm1d(12))
    fit(model, loader(), AmnesiacCallback(path))
    before, files, handler = {k: v.clone() for k, v in model.state_dict().items()}, contents(path), signal.getsignal(2)
    with pytest.raises(RequestError if isinstance(error, Exception) else KeyboardInterrupt):
        Unlearner(path).unlearn(model, 1, repair=1, trainer_kwargs={"callbacks": [At(17, throw(error))]})
    assert_same(model.state_dict(), before)
    assert contents(path) == files
    assert signal.getsignal(2) == handler
    assert Unlearner(path).unlearn(model, 1).number == 1


def test_a_trial_changes_the_model_as_a_request_would_and_not_the_store(path, run):
    model, twin, files = run[0], Net(), contents(path)
    twin.load_state_dict(model.state_dict())
    receipt = Unlearner(path).unlearn(twin, 1, data=loader(), commit=False)
    assert contents(path) == files
    assert (receipt.checkpoint, receipt.number) == (None, None)
    assert Unlearner(path).unlearn(model, 1).weights_after == receipt.weights_after != receipt.weights_before


def rows(indices, data=None):
    return TensorDataset(*(tensor[indices] for tensor in (data or dataset()).tensors))


def test_after_rows_are_deleted_stable_ids_go_on_working(path):
    model, keys = Net(), [f"user-{i}" for i in range(48)]
    fit(model, loader(), exact(path, sample_ids=keys))
    Unlearner(path).unlearn(model, "user-3")
    left = [i for i in reversed(range(48)) if i != 3]
    with pytest.raises(RequestError, match="`sample_ids`"):
        Unlearner(path).unlearn(model, "user-9", data=loader(rows(left)))
    with pytest.raises(RequestError, match="48 ids, but"):
        Unlearner(path).unlearn(model, "user-9", data=loader(rows(left)), sample_ids=keys)
    _, seen = repaired_on(path, model, "user-9", data=loader(rows(left)), sample_ids=[keys[i] for i in left])
    assert seen == set(left) - {9}


@pytest.mark.parametrize("left", [[*range(3), *range(4, 48)], [*range(3), *range(4, 48), 0]], ids=["fewer", "as many"])
def test_without_stable_ids_shifted_positions_are_noticed(path, run, left):
    with pytest.raises(RequestError, match="positions have shifted"):
        Unlearner(path).unlearn(run[0], 9, data=loader(rows(left)))
    assert repaired_on(path, run[0], 9, data=loader(rows(left[:47])), sample_ids=left[:47])[1] == set(left) - {9}


def test_augmentation_is_not_mistaken_for_a_shift(path):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            inputs, *rest = super().__getitem__(index)
            return inputs + torch.randn(8), *rest

    model = Net()
    fit(model, loader(Noisy(*dataset().tensors)), exact(path))
    assert Unlearner(path).unlearn(model, 9).number == 1


@reports_checks
@pytest.mark.parametrize("earlier", ["amnesiac", "relabel"])
def test_a_batch_mates_step_counts_as_served_only_if_it_was_subtracted(path, run, earlier):
    model, witness = run
    first = witness.steps[0][0][0]
    second = next(held for held, _ in witness.steps[6:] if first in held)
    mate = next(sample for sample in witness.steps[0][0] if sample not in second)
    expected = witness.without(model, [first, mate])
    if earlier == "amnesiac":
        Unlearner(path).unlearn(model, first, repair=0)
        assert Unlearner(path).unlearn(model, mate, repair=0).coverage == {mate: 1}
        assert_close(model, expected)  # their common step went once
        return
    Unlearner(path).unlearn(model, first, method="relabel", repair=0.1, data=loader(Subset(dataset(), second)))
    assert Unlearner(path).plan(mate).coverage == {mate: 0.5}
    with pytest.raises(RequestError, match=r"(?s)as little as 50%.*'low-coverage' in `accept`"):
        Unlearner(path).unlearn(model, mate, repair=0)
    assert "batch-mates" in Unlearner(path).unlearn(model, mate, repair=0, accept="low-coverage").warning_codes


def test_a_default_request_that_wrecks_the_model_is_undone(path, monkeypatch):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path))
    before, files = weights(model), contents(path)
    monkeypatch.setattr("lightning_amnesia.defaults.STEP_SHARE", 60)
    with pytest.raises(RequestError, match="'retained' FAILED"):
        Unlearner(path).unlearn(model, 1)
    assert_same(model, before)
    assert contents(path) == files
