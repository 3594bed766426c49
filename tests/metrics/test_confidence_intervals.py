import pytest
from scipy.stats import binomtest

from fl_crypt.metrics.confidence_intervals import (
    compute_conservative_bounds,
    compute_wilson_interval,
)


def compute_scipy_interval(success_count, trial_count):
    return binomtest(success_count, trial_count).proportion_ci(method="wilson")


@pytest.mark.parametrize("trial_count", [1, 7, 1000])
def test_compute_wilson_interval_matches_scipy(trial_count):
    for success_count in (0, 1, trial_count // 2, trial_count):
        proportion = success_count / trial_count
        expected = (proportion, *compute_scipy_interval(success_count, trial_count))
        actual = compute_wilson_interval(proportion, trial_count)
        assert actual == pytest.approx(expected, rel=1e-12, abs=0)


def test_compute_conservative_bounds_rounds_the_success_count_outwards():
    expected = (compute_scipy_interval(6, 20).low, compute_scipy_interval(7, 20).high)
    assert compute_conservative_bounds(0.33, sample_size=20.4) == pytest.approx(expected)
