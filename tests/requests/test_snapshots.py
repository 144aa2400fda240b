from itertools import pairwise

import h5py
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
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
    """Twelve steps. Returns the witness and the weights after each step."""
    witness, states = Witness(), []
    keepers = [At(step + 1, lambda _, module: states.append(weights(module))) for step in range(12)]
    fit(model, loader(), AmnesiacCallback(path, keep="snapshots", **callback or {}), witness, *keepers, **options)
    return witness, states


TAKEN = [0, 1, 3, 4, 7, 11]  # the steps after which such a run takes a snapshot


def nearest(step):
    return min(TAKEN, key=lambda taken: abs(taken - step))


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
    samples = [5] if beta else [5, 6, 40]  # samples that share a pass get their mean reach
    expected = weights(model)
    for step, (held, _) in enumerate(witness.steps):
        reach = 0.02 * sum(beta**later for later in range(12 - step))
        for sample in set(held) & set(samples):
            gradient = own_gradient(states[nearest(step)], sample)
            expected = {key: value + reach * part * gradient[key] for key, value in expected.items()}
    receipt = Unlearner(path).unlearn(model, samples, repair=0, strength=1)
    assert_close(model, expected)
    assert receipt.batch_mates == 0
    assert receipt.remaining_snapshots == sorted(file.name for file in path.glob("snapshot-*"))
    assert len(receipt.remaining_snapshots) == len(TAKEN)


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
        for name, gradient in own_gradient(states[nearest(step)], 5).items():
            second = seconds[nearest(step)][name]
            expected[name] += reach * 0.1 * (gradient / 8) / (second + 0.01 * (gradient / 8) ** 2).sqrt()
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
    for step, file in zip(TAKEN, sorted(path.glob("snapshot-*")), strict=True):
        visits = [visit for visit in range(step + 1) if 5 in witness.steps[visit][0]]
        gradients = [own_gradient(states[nearest(visit)], 5) for visit in visits]
        share = {name: -0.02 / 8 * sum(each[name] for each in gradients) for name in states[0]}
        assert (file.name in old) == (not visits)
        with h5py.File(file) as opened:
            expected = torch.cat([(states[step][name] - share[name]).flatten() for name in share])
            torch.testing.assert_close(torch.tensor(opened["weights"][:]), expected.float())
    DeltaStore(path).verify()


def test_requests_follow_one_another_and_batch_mates_lose_nothing(path):
    model = Net()
    witness, _ = record(path, model)
    for sample in witness.steps[0][0][:3]:
        receipt = Unlearner(path).unlearn(model, sample)
        assert (receipt.coverage, len(receipt.steps), len(receipt.remaining_snapshots)) == ({sample: 1}, 2, len(TAKEN))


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


@pytest.mark.parametrize("fits", [[{"max_epochs": 40}], [{"max_epochs": 5}] * 6, [{"max_epochs": 10**4}]])
def test_a_store_keeps_ten_snapshots_with_an_early_one_however_it_was_trained(path, fits):
    model, stop = Net(), At(240, lambda trainer, _: setattr(trainer, "should_stop", True))
    for options in fits:
        fit(model, loader(), AmnesiacCallback(path, keep="snapshots"), stop, **options)
    store = DeltaStore(path)
    shares = [(each.serial + 1) / len(store) for each in store.manifest.snapshots]
    assert len(shares) == len(list(path.glob("snapshot-*"))) == 10
    assert any(0.02 <= share <= 0.07 for share in shares)
    assert max(later - earlier for earlier, later in pairwise([*shares, 1])) < 0.35
