"""The anchor, the pull towards it, and the subtraction beside it."""

import h5py
import pytest
import torch

from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner, defaults
from lightning_amnesia.store import manifest
from tests.kit import At, Net, Witness, assert_close, dataset, fit, loader, weights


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
    (file,) = path.glob("snapshot-*")
    with h5py.File(file) as opened:
        return torch.tensor(opened["weights"][:])


def flat(named):
    return torch.cat([value.flatten() for value in named.values()]).float()


def test_the_pull_ends_between_the_weights_and_the_anchor_both_without_the_samples(path, run, no_learning):
    model, witness, early = run
    torch.testing.assert_close(stored_anchor(path), flat(weights(early)))
    anchor = witness.without(early, [5], witness.steps[:6])
    expected = blend(witness.without(model, [5]), anchor, 0.4)
    receipt = Unlearner(path).unlearn(model, 5, strength=1, fade=0.4)
    assert_close(model, expected, 1e-5)
    assert receipt.fade == 0.4
    assert receipt.remaining_snapshots == [file.name for file in path.glob("snapshot-*")]
    assert "anchor" in str(receipt)
    torch.testing.assert_close(stored_anchor(path), flat(anchor))


def test_a_later_request_subtracts_what_the_pull_has_left(path, run, no_learning):
    model, witness, _ = run
    Unlearner(path).unlearn(model, 5, strength=1, fade=0.4)
    step = next(step for step in range(6, 60) if 5 not in witness.steps[step][0])
    assert_close(DeltaStore(path).delta(step), {name: 0.6 * diff for name, diff in witness.steps[step][1].items()})


def test_a_store_without_an_anchor_rebuilds_it_from_its_updates(path, run, no_learning):
    model, witness, early = run
    content = manifest.load(path)
    content.snapshots = []
    (path / "manifest.json").write_bytes(content.to_bytes())
    own = blend(weights(early), witness.without(early, [5], witness.steps[:6]), defaults.SCRUB)
    expected = blend(witness.without(model, [5]), own, 0.4)
    Unlearner(path).unlearn(model, 5, strength=1, fade=0.4)
    assert_close(model, expected, 1e-5)


def test_the_depth_follows_the_validation_loss(path):
    """The labels are random, so the anchor is better on unseen samples, and far worse on trained ones."""
    model = Net(width=64)
    fit(model, loader(), AmnesiacCallback(path), max_epochs=40)
    state, depths = {name: value.clone() for name, value in model.state_dict().items()}, []
    for validation in (loader(dataset(seed=1)), loader(shuffle=False), None):
        model.load_state_dict(state)
        depths.append(
            Unlearner(path).unlearn(model, 5, validation=validation, tolerance=validation and 1e9, commit=False).fade
        )
    assert depths[1] < depths[2] < depths[0] == defaults.DEEPEST_PULL


@pytest.mark.parametrize("planned", [10, 1000, -1])
def test_one_anchor_stays_near_a_tenth_of_a_run_that_stops_when_it_likes(path, planned):
    stop = At(60, lambda trainer, _: setattr(trainer, "should_stop", True))
    fit(Net(), loader(), AmnesiacCallback(path), stop, max_epochs=planned)
    (anchor,) = DeltaStore(path).manifest.snapshots
    assert [file.name for file in path.glob("snapshot-*")] == [anchor.name]
    assert 6 <= anchor.serial + 1 <= 30


def test_the_papers_store_keeps_no_anchor_and_gets_no_pull(path):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path, attribution="step"))
    receipt = Unlearner(path).unlearn(model, 5)
    assert (receipt.fade, receipt.strength, receipt.remaining_snapshots) == (0, 1, [])
