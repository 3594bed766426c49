"""The result types of `classify` and `evaluate`. This module does not import torch."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fl_crypt.metrics.confidence_intervals import Interval
from fl_crypt.metrics.estimation import MetricEstimator


@dataclass(frozen=True)
class Classified:
    """The result of `classify` for one image.

    Attributes:
        image: The image's path.
        label: The name of the most likely class.
        probability: The probability of `label`.
        probabilities: The probability of every class, in the order of the model's outputs.
    """

    image: str
    label: str
    probability: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on labelled images. A metric that is undefined on them is None.

    Attributes:
        summary: A sentence that states which model was evaluated on which images.
        classes: The model's classes, in the order of its outputs.
        examples: The number of images of each class.
        metrics: `accuracy`, `balanced_accuracy`, `macro_f1`, `macro_auc`, `calibration_error` and
            `loss`. Each has a `value`, and the `low` and `high` bounds of its 95% interval.
        by_class: Each class's `recall`, `precision`, `specificity`, `f1` and `auc`, likewise.
        confusion: The number of images for each pair of a true and a predicted class.
        notes: What was excluded, and how the intervals were computed.
        warnings: Reasons to distrust the metrics or the model.
        excluded: The numbers of images that were not evaluated, as `training_images` and
            `images_of_training_patients`.
    """

    summary: str
    classes: tuple[str, ...]
    examples: dict[str, int]
    metrics: dict[str, Interval | None]
    by_class: dict[str, dict[str, Interval | None]]
    confusion: Counter[tuple[str, str]]
    notes: list[str]
    warnings: list[str]
    excluded: dict[str, int]
    _estimator: MetricEstimator = field(repr=False, compare=False)

    def roc(self, name: str) -> list[tuple[float, float, float]]:
        """Return the one-versus-rest ROC curve of the class `name`.

        Each point is a threshold on the class's probability, with the false positive rate and the
        true positive rate at that threshold. The list is empty if the class has no AUC.
        """
        from sklearn.metrics import roc_curve  # its import takes a second

        if self.by_class[name]["auc"] is None:
            return []
        class_index = self.classes.index(name)
        false_positive_rates, true_positive_rates, log_thresholds = roc_curve(
            self._estimator.labels == class_index,
            self._estimator.compute_log_probabilities(class_index),
        )
        points = zip(
            np.exp(log_thresholds).tolist(),
            false_positive_rates.tolist(),
            true_positive_rates.tolist(),
            strict=True,
        )
        return list(points)
