"""The auditor, audited: first on simulated scores, then on trained models."""

from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch

from lightning_amnesia import Verdict, audit
from lightning_amnesia.audits.intervals import auc
from lightning_amnesia.audits.shift import DistributionShift
from lightning_amnesia.audits.verdict import Evidence, decide

from .task import CLASSES, FORGET, RETAIN, UNSEEN, ascend, draw, join, pick, retrained, sets, train, untouched


def simulate(forget, *, members=1.0, runs=200, unseen=1000):
    """How often each verdict comes, when unseen scores are standard normal and retained ones `members` higher."""
    rng, verdicts = np.random.default_rng(0), Counter()
    for _ in range(runs):
        others = rng.normal(size=unseen)
        control = auc(rng.normal(members, size=1000), others)
        verdicts[decide([Evidence("loss", forget(rng), others, control)], DistributionShift())[0]] += 1 / runs
    return verdicts


@pytest.mark.parametrize("size", [3, 30, 300])
def test_false_alarms_are_no_more_common_than_stated(size):
    verdicts = simulate(lambda rng: rng.normal(size=size), runs=400)
    assert verdicts[Verdict.REMEMBERED] + verdicts[Verdict.OVER_FORGOTTEN] <= 0.05
    assert verdicts[Verdict.CONSISTENT] > 0.9 if size == 300 else verdicts[Verdict.CONSISTENT] == 0


@pytest.mark.parametrize("leak", [0, 0.1, 0.2, 0.35])
def test_an_untouched_model_is_rarely_consistent_however_little_it_leaks(leak):
    assert simulate(lambda rng: rng.normal(leak, size=300), members=leak)[Verdict.CONSISTENT] <= 0.05


@pytest.mark.parametrize("shifts", [[2] * 150 + [-2] * 150, [5] * 15 + [0] * 285], ids=["cancelling", "a few exposed"])
def test_leaks_that_barely_move_the_auc_are_found(shifts):
    assert simulate(lambda rng: rng.normal(shifts), runs=30)[Verdict.REMEMBERED] > 0.95


def test_flags_an_untouched_model():
    assert audit(untouched(), **sets()).verdict == "still remembered"
    report = audit(untouched(), **sets(), reference=retrained(), original=untouched())
    assert report.verdict is Verdict.REMEMBERED
    assert report.residual.value == pytest.approx(1)


def test_passes_a_retrained_model():
    assert audit(retrained(), **sets()).verdict == "consistent with never seen"
    report = audit(retrained(), **sets(), reference=[retrained(2), retrained(3)], original=untouched(), comeback=1)
    assert report.verdict is Verdict.CONSISTENT
    assert abs(report.residual.value) < 0.1
    assert 0.8 < report.distance.value < 1.2


def test_flags_overdone_gradient_ascent():
    report = audit(ascend(untouched(), FORGET, RETAIN), **sets())
    assert report.verdict == "over-forgotten"
    assert report.membership_auc < 0.45


@pytest.mark.parametrize("size", [1, 2, 20])
def test_a_handful_of_samples_is_too_few(size):
    assert audit(retrained(), **sets(pick(FORGET, slice(size)))).verdict == "too few samples to tell"


def test_remembered_and_over_forgotten_samples_do_not_cancel():
    x, y = FORGET
    model = train(join(RETAIN, (x, torch.cat([(y[:140] + 1) % CLASSES, y[140:]]))), 0)  # 140 relabelled, 160 not
    report = audit(model, **sets())
    assert abs(report.membership_auc - 0.5) < 0.06
    assert report.verdict in (Verdict.REMEMBERED, Verdict.CANNOT_TELL)


@pytest.mark.parametrize("fill", [torch.nan, 0.0, "noise"])
def test_a_wrecked_model_is_not_called_forgetful(fill):
    model = deepcopy(untouched())
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_() if fill == "noise" else parameter.data.fill_(fill)
    assert audit(model, **sets()).verdict is Verdict.CANNOT_TELL
    assert audit(model, **sets(), original=untouched()).verdict is Verdict.CANNOT_TELL


def test_overlapping_or_repeated_samples_are_noticed():
    for unseen in (FORGET, RETAIN):
        report = audit(retrained(), **sets(unseen=unseen))
        assert report.verdict is Verdict.CANNOT_TELL
        assert "do not overlap" in report.reasons[0]
    repeated = audit(retrained(), **sets(forget=join(FORGET, FORGET)))
    assert "distinct" in " ".join(repeated.reasons)


def test_the_model_cannot_be_its_own_reference():
    report = audit(retrained(), **sets(), reference=retrained())
    assert report.verdict is Verdict.CANNOT_TELL


def test_a_whole_class():
    data, unseen = draw(1000, 4, signal=5), draw(1200, 5, signal=5)
    forget, retain = pick(data, data[1] == 0), pick(data, data[1] != 0)
    given = sets(forget, retain, unseen)
    knowing, oracle, *references = train(data, 0), *(train(retain, seed) for seed in (1, 2, 3))
    assert audit(knowing, **given).verdict is Verdict.REMEMBERED
    assert audit(knowing, **given, reference=references).verdict is Verdict.REMEMBERED
    assert audit(oracle, **given).verdict is Verdict.CANNOT_TELL
    assert audit(oracle, **given, reference=references).verdict is Verdict.CONSISTENT
    knowing.layers[2].bias.data[0] -= 100  # hidden, not forgotten
    assert audit(knowing, **given, reference=references).verdict is not Verdict.CONSISTENT


def test_mislabelled_samples():
    retain, unseen, (x, y) = draw(500, 6, signal=3), draw(700, 7, signal=3), draw(250, 8, signal=3)
    forget = x, (y + torch.randint(1, CLASSES, y.shape, generator=torch.Generator().manual_seed(0))) % CLASSES
    given = sets(forget, retain, unseen)
    knowing, oracle, *references = train(join(retain, forget), 0), *(train(retain, seed) for seed in (1, 2, 3))
    assert audit(knowing, **given).verdict in (Verdict.REMEMBERED, Verdict.CANNOT_TELL)
    assert audit(knowing, **given, reference=references).verdict is Verdict.REMEMBERED
    assert "mislabelled" in audit(oracle, **given).reasons[0]
    assert audit(oracle, **given, reference=references, original=knowing).verdict is Verdict.CONSISTENT


def test_a_class_missing_from_unseen_is_named():
    report = audit(retrained(), **sets(pick(FORGET, FORGET[1] == 2), unseen=pick(UNSEEN, UNSEEN[1] != 2)))
    assert report.verdict is Verdict.CANNOT_TELL
    assert "classes [2]" in report.reasons[0]
