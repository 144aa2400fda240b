"""A rewind gives the weights of the same run without the samples, whatever their contents were."""

import shutil

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, RequestError, Unlearner
from tests.kit import At, Net, Seen, Unfreeze, assert_close, contents, dataset, fit, loader, reloaded, throw, weights
from tests.requests.weekly import WEEK, Diary, Noisy, Scheduled, rewind, rows, train_weekly

LATE = [WEEK + 3, WEEK + 4]


def assert_identical(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("keep", ["steps", "snapshots"])
@pytest.mark.parametrize(
    ("kind", "optimizer", "accumulate"),
    [(Net, "Adam", 1), (Scheduled, "AdamW", 3), (Scheduled, "SGD", 1)],
)
def test_it_is_the_same_run_without_the_samples(path, kind, optimizer, accumulate, keep):
    diary, options = Diary(), {"callback": {"keep": keep}, "accumulate_grad_batches": accumulate}
    model = reloaded(train_weekly(kind(optimizer), path, rows(), diary, **options))
    assert Unlearner(path).plan(LATE).rewind_share == pytest.approx(2 / 3)
    receipt = rewind(path, model, LATE, rows())
    assert_close(model, weights(diary.replay(Net(optimizer), rows(), LATE)), 1e-5)
    assert (receipt.exact, receipt.warnings, receipt.skipped_samples) == (True, [], 0)
    assert (receipt.rewound_to, receipt.repair_steps) == (receipt.total_steps / 3, receipt.total_steps * 2 / 3)
    rewind(path, model, 1, rows())
    assert_close(model, weights(diary.replay(Net(optimizer), rows(), [1, *LATE])), 1e-5)
    DeltaStore(path).verify()


class Manual(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(cross_entropy(self(batch[0]), batch[1]))
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[:2].parameters()), torch.optim.SGD(self.layers[2:].parameters(), 0.1)


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(12), nn.LazyBatchNorm1d(), *self.layers[1:])


class Taught(Noisy):
    """Keeps a moving average of its last layer, and learns from it."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(self.layers[-1].weight.detach().clone(), requires_grad=False)

    def training_step(self, batch, batch_idx):
        self.teacher.data.lerp_(self.layers[-1].weight.data, 0.1)
        return super().training_step(batch, batch_idx) + (self.layers[-1].weight - self.teacher).square().sum()


class Centred(Noisy):
    """Keeps a running mean of its inputs, before any batch hook runs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            self.mean.lerp_(batch[0].mean(0), 0.1)
        return [batch[0] - self.mean, *batch[1:]]


class Tuned(Noisy):
    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)


