"""What the check `forgetting` says of a few rows, and what a certificate makes of it."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, CheckFailed, DeltaStore, Unlearner
from lightning_amnesia.evaluation.advantage import Advantage, forgetting_check
from lightning_amnesia.store import migrate
from tests.kit import Net, fit, loader, reloaded, reports_checks
from tests.requests.test_certificate_facts import page
from tests.requests.test_checks import DATA, RETAINED, SAMPLES, TRAINING, UNSEEN, Load, learnable, trained


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence") / "store"
    return folder, trained(TRAINING, AmnesiacCallback(folder)), trained(RETAINED, seed=1)


@pytest.fixture
def model(run, path):
    shutil.copytree(run[0], path)
    return reloaded(run[1])


def headline(path, *samples, **options):
    text = Unlearner(path).certificate("page.html", *samples, **options).read_text(encoding="utf-8")
    return text.partition("<h2>")[2].partition("</h2>")[0]


@pytest.mark.parametrize("samples", [[0], [2, 3], [4, 5, 6]])
@reports_checks
def test_a_few_memorised_rows_are_singled_out_before_and_not_after(path, model, run, samples):
    options = DATA | {"commit": False, "method": Load, "source": run[2]}
    retrained = Unlearner(path).unlearn(reloaded(model), samples, **options).checks["forgetting"]
    check = Unlearner(path).unlearn(model, samples, **DATA).checks["forgetting"]
    assert (check.passed, check.finding) == (retrained.passed, retrained.finding) == (True, "gone")
    assert check.before > check.interval_before and abs(check.after) < check.interval_after
    assert "could single them out, and now cannot" in check.reason
    assert headline(path, samples) == "Measured as gone"


def test_ordinary_rows_get_a_bound_that_a_retrained_model_keeps(path, model):
    retrained = trained(Subset(TRAINING, [*SAMPLES, *range(20, len(TRAINING))]), seed=1)
    options = DATA | {"commit": False, "method": Load, "source": retrained}
    checks = [Unlearner(path).unlearn(reloaded(model), row, **options).checks["forgetting"] for row in range(8, 14)]
    small = [check for check in checks if "any advantage was below" in check.reason]
    assert len(small) >= 4 and all(check.passed for check in small)
    assert all(check.before - check.after < float(check.reason.split()[-1]) for check in small)
    row = 8 + checks.index(small[0])
    assert Unlearner(path).unlearn(model, row, **DATA).checks["forgetting"].finding == "too-little"
    assert headline(path, row) == "Too little to measure"


@reports_checks
def test_the_advantage_before_does_not_depend_on_the_method(path, model):
    def check_of(**options):
        receipt = Unlearner(path).unlearn(reloaded(model), SAMPLES[4:], commit=False, **DATA, **options)
        return receipt.checks["forgetting"]

    default = check_of()
    for options in ({"strength": 0.01}, {"repair": 0}, {"repair": 0.01}, {"method": "finetune"}):
        check = check_of(**options)
        assert check.before == pytest.approx(default.before, rel=0.05) and check.before > check.interval_before


def ascended(model):
    """Gradient ascent on the samples, with the others held."""
    twin = reloaded(model)
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    for _ in range(400):
        optimizer.zero_grad()
        own = twin.training_step(TRAINING[:1], 1).clamp(max=60)
        (twin.training_step(TRAINING[8:], 1) - 0.01 * own).backward()
        optimizer.step()
    return twin


def test_an_overshoot_fails(path, model):
    options = DATA | {"method": Load, "source": ascended(model), "accept": ["retained", "validation"]}
    with pytest.raises(CheckFailed, match="marks them as deleted") as refusal:
        Unlearner(path).unlearn(model, 0, **options)
    check = refusal.value.checks["forgetting"]
    assert check.finding == "overshoot" and check.after < check.limit < 0
    options["accept"].append("forgetting")
    Unlearner(path).unlearn(model, 0, **options)
    assert headline(path, 0) == "Applied against a check" and "It went too far" in page(path, 0)


@reports_checks
def test_a_whole_class_is_compared_with_wrong_labels_and_may_end_below_them(path):
    data = learnable(256, 0)
    model, members = trained(data, AmnesiacCallback(path)), (data.tensors[1] == 2).nonzero()[:, 0]
    options = {"data": loader(data, batch_size=32), "validation": DATA["validation"], "commit": False, "method": Load}
    kept = Unlearner(path).unlearn(reloaded(model), members, source=model, **options).checks["forgetting"]
    gone = reloaded(model)
    gone.layers[2].bias.data[2] -= 500
    check = Unlearner(path).unlearn(model, members, source=gone, **options).checks["forgetting"]
    assert (kept.passed, kept.finding, check.passed) == (False, "left", True)


@pytest.mark.parametrize(
    ("before", "after", "excuse", "passed", "finding"),
    [
        (5, 0.9, None, True, "gone"),
        (5, -1.5, None, True, "gone"),
        (5, 1.5, None, True, "reduced"),
        (5, 2.6, None, False, "left"),
        (12, 5.1, None, False, "left"),
        (5, -2.7, None, False, "overshoot"),
        (5, -9, "it was retrained", True, "gone"),
        (0.9, 0.8, None, True, "too-little"),
        (0.9, 1.1, None, False, "left"),
        (-3, -3.5, None, True, "too-little"),
        (1.2, 0.9, None, None, "too-little"),
        (5, np.nan, None, False, "left"),
    ],
)
def test_the_verdict_for_advantages_with_an_interval_of_one(before, after, excuse, passed, finding):
    check = forgetting_check(Advantage(before, 1), Advantage(after, 1), excuse)
    assert (check.passed, check.finding) == (passed, finding)
    assert ("now cannot" in check.reason) == (before > 1 and abs(after) <= min(1, before / 2))


def test_the_receipt_owns_up_to_aiming_at_the_check_and_has_other_evidence(path, model):
    receipt = Unlearner(path).unlearn(model, SAMPLES, **DATA)
    tried = receipt.stand_ins
    assert tried["count"] == 32 and tried["after"] < tried["before"]
    assert DeltaStore(path).receipts()[0].stand_ins == tried
    for text in (str(receipt), page(path, SAMPLES)):
        assert "no independent evidence" in text and "32 other training samples" in text
    assert "not by itself" not in page(path, SAMPLES) and "not by itself" in page(path, 0)


def test_without_validation_data_a_request_warns_and_claims_nothing(path, model):
    with pytest.warns(AmnesiaWarning, match="Nothing measured") as caught:
        Unlearner(path).unlearn(model, SAMPLES, data=DATA["data"])
    assert [each.message.code for each in caught if each.category is AmnesiaWarning] == ["not-validated"]
    assert headline(path, SAMPLES) == "Not measured"


def test_the_headline_is_that_of_the_weakest_request(path, model):
    Unlearner(path).unlearn(model, 0, **DATA)
    Unlearner(path).unlearn(model, 1, data=DATA["data"])
    assert (headline(path, 0), headline(path, [0, 1])) == ("Measured as gone", "Not measured")


def test_validation_data_that_was_trained_on_is_not_new_data(path, model):
    with pytest.warns(AmnesiaWarning, match="was trained on"):
        receipt = Unlearner(path).unlearn(model, 0, data=DATA["data"], validation=loader(TRAINING))
    assert [check.passed for check in receipt.checks.values()] == [None, True, None]
    assert headline(path, 0) == "Not measured" and "new data" not in page(path, 0)


def test_trained_rows_are_left_out_of_validation_data_that_has_others(path):
    rows = learnable(400, 0)
    fit(model := Net(), data := loader(Subset(rows, range(200))), AmnesiacCallback(path))
    losses = [
        Unlearner(path).unlearn(reloaded(model), 0, data=data, validation=loader(Subset(rows, part)), commit=False)
        for part in (range(100, 300), range(200, 300))
    ]
    assert losses[0].validation["before"] == pytest.approx(losses[1].validation["before"])
    assert "validation-trained" in losses[0].warning_codes and losses[0].checks["forgetting"].passed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (DATA, None),
        ({"data": DATA["data"]}, "there is no validation data"),
        (DATA | {"validation": loader(Subset(UNSEEN, range(19)))}, "there is too little validation data"),
        (DATA | {"validation": loader(Subset(UNSEEN, range(20)))}, None),
        (DATA | {"validation": loader(TRAINING)}, "the validation data was trained on"),
        (DATA | {"data": loader(RETAINED, batch_size=32)}, "the samples have left the data"),
    ],
)
@reports_checks
def test_the_plan_says_beforehand_what_the_receipt_says_afterwards(path, model, options, cause):
    plan = Unlearner(path).plan(0, **options)
    foreseen = [text for text, code in zip(plan.warnings, plan.warning_codes, strict=True) if code == "cannot-check"]
    check = Unlearner(path).unlearn(model, 0, commit=False, **options).checks["forgetting"]
    assert (len(foreseen), check.after is None) == (bool(cause), bool(cause))
    assert not cause or (check.reason.startswith(cause) and check.reason in foreseen[0])


def test_a_plan_from_the_store_alone_knows_what_the_run_lacked(path):
    fit(Net(), loader(), AmnesiacCallback(path, attribution="step"))
    assert "there is no validation data" in str(Unlearner(path).plan(0))
    assert "has no early model" in str(Unlearner(path).plan(0, validation=DATA["validation"]))


def test_an_earlier_releases_false_reason_is_not_repeated():
    reason = "before the request, the model did no better on these samples than on unseen ones"
    check = {"before": None, "after": None, "limit": None, "passed": None, "reason": reason, "points": None}
    found = migrate.receipt({"details": {}, "checks": {"forgetting": check}})["checks"]["forgetting"]
    assert found["finding"] is None and "no better" not in found["reason"]
