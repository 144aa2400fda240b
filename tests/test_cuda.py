"""The GPU path: on a CUDA device if there is one, and otherwise on an imitation."""

import copy
import gc
import sys
from contextlib import closing
from itertools import pairwise
from statistics import median

import pytest
import torch
from torch import nn

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, ForgettingMetrics, Unlearner, audit, invert
from lightning_amnesia.requests.checks import NAMES
from lightning_amnesia.store.fits import FitSetup
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.training import trainer as making
from tests.kit import At, Net, assert_close, assert_same, check_exact, dataset, fit, loader, weights
from tests.requests.test_embedding_rows import LABELS, Factors, ratings
from tests.requests.weekly import Noisy

ON_GPU = {"accelerator": "cuda", "devices": 1}
REAL = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(not REAL and torch.__version__ < "2.10", reason="the imitation needs a recent torch")
imitated = pytest.mark.skipif(REAL, reason="only the imitation counts waits, or lacks float64")


@pytest.fixture(autouse=True)
def gpu():
    if REAL:
        yield None
        return
    from tests.pretend_gpu import pretend_gpu

    with pretend_gpu() as device:
        yield device


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_steps_are_exact_with_pinned_loaders(path, precision):
    check_exact(path, Net, lambda: loader(pin_memory=True, num_workers=2), precision=precision, **ON_GPU)


@pytest.mark.parametrize(
    ("codec", "tolerance", "fused"), [("float32", 1e-5, True), ("int8", 5e-3, False), ("int4", 8e-2, True)]
)
def test_rows_quantised_on_the_device_sum_to_what_a_cpu_records(path, codec, tolerance, fused, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.store.segments.BUFFER_BYTES", 1)  # every pinned buffer is reused
    model, twin = Net("AdamW", {"fused": fused}), Net("AdamW")
    fit(model, loader(), AmnesiacCallback(path, codec=codec), **ON_GPU)
    fit(twin, loader(), AmnesiacCallback("cpu", codec="float32"))
    Unlearner(path).unlearn(model.cuda(), range(48), repair=0, strength=1)
    Unlearner("cpu").unlearn(twin, range(48), repair=0, strength=1)
    assert_close(model, weights(twin), tolerance)


@pytest.mark.parametrize("repair", [None, 0.5])
def test_a_request_runs_on_the_gpu_and_the_model_comes_back(path, repair):
    model, devices = Net(), set()
    fit(model, loader(), AmnesiacCallback(path, keep="snapshots"), **ON_GPU)
    model.register_forward_hook(lambda module, inputs, _: devices.add(inputs[0].device.type))
    Unlearner(path).unlearn(model, 3, repair=repair)
    assert (devices, model.device.type) == ({"cuda"}, "cpu")
    DeltaStore(path).verify()


def test_the_guard_notices_a_change_without_waiting_for_it(path):
    with pytest.warns(AmnesiaWarning, match="Something other than"):
        fit(Net(), loader(), AmnesiacCallback(path), At(3, lambda _, m: m.layers[0].weight.data.mul_(0.9)), **ON_GPU)


@pytest.mark.parametrize("method", ["amnesiac", "rewind"])
def test_every_method_follows_its_seed_and_needs_no_float64(path, gpu, method):
    model = Noisy()
    rows = dataset(24)
    fit(model, loader(rows), AmnesiacCallback(path), **ON_GPU)
    results = []
    for commit in (False, True):
        torch.cuda.manual_seed_all(int(commit))
        if gpu:
            gpu.started, gpu.float64 = False, False  # as in a new process, and as on Apple's MPS
        options = {
            "data": loader(rows),
            "validation": loader(rows),
            "metrics": ForgettingMetrics(loader(rows), loader(rows)),
        }
        results.append(copy.deepcopy(model))
        Unlearner(path).unlearn(results[-1], 3, method=method, seed=1, commit=commit, tolerance=1, **options)
    assert_same(results[0], weights(results[1]))
    DeltaStore(path).verify()


def test_own_rows_are_reset(path):
    model = Factors()
    fit(model, loader(ratings()), AmnesiacCallback(path, groups=LABELS), **ON_GPU)
    assert Unlearner(path).unlearn(model, groups="user-4").reset_rows == 1


def test_an_audit_runs_where_the_model_was_trained(path, gpu):
    model, devices = Net(), []
    fit(model, loader(), AmnesiacCallback(path), **ON_GPU)
    model.register_forward_hook(lambda module, inputs, _: devices.append(inputs[0].device.type))
    if gpu:
        gpu.float64 = False
    sets = {name: loader(dataset(seed=seed)) for seed, name in enumerate(("forget", "retain", "unseen"))}
    found = audit(model, **sets, reference=Net())
    assert (set(devices), model.device.type) == ({"cuda"}, "cpu")
    assert found.membership_auc == pytest.approx(audit(model, **sets, device="cpu").membership_auc, abs=0.01)
    assert devices[-1] == "cpu"


class Deep(Net):
    def __init__(self, depth, **options):
        super().__init__("AdamW", options)
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)), self.layers)


