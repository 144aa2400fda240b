import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, AmnesiaError, ForgettingMetrics, Unlearner
from tests.kit import Net, assert_same, dataset, fit, loader, weights


def sets():
    return loader(Subset(dataset(), range(5)), batch_size=3), loader(Subset(dataset(), range(5, 48)))


def by_hand(model):
    values = {}
    for name, rows in (("forget", slice(5)), ("retain", slice(5, 48))):
        inputs, labels, _ = dataset()[rows]
        values[f"{name}_accuracy"] = float((model(inputs).argmax(1) == labels).float().mean())
        values[f"{name}_loss"] = float(cross_entropy(model(inputs), labels).detach())
    return values


@pytest.mark.parametrize("method", ["amnesiac", "relabel"])
@pytest.mark.parametrize("new_process", [False, True])
def test_training_and_unlearning_share_their_tensorboard_curves(path, tmp_path, new_process, method):
    model, metrics, logger = Net(), ForgettingMetrics(*sets()), TensorBoardLogger(tmp_path)
    fit(model, loader(), AmnesiacCallback(path), metrics, logger=logger)
    before = by_hand(model)
    if new_process:
        state, model, metrics = model.state_dict(), Net(), ForgettingMetrics(*sets())
        model.load_state_dict(state)
    receipt = Unlearner(path).unlearn(model, range(5), data=loader(), metrics=metrics, method=method, accept="retained")
    steps = receipt.corrections or receipt.repair_steps
    assert receipt.metrics == {"before": pytest.approx(before), "after": pytest.approx(by_hand(model))}
    events = EventAccumulator(logger.log_dir).Reload()
    for name, after in by_hand(model).items():
        curve = events.Scalars(f"amnesia/{name}")
        assert [point.step for point in curve] == [6, 12, *range(12, 12 + steps, round(steps / 4)), 12 + steps]
        assert [curve[1].value, curve[2].value, curve[-1].value] == pytest.approx([before[name], before[name], after])
    logged = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"] if tag.startswith("amnesia_checks/")}
    after = logged["amnesia_checks/retained/after"]
    assert (after.step, after.value) == (12 + steps, pytest.approx(receipt.checks["retained"].after))
    assert "amnesia_checks/validation/passed" not in logged  # it can't tell


def test_measuring_leaves_training_alone(tmp_path):
    def train(measured):
        model, generator = Net(), torch.Generator().manual_seed(0)
        model.layers.insert(1, torch.nn.Dropout())
        model.layers.insert(1, torch.nn.BatchNorm1d(12).eval())
        data = loader(generator=generator)
        callbacks = [ForgettingMetrics(sets()[0], data, every_n_steps=2)] * measured
        fit(model, data, *callbacks, logger=TensorBoardLogger(tmp_path))
        assert [layer.training for layer in model.layers] == [True, False, True, True, True]
        return model

    assert_same(train(True), weights(train(False)))


def test_unusual_batches_need_a_function():
    batches = [{"x": dataset().tensors[0], "y": torch.zeros(48, 3)}]
    with pytest.raises(AmnesiaError, match="`predict`"):
        ForgettingMetrics(batches, batches).evaluate(Net())
    metrics = ForgettingMetrics(batches, batches, predict=lambda model, batch: (model(batch["x"]), batch["y"]))
    loss = float(Net()(batches[0]["x"]).detach().square().mean())
    assert metrics.evaluate(Net()) == pytest.approx({"forget_loss": loss, "retain_loss": loss})
    with pytest.raises(AmnesiaError, match="`forget` loader gave no batch"):
        ForgettingMetrics([], batches).evaluate(Net())
