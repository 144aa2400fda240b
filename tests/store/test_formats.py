"""A store written by any release opens, whole, in every later one."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_amnesia import DeltaStore, Unlearner
from lightning_amnesia.store.format import VERSION
from tests.fixtures.make_stores import IDS, STORES, data, describe
from tests.kit import Net, reports_checks

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
@reports_checks
def test_an_old_store_reads_as_it_did_and_takes_a_request(path, version, name):
    shutil.copytree(FIXTURES / f"format-{version}" / name, path)
    DeltaStore(path).verify()
    assert DeltaStore(path).summary()["format"] == version
    found, expected = describe(path), torch.load(FIXTURES / f"format-{version}" / f"{name}.pt")
    torch.testing.assert_close(found.pop("deltas"), expected.pop("deltas"))
    damped = name == "snapshots" and 1 < version < 5  # those releases damped the gradients of scrubbed snapshots
    torch.testing.assert_close(found.pop("unlearned"), expected.pop("unlearned"), rtol=0, atol=0.02 if damped else 1e-5)
    assert found == expected
    model, ids = Net.load_from_checkpoint(DeltaStore(path).checkpoint), IDS if name == "int8" else range(16)
    assert Unlearner(path).unlearn(model, ids[9], data=data(), sample_ids=ids).number == 2
    DeltaStore(path).verify()
    assert DeltaStore(path).summary()["format"] == VERSION