@imitated
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_a_step_waits_for_nothing_and_its_launches_do_not_grow_with_the_tensors(tmp_path, gpu, options):
    def per_step(depth):
        seen = []
        notes = [At(step, lambda *_: seen.append(gpu.counts.copy())) for step in range(12, 21)]
        fit(
            Deep(depth, **options),
            loader(batch_size=2),
            AmnesiacCallback(tmp_path / str(depth), restore_points=1),
            *notes,
            max_epochs=1,
            **ON_GPU,
        )
        steps = list(pairwise(seen))  # the median leaves out those that take a snapshot
        return {name: median(new[name] - old[name] for old, new in steps) for name in ("waits", "launches")}

    few, many = per_step(2), per_step(8)
    assert few == many
    assert few["waits"] <= 2  # each for a copy that was started a step earlier


@imitated
def test_a_frozen_base_is_read_twice_in_a_fit(path, gpu):
    model = Net(width=100_000)
    model.layers[0].requires_grad_(False)
    model.layers[2].weight.requires_grad_(False)
    fit(model, loader(), AmnesiacCallback(path), max_epochs=5, enable_checkpointing=True, **ON_GPU)
    assert gpu.counts["bytes"] / sum(p.nbytes for p in model.parameters()) == pytest.approx(2, abs=0.2)


@imitated
def test_recording_and_requests_take_at_most_20_bytes_a_parameter(path, gpu, monkeypatch):
    def bytes_of(action):
        gc.collect()
        gpu.peak = before = gpu.memory
        action()
        return (gpu.peak - before) / sum(p.numel() for p in model.parameters())

    monkeypatch.setattr("lightning_amnesia.recording.encoder.DEVICE_CHUNK", 1 << 15)  # a real model is many chunks
    model, data = Net("AdamW", {"fused": True, "lr": 1e-3}, width=256), loader(dataset(12), batch_size=3)
    model.layers.insert(1, nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16))))
    assert 16 <= bytes_of(lambda: fit(model, data, AmnesiacCallback(path), max_epochs=1, **ON_GPU)) <= 20
    options = {"data": data, "validation": loader(dataset(6), batch_size=3), "accept": NAMES}
    assert bytes_of(lambda: Unlearner(path).unlearn(model, 3, repair=0.5, **options)) <= 20
    assert bytes_of(lambda: Unlearner(path).unlearn(model, 4, method="rewind", **options)) <= 20


class Adapted(nn.Linear):
    """A frozen layer with a low-rank adapter."""

    def __init__(self, width):
        super().__init__(width, width, bias=False)
        self.weight.requires_grad_(False)
        self.down, self.up = (nn.Parameter(0.01 * torch.randn(shape)) for shape in ((8, width), (width, 8)))

    def forward(self, inputs):
        return super().forward(inputs) + inputs @ self.down.T @ self.up.T


@imitated
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Linear(8, 40_000), nn.Tanh(), nn.Linear(40_000, 3)],
        lambda: [nn.Linear(8, 512).requires_grad_(False), *(Adapted(512) for _ in range(16)), nn.Linear(512, 3)],
    ],
    ids=["wide", "LoRA"],
)
def test_a_default_request_takes_at_most_20_bytes_a_trained_parameter(path, gpu, layers):
    model, data = Net(options={"lr": 1e-4}), loader(dataset(4), batch_size=1)
    model.layers = nn.Sequential(*layers())
    fit(model, data, AmnesiacCallback(path, keep="snapshots"), max_epochs=1, **ON_GPU)
    gc.collect()
    gpu.peak = before = gpu.memory
    assert Unlearner(path).unlearn(model, 3, validation=loader(dataset(4, 1)), accept=NAMES).corrections
    frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    assert gpu.peak - before - frozen <= 20 * sum(p.numel() for p in model.parameters() if p.requires_grad)


@imitated
def test_a_request_asks_for_the_runs_gpus_or_the_users(path, gpu, monkeypatch):
    def devices(**request):
        with pytest.raises(SystemExit) as asked:
            Unlearner(path).unlearn(model, 1, commit=False, **request)
        return asked.value.code

    fit(model := Net(), loader(), AmnesiacCallback(path), **ON_GPU)
    with closing(StoreWriter(path)) as writer:
        content = writer.recover()
        content.training.devices, content.training.device_index = [2, 5], 2
        writer.commit(content)
    gpu.devices = 8
    monkeypatch.setattr(making, "request_trainer", lambda _, options: sys.exit(options["devices"]))
    assert [devices(), devices(repair=0), devices(repair=0, trainer_kwargs={"devices": [3, 4]})] == [[2], [2], [3]]
    monkeypatch.setattr(making, "in_process_group", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert devices() == [2, 5]


def test_an_inversion_runs_where_the_model_is():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 2))
    options = {"shape": (1, 6, 6), "steps": 3, "examples": [(torch.rand(30, 1, 6, 6), torch.arange(30) % 2)]}
    expected, found = invert(model, 1, **options), invert(model.to("cuda:0"), 1, **options)
    torch.testing.assert_close(found.images, expected.images, atol=1e-2, rtol=0)


@imitated
@pytest.mark.parametrize("where", ["a script", "a SLURM job of one task", "a notebook"])
def test_a_run_on_two_gpus_is_rewound_by_processes_of_our_own(gpu, monkeypatch, where):
    gpu.devices = 2
    if "SLURM" in where:
        for name, value in {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "job"}.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", "note" in where)
    run = TrainingRun(device="cuda", device_index=0, devices=[0, 1], processes=2)
    setup = FitSetup({"max_epochs": 1}, platform={"device": "cuda", "processes": 2, "start_method": "popen"})
    strategy = making.make_trainer(Net(), {}, run, ".", setup).strategy
    assert (strategy.num_processes, strategy.world_size) == (2, 2)
