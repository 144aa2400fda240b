import os
import signal
import sys
from collections import namedtuple

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.utils.data import Subset

from lightning_amnesia import (
    AmnesiacCallback,
    AmnesiaError,
    AmnesiaWarning,
    DeltaStore,
    ForgettingMetrics,
    RequestError,
    SetupError,
    StoreBusyError,
    Unlearner,
)
from tests.kit import (
    QUIET,
    At,
    Net,
    Witness,
    assert_close,
    assert_witnessed,
    contents,
    dataset,
    exact,
    fit,
    loader,
    throw,
    weights,
)


def every_epoch(folder, **options):
    return callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, **options)


@pytest.mark.parametrize("epoch", [0, 2], ids=["older", "last"])
def test_resume(path, tmp_path, epoch):
    first, second, abandoned, model = Witness(), Witness(), Net(), Net()
    fit(abandoned, loader(), exact(path), first, every_epoch(tmp_path), max_epochs=3, enable_checkpointing=True)
    fit(model, loader(), exact(path), second, seed=1, max_epochs=4, ckpt_path=tmp_path / f"epoch={epoch}.ckpt")
    steps = first.steps[: 6 * (epoch + 1)] + second.steps
    assert_witnessed(path, steps)
    for either, history in ((abandoned, first.steps), (model, steps)):
        expected = first.without(either, [7], history)
        receipt = Unlearner(path).unlearn(either, 7, repair=0, commit=either is model)
        assert_close(either, expected)
    assert receipt.erased_rows == sum(7 in held for held, _ in first.steps + second.steps)  # on both branches


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_loses_only_the_steps_that_led_to_it(path, tmp_path, weights_only):
    class BestInTheMiddle(Net):
        def val_dataloader(self):
            return loader()

        def validation_step(self, batch, batch_idx):
            self.log("score", abs(self.current_epoch - 1.0))

    model, witness = BestInTheMiddle(), Witness()
    best = callbacks.ModelCheckpoint(tmp_path, monitor="score", save_weights_only=weights_only)
    stop = callbacks.EarlyStopping("score", patience=2)
    trainer = fit(model, loader(), exact(path), witness, best, stop, max_epochs=50, enable_checkpointing=True)
    trainer.validate(ckpt_path="best", verbose=False)  # rewinds the weights, and must leave the store whole
    assert_witnessed(path, witness.steps)
    assert len(witness.steps) == 24
    expected = witness.without(model, [7], witness.steps[:12])
    receipt = Unlearner(path).unlearn(model, 7, repair=0)
    assert_close(model, expected)
    assert (receipt.total_steps, receipt.remaining_checkpoints) == (12, [best.best_model_path])


def test_a_second_fit_continues_the_store(path):
    model, witness = Net(), Witness()
    trainer = fit(model, loader(), exact(path), witness)
    trainer.fit(model, loader())  # already finished: nothing happens
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, loader())
    fit(model, loader(), exact(path), witness)
    assert len(witness.steps) == 30
    assert_witnessed(path, witness.steps)


def test_a_new_optimiser_does_not_carry_the_old_ones_momentum(path):
    model = Net()
    for _ in range(2):
        fit(model, loader(), AmnesiacCallback(path, codec="float32"))
    Unlearner(path).unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, weights(Net()), 2e-6)


def test_another_runs_store_is_never_overwritten(path):
    model = Net()
    fit(model, loader(), exact(path))
    files = contents(path)
    for other in (Net(), Net(seed=1)):
        with pytest.raises(SetupError, match="belongs to another run"):
            fit(other, loader(), exact(path))
    with pytest.raises(SetupError, match="has codec='float32', not 'int8'"):
        fit(model, loader(), exact(path, codec="int8"))
    with pytest.raises(SetupError, match="48 rows, and it has 40"):
        fit(model, loader(dataset(40)), exact(path))
    assert contents(path) == files


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(AmnesiaError, match=r"thesis\.tex"):
        fit(Net(), loader(), exact(tmp_path))
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_resuming_training_that_we_did_not_record_is_refused(path, tmp_path):
    fit(Net(), loader()).save_checkpoint(tmp_path / "old.ckpt")
    with pytest.raises(SetupError, match="resumes at step 12"):
        fit(Net(), loader(), exact(path), max_epochs=3, ckpt_path=tmp_path / "old.ckpt")


