import pytest
import torch

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, Unlearner
from tests.kit import At, Net, assert_close, check_exact, fit, loader, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_GPU = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_steps_are_exact_with_pinned_loaders(path, precision):
    check_exact(path, Net, lambda: loader(pin_memory=True, num_workers=2), precision=precision, **ON_GPU)


@pytest.mark.parametrize(("codec", "tolerance"), [("float32", 1e-5), ("int8", 5e-3), ("int4", 8e-2)])
@pytest.mark.parametrize("fused", [False, True])
def test_rows_quantised_on_the_device_sum_to_the_whole_change(path, codec, tolerance, fused, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.store.segments.BUFFER_BYTES", 1)  # every pinned buffer is reused
    model = Net("AdamW", {"fused": fused})
    fit(model, loader(), AmnesiacCallback(path, codec=codec), **ON_GPU)
    Unlearner(path).unlearn(model.cuda(), range(48), repair=0, strength=1)
    assert_close(model, weights(Net()), tolerance)


@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_repair_runs_on_the_gpu_and_the_model_comes_back(path, keep):
    model, devices = Net(), []
    fit(model, loader(), AmnesiacCallback(path, keep=keep), **ON_GPU)
    watcher = At(1, lambda _, module: devices.append(module.device.type))
    Unlearner(path).unlearn(model, 3, trainer_kwargs={"callbacks": [watcher]})
    assert (devices, model.device.type) == (["cuda"], "cpu")
    DeltaStore(path).verify()


def test_the_guard_notices_a_change_without_waiting_for_it(path):
    with pytest.warns(AmnesiaWarning, match="Something other than"):
        fit(Net(), loader(), AmnesiacCallback(path), At(3, lambda _, m: m.layers[0].weight.data.mul_(0.9)), **ON_GPU)
