"""A request's data behaves as the training's did."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler, random_split

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
from tests.kit import Net, Seen, assert_same, dataset, fit, loader, reloaded, weights

ANY = {"accept": ("forgetting", "retained", "validation"), "progress": False}


class Normalising(L.LightningDataModule):
    def train_dataloader(self):
        inputs, *rest = dataset().tensors
        return loader(TensorDataset(inputs + 128, *rest))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - 128, *batch[1:]


def test_the_datamodules_hooks_apply_to_its_loader(path):
    fit(model := Net(), data := Normalising(), AmnesiacCallback(path))
    with pytest.raises(RequestError, match=r"Normalising\.on_after_batch_transfer.*Pass the DataModule"):
        Unlearner(path).unlearn(reloaded(model), 3, data=data.train_dataloader())
    largest = []
    with model.register_forward_pre_hook(lambda _, inputs: largest.append(float(inputs[0].max()))):
        Unlearner(path).unlearn(model, 3, data=data.train_dataloader(), **ANY)
    assert 0 < max(largest) < 10
    assert Unlearner(path).unlearn(model, 4, data=data.train_dataloader(), method="rewind", **ANY).exact


@pytest.mark.parametrize("method", ["finetune", "rewind", "retrain"])
def test_hooks_find_the_users_sampler(path, method):
    sampler = WeightedRandomSampler(torch.ones(48), 48)

    class Looks(Net):
        def on_train_epoch_start(self):
            given = self.trainer.train_dataloader
            assert given.sampler is given.batch_sampler.sampler is sampler
            assert (given.batch_size, given.purpose) == (8, "training")

    data = DataLoader(dataset(), 8, sampler=sampler)
    data.purpose = "training"
    fit(model := Looks(), data, AmnesiacCallback(path))
    sample = DeltaStore(path).samples_of(0)[0]
    assert Unlearner(path).unlearn(model, sample, method=method, **ANY).repair_steps


class Scaled(Dataset):
    def __init__(self):
        self.rows, self.scale = dataset(), 1.0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        inputs, *rest = self.rows[index]
        return inputs * self.scale, *rest


class Phases(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.temperature = 1.0
        self.register_buffer("gain", torch.ones(3))
        self.layers[0].requires_grad_(False)

    def forward(self, inputs):
        return super().forward(inputs) * self.gain / self.temperature

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[2].parameters(), 0.02)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.temperature *= 0.5
            self.gain.mul_(0.75)
            self.trainer.train_dataloader.dataset.scale *= 2
            self.trainer.optimizers[0].add_param_group({"params": self.layers[0].requires_grad_().parameters()})


@pytest.mark.parametrize("new_process", [False, True])
@pytest.mark.parametrize("method", ["finetune", "rewind"])
def test_a_hook_of_one_epoch_acts_once(path, method, new_process):
    fit(model := Phases(), data := loader(Scaled()), AmnesiacCallback(path))
    model, data = (reloaded(model), loader(Scaled())) if new_process else (model, data)
    found, scale = Seen(lambda batch: [float((batch[0][0] / dataset()[batch[2][0]][0]).mean())]), data.dataset.scale
    receipt = Unlearner(path).unlearn(model, 3, data=data, method=method, trainer_kwargs={"callbacks": [found]}, **ANY)
    assert (model.temperature, model.gain.tolist(), data.dataset.scale) == (0.5, [0.75] * 3, scale)
    assert found.ids[-1] == 2 * scale  # a dataset that training has changed meets the hook again
    assert not receipt.exact  # a hook has changed `gain`


class Splitting(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.held = random_split(dataset(), [32, 16])

    def train_dataloader(self):
        return loader(self.train)

    def val_dataloader(self):
        return loader(self.held, shuffle=False)


def test_a_new_split_is_put_back(path):
    fit(model := Net(), old := Splitting(), AmnesiacCallback(path))
    twin, sample, options = reloaded(model), old.train.indices[0], ANY | {"method": "rewind"}
    first = Unlearner(path).unlearn(model, sample, commit=False, **options)
    torch.manual_seed(5)
    receipt = Unlearner(path).unlearn(twin, sample, data=Splitting(), **options)
    assert (receipt.warning_codes, receipt.skipped_samples, receipt.exact) == (["new-split"], 0, True)
    assert receipt.validation == pytest.approx(first.validation)
    assert_same(twin, weights(model))


def labelled(path, groups):
    return AmnesiacCallback(path, groups=groups, sample_ids=range(len(groups)))


def test_unicode_forms_are_one_person(path):
    groups = ["Jos\u00e9"] * 2 + ["other"] * 44 + ["Jose\u0301"] * 2
    fit(model := Net(), loader(), labelled(path, groups))
    assert Unlearner(path).unlearn(model, groups="Jose\u0301", repair=0).samples == [0, 1, 46, 47]
    assert labelled(path, [*groups, "Jose\u0301", "other"]).retained(dataset(50)).indices == [*range(2, 46), 49]
    assert "4 training samples" in Unlearner(path).certificate("page.html", group="Jos\u00e9").read_text()


@pytest.mark.parametrize("bulk", [False, True])
def test_names_that_differ_in_case_or_spaces_get_a_message(path, bulk, monkeypatch):
    if bulk:
        monkeypatch.setattr("lightning_amnesia.store.registry.BULK", 4)
    groups = ["Ann", "ann ", "Émile", "émile"] + ["other"] * 44
    fit(model := Net(), loader(), labelled(path, groups))
    assert "like-names" in Unlearner(path).plan(groups="Émile").warning_codes
    with pytest.raises(RequestError, match=r"also has 'ann '.*name it too"):
        Unlearner(path).unlearn(model, groups="Ann", repair=0)
    Unlearner(path).unlearn(model, groups="Ann", repair=0, accept="like-names")
    later, grown = (
        labelled(path, [*groups, "ANN"]),
        TensorDataset(*(torch.cat([t, t[:1] * 0]) for t in dataset().tensors)),
    )
    assert later.retained(grown).indices == list(range(1, 48))
    with pytest.raises(SetupError, match=r"forgotten samples, 48.*like name"):
        fit(model, loader(torch.utils.data.Subset(grown, [48, 5])), later)
    Unlearner(path).readmit("ANN")
    assert later.retained(grown).indices == list(range(1, 49))