def test_tuner(path):
    class Tunable(Net):
        lr, batch_size = 0.01, 8

        def train_dataloader(self):
            return loader(batch_size=self.batch_size)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    model, witness = Tunable(), Witness()
    trainer = L.Trainer(callbacks=[exact(path), witness], max_epochs=2, **QUIET)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    Tuner(trainer).lr_find(model, num_training=25)
    trainer.fit(model)
    assert_witnessed(path, witness.steps)
    Unlearner(path).unlearn(model, range(48), repair=0)
    assert_close(model, weights(Net()), 1e-5)


@pytest.mark.parametrize("same_model", [False, True])
def test_fast_dev_run_does_not_block_the_real_run(path, same_model):
    model, witness = Net(), Witness()
    fit(model, loader(), exact(path), witness, fast_dev_run=True)
    model, witness = (model, witness) if same_model else (Net(), Witness())
    fit(model, loader(), exact(path), witness)
    assert_witnessed(path, witness.steps)
    assert len(witness.steps) == 12 + same_model


def signal_within_the_update(number):
    def action(trainer, _):
        hooks = trainer.optimizers[0]._optimizer_step_post_hooks
        hooks[-1] = lambda *_: signal.raise_signal(number)
        hooks.move_to_end(-1, last=False)  # before ours: the weights have moved and we have not seen it

    return action


@pytest.mark.parametrize(
    ("action", "steps"),
    [(throw(KeyboardInterrupt()), 4), (signal_within_the_update(signal.SIGINT), 5), (signal_within_the_update(15), 5)],
    ids=["between steps", "ctrl-c", "sigterm"],
)
def test_an_interrupted_run_can_be_unlearned(path, action, steps):
    model, handlers = Net(), {number: signal.getsignal(number) for number in (2, 15)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        fit(model, loader(shuffle=False), exact(path), At(4, action))
    except SystemExit:
        pass
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert len(DeltaStore(path)) == steps
    Unlearner(path).unlearn(model, range(8 * steps), repair=0)
    assert_close(model, weights(Net()))


def test_all_problems_come_in_one_message_before_the_first_step(path):
    model = Net()
    extra = [callbacks.StochasticWeightAveraging(0.01), callbacks.ModelPruning("l1_unstructured")]
    with pytest.raises(SetupError) as raised:
        fit(model, loader(), exact(path, groups=[1, 2], watch=[99]), *extra)
    for part in ("StochasticWeightAveraging", "ModelPruning", "`groups` has 2 labels", "Unknown samples: 99"):
        assert part in str(raised.value)
    assert model.trainer.global_step == 0


def test_dataloader_iter_is_refused(path):
    class Drawing(Net):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    with pytest.raises(SetupError, match="dataloader_iter"):
        fit(Drawing(), loader(), exact(path))


def one_value(_, module):
    module.layers[0].weight.data[3, 2] += 1


class AtTheEnd(L.Callback):
    on_train_end = staticmethod(one_value)


@pytest.mark.parametrize(
    "meddler",
    [At(3, lambda _, module: module.layers[0].weight.data.mul_(0.9)), At(6, one_value), AtTheEnd()],
    ids=["mid-epoch", "one value at an epoch's end", "at the end"],
)
def test_weights_that_something_else_changed_are_not_subtracted_from(path, meddler):
    model = Net(width=300)
    with pytest.warns(AmnesiaWarning, match="Something other than"):
        fit(model, loader(shuffle=False), exact(path), meddler)
    with pytest.raises(RequestError, match=r"Something other than the optimiser.*retrain"):
        Unlearner(path).unlearn(model, 0)
    assert Unlearner(path).unlearn(model, 0, method="relabel", accept="other-state").number == 1


def test_the_forecast_is_close_and_a_small_disk_is_refused(tmp_path, capsys, monkeypatch):
    fit(Net(width=3000), loader(), AmnesiacCallback(tmp_path / "a"), max_epochs=4)
    forecast = float(capsys.readouterr().out.split("take about ")[1].split(" MB for 24 steps")[0]) * 1e6
    assert forecast == pytest.approx(DeltaStore(tmp_path / "a").summary()["bytes"], rel=0.03)
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("usage", "free")(1000))
    with pytest.raises(SetupError, match=r"1 kB free.*keep='snapshots'.*watch=.*int4"):
        fit(Net(), loader(), AmnesiacCallback(tmp_path / "b", keep="steps"))
    fit(Net(), loader(), AmnesiacCallback(tmp_path / "b", check_disk=False))
    assert len(DeltaStore(tmp_path / "b")) == 12


