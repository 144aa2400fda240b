import h5py
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.store import manifest
from lightning_amnesia.training.updates.cap import capped
from tests.kit import (
    At,
    Net,
    Witness,
    assert_close,
    assert_same,
    contents,
    dataset,
    fit,
    loader,
    reports_checks,
    weights,
)


class Summing(Net):
    def training_step(self, batch, batch_idx):
        return {"loss": cross_entropy(self(batch[0]), batch[1], reduction="sum")}


class Manual(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def own_gradient(state, sample):
    model, (inputs, labels, _) = Net(), dataset()[[sample]]
    model.load_state_dict(state)
    cross_entropy(model(inputs), labels).backward()
    return {name: parameter.grad.double() for name, parameter in model.named_parameters()}


def record(path, model, callback=None, **options):
    """Twelve steps, which is a snapshot after each. Returns the witness and the weights after each step."""
    witness, states = Witness(), []
    keepers = [At(step + 1, lambda _, module: states.append(weights(module))) for step in range(12)]
    fit(model, loader(), AmnesiacCallback(path, keep="snapshots", **callback or {}), witness, *keepers, **options)
    return witness, states


CASES = {
    "sgd": (lambda: Net("SGD"), 0, 1 / 8, {}),
    "momentum": (lambda: Net("SGD", {"momentum": 0.5}), 0.5, 1 / 8, {}),
    "summed loss": (lambda: Summing("SGD"), 0, 1, {}),
    "manual": (lambda: Manual("SGD"), 0, 1 / 8, {}),
    "ids from the batch": (lambda: Net("SGD"), 0, 1 / 8, {"callback": {"ids_from_batch": 2}}),
}


@pytest.mark.parametrize("name", CASES)
@reports_checks
def test_the_share_is_each_visits_own_gradient_times_its_reach(path, name):
    make, beta, part, options = CASES[name]
    model, plain = make(), make()
    witness, states = record(path, model, **options)
    fit(plain, loader())
    assert_same(model, weights(plain))
    expected, samples = weights(model), [5, 6, 40]
    for step, (held, _) in enumerate(witness.steps):
        reach = 0.02 * sum(beta**later for later in range(12 - step))
        for sample in set(held) & set(samples):
            gradient = own_gradient(states[step], sample)
            expected = {key: value + reach * part * gradient[key] for key, value in expected.items()}
    receipt = Unlearner(path).unlearn(model, samples, repair=0, strength=1)
    assert_close(model, expected)
    assert receipt.batch_mates == 0
    assert receipt.remaining_snapshots == sorted(file.name for file in path.glob("snapshot-*"))
    assert len(receipt.remaining_snapshots) == 12


def test_adam_divides_by_its_second_moment(path):
    model, seconds = Net(), []

    def note(trainer, module):
        state = trainer.optimizers[0].state
        seconds.append(
            {n: state[p]["exp_avg_sq"] / (1 - 0.999**trainer.global_step) for n, p in module.named_parameters()}
        )

    witness, states = Witness(), []
    keepers = [At(step + 1, action) for step in range(12) for action in (note, lambda _, m: states.append(weights(m)))]
    fit(model, loader(), AmnesiacCallback(path, keep="snapshots"), witness, *keepers)
    before, expected = weights(model), weights(model)
    for step in (step for step, (held, _) in enumerate(witness.steps) if 5 in held):
        reach = sum(0.9 ** (later - step) * 0.02 / (1 - 0.9 ** (later + 1)) for later in range(step, 12))
        for name, gradient in own_gradient(states[step], 5).items():
            expected[name] += reach * 0.1 * (gradient / 8) / (seconds[step][name] + 0.01 * (gradient / 8) ** 2).sqrt()
    Unlearner(path).unlearn(model, 5, repair=0, strength=1)
    assert_close(model, expected, 0.01 * max(float((expected[n] - before[n]).abs().max()) for n in before))


def test_clipping_scales_the_share(tmp_path):
    moved = []
    for clip in (1e-3, 1e-4):
        model = Net("SGD")
        record(tmp_path / str(clip), model, gradient_clip_val=clip)
        before = weights(model)["layers.2.bias"]
        Unlearner(tmp_path / str(clip)).unlearn(model, 5, repair=0, strength=1000)
        moved.append(float((weights(model)["layers.2.bias"] - before).norm()))
    assert moved[0] / moved[1] == pytest.approx(10, rel=0.01)


def test_an_optimiser_that_changes_its_gradients_does_not_hide_the_clipping(tmp_path):
    """Nesterov's foreach step, the default on CUDA, adds the momentum to `grad` in place."""
    results = []
    for foreach in (False, True):
        model = Net("SGD", {"momentum": 0.9, "nesterov": True, "foreach": foreach})
        record(tmp_path / str(foreach), model, gradient_clip_val=0.05)
        Unlearner(tmp_path / str(foreach)).unlearn(model, 5, repair=0, strength=10)
        results.append(weights(model))
    assert_close(*results)


def test_a_request_takes_the_share_out_of_the_snapshots(path):
    model = Net("SGD")
    witness, states = record(path, model)
    old = {name: data for name, data in contents(path).items() if name.startswith("snapshot")}
    Unlearner(path).unlearn(model, 5, repair=0, strength=1)
    share = dict.fromkeys(states[0], 0)
    for step, file in enumerate(sorted(path.glob("snapshot-*"))):
        if 5 in witness.steps[step][0]:
            share = {name: share[name] - 0.02 / 8 * value for name, value in own_gradient(states[step], 5).items()}
        assert (file.name in old) == (step < DeltaStore(path).steps_of(5)[0])
        with h5py.File(file) as opened:
            expected = torch.cat([(states[step][name] - share[name]).flatten() for name in share])
            torch.testing.assert_close(torch.tensor(opened["weights"][:]), expected.float())
    DeltaStore(path).verify()


def test_requests_follow_one_another_and_batch_mates_lose_nothing(path):
    model = Net()
    witness, _ = record(path, model)
    for number, sample in enumerate(witness.steps[0][0][:3]):
        receipt = Unlearner(path).unlearn(model, sample)
        assert (receipt.coverage, len(receipt.remaining_snapshots)) == ({sample: 1}, 13 + number)
        assert len(receipt.steps) >= 2 + number  # the earlier repairs are taken out too


def test_samples_that_are_gone_from_the_data_are_refused(path):
    model = Net()
    record(path, model)
    before, files = weights(model), contents(path)
    with pytest.raises(RequestError, match="unlearn first and delete afterwards"):
        Unlearner(path).unlearn(model, 47, data=loader(Subset(dataset(), range(47))))
    assert_same(model, before)
    assert contents(path) == files
    with pytest.raises(RequestError, match="keeps snapshots"):
        DeltaStore(path).delta(0)


def test_an_optimiser_that_we_cannot_read_is_refused(path):
    with pytest.raises(SetupError, match=r"RMSprop.*keep='steps'"):
        record(path, Net("RMSprop"))


@pytest.mark.parametrize(("epochs", "most"), [(1, 9), (10, 14), (100, 40)])
def test_the_number_of_snapshots_is_bounded(epochs, most):
    assert 7 <= SnapshotSchedule(782 * epochs, 782).count() <= most


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (4, 2, 3, 3)])
def test_the_cap_clips_singular_values(shape):
    share = 5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(0.5 * share.flatten(1), full_matrices=False)
    limit = 0.7 * float(values[0])
    torch.testing.assert_close(capped(share, 0.5, limit), ((left * values.clamp(max=limit)) @ right).view(shape))


def test_scrubbed_snapshots_give_damped_shares_and_a_warning(tmp_path):
    moved = []
    for name, norm in (("sound", 1e6), ("degraded", 1e-4)):  # the gradient norm that each snapshot is said to have had
        model = Net("SGD")
        record(tmp_path / name, model)
        content, before = manifest.load(tmp_path / name), weights(model)["layers.2.bias"]
        for snapshot in content.snapshots:
            snapshot.gradient = norm
        (tmp_path / name / "manifest.json").write_bytes(content.to_bytes())
        receipt = Unlearner(tmp_path / name).unlearn(model, 5, repair=0, strength=1)
        assert ("changed the snapshots much" in str(receipt)) == (name == "degraded")
        moved.append(float((weights(model)["layers.2.bias"] - before).norm()))
    assert 0 < moved[1] < moved[0] / 100
