"""Classification metrics from counts and histograms that are additive over clients.

The server needs only the sum of the clients' totals, so they can be aggregated securely.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

CALIBRATION_BINS = 15

_MIN_RANKING_BINS = 16
_MAX_RANKING_BINS = 512
_MAX_TOTAL_RANKING_BINS = 1 << 19  # over all classes
_LOG_ODDS_SCALE = 0.02  # ranking bins are evenly spaced below this, and logarithmic above it
_MAX_LOG_ODDS = 40.0

# A sparse confusion matrix: (true class, predicted class, count) entries.
Confusion = Sequence[Sequence[int]]


def get_ranking_shape(class_count: int) -> tuple[int, int, int]:
    """Return the shape of the ranking histogram: (class, negative or positive, bin)."""
    bin_count = min(_MAX_RANKING_BINS, _MAX_TOTAL_RANKING_BINS // class_count)
    return class_count, 2, max(_MIN_RANKING_BINS, bin_count)


def assign_calibration_bins(confidences: np.ndarray) -> np.ndarray:
    """Return the index of each confidence among `CALIBRATION_BINS` equal bins of (0, 1]."""
    bin_indices: np.ndarray = np.ceil(confidences * CALIBRATION_BINS).astype(int).clip(1) - 1
    return bin_indices


def compute_metric_totals(
    logits: np.ndarray, labels: np.ndarray, *, confusion: bool = False
) -> dict[str, Any]:
    """Sum the statistics of one client's predictions.

    Args:
        logits: The model's outputs, of shape (example, class).
        labels: The true class of each example.
        confusion: Whether to include the dense confusion matrix.

    Returns:
        `loss`: the summed cross-entropy. `calibration`: for each confidence bin, the number of
        correct predictions minus the summed confidence. `ranking`: a histogram of each class's
        probability on its negative and on its positive examples. `confusion`, if requested: the
        counts by (true class, predicted class).
    """
    example_count, class_count = logits.shape
    log_probabilities = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    log_probabilities -= np.log(np.exp(log_probabilities).sum(axis=1, keepdims=True))
    predicted_labels = log_probabilities.argmax(axis=1)
    confidences = np.exp(log_probabilities.max(axis=1))
    bin_indices = assign_calibration_bins(np.nan_to_num(confidences))
    calibration_gaps = (predicted_labels == labels) - confidences

    totals = {
        "loss": -log_probabilities[np.arange(example_count), labels].sum(),
        "calibration": np.bincount(bin_indices, calibration_gaps, CALIBRATION_BINS).astype(float),
        "ranking": _compute_ranking_histogram(log_probabilities, labels),
    }
    if confusion:
        counts = np.bincount(labels * class_count + predicted_labels, minlength=class_count**2)
        totals["confusion"] = counts.reshape(class_count, class_count).astype(np.float32)
    return totals


def compute_macro_auc(ranking: np.ndarray) -> float | None:
    """Return the mean one-vs-rest ROC AUC from a `ranking` histogram of `compute_metric_totals`.

    Two examples in one bin count as a tie. Classes without positive or without negative examples
    are skipped, and the result is None if that leaves no class.
    """
    negatives, positives = ranking.round().swapaxes(0, 1)
    pair_counts = negatives.sum(axis=1) * positives.sum(axis=1)
    if not pair_counts.any():
        return None
    concordant_counts = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    has_pairs = pair_counts > 0
    return float(np.mean(concordant_counts[has_pairs] / pair_counts[has_pairs]))


def sum_confusions(confusions: Iterable[Confusion]) -> list[list[int]]:
    """Return the sum of sparse confusion matrices, sorted by true and then by predicted class."""
    counts: Counter[tuple[int, int]] = Counter()
    for confusion in confusions:
        counts.update({(label, predicted): count for label, predicted, count in confusion})
    return [[label, predicted, count] for (label, predicted), count in sorted(counts.items())]


def compute_class_metrics(confusion: Confusion) -> dict[int, dict[str, float | None]]:
    """Return the one-vs-rest metrics of each class that occurs or is predicted, by label.

    Each class has `test_examples`, `recall` (sensitivity), `precision`, `f1` and `specificity`.
    A metric whose denominator is zero is None.
    """
    label_counts: Counter[int] = Counter()
    prediction_counts: Counter[int] = Counter()
    true_positive_counts: Counter[int] = Counter()
    for label, predicted, count in confusion:
        label_counts[label] += count
        prediction_counts[predicted] += count
        if label == predicted:
            true_positive_counts[label] += count

    example_count = label_counts.total()
    metrics_by_label: dict[int, dict[str, float | None]] = {}
    for label in sorted(label_counts | prediction_counts):
        positive_count = label_counts[label]
        negative_count = example_count - positive_count
        prediction_count = prediction_counts[label]
        true_positive_count = true_positive_counts[label]
        false_positive_count = prediction_count - true_positive_count
        metrics_by_label[label] = {
            "test_examples": positive_count,
            "recall": true_positive_count / positive_count if positive_count else None,
            "precision": true_positive_count / prediction_count if prediction_count else None,
            "f1": 2 * true_positive_count / (positive_count + prediction_count),
            "specificity": 1 - false_positive_count / negative_count if negative_count else None,
        }
    return metrics_by_label


def compute_balanced_metrics(confusion: Confusion) -> dict[str, float]:
    """Return `balanced_accuracy` and `macro_f1` as scikit-learn defines them.

    scikit-learn is not used because importing it takes about a second.
    """
    class_metrics = compute_class_metrics(confusion).values()

    def compute_macro_average(name: str) -> float:
        values = [metrics[name] for metrics in class_metrics]
        defined_values = [value for value in values if value is not None]
        return sum(defined_values) / len(defined_values)

    return {
        "balanced_accuracy": compute_macro_average("recall"),
        "macro_f1": compute_macro_average("f1"),
    }


def summarize_client_accuracies(accuracies: Sequence[float]) -> dict[str, float]:
    """Return the minimum and the population standard deviation of the clients' accuracies."""
    return {
        "worst_client_accuracy": min(accuracies),
        "client_accuracy_std": float(np.std(accuracies)),
    }


def _compute_ranking_histogram(log_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Bin each class's log-odds relative to chance, separately for negatives and positives.

    The bins widen with the magnitude of the log-odds, so they resolve both a model near chance
    and a confident one.
    """
    class_count = log_probabilities.shape[1]
    shape = get_ranking_shape(class_count)
    bin_count = shape[2]
    log_complements = np.log1p(-np.exp(log_probabilities).clip(max=1 - 1e-16))
    log_odds = np.nan_to_num(log_probabilities - log_complements + np.log(class_count - 1))
    scaled = np.arcsinh(log_odds / _LOG_ODDS_SCALE) / np.arcsinh(_MAX_LOG_ODDS / _LOG_ODDS_SCALE)
    bin_indices = ((scaled + 1) / 2 * bin_count).astype(int).clip(0, bin_count - 1)
    is_positive = labels[:, None] == np.arange(class_count)
    flat_indices = (np.arange(class_count) * 2 + is_positive) * bin_count + bin_indices
    histogram = np.bincount(flat_indices.ravel(), minlength=math.prod(shape))
    return histogram.reshape(shape).astype(np.float32)
