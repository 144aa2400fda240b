"""A store written by any release opens, whole, in every later one."""

import copy
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_amnesia import DeltaStore, Unlearner
from lightning_amnesia.store.format import VERSION
from tests.fixtures import stateful
from tests.fixtures.make_stores import IDS, STORES, data, describe
from tests.kit import Net, contents, reports_checks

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


def test_format_4_loses_its_attributes_values_and_keeps_what_a_rewind_needs(path):
    shutil.copytree(FIXTURES / "format-4" / "stateful", path)
    assert any(stateful.KEY.encode() in content for content in contents(path).values())
    model = stateful.Stateful()
    model.load_state_dict(torch.load(FIXTURES / "format-4" / "stateful.pt"))
    request = partial(
        Unlearner(path).unlearn,
        data=stateful.training_data(),
        validation=stateful.validation_data(),
        method="rewind",
        accept=("retained", "forgetting", "validation"),
    )

    trial = request(copy.deepcopy(model), 5, commit=False)
    assert ["changed 'scale'" in reason for reason in trial.verification.reasons] == [True]

    receipt = request(model, 5, unrelated="scale")
    assert receipt.exact
    # The recorded EarlyStopping ends the new fit after three of its nine epochs, and the count starts from 0 again.
    assert receipt.repair_steps == model.counts["batches"] == 12
    assert model.scale.tolist() == [0.125, 0.125]
    assert not any(stateful.KEY.encode() in content for content in contents(path).values())
    DeltaStore(path).verify()
