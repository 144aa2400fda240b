"""To the module's hooks and steps, a repair looks like the end of the recorded run, in a new process too."""

import builtins
import io
import os
import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, RequestError, Unlearner
from tests.kit import (
    QUIET,
    At,
    Net,
    Seen,
    assert_same,
    contents,
    dataset,
    exact,
    fit,
    loader,
    reloaded,
    reports_checks,
    throw,
    weights,
)


class Counters(Net):
    def on_train_start(self):
        self.seen = []

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        limits = trainer.max_epochs, trainer.max_steps, trainer.estimated_stepping_batches
        self.seen.append((self.current_epoch, self.global_step, *limits))
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("length", "limits"),
    [
        ({"max_epochs": 4}, [(4, -1, 36), (4, -1, 48)]),
        ({"max_epochs": -1, "max_steps": 24}, [(-1, 36, 36), (-1, 48, 48)]),
    ],
)
def test_the_counters_continue_from_request_to_request(path, length, limits):
    fit(model := Counters(), loader(), exact(path), **length)
    for number, first in enumerate((24, 36)):
        model = reloaded(model)
        Unlearner(path).unlearn(model, number, data=loader(), repair=0.5)
        assert model.seen == [(3, step, *limits[number]) for step in range(first, first + 12)]


def test_an_earlier_checkpoint_continues_from_its_own_place(path, tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(Counters(), loader(), exact(path), saver, max_epochs=4, enable_checkpointing=True)
    model = Counters.load_from_checkpoint(tmp_path / "epoch=1.ckpt")
    Unlearner(path).unlearn(model, 1, data=loader(), repair=0.25, accept="older-weights")
    assert model.seen == [(1, step, 4, -1, 24) for step in range(12, 15)]


@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_start", "on_before_zero_grad", "on_train_batch_end"])
@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_a_table_with_an_entry_for_each_step_is_not_overrun(path, keep, hook):
    def look_up(self, first, *args):
        assert np.ones(24)[self.global_step - (hook == "on_train_batch_end")]
        return getattr(Counters, hook)(self, first, *args)

    Tabled = type("Tabled", (Counters,), {hook: look_up})
    fit(model := Tabled(), loader(), exact(path, keep=keep), max_epochs=4)
    receipt = Unlearner(path).unlearn(model, 1, repair=0.25)
    assert [step for _, step, *_ in model.seen] == list(range(18, 24))
    assert "not-carried-over" in receipt.warning_codes
    DeltaStore(path).verify()


SCHEDULERS = {
    "fixed length": lambda optimizer, trainer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=12),
    "estimate": lambda optimizer, trainer: lr_scheduler.OneCycleLR(optimizer, 0.02, trainer.estimated_stepping_batches),
    "epochs": lambda optimizer, trainer: lr_scheduler.LambdaLR(optimizer, lambda s: 1 - s / (6 * trainer.max_epochs)),
}


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_are_built_read_and_stepped_while_we_set_the_rate(path, name, automatic):
    class Scheduled(Net):
        automatic_optimization = automatic

        def on_train_start(self):
            self.read, self.used = [], []
            self.trainer.optimizers[0].register_step_post_hook(lambda o, *_: self.used.append(o.param_groups[0]["lr"]))

        def training_step(self, batch, batch_idx):
            self.read += self.lr_schedulers().get_last_lr()
            loss = super().training_step(batch, batch_idx)
            if automatic:
                return loss
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": SCHEDULERS[name](optimizer, self.trainer), "interval": "step"}]

    fit(model := Scheduled(), loader(), exact(path))
    Unlearner(path).unlearn(model := reloaded(model), 1, data=loader(), repair=2)
    assert model.read == model.used
    assert len(model.used) == 24 and model.used[0] < max(model.used) > 5 * model.used[-1] > 0
    assert max(model.used) <= 0.02


class Validating(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))

    def on_train_epoch_end(self):
        self.found = float(self.trainer.callback_metrics["val_loss"])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return {
            "optimizer": optimizer,
            "lr_scheduler": lr_scheduler.ReduceLROnPlateau(optimizer),
            "monitor": "val_loss",
        }


