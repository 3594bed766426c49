"""The schema of the metric totals that a client sends after evaluation."""

from fl_crypt.metrics.classification import CALIBRATION_BINS, get_ranking_shape
from fl_crypt.protocol.channel import Field


def get_metric_fields(class_count: int, *, confusion: bool = False) -> dict[str, Field]:
    """Return the fields of the values that `compute_metric_totals` returns.

    Args:
        class_count: The number of classes.
        confusion: Whether the totals include the dense confusion matrix.
    """
    fields = {
        "loss": Field(),
        "calibration": Field((CALIBRATION_BINS,)),
        "ranking": Field(get_ranking_shape(class_count), "float32", bound=1),
    }
    if confusion:
        fields["confusion"] = Field((class_count, class_count), "float32", bound=1)
    return fields
