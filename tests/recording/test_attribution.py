import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, Unlearner
from lightning_amnesia.store import migrate
from tests.kit import Net, Witness, assert_close, assert_same, assert_witnessed, fit, loader, reports_checks, weights


def recorded(path, model, *extra, trainer=None, **options):
    witness = Witness()
    fit(model, loader(), AmnesiacCallback(path, **{"codec": "float32"} | options), witness, *extra, **trainer or {})
    return witness


class Scheduled(Net):
    def __init__(self, schedule, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.schedule = schedule

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]


class Grouped(Net):
    def configure_optimizers(self):
        first, last = self.layers[0].parameters(), self.layers[2].parameters()
        groups = [{"params": first, "lr": 0.05, "betas": (0.5, 0.9)}, {"params": last, "weight_decay": 0}]
        return torch.optim.AdamW(groups, 0.01, weight_decay=0.3)


class SometimesUnused(Net):
    def training_step(self, batch, batch_idx):
        hidden = self.layers[:2](batch[0])
        return self.layers[2](hidden.detach() if batch_idx % 3 != 1 else hidden).square().mean()


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)


def from_zero(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: [0, 0.5, 1, 0][step % 4])


MODELS = {
    "sgd": lambda: Net("SGD"),
    "momentum": lambda: Net("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    "dampening": lambda: Net("SGD", {"momentum": 0.9, "dampening": 0.5}),
    "nesterov": lambda: Net("SGD", {"momentum": 0.9, "nesterov": True}),
    "adam": lambda: Net("Adam", {"weight_decay": 0.1}),
    "amsgrad maximize": lambda: Net("Adam", {"amsgrad": True, "maximize": True}),
    "foreach": lambda: Net("Adam", {"foreach": True}),
    "adamw": lambda: Net("AdamW", {"weight_decay": 0.5}),
    "groups": Grouped,
    "adamw, changing beta": lambda: Scheduled(one_cycle, "AdamW", {"weight_decay": 0.5}),
    "nesterov, changing beta": lambda: Scheduled(one_cycle, "SGD", {"momentum": 0.9, "nesterov": True}),
    "zero rates": lambda: Scheduled(from_zero, "AdamW"),
    "sometimes unused": SometimesUnused,
}


@pytest.fixture
def undecayed(monkeypatch):
    """Read stores without later weight decay, so that the stored updates add up to the whole change."""
    monkeypatch.setattr(migrate, "index", lambda tables: tables | {"rates": np.zeros_like(tables["rates"])})


@pytest.mark.parametrize("name", MODELS)
@reports_checks
def test_shares_sum_to_the_whole_change_and_training_is_untouched(path, name, undecayed):
    model, plain = MODELS[name](), MODELS[name]()
    initial = weights(model)
    recorded(path, model)
    fit(plain, loader())
    assert_same(model, weights(plain))
    store = DeltaStore(path)
    total = {key: sum(store.delta(step)[key] for step in range(12)) for key in initial}
    assert_close(total, {key: value - initial[key] for key, value in weights(model).items()}, 2e-6)
    Unlearner(path).unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, initial, 2e-6)


@pytest.mark.parametrize("decay", [0, 2.0])
@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
def test_a_share_is_what_its_gradient_alone_does_in_a_fresh_optimiser(path, momentum, nesterov, decay):
    def schedule(optimizer):
        return lr_scheduler.StepLR(optimizer, 5, 0.1)

    options = {"momentum": momentum, "nesterov": nesterov, "weight_decay": decay}
    witness = recorded(path, Scheduled(schedule, "SGD", options))
    now = weights(Net())
    for step, gradients in enumerate(witness.gradients):
        gradients = {name: gradient + decay * now[name] for name, gradient in gradients.items()}
        now = {name: now[name] + diff for name, diff in witness.steps[step][1].items()}
        moved = {name: torch.zeros_like(gradient) for name, gradient in gradients.items()}
        optimizer = torch.optim.SGD(moved.values(), 0.02, **options)
        scheduler = schedule(optimizer)
        for later in range(12):
            for name, tensor in moved.items():
                tensor.grad = gradients[name] * (later == step)
            optimizer.step()
            scheduler.step()
        assert_close(DeltaStore(path).delta(step), moved, 1e-7)