@reports_checks
def test_hooks_find_a_validation_metric_with_or_without_its_data(path):
    model, unseen = Validating(), dataset(16, 1)
    L.Trainer(callbacks=[exact(path)], max_epochs=2, **QUIET).fit(model, loader(), loader(unseen))
    last, loaded = model.found, reloaded(model)
    Unlearner(path).unlearn(loaded, 1, data=loader(), commit=False)
    assert loaded.found == pytest.approx(last, rel=0.005)
    Unlearner(path).unlearn(model, 1)
    assert model.found == pytest.approx(float(cross_entropy(model(unseen[:][0]), unseen[:][1]).detach()))
    options = {"data": loader(), "method": "retrain", "model_factory": Validating}
    assert Unlearner(path).unlearn(reloaded(model), 2, **options).repair_steps == 12


class Service(DummyLogger):
    log_dir = save_dir = "."


class Saving(Net):
    def on_train_end(self):
        trainer = self.trainer
        self.best = trainer.checkpoint_callback.best_model_path
        self.logger.experiment.log_metrics({"done": 1}) if isinstance(self.logger, CSVLogger) else None
        for folder in (self.logger.log_dir, trainer.log_dir, trainer.checkpoint_callback.dirpath, os.getcwd()):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, "note.txt").write_text(str(self.global_step))
            assert Path(folder, "note.txt").read_text() == str(self.global_step)
        torch.save(self.state_dict(), "final.pt")
        trainer.save_checkpoint("final.ckpt")
        np.save("bias.npy", self.layers[0].bias.detach().numpy())
        shutil.rmtree("export", ignore_errors=True)
        os.makedirs("export", exist_ok=True)
        shutil.copy(self.best, "export/best.ckpt")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.trainer.max_epochs, len(checkpoint["optimizer_states"]) <= 1, "loops" in checkpoint


def users_files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.parent.name != "store"}


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger, lambda _: Service()])
@pytest.mark.parametrize("options", [{"commit": False}, {"method": "retrain", "model_factory": Saving}, {"repair": 0}])
def test_hooks_that_save_things_run_and_overwrite_nothing(path, tmp_path, logger, options):
    fit(model := Saving(), loader(), exact(path), logger=logger("logs"), enable_checkpointing=True)
    before, model = users_files(tmp_path), reloaded(model)
    receipt = Unlearner(path).unlearn(model, 1, data=loader(), **options)
    assert users_files(tmp_path) == before
    assert ("files-kept" in receipt.warning_codes and "final.pt" in str(receipt)) == ("repair" not in options)
    if receipt.checkpoint:
        saved = torch.load(receipt.checkpoint)
        assert saved["extra"] == (2, True, True) and saved["optimizer_states"] == []


@pytest.mark.parametrize("file", [lambda trainer: trainer.checkpoint_callback.best_model_path, lambda _: "old.ckpt"])
def test_a_hook_that_loads_the_best_weights_does_not_bring_the_old_ones_back(path, file):
    class Loading(Net):
        def on_train_end(self):
            if os.path.exists(file(self.trainer)):
                self.load_state_dict(torch.load(file(self.trainer))["state_dict"])

    fit(model := Loading(), loader(), exact(path), enable_checkpointing=True).save_checkpoint("old.ckpt")
    last = []
    keeper = At(24, lambda _, module: last.append(weights(module)))
    Unlearner(path).unlearn(model, 1, repair=1, trainer_kwargs={"callbacks": [keeper]})
    assert_same(model, last[0])


def test_the_modules_own_callbacks_run(path):
    class Annealing(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.beta = trainer.current_epoch / 4

    class Annealed(Net):
        beta = 0

        def configure_callbacks(self):
            return [Annealing(), callbacks.EarlyStopping("loss", patience=99), callbacks.LearningRateMonitor()]

    fit(model := Annealed(), loader(), exact(path), max_epochs=4, logger=CSVLogger("logs"))
    Unlearner(path).unlearn(model := reloaded(model), 1, data=loader())
    assert model.beta == 0.75


class Backboned(Net):
    backbone = property(lambda self: self.layers[0])

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)


