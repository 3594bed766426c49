"""A model's metrics on a labelled sample, each with its 95% confidence interval.

The variances are cluster-robust. To first order, a metric is its true value plus one residual for
each image. The residuals of one group (patient) are summed before they are squared, so that many
similar images of few patients do not count as independent.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fl_crypt.metrics.classification import assign_calibration_bins
from fl_crypt.metrics.confidence_intervals import (
    Z_SCORE,
    Interval,
    compute_effective_sample_size,
    compute_t_quantile,
    compute_wilson_interval,
)


@dataclass(frozen=True)
class _ProportionEstimate:
    """A metric in [0, 1] that is as precise as a proportion of `sample_size` independent images."""

    value: float
    sample_size: float
    group_residuals: np.ndarray


class MetricEstimator:
    """Estimates classification metrics and their confidence intervals from logits.

    Args:
        logits: The model's outputs, of shape (image, class).
        labels: The true class of each image.
        groups: The group (patient) id of each image. None means that all are independent.
    """

    def __init__(self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> None:
        self.labels = labels
        self.predicted_labels = logits.argmax(axis=1)
        self._logits = logits
        self._log_normalizers = np.logaddexp.reduce(logits, axis=1, dtype=np.float64)
        group_ids = np.arange(len(labels)) if groups is None else groups
        self._group_indices = np.unique(group_ids, return_inverse=True)[1]

    def compute_log_probabilities(self, label: int) -> np.ndarray:
        """Return each image's log-probability of the class `label`."""
        log_probabilities: np.ndarray = self._logits[:, label] - self._log_normalizers
        return log_probabilities

    def estimate_class_metrics(self, label: int) -> dict[str, Interval | None]:
        """Return the one-vs-rest metrics of `label`. One that is undefined here is None."""
        is_positive = self.labels == label
        is_predicted = self.predicted_labels == label
        estimates = {
            "recall": self._estimate_recall(label),
            "precision": self._estimate_proportion(is_positive, mask=is_predicted),
            "specificity": self._estimate_proportion(~is_predicted, mask=~is_positive),
            "f1": self._estimate_f1(label),
            "auc": self._estimate_auc(label),
        }
        return {name: _compute_interval(estimate) for name, estimate in estimates.items()}

    def estimate_overall_metrics(self) -> dict[str, Interval | None]:
        """Return the metrics that a run reports, under the same names. Undefined ones are None."""
        is_correct = self.predicted_labels == self.labels
        all_labels = range(self._logits.shape[1])
        accuracy = self._estimate_proportion(is_correct, mask=np.ones_like(is_correct))
        return {
            "accuracy": _compute_interval(accuracy),
            "balanced_accuracy": _estimate_macro_average(map(self._estimate_recall, all_labels)),
            "macro_f1": _estimate_macro_average(map(self._estimate_f1, all_labels)),
            "macro_auc": _estimate_macro_average(map(self._estimate_auc, all_labels)),
            "calibration_error": self._estimate_calibration_error(is_correct),
            "loss": self._estimate_loss(),
        }

    def _estimate_recall(self, label: int) -> _ProportionEstimate | None:
        return self._estimate_proportion(self.predicted_labels == label, mask=self.labels == label)

    def _estimate_proportion(
        self, is_success: np.ndarray, mask: np.ndarray
    ) -> _ProportionEstimate | None:
        """Estimate the proportion of successes in the images that `mask` selects."""
        image_count = int(mask.sum())
        if not image_count:
            return None
        value = int((is_success & mask).sum()) / image_count
        residuals = mask * (is_success - value) / image_count
        return self._create_estimate(value, residuals, [mask], max_sample_size=image_count)

    def _estimate_f1(self, label: int) -> _ProportionEstimate | None:
        is_positive = self.labels == label
        is_predicted = self.predicted_labels == label
        denominator = int(is_positive.sum() + is_predicted.sum())
        if not denominator:
            return None
        is_true_positive = is_positive & is_predicted
        value = 2 * int(is_true_positive.sum()) / denominator
        residuals = 2 * is_true_positive - value * is_positive - value * is_predicted
        masks = [is_positive | is_predicted]
        return self._create_estimate(value, residuals / denominator, masks, denominator)

    def _estimate_auc(self, label: int) -> _ProportionEstimate | None:
        is_positive = self.labels == label
        if is_positive.all() or not is_positive.any():
            return None
        scores = self.compute_log_probabilities(label)
        positive_scores = scores[is_positive]
        negative_scores = scores[~is_positive]
        value = float(_compute_placements(positive_scores, negative_scores).mean())
        residuals = np.empty(len(scores))
        residuals[is_positive], residuals[~is_positive] = compute_auc_residuals(
            value, positive_scores, negative_scores
        )
        max_sample_size = 4 * min(len(positive_scores), len(negative_scores))
        return self._create_estimate(value, residuals, [is_positive, ~is_positive], max_sample_size)

    def _create_estimate(
        self, value: float, residuals: np.ndarray, masks: list[np.ndarray], max_sample_size: int
    ) -> _ProportionEstimate:
        """Compute the effective sample size of a metric.

        Args:
            value: The point estimate.
            residuals: Each image's residual.
            masks: The sets of images that the metric depends on. The one with the fewest
                effective groups is the lower bound of the sample size.
            max_sample_size: The upper bound of the sample size.
        """
        group_residuals = self._sum_by_group(residuals)
        variance = float(group_residuals @ group_residuals)
        # Kish's effective count: a few large groups carry less information than equal ones.
        group_sizes = map(self._sum_by_group, masks)
        group_count = float(min(sizes.sum() ** 2 / (sizes @ sizes) for sizes in group_sizes))
        sample_size = compute_effective_sample_size(value, variance, group_count, max_sample_size)
        return _ProportionEstimate(value, sample_size, group_residuals)

    def _estimate_loss(self) -> Interval:
        losses = self._log_normalizers - self._logits[np.arange(len(self.labels)), self.labels]
        value = float(losses.mean())
        margin = self._compute_margin((losses - value) / len(losses))
        return Interval(value, max(0.0, value - margin), value + margin)

    def _estimate_calibration_error(self, is_correct: np.ndarray) -> Interval:
        """Estimate the expected calibration error.

        Sampling noise leaves a gap in every confidence bin and so biases the estimate upwards. The
        lower bound subtracts that bias.
        """
        image_count = len(is_correct)
        confidences = np.exp(self._logits.max(axis=1) - self._log_normalizers).clip(max=1)
        bin_indices = assign_calibration_bins(confidences)
        gaps = (is_correct - confidences) / image_count
        bin_gaps = np.bincount(bin_indices, gaps)
        value = float(np.abs(bin_gaps).sum())
        margin = self._compute_margin(np.sign(bin_gaps)[bin_indices] * gaps - value / image_count)
        bin_residuals = [
            gaps * (bin_indices == bin_index) - bin_gap / image_count
            for bin_index, bin_gap in enumerate(bin_gaps)
        ]
        bias = math.sqrt(2 / math.pi) * sum(map(self._compute_standard_error, bin_residuals))
        return Interval(value, max(0.0, value - bias - margin), min(1.0, value + margin))

    def _compute_margin(self, residuals: np.ndarray) -> float:
        """Return half the width of Student's interval over the groups; infinity for one group."""
        group_count = int(self._group_indices.max()) + 1
        if group_count == 1:
            return math.inf
        bessel_correction = math.sqrt(group_count / (group_count - 1))
        standard_error = self._compute_standard_error(residuals)
        return compute_t_quantile(group_count - 1) * bessel_correction * standard_error

    def _compute_standard_error(self, residuals: np.ndarray) -> float:
        return float(np.linalg.norm(self._sum_by_group(residuals)))

    def _sum_by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._group_indices, values)


