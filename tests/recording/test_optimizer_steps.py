import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner
from tests.kit import Net, Unfreeze, assert_close, assert_same, check_exact, fit, loader, reports_checks, weights


class Manual(Net):
    """Two optimisers: the second steps on every other batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[0].parameters(), 0.01), torch.optim.SGD(self.parameters(), 0.1, 0.9)


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.layers[0] = nn.LazyLinear(12)


class Tied(Net):
    def __init__(self):
        super().__init__(width=8)
        self.layers.insert(2, nn.Linear(8, 8, bias=False))
        self.layers[2].weight = self.layers[0].weight


class Compiled(Net):
    def __init__(self):
        super().__init__()
        self.layers = torch.compile(self.layers, backend="eager")


class Late(Net):
    def __init__(self):
        super().__init__()
        self.layers = None

    def configure_model(self):
        self.layers = self.layers or Net().layers


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else super().training_step(batch, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 5 else None


class Head(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[2].parameters(), 0.02)


STEPS = {
    "bf16-mixed": (Net, {"precision": "bf16-mixed"}),
    "bf16-true": (Net, {"precision": "bf16-true"}),
    "float64": (Net, {"precision": "64-true"}),
    "clipping": (Net, {"gradient_clip_val": 0.1}),
    "lazy": (Lazy, {}),
    "tied": (Tied, {}),
    "compiled": (Compiled, {}),
    "configure_model": (Late, {}),
    "no loss, and a short epoch": (Skipping, {}),
    "unfreezing": (Head, {"extra": lambda: [Unfreeze()]}),
    "lbfgs": (lambda: Net("LBFGS", {"max_iter": 3}), {}),
}


@reports_checks
@pytest.mark.parametrize("name", STEPS)
def test_step_is_recorded_completely_and_can_be_subtracted_and_repaired(path, name):
    make, options = STEPS[name]
    model, witness = check_exact(path, make, loader, **options)
    sample = witness.steps[0][0][0]
    expected = witness.without(model, [sample])
    Unlearner(path).unlearn(model, sample, repair=0)
    assert_close(model, expected, 2**-8 if name == "bf16-true" else 1e-6)
    receipt = Unlearner(path).unlearn(model, sample, method="relabel")
    assert all((weights(model)[key] != expected[key]).any() for key in expected)
    assert receipt.number == 2


class Overflowing(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (torch.inf if batch_idx == 2 else 1)


@pytest.mark.parametrize("fused", [False, True] if torch.__version__ >= "2.4" else [False])
def test_steps_that_the_scaler_skips_are_not_steps(path, fused):
    def train(*callbacks):
        model = Overflowing("Adam", {"fused": fused})
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
        fit(model, loader(shuffle=False), *callbacks, plugins=scaler)
        return model

    model = train(AmnesiacCallback(path, codec="float32"))
    assert_same(model, weights(train()))
    store = DeltaStore(path)
    assert [store.samples_of(step)[0] for step in range(len(store))] == [0, 8, 24, 32, 40] * 2
    Unlearner(path).unlearn(model, [*range(16), *range(24, 48)], repair=0, strength=1)
    assert_close(model, weights(Net()))


@pytest.mark.parametrize("attribution", ["step", "momentum"])
def test_manual_optimisation_with_two_optimisers(path, attribution):
    model, plain = Manual(), Manual()
    fit(plain, loader(shuffle=False))
    fit(model, loader(shuffle=False), AmnesiacCallback(path, codec="float32", attribution=attribution))
    assert_same(model, weights(plain))
    store = DeltaStore(path)
    # An optimiser's step may hold any batch since its last one.
    assert [store.samples_of(step) for step in range(3)] == [[*range(8)], [*range(8, 16)], [*range(16)]]
    assert len(store) == 18
    assert Unlearner(path).unlearn(plain, 3, repair=1, commit=False, data=loader()).repair_steps == 9
    Unlearner(path).unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, weights(Net()))


def test_frozen_parameters_cost_no_storage(tmp_path):
    sizes = {}
    for frozen in (False, True):
        model = Net(width=512)
        model.layers[0].requires_grad_(not frozen)
        fit(model, loader(), AmnesiacCallback(tmp_path / str(frozen)))
        sizes[frozen] = sum(
            each.update_bytes * each.rows for each in DeltaStore(tmp_path / str(frozen)).manifest.segments
        )
    assert sizes == {False: 12 * 260 * (16 + 2 + 6 + 1), True: 12 * 260 * (6 + 1)}
    assert set(DeltaStore(tmp_path / "True").delta(0)) == {"layers.2.weight", "layers.2.bias"}


@pytest.mark.skipif(L.__version__ < "2.4", reason="older Lightning cannot unwrap this torch's compiled modules")
def test_a_whole_compiled_module(path):
    model = torch.compile(Net(), backend="eager")
    fit(model, loader(), AmnesiacCallback(path, codec="float32"))
    assert Unlearner(path).unlearn(model, 3).corrections
    assert_same(Net.load_from_checkpoint(DeltaStore(path).checkpoint), weights(model))


def test_channels_last_weights(path):
    class Convolving(Net):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten())
            self.to(memory_format=torch.channels_last)

    model = Convolving()
    fit(model, loader(), AmnesiacCallback(path, codec="float32"))
    Unlearner(path).unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, weights(Convolving()))


def test_a_teacher_that_follows_the_weights_is_noticed(path):
    class Teacher(Net):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Parameter(torch.zeros(3, 12), requires_grad=False)

        def on_train_batch_end(self, *_):
            self.teacher.data.lerp_(self.layers[2].weight.data, 0.1)

    fit(Teacher(), loader(), AmnesiacCallback(path))
    assert DeltaStore(path).manifest.training.self_updated == {"teacher": "layers.2.weight"}