@pytest.mark.parametrize("options", [{}, {"method": "retrain", "model_factory": Backboned}])
def test_what_a_callback_kept_frozen_stays_frozen(path, options):
    fit(model := Backboned(), loader(), exact(path), callbacks.BackboneFinetuning(99))
    Unlearner(path).unlearn(model := reloaded(model), 1, data=loader(), **options)
    assert torch.equal(model.backbone.weight, Net().layers[0].weight)
    assert not torch.equal(model.layers[2].weight, Net().layers[2].weight)
    assert model.backbone.weight.requires_grad


class Bare(Net):
    configure_optimizers = L.LightningModule.configure_optimizers


@pytest.mark.parametrize("today", [Net, Bare], ids=["another optimiser", "none, as under LightningCLI"])
def test_the_runs_optimiser_is_rebuilt(path, today):
    model, found = Net(), []
    groups = [{"params": model.layers[0].parameters(), "momentum": 0.5}, {"params": model.layers[2].parameters()}]
    model.configure_optimizers = lambda: torch.optim.SGD(groups, 0.1, momentum=0.8, weight_decay=0.01)
    fit(model, loader(), exact(path))
    (loaded := today()).load_state_dict(model.state_dict())
    note = At(13, lambda trainer, _: found.extend(trainer.optimizers))
    Unlearner(path).unlearn(loaded, 1, data=loader(), trainer_kwargs={"callbacks": [note]})
    assert [type(optimizer) for optimizer in found] == [torch.optim.SGD]
    assert [(g["momentum"], g["weight_decay"], len(g["params"])) for g in found[0].param_groups] == [
        (0.5, 0.01, 2),
        (0.8, 0.01, 2),
    ]


def test_an_optimiser_that_cannot_be_rebuilt_is_refused(path):
    class Own(torch.optim.SGD):
        pass

    model, seen = Net(), Seen()
    model.configure_optimizers = lambda: Own(model.parameters(), 0.1)
    fit(model, loader(), exact(path))
    with pytest.raises(RequestError, match="Own, which configure_optimizers does not return"):
        Unlearner(path).unlearn(reloaded(model), 1, data=loader(), trainer_kwargs={"callbacks": [seen]})
    assert not seen.ids


def test_the_receipt_names_settings_that_did_not_carry_over(path):
    fit(model := Net(), loader(), exact(path), precision="bf16-mixed")
    kept = Unlearner(path).unlearn(reloaded(model), 1, data=loader(), commit=False)
    lost = Unlearner(path).unlearn(model, 1, trainer_kwargs={"precision": "32-true"})
    assert "not-carried-over" not in kept.warning_codes
    assert "precision 'bf16-mixed' (now '32-true')" in str(lost)


class Stateful(Net):
    """Carries a state from batch to batch, so every batch must have the same size."""

    state = None

    def training_step(self, batch, batch_idx):
        assert len(batch[0]) == 8
        self.state = batch[0] if self.state is None else (self.state + batch[0]) / 2
        return super().training_step(batch, batch_idx)


class Batcher(BatchSampler):
    pass


@pytest.mark.parametrize("keep", ["steps", "snapshots"])
@pytest.mark.parametrize("method", ["amnesiac", "relabel"])
@pytest.mark.parametrize("kind", ["plain", "own sampler", "ids from the batch"])
def test_fixed_batch_sizes_stay_fixed(path, keep, method, kind):
    sampler = {"batch_sampler": Batcher(RandomSampler(range(48)), 8, False), "batch_size": 1, "shuffle": False}
    data, seen = loader(**sampler if kind == "own sampler" else {}), Seen()
    fit(model := Stateful(), data, exact(path, keep=keep, ids_from_batch=2 if "ids" in kind else None))
    Unlearner(path).unlearn(
        reloaded(model), [3, 4], data=data, method=method, repair=2, trainer_kwargs={"callbacks": [seen]}
    )
    assert len(seen.ids) == 24 * 8
    assert set(range(48)) - set(seen.ids) == (set() if method == "relabel" else {3, 4})