def compute_auc_residuals(
    auc: float, positive_scores: np.ndarray, negative_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return DeLong's residuals of `auc`, for the positive and for the negative examples.

    For independent examples, the sum of their squares estimates the variance of `auc`.
    """
    positive_placements = _compute_placements(positive_scores, negative_scores)
    negative_placements = 1 - _compute_placements(negative_scores, positive_scores)
    return (
        (positive_placements - auc) / len(positive_scores),
        (negative_placements - auc) / len(negative_scores),
    )


def _compute_placements(scores: np.ndarray, reference_scores: np.ndarray) -> np.ndarray:
    """Return the fraction of `reference_scores` below each score. A tie counts as one half."""
    sorted_scores = np.sort(reference_scores)
    below_counts = np.searchsorted(sorted_scores, scores, "left")
    below_or_equal_counts = np.searchsorted(sorted_scores, scores, "right")
    return (below_counts + below_or_equal_counts) / (2 * len(reference_scores))


def _compute_interval(estimate: _ProportionEstimate | None) -> Interval | None:
    if estimate is None:
        return None
    return compute_wilson_interval(estimate.value, estimate.sample_size)


def _estimate_macro_average(estimates: Iterable[_ProportionEstimate | None]) -> Interval | None:
    """Average a metric over the classes for which it is defined.

    A class whose few images are all correct or all incorrect has zero residuals but is still
    uncertain. Each class therefore contributes at least the variance that it would have with one
    more correct and one more incorrect image.
    """
    values = []
    group_residuals = np.zeros(1)
    extra_variance = 0.0
    for estimate in filter(None, estimates):
        values.append(estimate.value)
        group_residuals = group_residuals + estimate.group_residuals
        smoothed_value = (estimate.value * estimate.sample_size + 1) / (estimate.sample_size + 2)
        min_variance = smoothed_value * (1 - smoothed_value) / estimate.sample_size
        observed_variance = float(estimate.group_residuals @ estimate.group_residuals)
        extra_variance += max(0.0, min_variance - observed_variance)
    if not values:
        return None
    value = sum(values) / len(values)
    variance = (float(group_residuals @ group_residuals) + extra_variance) / len(values) ** 2
    # At a value of 0 or 1, this sample size gives Wilson's interval the width of a normal one.
    boundary_sample_size = Z_SCORE / (2 * math.sqrt(variance)) - Z_SCORE**2
    sample_size = max(value * (1 - value) / variance, boundary_sample_size, 1)
    return compute_wilson_interval(value, sample_size)
