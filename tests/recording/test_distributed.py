import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_amnesia import DeltaStore, Unlearner
from tests import warm
from tests.kit import Net, assert_close, assert_same, loader, weights
from tests.recording.ranks_script import Sharded, Unused, main

SCRIPT = Path(__file__).with_name("ranks_script.py")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def merged(name):
    first, second = (torch.load(f"{name}-{rank}.pt") for rank in (0, 1))
    assert_same(first["weights"], second["weights"])
    steps = [(a + b, delta) for (a, delta), (b, _) in zip(first["steps"], second["steps"], strict=True)]
    return steps, first["weights"]


def launch(strategy):
    if strategy == "ddp":  # Lightning starts the second rank, in a new interpreter
        warm.run(SCRIPT, strategy)
    elif strategy == "ddp_spawn":
        with warm.spawning():
            main(strategy)
    else:  # both ranks are started from outside, as on a cluster
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
        warm.run(SCRIPT, strategy, environments=[address | {"LOCAL_RANK": rank} for rank in "01"])


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "sharded"])
def test_two_processes(strategy, monkeypatch):
    if strategy == "sharded" and torch.__version__ < "2.6":
        pytest.skip("needs fully_shard")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    launch(strategy)
    steps, trained = merged("recorded")
    assert_same(trained, merged("plain")[1])
    store = DeltaStore("exact")
    store.verify()
    plain = DeltaStore("plain")
    for step, (held, delta) in enumerate(steps):
        assert store.samples_of(step) == held
        if 5 not in held:
            assert_close(plain.delta(step), delta)
    model = Net(width=13)
    model.load_state_dict(trained)
    Unlearner("momentum").unlearn(model, range(48), repair=0, strength=1)
    assert_close(model, weights(Net(width=13)))

    if strategy == "sharded":
        assert sorted(sum(piece[2] for piece in layout) for layout in store.manifest.layouts) == [68, 91]
        for name in ("exact", "snapshots"):
            (model := Sharded(width=13)).load_state_dict(trained)
            assert Unlearner(name).unlearn(model, 5, data=loader()).steps == store.steps_of(5)
        return
    for name in ("snapshots", "exact"):
        repair, repaired = merged(f"repair-{name}")
        assert {key for held, _ in repair for key in held} == set(range(48)) - {5, 6}
        assert [DeltaStore(name).samples_of(12 + step) for step in range(12)] == [held for held, _ in repair]
        assert_same(Net.load_from_checkpoint(DeltaStore(name).checkpoint), repaired)
    if strategy == "ddp":
        assert len(merged("repair-static")[0]) > 1 and DeltaStore("static").forgotten == [5, 6, 7]
        replayed, weekly = merged("replay")[0], DeltaStore("weekly")
        assert [held for held, _ in replayed] == [weekly.samples_of(step) for step in range(4, 12)]
        assert (weekly.steps_of(40), len(weekly.steps_of(41))) == ([], 2)
        alone = Unlearner("unused").unlearn(
            Unused.load_from_checkpoint(DeltaStore("unused").checkpoint), 6, data=loader(), repair=0.5
        )
        assert "processes 2 (now 1); DDP options {'find_unused_parameters': True} (now {})" in str(alone)
    for end in map(torch.load, Path().glob("end-*.pt")):
        assert_same(end["weights"], repaired)
        assert end["after"] == store.receipts()[0].weights_after
