"""Every set-up of the catalogue, crossed with the three properties of an exact deletion."""

import copy
from dataclasses import replace

import lightning as L
import pytest
import torch

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, Unlearner
from lightning_amnesia.internals.tensors import uncompiled
from tests.exact.catalogue import CATALOGUE, NEEDS, Run
from tests.kit import contents

# What the set-ups do on purpose. A handful of samples says little of harm, so the checks only report here.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Something other than", "ignore:The starting weights show", "ignore:The check '", "ignore:.*weight_norm"
)
CHECKS = "forgetting", "retained", "validation"
AGAIN = "dropout", "week by week", "one pass", "plateau", "teacher", "LoRA", "used callback", "growing"


def state_of(model):
    model = uncompiled(model)
    return copy.deepcopy(model.state_dict() | {name: each.to_dense() for name, each in model.named_buffers()})


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def recorded(setup, changed, path):
    return Run(setup, changed, lambda: [AmnesiacCallback(path, **setup.recording)], path.with_suffix(".files"))


def forget(run, path, method, samples, **options):
    setup = run.setup
    options = {"trainer_kwargs": {"callbacks": run.callbacks} if setup.passes_callbacks else {}} | options
    options |= {"check_data": setup.recording.get("check_data", True), "accept": CHECKS, "progress": False}
    return Unlearner(path).unlearn(run.model, samples, data=run.data, method=method, **options)


def in_a_new_process(run):
    """New objects with the trained weights, and no Trainer."""
    new = copy.copy(run)
    L.seed_everything(1, verbose=False)
    new.model, new.data = run.setup.module(run.rows), run.setup.data(run.rows)
    new.callbacks = [each for each in run.setup.callbacks(new.model) if type(each).__module__.startswith("tests.")]
    new.setup = replace(run.setup, passes_callbacks=True)  # the store has Lightning's own by their arguments
    new.model.load_state_dict(uncompiled(run.model).state_dict())
    return new


def stored_models(path):
    return sorted(data for name, data in contents(path).items() if name.startswith(("rows", "snapshot")))


@pytest.mark.parametrize(("name", "method"), [(name, each) for name in CATALOGUE for each in CATALOGUE[name].methods])
def test_the_three_properties(tmp_path, name, method):
    if not all(has for feature, has in NEEDS.items() if feature in name):
        pytest.skip("needs a newer Lightning or torch")
    setup, paths = CATALOGUE[name], (tmp_path / "one", tmp_path / "twin")
    one = recorded(setup, (), paths[0])
    trained, is_first = state_of(one.model), method == setup.methods[0]
    if is_first:  # recording changes no weight
        assert_identical(trained, state_of(Run(setup, (), list, tmp_path / "plain").model))
    plan = Unlearner(paths[0]).plan(setup.samples, method="auto")
    receipts = [forget(one, paths[0], method, setup.samples, validation=one.validation)]
    found = receipts[0].verification
    if setup.doubt:
        assert (found.level, receipts[0].exact) == ("unverified", False)
        assert any(setup.doubt in reason for reason in found.reasons), found.reasons
        return
    twin = recorded(setup, setup.samples, paths[1])
    if setup.portable:
        twin = in_a_new_process(twin)
    receipts.append(forget(twin, paths[1], method, setup.samples, validation=twin.validation))
    # A control repeats the record, and twins that differed only in the samples end the same.
    assert [(each.verification.level, each.verification.reasons) for each in receipts] == [("bitwise", [])] * 2
    assert found.steps > 0
    assert next(choice for choice in plan.choices if choice.method == method).exact
    assert_identical(state_of(one.model), state_of(twin.model))
    assert any(not torch.equal(now, trained[key]) for key, now in state_of(one.model).items())
    assert stored_models(paths[0]) == stored_models(paths[1])
    if is_first and any(word in name for word in AGAIN):  # the new steps are as good a record as the old ones
        later = forget(one, paths[0], method, setup.size - 10, validation=one.validation).verification
        assert (later.reasons, later.level, later.steps > 0) == ([], "bitwise", True)
        DeltaStore(paths[0]).verify()


@pytest.mark.parametrize("name", [name for name in CATALOGUE if "DDP" not in name])
def test_the_default_method_serves_or_names_the_state_that_it_would_leave(tmp_path, name):
    if not all(has for feature, has in NEEDS.items() if feature in name):
        pytest.skip("needs a newer Lightning or torch")
    setup, path = CATALOGUE[name], tmp_path / "store"
    run = recorded(setup, (), path)
    trained, files = state_of(run.model), contents(path)
    if setup.refusal:
        with pytest.raises(RequestError, match=setup.refusal):
            forget(run, path, "amnesiac", setup.samples, validation=run.validation)
        assert_identical(state_of(run.model), trained)
        assert contents(path) == files
        return
    receipt = forget(run, path, "amnesiac", setup.samples, validation=run.validation)
    now = state_of(run.model)
    assert receipt.number and not receipt.exact
    assert any(not torch.equal(now[key], trained[key]) for key, _ in uncompiled(run.model).named_parameters())
    assert all(torch.equal(now[key], trained[key]) for key in receipt.other_state)
    DeltaStore(path).verify()
