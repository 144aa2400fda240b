"""Rows that have moved or changed are refused by name. Augmentation is neither."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner, track
from lightning_amnesia.store.fingerprints import Fingerprints
from tests.kit import Net, dataset, fit, loader

ANY = {"accept": ("forgetting", "retained"), "progress": False}
IDS = [f"r{row}" for row in range(200)]


class Stored(Dataset):
    epoch = 0

    def __init__(self, augment=lambda self, x, index: x, rows=range(200)):
        (self.x, self.y, _), self.augment = dataset(200)[list(rows)], augment

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.augment(self, self.x[index], index), self.y[index], index


class Hidden(Stored):
    """Its rows are where we cannot see them, as in files."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.tensors = x, y = self.x, self.y
        self.read, self.size = lambda index: (x[index], y[index]), len(y)
        self.edit = lambda: (x, y)
        del self.x, self.y, self.tensors

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x, y = self.read(index)
        return self.augment(self, x, index), y


class SetsEpoch(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.train_dataloader.dataset.epoch = trainer.current_epoch + 1


AUGMENTATIONS = {
    "rare": lambda self, x, index: x + (random.random() < 0.01),
    "by epoch": lambda self, x, index: x + (self.epoch > 0),
    "by row": lambda self, x, index: x + np.random.default_rng([index, self.epoch]).random(),
}


@pytest.mark.parametrize("kind", [Stored, Hidden])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_is_no_mismatch(path, kind, name):
    random.seed(0)
    data = loader(track(kind(AUGMENTATIONS[name])), batch_size=20)
    fit(model := Net(), data, AmnesiacCallback(path), SetsEpoch(), max_epochs=1)
    assert Unlearner(path).unlearn(model, range(20), data=data, **ANY).warning_codes.count("data-unchecked") == 0
    with pytest.raises(RequestError, match="not those that were trained on"):
        Unlearner(path).unlearn(model, 30, data=loader(track(kind(AUGMENTATIONS[name], range(199, -1, -1)))))


@pytest.mark.parametrize("kind", [Stored, Hidden])
@pytest.mark.parametrize(("row", "field"), [(17, 0), (17, 1), (151, 0)], ids=["named", "its label", "another"])
def test_a_changed_row_is_refused_by_name(path, kind, row, field):
    base = kind()
    fit(model := Net(), data := loader(track(base, IDS), batch_size=50), AmnesiacCallback(path), max_epochs=1)
    column = (base.edit() if kind is Hidden else (base.x, base.y))[field]
    column[row] = (column[row] + 1) % 3
    with pytest.raises(RequestError, match=f"samples 'r{row}' are not those"):
        Unlearner(path).unlearn(model, "r17", data=data, method="rewind")
    fit(model, data, AmnesiacCallback(path), max_epochs=1)  # a fit may meet an edited row
    assert Unlearner(path).unlearn(model, "r17", data=data, **ANY).samples == ["r17"]


def test_rows_may_be_deleted_and_reordered_under_their_ids(path):
    by_row, left = AUGMENTATIONS["by row"], [row for row in range(199, -1, -1) if row % 50]
    fit(model := Net(), loader(track(Stored(by_row), IDS), batch_size=50), AmnesiacCallback(path), max_epochs=1)
    today = loader(track(Stored(by_row, left), [IDS[row] for row in left]), batch_size=50)
    assert Unlearner(path).unlearn(model, "r17", data=today, **ANY).samples == ["r17"]
    swapped = Stored(by_row, [*range(150), 151, 150, *range(152, 200)])
    callback = AmnesiacCallback(path)
    with pytest.raises(SetupError, match="'r150', 'r151' are not those"):
        fit(model, loader(callback.retained(track(swapped, IDS)), batch_size=50), callback)


def test_a_forgotten_samples_fingerprint_is_erased(path):
    def fingerprints():
        return Fingerprints(path, DeltaStore(path).manifest.fingerprints).of(np.arange(48))

    fit(model := Net(), loader(), AmnesiacCallback(path))
    before = fingerprints()
    assert before.all()
    Unlearner(path).unlearn(model, 5, repair=0)
    assert np.array_equal(fingerprints(), before * (np.arange(48) != 5)[:, None])
    assert not any(before[5].tobytes() in file.read_bytes() for file in path.iterdir())


def test_files_are_known_by_their_content_wherever_they_lie(tmp_path):
    class Files(Dataset):
        def __init__(self, folder):
            self.files = [folder / f"{row}.pt" for row in range(16)]

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return torch.load(self.files[index]) + torch.randn(8), index % 3

    (folder := tmp_path / "old").mkdir()
    for row in range(16):
        torch.save(torch.randn(8), folder / f"{row}.pt")
    fit(model := Net(), loader(Files(folder)), AmnesiacCallback("store"))
    folder = folder.rename(tmp_path / "new")
    Unlearner("store").unlearn(model, 1, data=loader(Files(folder)), **ANY)
    torch.save(torch.randn(8), folder / "2.pt")
    with pytest.raises(RequestError, match="samples 2 are not those"):
        Unlearner("store").unlearn(model, 2, data=loader(Files(folder)))
