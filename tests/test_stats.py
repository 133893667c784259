import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from perfkit import stats

times = st.lists(st.lists(st.floats(0.1, 1e4), min_size=1, max_size=6), min_size=1, max_size=8)


def noisy(rng, us, within=0.005, between=0.0):
    return (us * np.exp(rng.normal(0, between, (8, 1)) + rng.normal(0, within, (8, 5)))).tolist()


@given(times)
def test_summary_agrees_with_scipy(blocks):
    found, values = stats.summary(blocks), np.concatenate(blocks)
    assert found["median_us"] == pytest.approx(scipy.stats.scoreatpercentile(values, 50))
    assert found["p95_us"] == pytest.approx(scipy.stats.scoreatpercentile(values, 95))
    assert found["mean_us"] == pytest.approx(scipy.stats.tmean(values))
    order = [found[f"{name}_us"] for name in ("min", "ci_low", "median", "ci_high", "max")]
    assert order == sorted(order)
    assert stats.geometric_mean(values) == pytest.approx(scipy.stats.gmean(values))


@pytest.mark.parametrize("shape", [(200, 1), (1, 200)])
def test_each_level_of_the_bootstrap_agrees_with_scipy(shape):
    values = np.random.default_rng(0).lognormal(0, 0.3, 200)
    theirs = scipy.stats.bootstrap([values], np.median, method="percentile", random_state=0)
    low, high = theirs.confidence_interval
    ours = stats.median_interval(values.reshape(shape).tolist())
    assert (ours.low, ours.high) == pytest.approx((low, high), abs=0.1 * (high - low))


def test_intervals_cover_the_truth_when_blocks_are_biased():
    rng = np.random.default_rng(1)
    found = [
        stats.speedup(noisy(rng, 20, between=0.02), noisy(rng, 20, between=0.02))
        for _ in range(300)
    ]
    assert np.mean([each.low <= 1 <= each.high for each in found]) >= 0.9
    assert np.mean([each.verdict in ("improved", "regressed") for each in found]) <= 0.01


@pytest.mark.parametrize(
    ("baseline", "candidate", "within", "verdict"),
    [
        (20, 19, 0.005, "improved"),
        (20, 21, 0.005, "regressed"),
        (20, 20.1, 0.002, "within-noise"),
        (20, 20, 0.3, "inconclusive"),
        (1, 0.97, 0.001, "within-noise"),  # 3%, but under 50 ns
    ],
)
def test_verdicts(baseline, candidate, within, verdict):
    rng = np.random.default_rng(2)
    assert (
        stats.speedup(noisy(rng, baseline, within), noisy(rng, candidate, within)).verdict
        == verdict
    )


def test_pairing_cancels_drift():
    drift = np.linspace(10, 30, 40).reshape(8, 5)
    assert stats.speedup(drift.tolist(), (drift * 1.05).tolist()).verdict == "regressed"


def test_too_few_samples_decide_nothing():
    assert stats.speedup([[2.0], [2.0]], [[1.0], [1.0]]).verdict == "inconclusive"


@given(times, st.floats(0.5, 2))
def test_a_constant_factor_is_found_exactly(blocks, factor):
    found = stats.speedup([[us * factor for us in block] for block in blocks], blocks)
    assert found[:3] == pytest.approx([factor] * 3)


def test_proportion_interval():
    assert stats.proportion_interval(0, 200).high == pytest.approx(1 - 0.025 ** (1 / 200))


def test_eight_noisy_rounds_seldom_give_a_false_verdict_and_still_find_a_clear_win():
    rng = np.random.default_rng(0)

    def share_of(verdicts, factor):
        pairs = np.exp(0.3 * rng.standard_normal((1000, 2, 8, 1)))
        return np.mean([stats.speedup(factor * a, b).verdict in verdicts for a, b in pairs])

    assert share_of(("improved", "regressed"), 1) <= 0.01
    assert share_of(("improved",), 4) > 0.98
