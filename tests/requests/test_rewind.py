"""A rewind gives the weights of the same run without the samples, whatever their contents were."""

import shutil

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, RequestError, Unlearner
from tests.kit import (
    At,
    Net,
    Seen,
    assert_close,
    assert_same,
    contents,
    dataset,
    fit,
    loader,
    reloaded,
    throw,
    weights,
)
from tests.requests.weekly import WEEK, Diary, Noisy, Scheduled, rewind, rows, train_weekly

LATE = [WEEK + 3, WEEK + 4]


def assert_identical(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "optimizer", "accumulate", "keep"),
    [(Net, "Adam", 1, "steps"), (Scheduled, "AdamW", 3, "snapshots"), (Scheduled, "SGD", 1, "steps")],
)
def test_it_is_the_same_run_without_the_samples(path, kind, optimizer, accumulate, keep):
    diary, options = Diary(), {"callback": {"keep": keep}, "accumulate_grad_batches": accumulate}
    model = reloaded(train_weekly(kind(optimizer), path, rows(), diary, **options))
    assert Unlearner(path).plan(LATE).rewind_share == pytest.approx(2 / 3)
    receipt = rewind(path, model, LATE, rows())
    assert_same(model, weights(diary.replay(Net(optimizer), rows(), LATE)))
    assert (receipt.exact, receipt.warnings, receipt.skipped_samples) == (True, [], 0)
    assert (receipt.rewound_to, receipt.repair_steps) == (receipt.total_steps / 3, receipt.total_steps * 2 / 3)
    rewind(path, model, 1, rows())
    assert_same(model, weights(diary.replay(Net(optimizer), rows(), [1, *LATE])))
    DeltaStore(path).verify()


def test_nothing_in_the_store_depends_on_the_contents_of_the_samples(tmp_path):
    stores = []
    for name, changed in (("one", ()), ("other", LATE)):
        model = train_weekly(Noisy(), tmp_path / name, rows(changed=changed))
        assert rewind(tmp_path / name, model, LATE, rows(changed=changed)).exact
        stores.append(DeltaStore(tmp_path / name))
    for one, other in zip(stores[0].index, stores[1].index, strict=True):
        assert all(
            np.array_equal(getattr(one, table), getattr(other, table))
            for table in ("terms", "rates", "witnesses", "generators")
        )
    points = [sorted(data for name, data in contents(store.path).items() if "restore" in name) for store in stores]
    assert points[0] == points[1]
    assert stores[0].manifest.training.metrics == stores[1].manifest.training.metrics
    assert stores[0].manifest.training.first_loss == stores[1].manifest.training.first_loss


def test_a_single_pass_goes_on_from_the_optimisers_state(path):
    data, model, diary = dataset(800), Scheduled(), Diary()
    fit(model, loader(data, shuffle=False), AmnesiacCallback(path), diary, max_epochs=1)
    assert [Unlearner(path).plan(sample).rewind_share for sample in (0, 300, 799)] == [1, 0.66, 0.32]
    rewind(path, model, 700, data)
    assert_same(model, weights(diary.replay(Net(), data, [700])))
    rewind(path, model, 300, data)
    assert_same(model, weights(diary.replay(Net(), data, [300, 700])))


def test_a_resumed_fit_keeps_its_optimiser(path, tmp_path):
    data, model, diary = dataset(), Net(), Diary()
    saver = ModelCheckpoint(tmp_path / "saved")
    fit(model, loader(data), AmnesiacCallback(path), diary, saver, enable_checkpointing=True)
    fit(model, loader(data), AmnesiacCallback(path), diary, max_epochs=4, ckpt_path=saver.best_model_path)
    diary.fits = [diary.fits[0] + diary.fits[1]]
    rewind(path, model, 5, data)
    assert_same(model, weights(diary.replay(Net(), data, [5])))


def test_the_module_sees_the_recorded_counters(path):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            seen.append((self.current_epoch, self.global_step, batch_idx, self.trainer.max_epochs))
            return super().training_step(batch, batch_idx)

    seen = []
    model = train_weekly(Counting(), path, rows(2))
    recorded, seen[:] = seen[8:], []
    rewind(path, model, LATE, rows(2))
    assert any(seen[start : start + len(recorded)] == recorded for start in range(len(seen)))  # among our own steps


