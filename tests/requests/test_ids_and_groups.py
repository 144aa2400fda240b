"""Samples that are named in a way that could be misread are read rightly, or refused."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from tests.kit import Net, dataset, fit, loader

ORDER = np.random.default_rng(0).permutation(48)
KEYS = [f"row-{row}" for row in range(48)]


@pytest.mark.parametrize(
    "options",
    [
        {"groups": pd.Series(ORDER // 4, ORDER)},
        {"groups": pd.Series(ORDER // 4, [KEYS[row] for row in ORDER]), "sample_ids": KEYS},
        {"groups": pd.Series(np.arange(48) // 4), "sample_ids": ORDER},
        {"groups": pd.Series(np.arange(48) // 4, ORDER), "sample_ids": pd.Series(range(48), ORDER)},
        {"groups": pd.Series(np.arange(48) // 4, 2 * ORDER)},
        {"groups": pd.DataFrame({"user": np.arange(48) // 4})},
    ],
    ids=["by position", "by id", "no index", "aligned", "left over from a filter", "a table"],
)
def test_groups_from_pandas(path, options):
    fit(Net(), loader(), AmnesiacCallback(path, **options), max_epochs=1)
    assert DeltaStore(path).registry.groups[2] == {8, 9, 10, 11}


def test_tables_and_masks(path):
    fit(Net(), loader(), AmnesiacCallback(path), max_epochs=1)
    plan, mask = Unlearner(path).plan, np.arange(48) == 17
    assert plan(pd.DataFrame([17, 42])).samples == plan(pd.Series([17, 42], [3, 4])).samples == [17, 42]
    assert plan(np.array([0, 1], np.uint8)).samples == [0, 1]
    for wrong in (mask.astype(np.uint8), torch.tensor(mask).byte(), mask.astype(int).tolist(), pd.Series(mask)):
        with pytest.raises(RequestError, match="mask"):
            plan(wrong)
    with pytest.raises(RequestError, match="2 columns"):
        plan(pd.DataFrame([[17, 42]]))
    with pytest.raises(RequestError, match="mask"):
        AmnesiacCallback(path, watch=mask.astype(np.uint8))
    with pytest.raises(RequestError, match="in another order"):
        AmnesiacCallback(path, groups=pd.DataFrame({"user": range(48)}).sample(frac=1, random_state=0)["user"])
    with pytest.raises(RequestError, match="Only a part of the index"):
        AmnesiacCallback(path, sample_ids=KEYS, groups=pd.Series(0, ["other", *KEYS[1:]]))


class Graphs:
    """As PyG's: a private store, and fields that do not have a row per sample."""

    def __init__(self, rows):
        inputs, labels, _ = default_collate(rows)
        self._store = {"nodes": inputs.flatten(), "labels": labels[None]}

    def parts(self):
        return self._store["nodes"].view(-1, 8), self._store["labels"][0]


@dataclass(slots=True)
class Texts:
    lines: list

    def parts(self):
        values = torch.tensor([[float(word) for word in line.split()] for line in self.lines])
        return values[:, :8], values[:, 8].long()


def texts(rows):
    return Texts([" ".join(map(str, [*inputs.tolist(), int(label)])) for inputs, label, _ in rows])


@pytest.mark.parametrize("collate", [Graphs, texts])
def test_reshuffled_data_is_refused_when_batches_are_objects(path, collate):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self(batch.parts()[0]), batch.parts()[1])

    model = Model()
    fit(model, loader(collate_fn=collate), AmnesiacCallback(path))
    for sample in (3, 4):
        with pytest.raises(RequestError, match="have moved or changed"):
            Unlearner(path).unlearn(model, sample, data=loader(TensorDataset(*dataset()[ORDER]), collate_fn=collate))
        assert "data-unchecked" not in Unlearner(path).unlearn(model, sample).warning_codes
