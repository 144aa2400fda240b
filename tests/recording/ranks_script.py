"""Trains and unlearns on two CPU processes. test_distributed.py runs it, and checks what it leaves behind."""

import os
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from torchmetrics import Accuracy

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, StoreBusyError, Unlearner
from lightning_amnesia.internals.distributed import gloo_group
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.requests.checks import NAMES
from lightning_amnesia.store.writer import StoreWriter
from tests.kit import QUIET, Net, assert_same, exact, loader, weights
from tests.requests.weekly import rewind, rows, train_weekly


class Sharded(Net):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self(batch[0])


class Measured(Net):
    def __init__(self, **_):
        super().__init__()
        self.accuracy = Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)


class Unused(Net):
    """A model that can only train if the strategy looks for unused parameters."""

    def __init__(self, **options):
        super().__init__(**options)
        self.spare = torch.nn.Linear(2, 2)


class SlowFirstRank(L.Callback):
    def on_train_end(self, trainer, module):
        time.sleep(0.5 * trainer.is_global_zero)


def whole(module):
    return {
        n: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for n, p in module.named_parameters()
    }


class RankWitness(L.Callback):
    def __init__(self, name):
        self.name, self.steps = name, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.before = whole(module)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps.append((batch[2].tolist(), {n: p - self.before[n] for n, p in whole(module).items()}))

    def on_train_end(self, trainer, module):
        torch.save({"steps": self.steps, "weights": whole(module)}, f"{self.name}-{trainer.global_rank}.pt")


def check_that_errors_reach_both_ranks(model, is_first):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if is_first else RequestError):
        rewind("weekly", model, 40, rows(), confirm=interrupt)
    with closing(StoreWriter(Path("weekly").absolute())) if is_first else nullcontext(), pytest.raises(StoreBusyError):
        rewind("weekly", model, 40, rows())
    with pytest.raises(Exception, match="pickle"):
        Ranks(True).from_first(lambda: lambda: None)


def main(strategy):
    def options():
        sharded = strategy == "sharded"
        chosen = (
            L.pytorch.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False) if sharded else strategy
        )
        return QUIET | {"strategy": chosen, "devices": 2}

    stores = [exact("exact"), exact("plain"), AmnesiacCallback("momentum", codec="float32", watch=range(48))]
    stores.append(AmnesiacCallback("snapshots", keep="snapshots"))
    for name, callbacks in (("plain", []), ("recorded", stores)):
        L.seed_everything(0)
        model = (Sharded if strategy == "sharded" else Net)(width=13)  # 13 and 3 rows split unevenly
        trainer = L.Trainer(callbacks=[*callbacks, RankWitness(name)], max_epochs=2, **options())
        trainer.fit(model, loader(batch_size=4), loader(shuffle=False) if strategy == "sharded" else None)
    if strategy == "sharded":
        return
    given = options() if strategy == "ddp_spawn" else {}
    state = {name: value.clone() for name, value in model.state_dict().items()}
    for store in ("snapshots", "exact"):
        model.load_state_dict(state)
        kwargs = given | {"callbacks": [RankWitness(f"repair-{store}")]}
        request = {"data": loader(batch_size=4), "repair": 1, "trainer_kwargs": kwargs}
        receipt = Unlearner(store).unlearn(model, [5, 6], **request)
    if strategy == "ddp":  # no Trainer runs here, and still only one rank may commit
        twin = Net(width=13)
        twin.load_state_dict(state)
        assert Unlearner("plain").unlearn(twin, 5, repair=0).number == 1

        finding = options() | {"strategy": "ddp_find_unused_parameters_true"}
        L.Trainer(callbacks=[exact("unused")], max_epochs=2, **finding).fit(unused := Unused(), loader(batch_size=4))
        assert "not-carried-over" not in Unlearner("unused").unlearn(unused, 5).warning_codes
        static = options() | {"strategy": L.pytorch.strategies.DDPStrategy(static_graph=True)}
        trainer = L.Trainer(callbacks=[SlowFirstRank(), AmnesiacCallback("static")], max_epochs=1, **static)
        trainer.fit(measured := Measured(), loader(batch_size=4), loader(shuffle=False))
        assert not DeltaStore("static").manifest.unfinished
        kwargs = {"callbacks": [RankWitness("repair-static")]}
        Unlearner("static").unlearn(
            measured, 5, data=loader(batch_size=4), repair=1, trainer_kwargs=kwargs, accept=NAMES
        )
        passes = []
        with measured.register_forward_hook(lambda *_: passes.append(1)):
            assert Unlearner("static").unlearn(measured, 7, data=loader(batch_size=4), accept=NAMES).corrections
        assert bool(passes) == trainer.is_global_zero
        assert_same(measured, weights(Measured.load_from_checkpoint("static/current.ckpt")))
        torch.distributed.barrier()
        if trainer.is_global_zero:  # the other rank would never join a collective call
            Unlearner("static").unlearn(measured, 6, data=loader(), trainer_kwargs={"devices": 1}, accept=NAMES)
        with mock.patch.object(torch.distributed, "get_backend", lambda *_: "nccl"):
            assert gloo_group() is gloo_group() is not None
        torch.distributed.barrier()

        weekly = train_weekly(Net(), "weekly", rows(), **options())
        check_that_errors_reach_both_ranks(weekly, trainer.is_global_zero)
        assert rewind("weekly", weekly, 40, rows(), trainer_kwargs={"callbacks": [RankWitness("replay")]}).exact
    torch.save({"weights": whole(model), "after": receipt.weights_after}, f"end-{os.environ.get('LOCAL_RANK', 0)}.pt")
    if strategy == "ddp":  # the test waits only for the rank that it started
        torch.distributed.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