def test_full_batches_of_one_sample_give_the_same_update_as_short_ones(tmp_path):
    found = []
    for kind in (Net, Stateful):
        fit(model := kind("SGD"), loader(), exact(tmp_path / kind.__name__, keep="snapshots"))
        Unlearner(tmp_path / kind.__name__).unlearn(model, [3, 4], repair=0, strength=1)
        found.append(weights(model))
    torch.testing.assert_close(*found, rtol=0, atol=1e-6)


class Batches(IterableDataset):
    def __iter__(self):
        return (dataset()[ids] for ids in torch.arange(48).split(8))


class Paired(Net):
    def training_step(self, batch, batch_idx):
        return sum(Net.training_step(self, part, batch_idx) for part in batch.values())


@pytest.mark.parametrize(
    ("kind", "data", "read"),
    [
        (Net, Batches, lambda batch: batch[2].tolist()),
        (
            Paired,
            lambda: {"a": loader(), "b": loader()},
            lambda batch: [*batch["a"][2].tolist(), *batch["b"][2].tolist()],
        ),
        (Paired, lambda: {"a": loader()}, lambda batch: batch["a"][2].tolist()),
    ],
)
def test_whatever_was_recorded_is_accepted_as_data(path, kind, data, read):
    fit(model := kind(), data(), exact(path, ids_from_batch=read))
    options = {"ids_from_batch": read, "repair": 4, "trainer_kwargs": {"callbacks": [seen := Seen(read)]}}
    Unlearner(path).unlearn(reloaded(model), 3, data=data(), **options)
    assert set(seen.ids) == set(range(48)) - {3}


def test_the_first_loss_is_not_divided_by_the_accumulation(path):
    fit(Net(), loader(shuffle=False), AmnesiacCallback(path), accumulate_grad_batches=3)
    expected = cross_entropy(Net()(dataset()[:8][0]), dataset()[:8][1]).item()
    assert DeltaStore(path).manifest.training.first_loss == pytest.approx(expected)


def test_other_failures_are_our_errors_with_their_cause(path):
    fit(model := Net(), loader(), exact(path))
    before, files = weights(model), contents(path)
    with pytest.raises(RequestError, match="nothing has changed: KeyError: 'x'") as raised:
        Unlearner(path).unlearn(model, 1, trainer_kwargs={"callbacks": [At(14, throw(KeyError("x")))]})
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(RequestError, match="no_such_option"):
        Unlearner(path).unlearn(model, 1, trainer_kwargs={"no_such_option": 1})
    with pytest.raises(RequestError, match="cannot mix them"):
        Unlearner(path).unlearn(model, 1, data=pytorch_lightning.LightningDataModule.from_datasets(dataset()))
    with pytest.raises(RequestError, match="another shape"):
        options = {"method": "retrain", "trainer_kwargs": {"callbacks": [At(1, throw(SystemError()))]}}
        Unlearner(path).unlearn(model, 1, model_factory=lambda: Net(width=5), **options)
    assert_same(model, before)
    assert contents(path) == files


def test_relabelling_a_stream_warns_that_it_ignores_copies(path):
    fit(model := Net(), loader(), exact(path, ids_from_batch=2))
    with pytest.warns(AmnesiaWarning, match="`copies` was ignored") as caught:
        receipt = Unlearner(path).unlearn(model, 1, method="relabel", copies=2)
    assert "ignored-option" in receipt.warning_codes
    codes = [warning.message.code for warning in caught if warning.category is AmnesiaWarning]
    assert codes == ["ignored-option", "not-validated"]


class Watch(L.Callback):
    """Keeps the module that a request trains, and checks at each step that the user's model is as it was given."""

    def __init__(self, model):
        self.model, self.trainer, self.steps = model, model._trainer, 0

    def on_train_start(self, trainer, module):
        self.given = weights(self.model)

    def on_train_batch_end(self, trainer, module, *_):
        self.module, self.steps = module, self.steps + 1
        assert module is not self.model and self.model._trainer is self.trainer
        assert_same(self.model, self.given)