SETUPS = {
    "plain": (Noisy, list, {}),
    "accumulation": (Noisy, list, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
    "changing accumulation": (Noisy, lambda: [GradientAccumulationScheduler({1: 2})], {}),
    "snapshots": (Noisy, list, {"callback": {"keep": "snapshots"}}),
    "ids from batches": (Noisy, list, {"callback": {"ids_from_batch": 2}}),
    "nothing watched": (Noisy, list, {"callback": {"watch": [0]}}),
    "two optimisers": (Manual, list, {}),
    "a transfer hook": (Centred, list, {}),
    "lazy": (Lazy, list, {}),
    "teacher": (Taught, list, {}),
    "unfreezing": (Tuned, lambda: [Unfreeze()], {}),
}


@pytest.mark.parametrize("samples", [[3], range(WEEK, WEEK + 20)], ids=["first", "late"])
@pytest.mark.parametrize("setup", SETUPS)
def test_nothing_depends_on_the_contents_of_the_samples(tmp_path, setup, samples):
    (kind, callbacks, options), models, stores = SETUPS[setup], [], []
    for name, changed in (("one", ()), ("other", samples)):
        model, data = kind(), rows(changed=changed)
        for week in range(3):
            train_weekly(model, tmp_path / name, data, *callbacks(), weeks=[week], **options)
        before = weights(model)
        assert rewind(tmp_path / name, model, samples, data).exact
        assert all(not torch.equal(now, before[name]) for name, now in weights(model).items())
        models.append(model)
        stores.append(DeltaStore(tmp_path / name))
    assert_identical(*models)
    tensors = [sorted(data for name, data in contents(store.path).items() if ".h5" in name) for store in stores]
    kept = [[data for data in files if b"batch_samples" not in data] for files in tensors]
    assert kept[0] == kept[1]
    for one, other in zip(stores[0].index, stores[1].index, strict=True):
        assert all(np.array_equal(getattr(one, table), getattr(other, table)) for table in ("terms", "rates"))
    assert stores[0].manifest.training.metrics == stores[1].manifest.training.metrics
    assert stores[0].manifest.training.first_loss == stores[1].manifest.training.first_loss


def test_a_single_pass_goes_on_from_the_optimisers_state(path):
    data, model, diary = dataset(800), Scheduled(), Diary()
    fit(model, loader(data, shuffle=False), AmnesiacCallback(path), diary, max_epochs=1)
    assert [Unlearner(path).plan(sample).rewind_share for sample in (0, 300, 799)] == [1, 0.75, 0.25]
    rewind(path, model, 700, data)
    assert_close(model, weights(diary.replay(Net(), data, [700])), 2e-3)  # the moments are kept in bfloat16
    rewind(path, model, 300, data)
    assert_close(model, weights(diary.replay(Net(), data, [300, 700])), 5e-3)


def test_a_resumed_fit_keeps_its_optimiser(path, tmp_path):
    data, model, diary = dataset(), Net(), Diary()
    saver = ModelCheckpoint(tmp_path / "saved")
    fit(model, loader(data), AmnesiacCallback(path), diary, saver, enable_checkpointing=True)
    fit(model, loader(data), AmnesiacCallback(path), diary, max_epochs=4, ckpt_path=saver.best_model_path)
    diary.fits = [diary.fits[0] + diary.fits[1]]
    rewind(path, model, 5, data)
    assert_close(model, weights(diary.replay(Net(), data, [5])), 1e-5)


def test_the_module_sees_the_recorded_counters(path):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            seen.append((self.current_epoch, self.global_step, batch_idx, self.trainer.max_epochs))
            return super().training_step(batch, batch_idx)

    seen = []
    model = train_weekly(Counting(), path, rows(2))
    recorded, seen[:] = seen[8:], []
    rewind(path, model, LATE, rows(2))
    assert seen[2 : 2 + len(recorded)] == recorded  # between our two probes and the checks


@pytest.mark.parametrize("method", ["amnesiac", "relabel", "finetune"])
def test_a_rewind_brings_nobody_back(path, method):
    diary, seen = Diary(), Seen()
    model = train_weekly(Net(), path, rows(4), diary)
    rewind(path, model, LATE[0], rows(4), method=method)
    assert DeltaStore(path).summary()["restore_points"] == len(list(path.glob("restore-*"))) == 2
    rewind(path, model, 3 * WEEK, rows(4), trainer_kwargs={"callbacks": [seen]})
    assert set(seen.ids) == set(range(WEEK, 4 * WEEK)) - {LATE[0], 3 * WEEK}
    assert_close(model, weights(diary.replay(Net(), rows(4), [LATE[0], 3 * WEEK])), 1e-5)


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
    receipt = rewind(path, model, ids[LATE[0]], today, sample_ids=[ids[i] for i in left])
    assert receipt.skipped_samples == 2
    assert_close(model, weights(diary.replay(Net(), rows(), [40, 70, LATE[0]])), 1e-5)


def test_the_last_fits_data_is_not_taken_for_all_of_it(path):
    model = train_weekly(Net(), path, rows())
    with pytest.raises(RequestError, match="lacks 30 of the 30 samples"):
        Unlearner(path).unlearn(model, LATE, method="rewind")
    with pytest.raises(RequestError, match="lacks 62 of the 94 samples"):
        Unlearner(path).unlearn(model, LATE, method="retrain")
    with pytest.warns(AmnesiaWarning, match="lacks 30 of the 30 samples"):
        assert rewind(path, model, LATE, Subset(rows(), range(2 * WEEK, 3 * WEEK))).skipped_samples == 30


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


def test_a_module_that_needs_full_batches_gets_them(path):
    class Fixed(Net):
        def forward(self, inputs):
            return super().forward(inputs.view(8, 8))

    seen, model = Seen(), train_weekly(Fixed(), path, rows(2))
    rewind(path, model, LATE, rows(2), trainer_kwargs={"callbacks": [seen]})
    assert (len(seen.ids), set(seen.ids)) == (2 * WEEK, set(range(WEEK, 2 * WEEK)) - set(LATE))


def test_batch_norm_never_gets_a_single_sample(path):
    model = Noisy()
    fit(model, loader(dataset(9), batch_size=7, shuffle=False), AmnesiacCallback(path))
    assert rewind(path, model, 8, dataset(9)).repair_steps == 2


@pytest.mark.parametrize("mode", ["min_size", "max_size"])
def test_combined_loaders(tmp_path, mode):
    class Both(Net):
        def training_step(self, batch, batch_idx):
            return sum(cross_entropy(self(part[0]), part[1]) for part in batch.values() if part is not None)

    models = [Both(), Both()]
    for number, model in enumerate(models):
        data = CombinedLoader({"a": loader(rows(1, [3] * number)), "b": loader(dataset(48, 1, WEEK))}, mode)
        fit(model, data, AmnesiacCallback(tmp_path / str(number), sample_ids=range(80)))
        Unlearner(tmp_path / str(number)).unlearn(model, 3, method="rewind")
    assert_identical(*models)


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
    assert_close(model, weights(diary.replay(Net(), padded, [105])), 1e-5)


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}


