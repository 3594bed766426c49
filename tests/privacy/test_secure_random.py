from scipy import stats

from fl_crypt.privacy.secure_random import sample_normal


def test_sample_normal_follows_the_standard_normal_distribution():
    assert stats.kstest(sample_normal(20_000), "norm").pvalue > 1e-6
