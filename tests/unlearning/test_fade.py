import math

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from lightning_amnesia.store.manifest import load
from tests.kit import Net, Witness, assert_close, assert_same, contents, exact, fit, loader, weights
from tests.unlearning.test_snapshots import Manual

LAYERS = ("layers.0.weight", "layers.2.weight")
pytestmark = pytest.mark.filterwarnings("ignore:Low coverage")


def trained(path, model=None, epochs=8, **options):
    model = model or Net(options={"lr": 0.05})
    fit(model, loader(batch_size=2), AmnesiacCallback(path, codec="float32", **options), max_epochs=epochs)
    return model


class Scales(Witness):
    """Also sees by what factor each tensor changed between one step and the next, once nothing is subtracted."""

    def __init__(self, model):
        super().__init__()
        self.last, self.factors = weights(model), []

    def after(self, module):
        self.factors.append({name: float((self.before[name] / self.last[name]).median()) for name in self.last})
        super().after(module)
        self.last = weights(module)


def faded(path, model, sample=5):
    """A request that subtracts next to nothing, so that the witness can tell the factors."""
    scales = Scales(model)
    receipt = Unlearner(path).unlearn(
        model, sample, strength=1e-9, fade=0.5, repair=0.25, trainer_kwargs={"callbacks": [scales]}
    )
    return receipt, scales


def test_layers_shrink_first_and_grow_back_last_and_biases_do_neither(path):
    receipt, scales = faded(path, trained(path))
    assert receipt.fade == DeltaStore(path).receipts()[0].fade == 0.5
    for name in LAYERS:
        factors = [step[name] for step in scales.factors]
        assert math.prod(factors[:8]) == pytest.approx(0.5, rel=1e-4)
        assert factors[8:33] == pytest.approx([1] * 25)
        assert math.prod(factors[33:]) >= 1 - 1e-6
    assert [step["layers.0.bias"] for step in scales.factors] == pytest.approx([1] * 48)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}])
def test_shares_still_sum_to_the_weights_after_a_fade(path, options):
    model = Net("SGD", {"lr": 0.1} | options)
    trained(path, model)
    store = DeltaStore(path)
    shares, first = [store.delta(step) for step in range(len(store))], weights(Net())
    _, scales = faded(path, model)
    whole = {name: math.prod(step[name] for step in scales.factors) for name in first}
    assert whole[LAYERS[0]] != pytest.approx(1, rel=1e-3)

    store, rebuilt = DeltaStore(path), {name: whole[name] * first[name] for name in first}
    for step in range(len(store)):
        share = store.delta(step) if store.has_delta(step) else None
        if step < len(shares):
            expected = {name: whole[name] * shares[step][name] for name in first}
            assert_close(share or expected, expected, 1e-5)
            share = expected
        rebuilt = {name: rebuilt[name] + share[name] for name in first}
    assert_close(model, rebuilt, 1e-3)


def test_a_later_request_subtracts_what_the_fade_left_of_each_step(path):
    model, witness = Net(options={"lr": 0.05}), Witness()
    fit(model, loader(batch_size=2, shuffle=False), exact(path), witness, max_epochs=8)
    _, scales = faded(path, model)
    steps = witness.steps
    for step, factors in zip(scales.steps, scales.factors, strict=True):
        steps = [(held, {name: factors[name] * delta[name] for name in delta}) for held, delta in steps] + [step]
    expected = witness.without(model, [20], steps)
    Unlearner(path).unlearn(model, 20, repair=0, strength=1)
    assert_close(model, expected, 1e-4)


def test_an_earlier_fade_does_not_shrink_what_old_snapshots_lose(tmp_path):
    def old_snapshot(path):
        store = DeltaStore(path)
        snapshot = [entry for entry in store.manifest.snapshots if entry.serial < 192][-2]
        start, count = snapshot.datasets["weights"]
        return torch.frombuffer(bytearray((path / snapshot.name).read_bytes()), dtype=torch.float32, offset=start)[
            :count
        ]

    lost = []
    for path in (tmp_path / "plain", tmp_path / "faded"):
        model = trained(path, Net("SGD", {"lr": 0.1}), keep="snapshots")
        if path.name == "faded":
            _, scales = faded(path, model)
            assert min(math.prod(step[name] for step in scales.factors) for name in LAYERS) < 0.9
        before = old_snapshot(path)
        Unlearner(path).unlearn(model, 20, repair=0, strength=1)
        lost.append(before - old_snapshot(path))
    assert lost[0].norm() > 0.01
    assert (lost[1] - lost[0]).norm() < 0.04 * lost[0].norm()  # worn snapshots damp their gradients a little


