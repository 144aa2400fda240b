"""A request must never train on its own samples, however the data has changed since."""

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import Subset, TensorDataset, default_collate, random_split

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
from lightning_amnesia.cli import main
from tests.kit import Net, Seen, check_exact, dataset, exact, fit, loader


def reordered(size=48):
    return TensorDataset(*(tensor.flip(0) for tensor in dataset(size).tensors))


@pytest.mark.parametrize(
    ("batch_size", "today"),
    [(48, reordered), (None, reordered), (8, lambda: Subset(reordered(), range(0, 48, 2)))],
    ids=["every batch holds a forgotten sample", "no batches", "another split"],
)
def test_reordered_rows_are_noticed(path, batch_size, today):
    model = Net()
    fit(model, loader(batch_size=batch_size), exact(path))
    with pytest.raises(RequestError, match="positions have shifted"):
        Unlearner(path).unlearn(model, [1, 2], data=loader(today(), batch_size=batch_size))


def test_ids_in_the_wrong_order_are_noticed_and_new_preprocessing_can_be_accepted(path):
    model = Net()
    fit(model, loader(), exact(path, sample_ids=range(48)))
    with pytest.raises(RequestError, match="in the order of the rows"):
        Unlearner(path).unlearn(model, 1, data=loader(reordered()), sample_ids=range(48))
    with pytest.raises(SetupError, match="not those that were trained on"):
        fit(model, loader(reordered()), exact(path, sample_ids=range(48)))
    scaled = loader(TensorDataset(2 * dataset().tensors[0], *dataset().tensors[1:]))
    Unlearner(path).unlearn(model, 1, data=scaled, sample_ids=range(48), check_data=False)
    assert DeltaStore(path).forgotten == [1]


def test_the_receipt_says_when_nothing_could_be_compared(path):
    model = Net()
    fit(model, loader(), exact(path))
    assert "we trusted that positions" in str(Unlearner(path).unlearn(model, 1, check_data=False))


def test_batch_ids_of_another_type_are_refused(path):
    def named(items):
        *fields, ids = default_collate(items)
        return [*fields, [str(key) for key in ids.tolist()]]

    model = Net()
    fit(model, loader(), exact(path, ids_from_batch=2))
    with pytest.raises(RequestError, match="knows none of the ids"):
        Unlearner(path).unlearn(model, 5, data=loader(collate_fn=named))


class Curriculum(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.indices = [index + 24 * trainer.current_epoch for index in range(24)]


def test_a_subset_whose_indices_change(tmp_path):
    check_exact(tmp_path / "a", Net, lambda: loader(Subset(dataset(), range(24))), extra=lambda: [Curriculum()])
    check_exact(
        tmp_path / "b", Net, lambda: loader(Subset(dataset(), range(24)), num_workers=1), extra=lambda: [Curriculum()]
    )


class Splitting(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.validation = random_split(dataset(), [36, 12])

    def train_dataloader(self):
        return loader(self.train)


@pytest.mark.parametrize("new_process", [False, True])
def test_an_unseeded_split_leaks_no_validation_sample_into_the_repair(path, new_process):
    model, data, seen = Net(), Splitting(), Seen()
    fit(model, data, exact(path))
    trained, options = list(data.train.indices), {"repair": 2, "trainer_kwargs": {"callbacks": [seen]}}
    Unlearner(path).unlearn(model, trained[0], data=Splitting() if new_process else data, **options)
    assert set(seen.ids) == set(trained[1:])


def test_a_module_that_uses_its_logger_and_was_tested_since(path, tmp_path):
    class Logging(Net):
        def on_train_epoch_end(self):
            self.logger.experiment.add_scalar("epoch", 1)

        def test_step(self, batch, batch_idx):
            pass

    model = Logging()
    fit(model, loader(), exact(path), logger=TensorBoardLogger(tmp_path)).test(model, loader(), verbose=False)
    assert Unlearner(path).unlearn(model, 1).repair_steps == 12


def test_retraining_is_as_long_as_the_run_and_has_its_validation(path):
    class Plateau(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val", self(batch[0]).mean())

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val"}

    model = Plateau()
    trainer = L.Trainer(callbacks=[exact(path)], max_epochs=4, limit_train_batches=3, logger=False, accelerator="cpu")
    trainer.fit(model, loader(shuffle=False), loader())
    assert Unlearner(path).unlearn(model, 1, method="retrain", model_factory=Plateau).repair_steps == 12


def test_later_training_and_the_users_own_files_are_not_lost(path):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path))
    (path / "unlearned-2026-12-25.ckpt").write_text("mine")
    checkpoint = Unlearner(path).unlearn(model, 47).checkpoint
    fit(model, loader(Subset(dataset(), range(40))), AmnesiacCallback(path))
    assert main(["forget", str(path), "1", "--model", "tests.kit:Net", "--data", "tests.kit:loader", "--yes"]) == 0
    assert (DeltaStore(path).receipts()[1].total_steps, DeltaStore(path).checkpoint) == (12 + 10, checkpoint)
    assert (path / "unlearned-2026-12-25.ckpt").read_text() == "mine"
