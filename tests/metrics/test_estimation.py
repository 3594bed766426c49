"""The intervals of `MetricEstimator`, against SciPy and by their coverage in simulations."""

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from fl_crypt.metrics.estimation import MetricEstimator


def estimate_overall_metrics(logits, labels, groups=None):
    return MetricEstimator(logits, labels, groups).estimate_overall_metrics()


def simulate_metrics(rng, patient_count, images_per_patient=1):
    """Return the overall metrics and those of a rare class, for nearly identical patient images."""
    labels = rng.choice(3, patient_count, p=[0.65, 0.28, 0.07])
    logits = rng.normal(size=(patient_count, 3)) + 1.8 * np.eye(3)[labels]
    groups = np.arange(patient_count).repeat(images_per_patient)
    noise = rng.normal(size=(len(groups), 3)) * 0.3
    estimator = MetricEstimator(
        logits[groups] + noise, labels[groups], groups if images_per_patient > 1 else None
    )
    return estimator.estimate_overall_metrics() | estimator.estimate_class_metrics(2)


@pytest.mark.parametrize("correct_count", [0, 1, 13, 20])
def test_proportion_of_independent_images_has_the_wilson_interval(correct_count):
    predicted_labels = [0] * correct_count + [1] * (20 - correct_count)
    estimator = MetricEstimator(np.eye(2)[predicted_labels], np.zeros(20, int), None)

    expected = (correct_count / 20, *binomtest(correct_count, 20).proportion_ci(method="wilson"))
    assert estimator.estimate_overall_metrics()["accuracy"] == pytest.approx(expected, abs=1e-6)
    assert estimator.estimate_class_metrics(0)["recall"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("logit_margin", [1, 10])
def test_intervals_are_unchanged_by_duplicates_within_a_patient(logit_margin):
    labels = np.arange(30) % 3
    logits = np.random.default_rng(0).normal(size=(30, 3)) + logit_margin * np.eye(3)[labels]
    groups = np.arange(30).repeat(5)

    actual = estimate_overall_metrics(logits[groups], labels[groups], groups)

    for name, expected in estimate_overall_metrics(logits, labels).items():
        assert actual[name] == pytest.approx(expected, abs=0.005)
        assert expected.low < expected.high


def test_loss_interval_is_the_t_interval_over_patients():
    logits = np.random.default_rng(0).normal(size=(12, 2)) * 0.3
    patient_losses = (np.logaddexp(*logits.T) - logits[:, 0]).reshape(4, 3).mean(axis=1)
    expected = ttest_1samp(patient_losses, 0).confidence_interval()

    loss = estimate_overall_metrics(logits, np.zeros(12, int), np.arange(4).repeat(3))["loss"]

    assert (loss.low, loss.high) == pytest.approx(tuple(expected))


def test_loss_interval_is_unbounded_for_one_patient():
    logits = np.random.default_rng(0).normal(size=(12, 2))
    loss = estimate_overall_metrics(logits, np.zeros(12, int), groups=np.zeros(12, int))["loss"]
    assert (loss.low, loss.high) == (0, np.inf)


def test_balanced_accuracy_interval_covers_classes_of_one_or_two_images():
    rng = np.random.default_rng(0)
    labels = np.arange(15) % 10
    covered_count = 0
    for _ in range(200):
        predicted_labels = np.where(rng.random(15) < 0.6, labels, (labels + 1) % 10)
        metrics = estimate_overall_metrics(np.eye(10)[predicted_labels], labels)
        _, low, high = metrics["balanced_accuracy"]
        covered_count += low <= 0.6 <= high
    assert covered_count >= 180


@pytest.mark.parametrize(("patient_count", "images_per_patient"), [(120, 1), (80, 6)])
def test_intervals_have_nominal_coverage_and_width(patient_count, images_per_patient):
    rng = np.random.default_rng(0)
    population_metrics = simulate_metrics(rng, 200_000)

    trials = [simulate_metrics(rng, patient_count, images_per_patient) for _ in range(300)]

    for name, (true_value, _, _) in population_metrics.items():
        values, lows, highs = np.array([trial[name] for trial in trials if trial[name]]).T
        assert np.mean((lows <= true_value) & (true_value <= highs)) >= 0.9, name
        # In standard deviations. A normal 95% interval has a width of 3.9.
        max_width = 8 if name in ("calibration_error", "auc", "macro_auc") else 5.5
        assert np.mean(highs - lows) < max_width * values.std(), name


def test_accuracy_interval_covers_few_patients_of_uneven_size():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(400):
        groups = np.arange(10).repeat(np.ceil(rng.lognormal(2, 1, 10)).astype(int))
        is_correct = rng.random(len(groups)) < rng.beta(0.7, 0.3, 10)[groups]
        logits = np.eye(2)[is_correct.astype(int)]
        _, low, high = estimate_overall_metrics(logits, np.ones_like(groups), groups)["accuracy"]
        covered_count += low <= 0.7 <= high
    assert covered_count >= 0.93 * 400