@pytest.mark.parametrize("method", ["amnesiac", "relabel", "finetune"])
def test_a_rewind_brings_nobody_back(path, method):
    diary, seen = Diary(), Seen()
    model = train_weekly(Net(), path, rows(4), diary)
    rewind(path, model, LATE[0], rows(4), method=method)
    assert DeltaStore(path).summary()["restore_points"] == len(list(path.glob("restore-*"))) == 2
    rewind(path, model, 3 * WEEK, rows(4), trainer_kwargs={"callbacks": [seen]})
    assert set(seen.ids) == set(range(WEEK, 4 * WEEK)) - {LATE[0], 3 * WEEK}
    assert_same(model, weights(diary.replay(Net(), rows(4), [LATE[0], 3 * WEEK])))


def test_the_store_goes_on_serving(path):
    model = train_weekly(Noisy(), path, rows(4), weeks=range(3))
    receipt = rewind(path, model, LATE, rows(4))
    assert (receipt.erased_rows, receipt.remaining_rows, receipt.remaining_snapshots) == (16, 0, [])
    assert rewind(path, model, LATE, rows(4), method="amnesiac").repeated
    model = train_weekly(Noisy.load_from_checkpoint(receipt.checkpoint), path, rows(4), weeks=[3])
    assert Unlearner(path).plan(3 * WEEK).rewind_share == 0.25
    assert rewind(path, model, 2 * WEEK, rows(4), method="amnesiac").coverage == {2 * WEEK: 1}
    assert rewind(path, model, 2 * WEEK, rows(4)).exact
    DeltaStore(path).verify()


def test_samples_that_left_the_data_are_skipped_and_counted(path):
    diary, ids = Diary(), [f"row-{i}" for i in range(3 * WEEK)]
    model = train_weekly(Net(), path, rows(), diary, callback={"sample_ids": ids})
    left = [i for i in range(3 * WEEK) if i not in (1, 40, 70, LATE[0])]
    today = TensorDataset(*rows()[left])
    receipt = rewind(path, model, ids[LATE[0]], today, sample_ids=[ids[i] for i in left], accept="skipped-samples")
    assert receipt.skipped_samples == 2
    assert_same(model, weights(diary.replay(Net(), rows(), [40, 70, LATE[0]])))


def test_the_last_fits_data_is_not_taken_for_all_of_it(path):
    model = train_weekly(Net(), path, rows())
    with pytest.raises(RequestError, match="lacks 30 of the 30 samples"):
        Unlearner(path).unlearn(model, LATE, method="rewind")
    with pytest.raises(RequestError, match="none of the samples of a recorded fit"):
        Unlearner(path).unlearn(model, LATE, method="retrain")
    with pytest.warns(AmnesiaWarning, match="lacks 30 of the 30 samples"):
        assert rewind(path, model, LATE, Subset(rows(), range(2 * WEEK, 3 * WEEK)), commit=False).skipped_samples == 30


def test_a_fit_of_nothing_but_the_samples_is_left_out(path):
    expected = train_weekly(Noisy(), path.with_name("other"), rows(), weeks=range(2))
    model = train_weekly(Noisy(), path, rows())
    assert rewind(path, model, range(2 * WEEK, 3 * WEEK), rows()).repair_steps == 0
    assert_identical(model, expected)
    assert len(DeltaStore(path)) == 16


def test_samples_that_were_never_trained_on_cost_nothing(path):
    model = train_weekly(Noisy(), path, rows(), weeks=range(2))
    before, receipt = reloaded(model), rewind(path, model, 2 * WEEK, rows())
    assert_identical(model, before)
    assert (receipt.exact, receipt.warning_codes) == (True, ["never-trained"])


def test_batch_norm_never_gets_a_single_sample(path):
    model = Noisy()
    fit(model, loader(dataset(9), batch_size=7, shuffle=False), AmnesiacCallback(path))
    assert rewind(path, model, 8, dataset(9)).repair_steps == 2