@pytest.mark.parametrize(
    ("kind", "callbacks", "retrained"), [(Plateau, [], True), (Net, [EarlyStopping("loss")], False)]
)
def test_choices_made_with_the_samples_are_not_exact(path, kind, callbacks, retrained):
    model = kind()
    fit(model, loader(), AmnesiacCallback(path), *callbacks)
    assert [choice.exact for choice in Unlearner(path).plan(1).choices] == [False, False, retrained]
    for sample in (1, 2):  # the first replay repeats the choices, so the second must know of them
        receipt = rewind(path, model, sample, dataset())
        assert (receipt.exact, receipt.warning_codes) == (False, ["not-exact", "not-validated"])
    assert rewind(path, model, 2, dataset(), method="retrain").exact == retrained
    assert rewind(path, model, 3, dataset(), method="retrain", trainer_kwargs={"max_epochs": 2}).exact


def test_other_things_that_went_by_the_samples(tmp_path):
    class Fitting(Centred):
        def on_train_start(self):
            self.mean += 1

    weighted = DataLoader(dataset(), 8, sampler=WeightedRandomSampler(dataset().tensors[1] + 1, 48))
    cases = [(Fitting(), loader(), 1), (Net(), weighted, 1), (Plateau(), loader(Subset(dataset(), range(40))), 45)]
    for number, (model, data, sample) in enumerate(cases):
        fit(model, data, AmnesiacCallback(tmp_path / str(number)))
        assert "not-exact" in rewind(tmp_path / str(number), model, sample, dataset()).warning_codes


def test_a_repeated_request_is_only_as_exact_as_its_weakest_part(path):
    model = train_weekly(Net(), path, rows(2), EarlyStopping("loss"), weeks=[0])
    train_weekly(model, path, rows(2), weeks=[1])
    assert [rewind(path, model, sample, rows(2)).exact for sample in (3, 40, [3, 40], 40)] == [False, True, False, True]
    assert not rewind(path, model, 3, rows(2), method="retrain").exact
    assert rewind(path, model, 3, rows(2), method="retrain").repeated
    assert rewind(path, model, 3, rows(2), method="retrain", trainer_kwargs={"max_epochs": 1}).exact


@pytest.mark.parametrize("method", ["amnesiac", "rewind", "retrain"])
def test_unrecorded_training_is_noticed(path, method):
    model = Net(width=64)
    fit(model, loader(), max_epochs=40)
    fit(model, loader(), AmnesiacCallback(path))
    with pytest.warns(AmnesiaWarning, match="already fitted the data"):
        assert not rewind(path, model, 1, dataset(), method=method).exact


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


def test_under_ddp_spawn_and_on_one_process(tmp_path):
    spawn, models = {"strategy": "ddp_fork", "devices": 2}, []
    for name, changed in (("one", ()), ("other", LATE)):
        models.append(train_weekly(Net(), tmp_path / name, rows(changed=changed), max_epochs=1, **spawn))
    alone = reloaded(models[0])
    rewind(tmp_path / "one", alone, LATE, rows(), commit=False)
    for name, model in zip(("one", "other"), models, strict=True):
        assert rewind(tmp_path / name, model, LATE, rows(), trainer_kwargs=spawn).exact
        DeltaStore(tmp_path / name).verify()
    assert_identical(*models)
    assert_close(alone, weights(models[0]), 1e-5)


def test_a_data_module_with_workers(path):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(num_workers=1, persistent_workers=True)

    model, diary = Net(), Diary()
    fit(model, Data(), AmnesiacCallback(path), diary)
    Unlearner(path).unlearn(model, 5, method="rewind")
    assert_close(model, weights(diary.replay(Net(), dataset(), [5])), 1e-5)
