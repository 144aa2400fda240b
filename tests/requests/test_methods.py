import pytest
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from tests.kit import Net, Seen, Witness, assert_close, assert_same, dataset, exact, fit, loader, weights


class Noting(Net):
    def training_step(self, batch, batch_idx):
        self.trained_on = getattr(self, "trained_on", []) + list(zip(batch[2].tolist(), batch[1].tolist(), strict=True))
        return super().training_step(batch, batch_idx)


def test_relabel_shows_copies_with_wrong_labels_and_keeps_no_row_of_them(path):
    data, model = dataset(), Noting()
    fit(model, loader(data), exact(path))
    model.trained_on = []
    Unlearner(path).unlearn(model, [3, 4], method="relabel", repair=2, copies=6)
    labels = dataset().tensors[1]
    assert torch.equal(data.tensors[1], labels)
    assert all((label == labels[key]) == (key not in (3, 4)) for key, label in model.trained_on)
    assert [sum(key == sample for key, _ in model.trained_on) for sample in (3, 4)] == [6, 6]
    assert len({label for key, label in model.trained_on if key == 3}) == 2
    store = DeltaStore(path)
    assert [store.has_delta(step) for step in range(36)] == [not {3, 4} & set(store.samples_of(s)) for s in range(36)]
    with pytest.raises(RequestError, match=r"left to subtract.*retrain"):
        Unlearner(path).unlearn(model, 3)


def test_relabel_removes_a_class_that_was_not_watched(path):
    inputs = dataset(300).tensors[0]
    labels = inputs[:, :3].argmax(1)
    model = Net()
    fit(
        model, loader(TensorDataset(inputs, labels), batch_size=16), exact(path, watch=[0], groups=labels), max_epochs=5
    )
    assert (model(inputs).argmax(1) == labels).float().mean() > 0.9
    Unlearner(path).unlearn(model, groups=2, method="relabel", repair=2)
    right = (model(inputs).argmax(1) == labels).float()
    assert right[labels == 2].mean() < 0.05 < 0.9 < right[labels != 2].mean()


def test_relabel_refuses_a_regression(path):
    class Regression(Net):
        def training_step(self, batch, batch_idx):
            return mse_loss(self(batch[0]), batch[1])

    model, inputs = Regression(), dataset().tensors[0]
    fit(model, loader(TensorDataset(inputs, inputs[:, :3])), exact(path))
    with pytest.raises(RequestError, match="integer class labels"):
        Unlearner(path).unlearn(model, 1, method="relabel")


def test_subtraction_may_follow_fine_tuning(path):
    model, witness, seen = Net(), Witness(), Seen()
    fit(model, loader(), exact(path), witness)
    receipt = Unlearner(path).unlearn(model, 3, method="finetune", trainer_kwargs={"callbacks": [seen]})
    assert (receipt.steps, receipt.erased_rows, receipt.remaining_rows) == ([], 0, 2)
    assert set(seen.ids) == set(range(48)) - {3}
    expected = witness.without(model, [3])
    assert Unlearner(path).unlearn(model, 3, repair=0).number == 2
    assert_close(model, expected)


@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_retrain_starts_again_without_any_forgotten_sample(path, keep):
    model, witness = Net(), Witness()
    fit(model, loader(), exact(path, keep=keep), max_epochs=3)
    Unlearner(path).unlearn(model, 3)
    old = {file.name for pattern in ("rows-*", "snapshot-*") for file in path.glob(pattern)}
    options = {"method": "retrain", "trainer_kwargs": {"callbacks": [witness]}}
    with pytest.raises(RequestError, match="returned the trained model"):
        Unlearner(path).unlearn(model, 4, model_factory=lambda: model, **options)
    receipt = Unlearner(path).unlearn(model, 4, model_factory=lambda: Net(seed=5), **options)
    assert receipt.repair_steps == len(DeltaStore(path)) == 18
    assert {key for held, _ in witness.steps for key in held} == set(range(48)) - {3, 4}
    assert_close(witness.without(model, range(48)), weights(Net(seed=5)))
    assert not old & {file.name for file in path.iterdir()}
    assert_same(Net.load_from_checkpoint(receipt.checkpoint), weights(model))
    twin = Net(seed=5)
    steps = DataLoader(dataset(), batch_sampler=[held for held, _ in witness.steps])
    fit(twin, steps, exact("twin", keep=keep), max_epochs=1)
    assert_close(model, weights(twin))
    before = weights(model)
    for store, each in ((path, model), ("twin", twin)):  # the new record serves as that of a plain fit does
        Unlearner(store).unlearn(each, 9, repair=0, strength=1, data=loader())
    assert_close(model, weights(twin))
    assert not torch.allclose(before["layers.0.weight"], weights(model)["layers.0.weight"], atol=1e-3)
    DeltaStore(path).verify()


def test_retrain_serves_weights_that_the_store_does_not_know(path):
    fit(Net(), loader(), AmnesiacCallback(path, watch=[0]))
    receipt = Unlearner(path).unlearn(Net(seed=9), 7, data=loader(), method="retrain", model_factory=Net)
    assert (receipt.number, DeltaStore(path).steps_of(7)) == (1, [])
