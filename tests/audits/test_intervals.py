import numpy as np
import pytest
from scipy import stats

from lightning_amnesia.audits.intervals import auc, proportion, ratio_of_means, tail_excess, tpr_at

from .task import pairwise_auc


def test_auc_counts_pairs_with_ties_and_weights():
    rng = np.random.default_rng(0)
    members, others, weights = rng.integers(8, size=30), rng.integers(6, size=40), rng.integers(4, size=40)
    assert auc(members, others).value == pytest.approx(pairwise_auc(members, others))
    assert auc(members, others, 0.05, other_weights=weights).value == pytest.approx(
        pairwise_auc(members, others.repeat(weights))
    )


@pytest.mark.parametrize(("members", "others"), [([1], [0]), ([0], [0]), ([0, 0, 0], [0] * 50), ([5, 6], [1, 2])])
def test_tiny_samples_give_wide_intervals(members, others):
    estimate = auc(np.array(members, float), np.array(others, float))
    assert estimate.low < 0.5 < estimate.high
    assert estimate.high - estimate.low > 0.4


@pytest.mark.parametrize(("size", "shift", "scale"), [(5, 0, 1), (60, 0, 4), (20, 2, 1)])
def test_intervals_cover_the_truth(size, shift, scale):
    rng = np.random.default_rng(1)
    true_auc, true_tpr = stats.norm.cdf(shift / np.hypot(1, scale)), stats.norm.sf(stats.norm.isf(0.1), shift, scale)
    covered = []
    for _ in range(150):
        members, others = rng.normal(shift, scale, size), rng.normal(size=200)
        area, rate = auc(members, others), tpr_at(members, others, 0.1)
        covered.append([area.low <= true_auc <= area.high, rate.low <= true_tpr <= rate.high])
    assert (np.mean(covered, 0) >= 0.92).all()  # 0.95, less the simulation's own error


def test_tpr_is_the_best_of_all_thresholds_within_the_rate():
    rng = np.random.default_rng(2)
    members, others = rng.integers(60, size=80), rng.integers(50, size=200)
    for rate in (0.01, 0.1):
        assert tpr_at(members, others, rate).value == max(
            (members > cut).mean() for cut in range(60) if (others > cut).mean() <= rate
        )


def test_exact_tests_match_scipy():
    ours, theirs = proportion(3, 20), stats.binomtest(3, 20).proportion_ci()
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs))
    members, others = np.array([*range(16), 100, 101, 102, 103.0]), np.arange(80) + 0.5
    expected = stats.fisher_exact([[4, 16], [6, 74]], alternative="greater").pvalue
    assert tail_excess(members, others, 0.1) == pytest.approx((0.2, 6 / 80, expected))


def test_ratio_is_unbounded_when_the_bottom_may_be_zero():
    assert ratio_of_means(np.array([1.0, 2, 3]), np.array([-5.0, 1, 5])).high == np.inf
    rng = np.random.default_rng(3)
    top, bottom = rng.normal(1, 1, 50), rng.normal(4, 1, 50)
    estimate = ratio_of_means(top, bottom)
    for end in (estimate.low, estimate.high):
        assert stats.ttest_1samp(top - end * bottom, 0).pvalue == pytest.approx(0.05)


@pytest.mark.parametrize(("spread", "shift"), [(5, 0), (3, 2), (0.3, 0.5)])
def test_the_interval_of_an_auc_holds_for_few_members_of_another_spread(spread, shift):
    chance, truth = np.random.default_rng(0), stats.norm.cdf(shift / np.hypot(1, spread))
    found = [auc(chance.normal(shift, spread, 10), chance.normal(0, 1, 300)) for _ in range(600)]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.94
