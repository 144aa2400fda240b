"""What keeps large, sparse and long-lived stores small."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from lightning_amnesia.store import codecs, keys, registry
from tests.kit import At, Net, Witness, assert_close, assert_same, dataset, exact, fit, loader, reports_checks, weights
from tests.requests.test_embedding_rows import Factors, ratings
from tests.requests.weekly import Diary


@pytest.mark.parametrize("optimizer", ["SparseAdam", "Adagrad", "SGD"])
@pytest.mark.parametrize("options", [{}, {"watch": [3, 50]}])
@reports_checks
def test_a_sparse_table_is_stored_by_the_rows_that_moved(path, optimizer, options):
    model, witness = Factors("SparseAdam"), Witness()
    model.optimizer, model.users = optimizer, nn.Embedding(20_000, 24, sparse=True)
    fit(model, loader(ratings(), batch_size=24), exact(path, **options), witness, accumulate_grad_batches=2)
    assert sum(file.stat().st_size for file in path.glob("rows-*")) < model.users.weight.nbytes / 20
    expected = witness.without(model, [3, 50])
    Unlearner(path).unlearn(model, [3, 50], repair=0)
    assert_close(model, expected)
    DeltaStore(path).verify()


def test_packed_values_are_as_near_as_promised():
    values = torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    assert (codecs.unpack(codecs.pack_signed(values), 20_000) - values).abs().max() <= values.abs().max() / 65_000
    assert (codecs.unpack(codecs.pack_positive(values.exp()), 20_000) / values.exp() - 1).abs().max() < 0.02


@pytest.mark.parametrize(("epochs", "size"), [(10, 200), (1, 800)])
def test_a_snapshot_store_takes_at_most_fifteen_model_sizes(path, epochs, size, capsys):
    model, diary = Net(width=20_000), Diary()
    fit(model, loader(dataset(size), shuffle=False), AmnesiacCallback(path, keep="snapshots"), diary, max_epochs=epochs)
    found = DeltaStore(path).summary()["bytes"]
    assert found <= 15 * sum(p.nbytes for p in model.parameters())
    assert float(capsys.readouterr().out.split("take about ")[1].split(" MB")[0]) * 1e6 == pytest.approx(
        found, rel=0.05
    )
    if epochs == 1:
        Unlearner(path).unlearn(model, 790, method="rewind")
        assert_same(model, weights(diary.replay(Net(width=20_000), dataset(size), [790])))


def test_checkpoints_of_a_mostly_frozen_model_are_known_and_tell_bases_apart(path, tmp_path):
    model, saver = Net(width=300), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    model.layers[0].requires_grad_(False)
    unseen = At(14, lambda _, module: module.layers[0].weight.data[0, 1].add_(1))
    fit(model, loader(), AmnesiacCallback(path), saver, unseen, max_epochs=3, enable_checkpointing=True)
    early = Net.load_from_checkpoint(tmp_path / "epoch=0.ckpt")
    assert Unlearner(path).plan(1, model=early).total_steps == 6
    assert "other-state" in Unlearner(path).plan(1, model=model).warning_codes
    early.layers[0].weight.data[0, 1] += 1
    with pytest.raises(RequestError, match="does not know these weights"):
        Unlearner(path).plan(1, model=early)


@pytest.mark.parametrize("collide", [False, True])
def test_ids_and_groups_in_tables_are_those_of_plain_dictionaries(path, monkeypatch, collide):
    for owner, name, value in ((registry, "BULK", 10), (registry, "_SLICE", 7), (keys, "_MOST_INDEXES", 2)):
        monkeypatch.setattr(owner, name, value)
    if collide:
        monkeypatch.setattr(keys, "xxh3_64_intdigest", lambda data: sum(data) % 5)
    chance, model, order, groups = np.random.default_rng(0), Net(), {}, {}
    names = [*range(-20, 20), *map(str, range(20)), *(f"\u00e9{number}" for number in range(40))]
    for size, streamed in ((30, False), (8, False), (40, True), (9, True), (60, False)):
        ids = [names[place] for place in chance.permutation(len(names))[:size]]
        labels = [names[place] for place in chance.integers(30, 50, size)]
        options = {"sample_ids": ids, "groups": labels}
        if streamed:
            options = {"ids_from_batch": lambda batch, ids=ids: [ids[row] for row in batch[2].tolist()]}
        fit(
            model,
            loader(dataset(size), shuffle=False),
            AmnesiacCallback(path, check_data=False, **options),
            max_epochs=1,
        )
        for key, label in zip(ids, labels, strict=True):
            order.setdefault(key, len(order))
            if not streamed:
                groups.setdefault(label, set()).add(order[key])
        store = DeltaStore(path)
        assert (list(store.registry.all_ids()), dict(store.registry.groups)) == (list(order), groups)
        assert [key in store.registry for key in names] == [key in order for key in names]
        assert store.samples_of(len(store) - 1) == ids[(size - 1) // 8 * 8 :]
    assert list(path.glob("roster-*.h5"))
    store.verify()


def test_requests_do_not_pile_up_files(path):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path, keep="snapshots"), max_epochs=1)
    counts = []
    for sample in range(16):
        Unlearner(path).unlearn(model, sample, accept="retained")  # its accuracy is that of chance
        counts.append([len(list(path.glob(f"{kind}-*"))) for kind in ("index", "snapshot")])
    assert counts[-1] == counts[-3]
    DeltaStore(path).verify()