def test_adamws_updates_decay_with_the_weights(path):
    witness = recorded(path, Net("AdamW", {"betas": (0.0, 0.999), "weight_decay": 5.0}))
    for step, (_, diff) in enumerate(witness.steps):
        left = (1 - 0.02 * 5.0) ** (11 - step)
        assert_close(DeltaStore(path).delta(step), {name: left * value for name, value in diff.items()})


@pytest.mark.parametrize("name", ["RAdam", "NAdam"])
def test_plan_and_receipt_say_that_steps_are_plain_diffs(path, name):
    with pytest.warns(AmnesiaWarning, match=f"cannot read {name}"):
        recorded(path, model := Net(name))
    assert f"cannot read {name}" in str(Unlearner(path).plan(5))
    receipt = Unlearner(path).unlearn(model, 5)
    assert receipt.warning_codes[:2] == ["plain-diffs", "whole-steps"]


@pytest.mark.parametrize("name", ["adamw, changing beta", "momentum", "sometimes unused"])
def test_watched_updates_equal_those_of_a_full_store(tmp_path, name):
    recorded(tmp_path / "all", MODELS[name](), AmnesiacCallback(tmp_path / "some", watch=[3, 30], codec="float32"))
    full, some = DeltaStore(tmp_path / "all"), DeltaStore(tmp_path / "some")
    kept = [step for step in range(12) if some.has_delta(step)]
    assert kept == sorted({*full.steps_of(3), *full.steps_of(30)})
    for step in kept:
        assert_close(some.delta(step), full.delta(step), 1e-7)


def test_an_unknown_optimiser_falls_back_to_plain_diffs(path):
    with pytest.warns(AmnesiaWarning, match="cannot read RMSprop"):
        witness = recorded(path, Net("RMSprop", {"momentum": 0.5}))
    assert_witnessed(path, witness.steps)


def test_a_subclass_with_its_own_step_is_not_trusted(path):
    class Halved(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(0.99)
            return loss

    model = Net()
    initial = weights(model)
    torch.optim.SGD(model.parameters(), 0.1)  # from now on the parent's step runs the hooks too
    model.configure_optimizers = lambda: Halved(model.parameters(), 0.1, momentum=0.9)
    with pytest.warns(AmnesiaWarning, match="cannot read Halved"):
        fit(model, loader(), AmnesiacCallback(path, codec="float32"))
    assert len(DeltaStore(path)) == 12
    Unlearner(path).unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, initial)


@pytest.mark.parametrize(("codec", "levels"), [("int8", 127), ("int4", 7)])
def test_quantised_updates_are_within_half_a_level(tmp_path, codec, levels, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.recording.encoder.CPU_CHUNK", 512)  # tensors straddle chunks
    recorded(tmp_path / "exact", Net(width=100), AmnesiacCallback(tmp_path / "small", codec=codec))
    for step in (0, 5, 11):
        found = DeltaStore(tmp_path / "small").delta(step)
        for name, expected in DeltaStore(tmp_path / "exact").delta(step).items():
            for got, block in zip(found[name].flatten().split(256), expected.flatten().split(256), strict=True):
                assert (got - block).abs().max() <= block.abs().max() / levels * 0.501


def test_shares_end_at_the_checkpoint_and_carry_on_after_a_resume(path, tmp_path, undecayed):
    model = Net("AdamW")
    initial = weights(model)
    fit(model, loader(), AmnesiacCallback(path, codec="float32")).save_checkpoint(tmp_path / "half.ckpt")
    resumed = Net("AdamW")
    fit(resumed, loader(), AmnesiacCallback(path, codec="float32"), max_epochs=4, ckpt_path=tmp_path / "half.ckpt")
    for either in (model, resumed):
        Unlearner(path).unlearn(either, range(48), repair=0, strength=1, commit=False)
        assert_close(either, initial, 2e-6)
