"""The store names the rows that were really read, and a request never reads the forgotten ones."""

import functools
import pickle
import random
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner, track
from lightning_amnesia.internals import reads
from lightning_amnesia.samples.reader import Reader
from tests import warm
from tests.kit import Net, Seen, Witness, assert_same, dataset, fit, reloaded, weights
from tests.samples import wrappers
from tests.samples.wrappers import (
    LAYERS,
    Base,
    Caches,
    InBatches,
    Mixup,
    PartnerFirst,
    Reversed,
    Wrapper,
    collate,
    part,
)

ANY = {"accept": ("forgetting", "retained"), "progress": False}


def loader(data, **options):
    return DataLoader(data, 8, shuffle=True, collate_fn=collate, **options)


def trained(path, data, name=int, epochs=2, **options):
    """The store must hold the rows that the batches themselves list."""
    random.seed(0)
    fit(model := Net(), data, AmnesiacCallback(path, **options), witness := Witness(), max_epochs=epochs)
    store = DeltaStore(path)
    assert len(store) == len(witness.steps)
    for step, (held, _) in enumerate(witness.steps):
        assert set(store.samples_of(step)) == set(map(name, held))
    return model, witness.steps[1][0][-1]


def forget(path, model, row, name=int, **options):
    options |= {} if "method" in options else {"repair": 1}  # only a fit shows its batches to callbacks
    receipt = Unlearner(path).unlearn(model, name(row), trainer_kwargs={"callbacks": [seen := Seen()]}, **ANY | options)
    assert seen.ids
    assert row not in seen.ids
    return receipt


@pytest.mark.parametrize("seed", range(12))
def test_wrappers_nested_at_random(tmp_path, seed):
    chance = random.Random(seed)
    layers, kind, name = (
        chance.choices(LAYERS, k=chance.randint(1, 3)),
        chance.choice([Base, InBatches]),
        "row-{}".format,
    )
    name = name if seed % 2 else int

    def make(changed=None):
        base = kind(24)
        if changed is not None:
            base.x[changed] *= -3
        data = track(base, ids=map(name, range(24))) if seed % 2 else base
        for layer in layers:
            data = layer(data)
        return loader(data)

    model, row = trained(tmp_path / "one", make(), name)
    if seed % 3 == 0:
        forget(tmp_path / "one", model, row, name)
        return
    twin, _ = trained(tmp_path / "twin", make(changed=row), name)
    assert forget(tmp_path / "one", model, row, name, method="rewind").verification.reasons == []
    forget(tmp_path / "twin", twin, row, name, method="rewind")
    assert_same(model, weights(twin))


