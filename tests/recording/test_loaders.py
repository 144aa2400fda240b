"""Each set-up is trained with and without the callback, and the store is compared with the witness."""

import copy
import pickle
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

from lightning_amnesia import DeltaStore, RequestError, SetupError, Unlearner
from tests.kit import At, Net, Seen, Witness, assert_witnessed, check_exact, dataset, exact, fit, loader


def split():
    return random_split(dataset(), [0.8, 0.2], torch.Generator().manual_seed(1))


class ReusedList:
    def __iter__(self):
        batch = []
        for start in range(0, 48, 6):
            batch[:] = range(47 - start, 41 - start, -1)
            yield batch


def peeked():
    data = loader(num_workers=2, persistent_workers=True, generator=torch.Generator().manual_seed(0))
    next(iter(data))
    return data


def halves():
    whole = dataset()
    return ConcatDataset([Subset(whole, range(30, 48)), Subset(whole, range(35))])


class Reloading(L.LightningDataModule):
    def train_dataloader(self):
        return loader(Subset(dataset(), range(8 * self.trainer.current_epoch, 48)))


LOADERS = {
    "shuffled": (loader, {}),
    "ragged": (lambda: loader(batch_size=7), {}),
    "drop last": (lambda: loader(batch_size=7, drop_last=True), {}),
    "workers": (lambda: loader(num_workers=2), {}),
    "persistent workers": (lambda: loader(num_workers=2, persistent_workers=True), {"limit_train_batches": 4}),
    "workers already running": (peeked, {}),
    "weighted": (lambda: loader(shuffle=False, sampler=WeightedRandomSampler(torch.arange(48.0), 40)), {}),
    "unsized batch sampler": (lambda: DataLoader(dataset(), batch_sampler=ReusedList()), {}),
    "no batch size": (lambda: loader(batch_size=None), {"limit_train_batches": 10}),
    "sampler of batches": (
        lambda: DataLoader(dataset(), None, sampler=BatchSampler(RandomSampler(range(48)), 8, False)),
        {},
    ),
    "nested subsets": (lambda: loader(Subset(split()[0], torch.arange(1, 31))), {}),
    "concat": (lambda: loader(ConcatDataset([dataset(20), dataset(28, 1, first=20)])), {}),
    "overlapping subsets": (lambda: loader(halves()), {}),
    "reloading": (Reloading, {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3}),
    "limit": (loader, {"limit_train_batches": 0.5}),
    "overfit": (loader, {"overfit_batches": 2}),
    "accumulation": (lambda: loader(batch_size=7), {"accumulate_grad_batches": 3}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loader_is_recorded_completely_and_can_be_repaired_on(path, name):
    make, options = LOADERS[name]
    model, witness = check_exact(path, Net, make, **options)
    sample, seen = witness.steps[0][0][0], Seen()
    Unlearner(path).unlearn(model, sample, repair=2, trainer_kwargs={"callbacks": [seen]})
    assert seen.ids
    assert sample not in seen.ids
    store = DeltaStore(path)
    assert [key for step in range(len(witness.steps), len(store)) for key in store.samples_of(step)] == seen.ids


class SlowAtFirst(Dataset):
    rows = dataset()

    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(0.5 * (index == 0))
        return self.rows[index]


@pytest.mark.skipif("in_order" not in DataLoader.__init__.__code__.co_varnames, reason="needs torch 2.6")
def test_batches_out_of_order(path):
    witness = Witness()
    fit(Net(), loader(SlowAtFirst(), shuffle=False, num_workers=2, in_order=False), exact(path), witness, max_epochs=1)
    assert_witnessed(path, witness.steps)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_collate_that_gives_none(path, accumulate):
    def collate(items):
        return None if any(item[2] == 16 for item in items) else default_collate(items)

    def make():
        return loader(shuffle=False, collate_fn=collate)

    _, witness = check_exact(path, Net, make, accumulate_grad_batches=accumulate)
    if accumulate == 2:  # no zero_grad, so the window before enters again
        assert witness.steps[1][0] == [*range(16), *range(24, 32)]


def test_the_user_reads_the_loader_too_and_validates_on_it(path):
    class Validating(Net):
        def val_dataloader(self):
            return self.trainer.train_dataloader or loader()

        def validation_step(self, batch, batch_idx):
            self.log("val", self(batch[0]).mean())

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12  # makes the first iterator early
            return super().configure_optimizers()

    def extra():
        return [At(2, lambda trainer, _: list(trainer.train_dataloader))]

    check_exact(path, Validating, loader, extra=extra, val_check_interval=3)


class Both(Net):
    def training_step(self, batch, batch_idx):
        return sum(Net.training_step(self, part, batch_idx) for part in batch.values() if part is not None)

    def log(self, *_):
        pass


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_combined_loaders(path, mode):
    def make():
        return CombinedLoader({"a": loader(dataset(16)), "b": loader(dataset(32, 1, first=16))}, mode)

    with pytest.raises(SetupError, match=r"several base datasets.*48 ids"):
        fit(Both(), make(), exact(path))
    model, witness = check_exact(path, Both, make, callback={"sample_ids": range(48)})
    seen = Seen()
    Unlearner(path).unlearn(model, 3, repair=2, trainer_kwargs={"callbacks": [seen]})
    assert set(seen.ids) == {key for held, _ in witness.steps for key in held} - {3}


class Streamed(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = dataset()
        return (rows[i] for i in range(worker.id if worker else 0, 48, worker.num_workers if worker else 1))


class OwnIter(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


OPAQUE = {
    "IterableDataset": lambda: DataLoader(Streamed(), 8, num_workers=2),
    "own __iter__": lambda: OwnIter(dataset(), 8),
    "not a DataLoader": lambda: iter_only(),
}


def iter_only():
    class Batches:
        def __iter__(self):
            return iter(loader(shuffle=False))

    return Batches()


@pytest.mark.parametrize("reason", OPAQUE)
def test_opaque_loaders_are_refused_unless_the_ids_are_in_the_batch(path, reason):
    with pytest.raises(SetupError, match=f"{reason}.*ids_from_batch"):
        fit(Net(), OPAQUE[reason](), exact(path))
    options = {"ids_from_batch": 2, "groups": {5: "ann", 6: "ann", 7: "bob"}}
    trained, _ = check_exact(path, Net, OPAQUE[reason], callback=options)
    model, seen = Net(), Seen()
    model.load_state_dict(trained.state_dict())
    Unlearner(path).unlearn(model, groups="ann", data=OPAQUE[reason](), repair=1, trainer_kwargs={"callbacks": [seen]})
    assert set(seen.ids) == set(range(48)) - {5, 6}


def test_a_function_for_the_ids_is_needed_again_in_a_new_process(path):
    def names(batch):
        return [f"n{key}" for key in batch[2].tolist()]

    trained, _ = check_exact(path, Net, loader, read=names, callback={"ids_from_batch": names, "watch": None})
    model = copy.deepcopy(trained)
    with pytest.raises(RequestError, match="ids_from_batch"):
        Unlearner(path).unlearn(model, "n4", data=loader())
    assert Unlearner(path).unlearn(model, "n4", data=loader(), ids_from_batch=names).samples == ["n4"]


def test_a_reload_that_brings_other_rows_stops_the_run(path):
    class Changing(L.LightningDataModule):
        def train_dataloader(self):
            return loader(dataset(seed=self.trainer.current_epoch))

    with pytest.raises(SetupError, match="not the dataset that the store numbered"):
        fit(Net(), Changing(), exact(path), reload_dataloaders_every_n_epochs=1)
    assert len(DeltaStore(path)) == 6


def test_the_loader_can_be_copied_during_the_fit_and_is_left_as_it_was(path):
    data, copies = loader(), []
    before = set(vars(data))
    trainer = fit(Net(), data, exact(path), At(3, lambda *_: copies.append(pickle.loads(pickle.dumps(data)))))
    assert len(list(copies[0])) == 6
    assert set(vars(data)) == before
    assert not {"process_dataloader", "save_checkpoint"} & set(vars(trainer.strategy))


def test_if_lightning_stops_calling_our_hook_we_refuse(path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loops.fit_loop._process_dataloader", lambda *args: args[-1])
    with pytest.raises(SetupError, match="Cannot tell which samples"):
        fit(Net(), loader(), exact(path))
    assert len(DeltaStore(path)) == 0


def test_if_lightning_gains_a_hidden_buffer_we_refuse(path, monkeypatch):
    fetcher = L.pytorch.loops.fetchers._PrefetchDataFetcher
    original, waiting = fetcher.__next__, []

    def one_ahead(self):
        waiting.extend(original(self) for _ in range(2 - len(waiting)))
        return waiting.pop(0)

    monkeypatch.setattr(fetcher, "__next__", one_ahead)
    with pytest.raises(SetupError, match="Cannot tell which samples"):
        fit(Net(), loader(), exact(path))
    assert len(DeltaStore(path)) == 0