def test_a_stream_is_refused_and_can_be_replaced_by_a_dataset(path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset(48, first=100))

    model, diary = Net(), Diary()
    fit(model, DataLoader(Stream(), 8), AmnesiacCallback(path, ids_from_batch=2), diary)
    with pytest.raises(RequestError, match="cannot be indexed"):
        Unlearner(path).unlearn(model, 105, method="rewind")
    rewind(path, model, 105, dataset(48, first=100))
    padded = TensorDataset(*(torch.cat([part[:1]] * 100 + [part]) for part in dataset(48).tensors))
    assert_same(model, weights(diary.replay(Net(), padded, [105])))


def test_a_repeated_request_is_only_as_exact_as_its_weakest_part(path):
    model = train_weekly(
        Net(), path, rows(2), At(6, lambda trainer, _: setattr(trainer, "should_stop", True)), weeks=[0]
    )
    train_weekly(model, path, rows(2), weeks=[1])
    assert rewind(path, model, 40, rows(2)).exact
    assert [rewind(path, model, sample, rows(2)).exact for sample in (3, [3, 40], 40)] == [False, False, True]
    assert not rewind(path, model, 3, rows(2), method="retrain").exact
    assert rewind(path, model, 3, rows(2), method="retrain").repeated
    assert rewind(path, model, 3, rows(2), method="retrain", trainer_kwargs={"max_epochs": 1}).exact


def test_a_failed_or_trial_rewind_changes_nothing(path):
    model = train_weekly(Noisy(), path, rows())
    before, files = reloaded(model), contents(path)
    with pytest.raises(KeyboardInterrupt):
        rewind(path, model, LATE, rows(), trainer_kwargs={"callbacks": [At(7, throw(KeyboardInterrupt()))]})
    assert_identical(model, before)
    assert rewind(path, before, LATE, rows(), commit=False).exact
    assert contents(path) == files
    rewind(path, model, LATE, rows())
    assert_identical(model, before)


def test_restore_points_are_bounded_and_recent_ones_stay_close(path):
    model = train_weekly(Net(), path, rows(16), callback={"restore_points": 5}, max_epochs=1)
    assert DeltaStore(path).summary()["restore_points"] == len(list(path.glob("restore-*"))) == 5
    for week in range(16):
        assert Unlearner(path).plan(week * WEEK).rewind_share <= 3 * (16 - week) / 16
    train_weekly(model, path, rows(16), callback={"restore_points": 5}, weeks=[15])
    assert Unlearner(path).plan(15 * WEEK).rewind_share == 3 / 18  # a fit without new samples keeps none


def test_a_fits_start_outlasts_the_points_in_its_first_pass(path):
    model, data = Net(), dataset(6 * 40)
    for week in range(6):
        part = loader(Subset(data, range(40 * week, 40 * week + 40)), batch_size=1, shuffle=False)
        fit(model, part, AmnesiacCallback(path, restore_points=5), max_epochs=3)
    assert [Unlearner(path).plan(40 * week).rewind_share for week in (4, 5)] == [2 / 6, 1 / 6]


def test_restore_points_can_be_turned_off(path, capsys):
    model = train_weekly(Net(), path, rows(1), callback={"restore_points": False})
    assert "restore points" not in capsys.readouterr().out
    assert Unlearner(path).plan(1).rewind_share is None
    with pytest.raises(RequestError, match="no restore point"):
        rewind(path, model, 1, rows(1))
    with pytest.raises(RequestError, match="needs `model_factory`"):
        rewind(path, model, 1, rows(1), method="retrain")
    shutil.rmtree(path)
    train_weekly(Net(), path, rows(1))
    assert "of it restore points" in capsys.readouterr().out


def test_one_process_replays_the_batches_of_two(path):
    model = train_weekly(Net(), path, rows(2), max_epochs=1, strategy="ddp_fork", devices=2)
    alone = reloaded(model)
    receipt = rewind(path, alone, LATE, rows(2), commit=False, trainer_kwargs={"devices": 1})
    assert receipt.exact
    assert rewind(path, model, LATE, rows(2)).verification.level == "bitwise"
    assert_close(alone, weights(model), 1e-5)


def test_a_data_module_with_workers(path):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(num_workers=1, persistent_workers=True)

    model, diary = Net(), Diary()
    fit(model, Data(), AmnesiacCallback(path), diary)
    Unlearner(path).unlearn(model, 5, method="rewind")
    assert_same(model, weights(diary.replay(Net(), dataset(), [5])))