def test_a_large_forecast_points_to_snapshots(path, capsys):
    stop = At(1, lambda trainer, _: setattr(trainer, "should_stop", True))
    fit(Net(width=3000), loader(), AmnesiacCallback(path, keep="steps", check_disk=False), stop, max_epochs=10_000)
    assert "keep='snapshots' would take" in capsys.readouterr().out


def test_one_writer_at_a_time_but_reading_works(path):
    model, seen = Net(), []

    def meanwhile(*_):
        DeltaStore(path).verify()
        seen.append(len(Unlearner(path).plan(3).steps))
        with pytest.raises(StoreBusyError, match="Another writer"):
            Unlearner(path).unlearn(model, 3, repair=0)
        with pytest.raises(StoreBusyError, match="Another writer"):
            fit(Net(), loader(), exact(path))

    fit(model, loader(), exact(path), At(8, meanwhile))
    assert seen == [1]


def test_a_later_fit_stops_before_a_forgotten_sample_and_is_recorded(path):
    model, witness = Net(), Witness()
    fit(model, loader(), exact(path))
    stale = Net()
    stale.load_state_dict(model.state_dict())
    receipt = Unlearner(path).unlearn(model, 20, repair=0)
    with pytest.raises(SetupError, match=receipt.checkpoint.name):
        fit(stale, loader(), exact(path))
    with pytest.raises(SetupError, match="holds forgotten samples, 20"):
        fit(model, loader(shuffle=False), exact(path), witness)
    assert len(witness.steps) == 0
    fit(model, loader(Subset(dataset(), [i for i in range(48) if i not in DeltaStore(path).forgotten])), exact(path))
    assert len(DeltaStore(path).steps_of(0)) == 2 + 2


def test_the_classic_namespace(path):
    class Classic(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = Net().layers

        forward, training_step = Net.forward, Net.training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, metrics = Classic(), ForgettingMetrics(loader(), loader())
    pytorch_lightning.Trainer(callbacks=[exact(path), metrics], max_epochs=2, **QUIET).fit(model, loader())
    receipt = Unlearner(path).unlearn(model, 3, metrics=metrics)
    assert_close(Classic.load_from_checkpoint(receipt.checkpoint), weights(model), 0)


def test_lightning_cli_yaml(path, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "run.yaml").write_text(f"""
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
  - class_path: lightning_amnesia.AmnesiacCallback
    init_args: {{path: {path}, watch: [1, 2], codec: int4, ids_from_batch: 2}}
""")
    cli = LightningCLI(Net, args=["--config", "run.yaml"], run=False)
    cli.trainer.fit(cli.model, loader())
    assert DeltaStore(path).summary().items() >= {"steps": 6, "watched": 2, "codec": "int4"}.items()


@pytest.mark.parametrize(
    ("argument", "text", "value"),
    [
        ("sample_ids", '["007", 7, "7", "1e3", "true", a]', ["007", 7, "7", "1e3", "true", "a"]),
        ("watch", '["007", 7]', ["007", 7]),
        ("watch", '"007"', ["007"]),
        ("watch", "7", [7]),
        ("groups", '["007", 7]', ["007", 7]),
        ("groups", '{"007": "008", 1: 2}', {"007": "008", 1: 2}),
        ("groups", "{1: ann}", {1: "ann"}),
        ("ids_from_batch", "id", "id"),
        ("ids_from_batch", '"2"', "2"),
    ],
)
def test_ids_from_yaml_keep_their_types(path, tmp_path, monkeypatch, argument, text, value):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "run.yaml").write_text(f"""
trainer:
  accelerator: cpu
  callbacks:
  - class_path: lightning_amnesia.AmnesiacCallback
    init_args: {{path: {path}, {argument}: {text}}}
""")
    cli = LightningCLI(Net, args=["--config", "run.yaml"], run=False)
    (callback,) = (each for each in cli.trainer.callbacks if isinstance(each, AmnesiacCallback))
    assert getattr(callback.ids, argument) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "zip"}, "'int8'"),
        ({"watch": []}, "no update would be kept"),
        ({"watch": torch.ones(4, dtype=torch.bool)}, "boolean mask"),
        ({"sample_ids": ["a", "b", "a"]}, "'a' more than once"),
    ],
)
def test_bad_arguments(path, options, message):
    with pytest.raises(AmnesiaError, match=message):
        AmnesiacCallback(path, **options)
