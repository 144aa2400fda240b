"""Weights that follow the trained ones: Lightning's averages, and parameters that the module changes by itself."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
from tests.kit import (
    QUIET,
    At,
    Net,
    Witness,
    assert_close,
    assert_same,
    assert_witnessed,
    exact,
    fit,
    loader,
    reloaded,
    reports_checks,
    throw,
    weights,
)

averaging = pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
AVERAGES = {
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.8),
    "late and sparse": lambda: callbacks.EMAWeightAveraging(
        decay=0.5, update_every_n_steps=2, update_starting_at_step=3
    ),
    "equal": lambda: callbacks.WeightAveraging(),
}


class Validated(Net):
    def val_dataloader(self):
        return loader()

    def validation_step(self, batch, batch_idx):
        self.log("score", self(batch[0]).mean())


def averaged_without(average, steps, samples):
    """Return the callback's average of the raw weights as they would be without the samples' steps."""
    model = Net()
    average.setup(None, model, "fit")
    for number, (held, delta) in enumerate(steps):
        if samples.isdisjoint(held):
            model.load_state_dict({name: value + delta[name] for name, value in weights(model).items()})
        if average.should_update(step_idx=number):
            average._average_model.update_parameters(model)
    return weights(average._average_model.module)


@averaging
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("name", AVERAGES)
def test_raw_steps_are_recorded_and_either_kind_of_weights_loses_its_part_of_them(path, name, ours_first):
    model, plain, witness, saver = Validated(), Validated(), Witness(), callbacks.ModelCheckpoint(path.parent)
    both = [exact(path), AVERAGES[name]()]
    if not ours_first:
        both.reverse()
    fit(model, loader(), *both, witness, saver, enable_checkpointing=True)
    fit(plain, loader(), AVERAGES[name]())
    assert_same(model, weights(plain))
    assert_witnessed(path, witness.steps)
    (raw := Net()).load_state_dict(torch.load(saver.best_model_path)["current_model_state"])
    expected = witness.without(raw, [5])
    Unlearner(path).unlearn(raw, 5, repair=0, commit=False)
    assert_close(raw, expected)
    for averaged, commit in ((Net.load_from_checkpoint(saver.best_model_path), False), (model, True)):
        Unlearner(path).unlearn(averaged, 5, repair=0, commit=commit)
        assert_close(averaged, averaged_without(AVERAGES[name](), witness.steps, {5}))
    first = {key for held, _ in witness.steps if 5 in held for key in held}
    other = min(set(range(48)) - first)
    Unlearner(path).unlearn(model, other, repair=0)
    assert_close(model, averaged_without(AVERAGES[name](), witness.steps, {5, other}))


@averaging
@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_no_average_from_before_a_request_is_left(path, keep):
    trainer = fit(model := Validated(), loader(), AmnesiacCallback(path, keep=keep), average := AVERAGES["ema"]())
    receipt = Unlearner(path).unlearn(model, 5, trainer_kwargs={"callbacks": [AVERAGES["equal"]()]})
    assert_same(average._average_model.module, weights(model))
    trainer.save_checkpoint("later.ckpt")
    for file in ("later.ckpt", receipt.checkpoint):
        assert_same(Net.load_from_checkpoint(file), weights(model))


@averaging
@reports_checks
def test_training_on_from_an_average_and_resuming_still_add_up(path, tmp_path):
    def run(model, **options):
        saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        both = AmnesiacCallback(path, codec="float32"), AVERAGES["ema"]()
        fit(model, loader(), *both, saver, enable_checkpointing=True, **options)

    run(Validated())
    run(model := Validated(), ckpt_path=tmp_path / "epoch=0.ckpt", max_epochs=3)
    run(model)
    Unlearner(path).unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, weights(Net()), 2e-6)


class WithTeacher(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)
        self.bank = nn.Parameter(torch.zeros(48, 3), requires_grad=False)

    @torch.no_grad()
    def follow(self, batch):
        for slow, fast in zip(self.teacher.parameters(), self.layers.parameters(), strict=True):
            slow.lerp_(fast, 0.01)
        self.bank[batch[2]] = self(batch[0])

    def training_step(self, batch, batch_idx):
        self.follow(batch)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("options", [{}, {"repair": 0}, {"method": "relabel"}])
@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_a_teacher_is_reset_and_anything_else_is_named(path, keep, options):
    fit(model := WithTeacher(), loader(), AmnesiacCallback(path, keep=keep))
    plan = Unlearner(path).plan(5)
    receipt = Unlearner(path).unlearn(model := reloaded(model), 5, data=loader(), accept="other-state", **options)
    assert_same(model.teacher, weights(model.layers))
    for said in (plan, receipt):
        texts = dict(zip(said.warning_codes, said.warnings, strict=True))
        assert "teacher.0.weight" in texts["averages-reset"]
        assert "'bank'" in texts["other-state"] and "teacher" not in texts["other-state"]


def test_a_teacher_that_is_updated_between_steps_is_served_too(path):
    class Between(WithTeacher):
        training_step = Net.training_step

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.follow(batch)

    fit(model := Between(), loader(), AmnesiacCallback(path))
    Unlearner(path).unlearn(model, 5, accept="other-state")
    assert_same(model.teacher, weights(model.layers))


def test_a_trained_parameter_that_the_step_edits_is_named(path):
    class Clamping(Net):
        def training_step(self, batch, batch_idx):
            self.layers[2].bias.data.mul_(0.9)
            return super().training_step(batch, batch_idx)

    fit(model := Clamping(), loader(), AmnesiacCallback(path))
    assert Unlearner(path).unlearn(model, 5).other_state == {"layers.2.bias": "left"}


def test_a_failure_rolls_the_teacher_back(path):
    fit(model := WithTeacher(), loader(), AmnesiacCallback(path))
    before = weights(model)
    with pytest.raises(RequestError, match="broken"):
        Unlearner(path).unlearn(
            model,
            5,
            repair=1,
            accept="other-state",
            trainer_kwargs={"callbacks": [At(18, throw(ValueError("broken")))]},
        )
    assert_same(model, before)


@pytest.mark.parametrize("returned", [True, False], ids=["a wrapper's own method", "an optimiser that we never see"])
def test_a_run_in_which_no_step_reaches_us_stops_early(path, returned):
    class Bypassing(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.inner.step()

        def configure_optimizers(self):
            self.inner = torch.optim.SGD(self.parameters(), 0.1)
            return super().configure_optimizers() if returned else None

    trainer = L.Trainer(callbacks=[exact(path)], max_epochs=9, **QUIET)
    with pytest.raises(SetupError, match="no step of the Trainer's optimisers has run"):
        trainer.fit(Bypassing(), loader())
    assert trainer.fit_loop.total_batch_idx == 2
    fit(Net(), loader(), exact(path))
    assert len(DeltaStore(path)) == 12
