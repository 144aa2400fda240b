"""A method from outside the package gets all that the built-in ones get."""

import ast
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import lightning_amnesia
from lightning_amnesia import AmnesiacCallback, DeltaStore, Effect, Method, RequestError, Result, Unlearner
from lightning_amnesia.methods.table import METHODS
from lightning_amnesia.store import snapshots
from tests.kit import Net, Seen, assert_same, contents, dataset, fit, loader, reloaded, reports_checks, weights
from tests.requests.shrink import Shrink

pytestmark = reports_checks


def old_models(path):
    content = DeltaStore(path).manifest
    return {each.serial: snapshots.read(path, content, each).weights for each in content.snapshots if each.serial < 24}


@pytest.mark.parametrize("repairs", [True, False])
@pytest.mark.parametrize("keep", ["steps", "snapshots"])
def test_it_serves_a_request_with_its_own_option(path, tmp_path, keep, repairs):
    model, twin, seen, unseen = Net(), tmp_path / "twin", Seen(), dataset(16, 1)
    fit(model, loader(), AmnesiacCallback(path, keep=keep), AmnesiacCallback(twin, keep=keep), max_epochs=4)
    before, untouched, sample = reloaded(model), old_models(path), DeltaStore(path).samples_of(0)[0]
    Unlearner(twin).unlearn(reloaded(model), sample, data=loader(), method="finetune", validation=loader(unseen))
    options = {"validation": loader(unseen), "trainer_kwargs": {"callbacks": [seen]}}
    receipt = Unlearner(path).unlearn(model, sample, method=Shrink, factor=0.9, repairs=repairs, **options)

    assert (receipt.method, receipt.details, receipt.exact) == ("shrink", {"factor": 0.9}, False)
    assert set(seen.ids) == (set(range(48)) - {sample} if repairs else set())
    if not repairs:
        torch.testing.assert_close(weights(model), {name: 0.9 * value for name, value in weights(before).items()})
    losses = [float(cross_entropy(each(unseen[:][0]), unseen[:][1]).detach()) for each in (before, model)]
    assert list(receipt.validation.values()) == pytest.approx(losses)
    store = DeltaStore(path)
    store.verify()
    assert store.receipts() == [receipt]
    assert not any(store.has_delta(step) for step in store.steps_of(sample))
    torch.testing.assert_close(old_models(path), old_models(twin), rtol=0, atol=0)
    assert not any(
        torch.equal(old["layers.0.bias"], untouched[at]["layers.0.bias"]) for at, old in old_models(path).items()
    )
    assert_same(Net.load_from_checkpoint(receipt.checkpoint), weights(model))
    assert Unlearner(path).unlearn(model, sample, method=Shrink).repeated


def test_the_store_serves_on_without_the_methods_code(path, tmp_path):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    Unlearner(path).unlearn(model, 3, method=Shrink)
    for command in (["plan", path, "4", "--method", "rewind"], ["certificate", path, "3"]):
        subprocess.run([sys.executable, "-m", "lightning_amnesia", *command], check=True, capture_output=True)
    assert Shrink.description in (tmp_path / "certificate.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": Shrink, "strength": 1}, "'shrink' has no option 'strength'. Its options are 'factor', 'repairs'"),
        ({"strenght": 1}, "Its options are 'repair', 'strength'"),
        ({"method": "rewind", "repair": 0.5}, "Its options are .model_factory"),
        ({"method": "auto", "copies": 2}, "'strength', 'model_factory'"),
        ({"method": type("Impostor", (Shrink,), {"name": "retrain"})}, "a `name` of its own"),
        ({"method": Shrink()}, "a subclass of Method"),
    ],
)
def test_an_unknown_option_or_method_is_refused_with_the_valid_ones(path, options, message):
    fit(model := Net(), loader(), AmnesiacCallback(path), max_epochs=1)
    with pytest.raises(RequestError, match=message):
        Unlearner(path).unlearn(model, 3, **options)


def test_a_method_cannot_merely_call_itself_exact(path):
    @dataclass(frozen=True)
    class Boast(Method):
        name, description, effect = "boast", "Nothing", Effect.EXACT

        def run(self, plan, session):
            return Result()

    fit(model := Net(), loader(), AmnesiacCallback(path))
    files = contents(path)
    with pytest.raises(RequestError, match="calls itself exact"):
        Unlearner(path).unlearn(model, 3, method=Boast)
    assert contents(path) == files


def test_training_names_no_method():
    files = Path(lightning_amnesia.__file__).parent.glob("training/**/*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & METHODS.keys() - {"auto"}
