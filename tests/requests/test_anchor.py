"""The anchor, the pull towards it, and the subtraction beside it."""

import h5py
import pytest
import torch
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner, defaults
from lightning_amnesia.store import manifest
from tests.kit import At, Net, Witness, assert_close, dataset, fit, loader, weights

# Sample 5 has left the data, so its whole steps are subtracted. Nothing heals the pull here.
WHOLE_STEPS = {
    "data": loader(Subset(dataset(), [*range(5), *range(6, 48)])),
    "strength": 1,
    "fade": 0.4,
    "accept": "retained",
}


@pytest.fixture
def no_learning(monkeypatch):
    monkeypatch.setattr("lightning_amnesia.training.repair.rate_factor", lambda *_: 0.0)


@pytest.fixture
def run(path):
    """Sixty steps of plain SGD, whose updates are their diffs. The anchor follows the sixth."""
    model, witness, early = Net("SGD", {"lr": 0.2}), Witness(), Net()
    keep = At(6, lambda _, module: early.load_state_dict(module.state_dict()))
    fit(model, loader(), AmnesiacCallback(path, codec="float32"), witness, keep, max_epochs=10)
    return model, witness, early


def blend(first, second, depth):
    return {name: (1 - depth) * first[name] + depth * second[name] for name in first}


def stored_anchor(path):
    (anchor,) = (each for each in DeltaStore(path).manifest.snapshots if each.serial == 5)
    with h5py.File(path / anchor.name) as opened:
        return torch.tensor(opened["weights"][:])


def flat(named):
    return torch.cat([value.flatten() for value in named.values()]).float()


def test_the_pull_ends_between_the_weights_and_the_anchor_both_without_the_samples(path, run, no_learning):
    model, witness, early = run
    torch.testing.assert_close(stored_anchor(path), flat(weights(early)))
    anchor = witness.without(early, [5], witness.steps[:6])
    expected = blend(witness.without(model, [5]), anchor, 0.4)
    receipt = Unlearner(path).unlearn(model, 5, **WHOLE_STEPS)
    assert_close(model, expected, 1e-5)
    assert receipt.fade == 0.4
    assert receipt.remaining_snapshots == sorted(file.name for file in path.glob("snapshot-*"))
    assert "anchor" in str(receipt)
    torch.testing.assert_close(stored_anchor(path), flat(anchor))


def test_a_later_request_subtracts_what_the_pull_has_left(path, run, no_learning):
    model, witness, _ = run
    Unlearner(path).unlearn(model, 5, **WHOLE_STEPS)
    step = next(step for step in range(6, 60) if 5 not in witness.steps[step][0])
    assert_close(DeltaStore(path).delta(step), {name: 0.6 * diff for name, diff in witness.steps[step][1].items()})


def test_a_store_without_an_anchor_rebuilds_it_from_its_updates(path, run, no_learning):
    model, witness, early = run
    content = manifest.load(path)
    content.snapshots, content.keeps_snapshots = [], False
    (path / "manifest.json").write_bytes(content.to_bytes())
    own = blend(weights(early), witness.without(early, [5], witness.steps[:6]), defaults.SCRUB)
    expected = blend(witness.without(model, [5]), own, 0.4)
    Unlearner(path).unlearn(model, 5, **WHOLE_STEPS)
    assert_close(model, expected, 1e-5)


def test_the_pull_spares_the_retained_samples_although_it_would_lower_the_validation_loss(path):
    """The labels are random, so the anchor is better on unseen samples, and far worse on trained ones."""
    fit(model := Net(width=64), loader(), AmnesiacCallback(path), max_epochs=40)
    receipt = Unlearner(path).unlearn(model, 5, validation=loader(dataset(seed=1)))
    assert receipt.fade < defaults.DEEPEST_PULL
    assert "would cost the retained samples too much" in receipt.strength_reason


def test_the_papers_store_keeps_no_anchor_and_gets_no_pull(path):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path, attribution="step"))
    receipt = Unlearner(path).unlearn(model, 5)
    assert (receipt.fade, receipt.strength, receipt.remaining_snapshots) == (0, 1, [])
