import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score

from fl_crypt.metrics.classification import compute_balanced_metrics, sum_confusions


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_compute_balanced_metrics_matches_scikit_learn(label_pairs):
    targets, predictions = np.transpose(label_pairs)
    confusion = sum_confusions([[(*pair, 1)] for pair in label_pairs])
    assert compute_balanced_metrics(confusion) == pytest.approx(
        {
            "balanced_accuracy": balanced_accuracy_score(targets, predictions),
            "macro_f1": f1_score(targets, predictions, average="macro"),
        }
    )
