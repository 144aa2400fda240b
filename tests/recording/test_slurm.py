"""Lightning's SLURM support, driven by its environment variables. `scontrol` is never called."""

import signal

import pytest
import torch

from lightning_amnesia import AmnesiacCallback, DeltaStore, Unlearner
from lightning_amnesia.audits.fitting import fit_quietly
from lightning_amnesia.recording.encoder import UpdateEncoder
from lightning_amnesia.store.transaction import Transaction
from tests.kit import Net, Witness, assert_close, exact, fit, loader, weights

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    values = {"NTASKS": "1", "JOB_NAME": "train", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in values.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda *_, **__: 0)


@pytest.mark.parametrize("root", [{}, {"default_root_dir": "."}])
def test_our_trainers_do_not_resume_a_requeues_checkpoint(path, root):
    fit(model := Net(), loader(), exact(path)).save_checkpoint("hpc_ckpt_1.ckpt")
    options = {"trainer_kwargs": root | {"callbacks": [witness := Witness()]}, "method": "retrain"}
    receipt = Unlearner(path).unlearn(model, 1, model_factory=lambda: Net(seed=5), **options)
    assert receipt.repair_steps == 12
    assert_close(witness.without(model, range(48)), weights(Net(seed=5)))
    assert Unlearner(path).unlearn(model, 2, repair=1, trainer_kwargs=root).repair_steps == 12
    fit_quietly(shadow := Net(seed=6), loader(), root | {"max_epochs": 2, "callbacks": []})
    assert shadow.trainer.ckpt_path is None and shadow.global_step == 12


@pytest.mark.parametrize(
    ("owner", "name"),
    [(UpdateEncoder, "read_before"), (UpdateEncoder, "write_update"), (Transaction, "add_step"), (Transaction, "seal")],
)
def test_the_requeue_signal_waits_until_the_store_is_consistent(path, monkeypatch, owner, name):
    original, calls = getattr(owner, name), []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGUSR1)
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    fit(Net(), loader(), AmnesiacCallback(path, codec="float32"))
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] < 12
    fit(resumed := Net(), loader(), AmnesiacCallback(path, codec="float32"))
    DeltaStore(path).verify()
    assert resumed.trainer.ckpt_path.endswith("hpc_ckpt_1.ckpt")
    Unlearner(path).unlearn(resumed, range(48), repair=0, strength=1)
    assert_close(resumed, weights(Net()), 2e-6)