@pytest.mark.parametrize("workers", [{}, {"persistent_workers": True}, {"multiprocessing_context": "forkserver"}])
def test_ids_travel_out_of_workers(path, workers):
    if "multiprocessing_context" in workers:  # it pickles the dataset, as "spawn" does
        workers = {"multiprocessing_context": warm.context()}
    data = loader(Mixup(part(track(Base(), groups=[row // 2 for row in range(48)]))), num_workers=1, **workers)
    model, row = trained(path, data)
    forget(path, model, row, method="rewind")
    assert len(next(iter(data))) == 3


def test_a_worker_that_gets_a_pickle_notes_the_reads_of_a_tracked_list(path):
    rows = track([Base()[row] for row in range(48)], ids=range(48))
    model, row = trained(path, loader(Mixup(rows), num_workers=1, multiprocessing_context=warm.context()), epochs=1)
    forget(path, model, row, method="rewind")


def test_several_tracked_datasets(path):
    def make(ids):
        one, other = track(Base(20), ids=ids and range(20)), track(Base(28, 20, 1), ids=ids and range(20, 48))
        return loader(Mixup(ConcatDataset([part(one), Reversed(other)])))

    with pytest.raises(SetupError, match=r"several base datasets.*track\(dataset, ids"):
        trained(path, make(None))
    forget(path, *trained(path, make(True)), method="retrain")
    with pytest.raises(SetupError, match="beside a tracked dataset"):
        trained("other", loader(ConcatDataset([track(Base(20)), Base(28, 20)])))


@pytest.mark.parametrize("wrap", [Caches, PartnerFirst, lambda rows: Wrapper(Subset(list(rows.dataset), rows.indices))])
def test_a_wrapper_with_a_state_trains_as_without_the_callback_and_is_served(path, wrap):
    plain = Net()
    fit(plain, loader(wrap(part(Base()))))
    model, row = trained(path, loader(wrap(part(Base()))))
    assert_same(model, weights(plain))
    assert forget(path, model, row, method="rewind", data=loader(wrap(part(Base())))).exact


class CachesInAList(Wrapper):
    def __init__(self, inner):
        self.inner, self.kept = inner, [None] * len(inner)

    def __getitem__(self, index):
        if self.kept[index] is None:
            self.kept[index] = self.inner[index]
        return self.kept[index]


class CachesInLru(Wrapper):
    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return self.inner[index]


class CachesInFiles(Wrapper):
    def __getitem__(self, index):
        if not (file := Path(f"{index:d}.pt")).exists():
            torch.save(self.inner[index], file)
        return torch.load(file)


@pytest.mark.parametrize(
    ("wrap", "tracked"), [(Caches, False), (Caches, True), (CachesInAList, False), (CachesInLru, True)]
)
def test_a_filled_cache_is_served_as_a_new_one(path, wrap, tracked):
    def make():
        return loader(wrap(part(track(Base()) if tracked else Base())))

    model, row = trained(path, data := make())
    results = []
    for given in (data, loader(pickle.loads(pickle.dumps(data.dataset))), make()):
        twin = reloaded(model)
        assert forget(path, twin, row, method="rewind", data=given, commit=False).exact
        results.append(weights(twin))
        assert_same(twin, results[0])


def test_items_that_were_cached_before_the_fit_are_recorded(path):
    data = Caches(part(Base()))
    cached = {index: data[index] for index in (0, 7)}
    trained(path, loader(data))
    assert all(data.kept[index] is item for index, item in cached.items())


@pytest.mark.parametrize("emptied", [0, 38], ids=["full", "in part"])
def test_a_cache_that_cannot_be_set_aside_is_refused_in_any_process(path, emptied):
    model, row = trained(path, data := loader(CachesInFiles(part(Base()))))
    for given in (data, loader(CachesInFiles(part(Base())))):
        for index in range(emptied):
            Path(f"{index}.pt").unlink(missing_ok=True)
        with pytest.raises(RequestError, match=r"caches rows, track it instead: track\(CachesInFiles"):
            forget(path, model, row, data=given)
    rows = part(Base())
    forget(path, model, row, data=loader(track(CachesInFiles(rows), ids=rows.indices)), check_data=False)


def test_a_cache_of_mixed_items_is_refused(path):
    with pytest.raises(SetupError, match="caches mixed samples"):
        trained(path, loader(data := Caches(Mixup(Base()))))
    with pytest.raises(SetupError, match="caches rows"):
        trained("filled", loader(data))


def test_a_fetch_that_fails_leaves_no_listener():
    reader = Reader(loader(base := Base()))
    with pytest.raises(IndexError):
        reader.fetch([1000])
    assert type(base) is Base
    assert not reads._LISTENERS


def test_a_later_fit_mixes_no_forgotten_row_in(path):
    data = Mixup(track(Base()))
    model, row = trained(path, loader(data))
    forget(path, model, row)
    callback = AmnesiacCallback(path)
    fit(model, loader(callback.retained(data), num_workers=1), callback, seen := Seen(), max_epochs=4)
    assert set(seen.ids) == set(range(48)) - {row}
    with pytest.raises(SetupError, match=f"forgotten samples, {row}"):
        fit(model, loader(data), callback)


class ReadsAround(Wrapper):
    def __getitem__(self, index):
        return Base.__getitem__(self.inner.dataset, self.inner.indices[index])


class TwoSources(Wrapper):
    def __init__(self, inner):
        self.inner, self.other = inner, Base(seed=1)


@pytest.mark.parametrize("wrap", [ReadsAround, TwoSources])
def test_a_holder_that_cannot_be_followed_is_refused_with_the_line_to_add(path, wrap):
    with pytest.raises(SetupError, match=r"track\(dataset\)"):
        trained(path, loader(wrap(part(Base()))))
    rows = part(Base())
    forget(path, *trained(path, loader(track(wrap(rows), ids=rows.indices))))


def test_lists_may_go_with_a_wrappers_items(tmp_path):
    rows = part(Base())
    model, row = trained(tmp_path / "ids", loader(Wrapper(rows)), str, sample_ids=list(map(str, rows.indices)))
    forget(tmp_path / "ids", model, row, str)
    trained(tmp_path / "groups", loader(Wrapper(rows)), groups=[row // 2 for row in rows.indices])
    assert Unlearner(tmp_path / "groups").plan(groups=row // 2).samples == [
        r for r in sorted(rows.indices) if r // 2 == row // 2
    ]
    for name in ("groups", "sample_ids"):
        with pytest.raises(SetupError, match=f"`{name}` fit both"):
            trained(tmp_path / name.upper(), loader(Reversed(Base())), **{name: range(48)})


def test_a_store_that_counted_a_wrappers_positions_forgets_no_wrong_row(path):
    """The fixture's 16 rows, as a part of 20."""

    class Plain(Wrapper):
        def __getitem__(self, index):
            return self.inner[index]

    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-3/snapshots", path)
    base = torch.utils.data.TensorDataset(*(torch.cat([each[:4] + 1, each]) for each in dataset(16).tensors))
    model, data = (
        Net.load_from_checkpoint(DeltaStore(path).checkpoint),
        DataLoader(Plain(Subset(base, range(4, 20))), 4),
    )
    for options in ({}, {"method": "rewind"}):
        with pytest.raises(
            RequestError, match=r"Rows 13 of the base dataset are its samples 9.*sample_ids=range\(16\)"
        ):
            Unlearner(path).unlearn(model, 13, data=data, **options)
    with pytest.raises(RequestError, match="have moved or changed"):
        Unlearner(path).unlearn(model, 9, data=DataLoader(torch.utils.data.TensorDataset(*base[:16]), 4))
    forget(path, model, 9, data=data, sample_ids=range(16))


def test_a_tracked_dataset_is_the_dataset(path):
    class Table(Dataset):
        def __init__(self):
            self.frame = pandas.DataFrame({"key": [f"r{row}" for row in range(48)], "owner": [*"abcdef"] * 8})

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return torch.full((8,), index / 48), index % 3, [index]

    base = Base()
    tracked = track(base)
    tracked.transform = "new"
    assert (tracked.targets is base.targets, base.transform, len(tracked), tracked[3][2]) == (True, "new", 48, [3])
    for options, message in (
        ({"ids": range(3)}, "3 entries for 48"),
        ({"ids": [0] * 48}, "more than once"),
        ({"groups": "who"}, "no column 'who'"),
    ):
        with pytest.raises(SetupError, match=message):
            track(base, **options)
    trained(path, data := loader(wrappers.Closure(track(Table(), ids="key", groups="owner"))), "r{}".format)
    plan = Unlearner(path).plan(groups="b", data=data)
    assert {key: row[2] for key, row in plan.rows.items()} == {f"r{row}": [row] for row in range(1, 48, 6)}
    assert "row r7" in str(plan)
    assert plan.to_dict()["rows"][0][0] == "r1"