def test_the_store_knows_how_far_training_moved_each_layer(path):
    first, last = weights(Net()), weights(trained(path))
    expected = {name: float((last[name] - first[name]).norm() / last[name].norm()) for name in first}
    assert load(path).training.moved == pytest.approx(expected, abs=0.006)


def test_a_pretrained_layer_is_left_alone(path):
    class FineTuned(Net):
        def configure_optimizers(self):
            slow = {"params": self.layers[0].parameters(), "lr": 1e-4}
            return torch.optim.Adam([slow, {"params": self.layers[2].parameters()}], 0.05)

    _, scales = faded(path, trained(path, FineTuned()))
    assert [step[LAYERS[0]] for step in scales.factors] == pytest.approx([1] * 48)
    assert scales.factors[0][LAYERS[1]] < 0.95


def test_a_regression_is_not_faded_and_stays_accurate(path):
    class Regression(Net):
        def training_step(self, batch, batch_idx):
            return mse_loss(self(batch[0]), batch[1])

    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(400, 8, generator=generator)
    targets = inputs @ torch.randn(8, 3, generator=generator)
    model = Regression(options={"lr": 0.003})
    model.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    fit(model, loader(TensorDataset(inputs, targets)), AmnesiacCallback(path), max_epochs=20)
    receipt = Unlearner(path).unlearn(model, 5)
    assert receipt.fade == 0
    assert "with no fade, as" in receipt.strength_reason
    assert float(mse_loss(model(inputs), targets).detach()) < 0.02 * float(targets.var())


@pytest.mark.parametrize(
    ("options", "fades", "warns"),
    [({}, True, False), ({"fade": 0}, False, True), ({"strength": 0.7}, False, False), ({"repair": 0.03}, False, True)],
)
def test_the_default_fades_if_it_chooses_the_strength_and_has_time(path, options, fades, warns):
    model = trained(path, epochs=32)
    receipt = Unlearner(path).unlearn(model, 5, **options)
    assert receipt.fade == 0.6 * fades
    assert ("under Adam with a fade of 0.60" in receipt.strength_reason) == fades
    assert ("little or no fade" in str(receipt)) == warns


@pytest.mark.parametrize(("options", "grows"), [({}, True), ({"fade": 0}, False)])
def test_layers_grow_back_after_a_request_that_takes_most_steps(path, options, grows):
    model = Net(options={"lr": 0.02})
    fit(model, loader(batch_size=12), AmnesiacCallback(path), max_epochs=150)
    scales = Scales(model)
    receipt = Unlearner(path).unlearn(model, range(9), trainer_kwargs={"callbacks": [scales]}, **options)
    assert len(receipt.steps) > 0.85 * receipt.total_steps
    assert receipt.fade == 0
    growth = math.prod(step[name] for step in scales.factors[receipt.repair_steps // 2 :] for name in LAYERS)
    assert growth > 1.1 if grows else growth == pytest.approx(1)


def test_manual_optimisation_is_not_faded_and_the_receipt_says_so(path):
    model = trained(path, Manual(options={"lr": 0.05}))
    receipt = Unlearner(path).unlearn(model, 5, fade=0.5)
    assert receipt.fade == 0
    assert "No layer was faded" in str(receipt)


@pytest.mark.parametrize(
    "options",
    [{"fade": value} for value in (1, -0.1, math.nan, True, "0.5")]
    + [{"fade": 0.5, "repair": 0}, {"fade": 0.5, "method": "finetune"}],
)
def test_a_fade_that_cannot_be_served_is_refused(path, options):
    model = trained(path, epochs=1)
    before, files = weights(model), contents(path)
    with pytest.raises(RequestError, match="fade"):
        Unlearner(path).unlearn(model, 5, **options)
    assert_same(model, before)
    assert contents(path) == files
