from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, recall_score

from fl_crypt.reporting.model_warnings import BaselineCheck, get_degradation_warning


def test_baseline_check_matches_scikit_learn():
    # Class "e" is predicted, but has no image.
    targets, predictions = np.random.default_rng(0).integers([[4], [5]], size=(2, 200)).tolist()
    counts = Counter(zip(targets, predictions, strict=True))

    check = BaselineCheck.from_confusion(
        [[*cell, count] for cell, count in counts.items()], "abcde"
    )

    assert check.accuracy == accuracy_score(targets, predictions)
    with pytest.warns(UserWarning, match="not in y_true"):
        expected_balanced_accuracy = balanced_accuracy_score(targets, predictions)
    assert check.balanced_accuracy == pytest.approx(expected_balanced_accuracy)
    recalls = recall_score(targets, predictions, labels=range(4), average=None)
    assert check.worst_class == "abcd"[recalls.argmin()]
    assert check.majority_accuracy == np.bincount(targets).max() / 200


@pytest.mark.parametrize(
    ("matrix", "expected_fragments"),
    [
        ([[85, 5], [2, 8]], []),
        ([[90, 0], [10, 0]], ["no better than always guessing 'a' (90.0%)", "0 for 'b'."]),
        ([[0, 90], [0, 10]], ["no better than always guessing 'a' (90.0%)", "0 for 'a'."]),
        ([[72, 18], [2, 8]], ["balanced accuracy is 80.0%, where guessing gets 50.0%"]),
        ([[9, 0, 0], [0, 9, 0], [1, 0, 0]], ["has a recall of 0 for 'c'."]),
        ([[9, 1], [0, 0]], ["one class only, 'a'"]),
        ([[1] + [0] * 7] * 8, ["no better than", "'b', 'c', 'd', 'e', 'f' and 2 more."]),
    ],
)
def test_baseline_check_lists_failed_checks(matrix, expected_fragments):
    confusion = [[*cell, int(count)] for cell, count in np.ndenumerate(matrix) if count]
    warnings = BaselineCheck.from_confusion(confusion, "abcdefgh").list_warnings("The model")
    for fragment, warning in zip(expected_fragments, warnings, strict=True):
        assert fragment in warning


@pytest.mark.parametrize(
    ("accuracy", "balanced_accuracy", "example_count", "best_round", "is_expected"),
    [
        (0.10, 0.10, 500, None, True),
        (0.10, 0.10, 500, 0, False),  # round 0 is the final model
        (0.60, 0.40, 50_000, None, False),  # a small drop
        (0.50, 0.40, 20, None, False),  # within the sampling error
        (0.50, 0.70, 500, None, False),  # accuracy was traded for balanced accuracy
    ],
)
def test_degradation_warning_needs_large_drop(
    accuracy, balanced_accuracy, example_count, best_round, is_expected
):
    common = {"stage": "vit", "test_examples": example_count}
    initial = common | {"round": 0, "accuracy": 0.63, "balanced_accuracy": 0.5}
    final = common | {"round": 1, "accuracy": accuracy, "balanced_accuracy": balanced_accuracy}
    results = {"head_start": initial, "rounds": [final], "kept_round": best_round}
    assert bool(get_degradation_warning(results)) == is_expected