@reports_checks
@pytest.mark.parametrize("method", ["amnesiac", "relabel", "finetune", "rewind", "retrain"])
def test_every_method_trains_another_module_and_the_model_receives_the_result(path, method):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    options = {"trainer_kwargs": {"callbacks": [watch := Watch(model)]}, "accept": ("retained", "forgetting")}
    repair = {} if method in ("rewind", "retrain") else {"repair": 1}
    receipt = Unlearner(path).unlearn(model, 3, method=method, **options, **repair)
    assert watch.steps == receipt.repair_steps == 12
    assert_same(model, weights(watch.module))


def test_a_repair_shares_a_frozen_base_with_the_model(path):
    (model := Backboned()).backbone.requires_grad_(False)
    fit(model, loader(), exact(path))
    Unlearner(path).unlearn(model, 3, trainer_kwargs={"callbacks": [watch := Watch(model)]})
    assert watch.module.backbone.weight.data_ptr() == model.backbone.weight.data_ptr()
    assert torch.equal(model.backbone.weight, Net().layers[0].weight)


def test_a_repair_starts_from_the_weights_though_setup_makes_new_layers(tmp_path):
    class Rebuilding(Net):
        def setup(self, stage):
            self.layers = Net().layers

    found = []
    for kind in (Net, Rebuilding):
        fit(model := kind(), loader(), exact(tmp_path / kind.__name__))
        Unlearner(tmp_path / kind.__name__).unlearn(model, 3)
        found.append(weights(model))
    assert_same(*found)


def test_a_module_that_cannot_be_copied_is_refused_a_repair(path):
    model = Net()
    model.layers.register_forward_hook(lambda layer, inputs, outputs: outputs * model.layers[2].bias.numel())
    fit(model, loader(), exact(path))
    before = weights(model)
    with pytest.raises(RequestError, match="closure over the model itself"):
        Unlearner(path).unlearn(model, 3, method="finetune")
    assert_same(model, before)


class Hooked(Net):
    """Cannot be copied, since its hook is a closure over the module."""

    def __init__(self, **options):
        super().__init__(**options)
        self.batches = 0
        self.layers.register_forward_hook(lambda layer, inputs, outputs: self.scaled(outputs))

    def scaled(self, outputs):
        return outputs * (1 + self.batches / 100)

    def on_train_batch_end(self, *_):
        self.batches += 1


class Unhooked(Net):
    """Computes what Hooked does, and can be copied."""

    scaled = Hooked.scaled
    on_train_batch_end = Hooked.on_train_batch_end

    def __init__(self, **options):
        super().__init__(**options)
        self.batches = 0

    def forward(self, inputs):
        return self.scaled(self.layers(inputs))


@reports_checks
def test_a_module_that_cannot_be_copied_is_rebuilt_for_a_repair(tmp_path):
    models = Hooked(), Unhooked()
    for model in models:
        path = tmp_path / type(model).__name__
        fit(model, loader(), exact(path))
        trained = model.batches
        receipt = Unlearner(path).unlearn(model, 3, method="finetune")
        assert model.batches == trained + receipt.repair_steps > trained
    assert_same(models[0], weights(models[1]))


@reports_checks
def test_a_default_request_leaves_pythons_functions_alone_and_still_overwrites_no_weights(path, tmp_path):
    def functions():
        return builtins.open, io.open, os.remove, os.unlink, os.rename, os.replace, shutil.rmtree, np.memmap.__new__

    found = set()

    class Exporting(Net):
        def training_step(self, batch, batch_idx):
            found.add(functions())
            return super().training_step(batch, batch_idx)

        def on_save_checkpoint(self, checkpoint):
            found.add(functions())
            torch.save(self.state_dict(), "export.pt")

        def teardown(self, stage):
            self.trainer.save_checkpoint("final.ckpt")

    fit(model := Exporting(), loader(), AmnesiacCallback(path))
    before = users_files(tmp_path)
    receipt = Unlearner(path).unlearn(model, 3, accept=("retained", "forgetting"))
    assert receipt.repair_steps == 0 and found == {functions()}
    assert users_files(tmp_path) == before
    assert "export.pt" in str(receipt) and "final.ckpt" in str(receipt)
