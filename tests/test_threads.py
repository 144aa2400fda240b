"""Exactness with more than one torch thread. All other tests use one, and the count changes how sums are rounded."""

import os

import pytest
import torch

from lightning_amnesia import AmnesiacCallback, Unlearner
from tests.kit import Net, assert_same, dataset, fit, loader, weights

SAMPLE = 41
WIDTH = 8192  # torch splits only large operations among its threads


class Normalised(Net):
    def forward(self, inputs):
        hidden = self.layers[:2](inputs)
        return self.layers[2](hidden / hidden.square().sum().sqrt())  # each thread adds up a part of this sum


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def record(path, data):
    model = Normalised(width=WIDTH)
    fit(model, loader(data), AmnesiacCallback(path), max_epochs=1)
    return model


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
@pytest.mark.filterwarnings("ignore:The check '")
def test_a_rewind_is_bitwise_and_twins_end_identical(tmp_path, two_threads):
    changed = dataset()
    changed.tensors[0][SAMPLE] += 3
    model = record(tmp_path / "one", dataset())
    twin = record(tmp_path / "twin", changed)
    assert not torch.equal(model.layers[0].weight, twin.layers[0].weight)

    options = {"method": "rewind", "accept": ("forgetting", "retained"), "progress": False}
    receipt = Unlearner(tmp_path / "one").unlearn(model, SAMPLE, **options)
    torch.set_num_threads(1)  # the replay must take the count from the record, and then put this one back
    twins_receipt = Unlearner(tmp_path / "twin").unlearn(twin, SAMPLE, **options)

    assert torch.get_num_threads() == 1
    for verification in (receipt.verification, twins_receipt.verification):
        assert (verification.level, verification.reasons) == ("bitwise", [])
        assert verification.steps > 0
    assert_same(model, weights(twin))
