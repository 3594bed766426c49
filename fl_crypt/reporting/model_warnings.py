"""Warnings about a run's models: chance accuracy, a class with zero recall, or degradation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fl_crypt.metrics.classification import Confusion, compute_class_metrics
from fl_crypt.runs.results import Results, get_round_entries, get_stage_display_name
from fl_crypt.system.logs import logger

_MAX_LISTED_CLASSES = 5
# An accuracy drop from round 0 causes a warning if it exceeds both of these.
_MIN_ACCURACY_DROP = 0.05
_MIN_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class BaselineCheck:
    """One model's metrics beside the baseline that always predicts the majority class."""

    accuracy: float
    recalls: dict[str, float]  # only of the classes that have evaluated images
    majority_class: str
    majority_accuracy: float

    @classmethod
    def from_confusion(cls, confusion: Confusion, classes: Sequence[str]) -> Self:
        """Compute the metrics.

        Args:
            confusion: The nonzero cells of a confusion matrix, as (true, predicted, count).
            classes: The class names, by label.
        """
        class_metrics: dict[int, Any] = compute_class_metrics(confusion)
        counts = {label: metrics["test_examples"] for label, metrics in class_metrics.items()}
        example_count = sum(counts.values())
        majority_label = max(counts, key=counts.__getitem__)
        correct_count = sum(count for true, predicted, count in confusion if true == predicted)
        return cls(
            accuracy=correct_count / example_count,
            recalls={
                classes[label]: metrics["recall"]
                for label, metrics in class_metrics.items()
                if counts[label]
            },
            majority_class=classes[majority_label],
            majority_accuracy=counts[majority_label] / example_count,
        )

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' recalls."""
        return sum(self.recalls.values()) / len(self.recalls)

    @property
    def worst_class(self) -> str:
        """The class with the lowest recall."""
        return min(self.recalls, key=self.recalls.__getitem__)

    def list_warnings(self, subject: str) -> list[str]:
        """Return a sentence for each failed check. Each begins with `subject`, as in "The ViT"."""
        if len(self.recalls) == 1:
            return [f"{subject} was scored on images of one class only, {self.majority_class!r}."]
        warnings = []
        if self.accuracy <= self.majority_accuracy:
            baseline = f"always guessing {self.majority_class!r} ({self.majority_accuracy:.1%})"
            chance = 1 / len(self.recalls)
            # Training for rare classes deliberately trades accuracy for balanced accuracy.
            if self.balanced_accuracy > chance:
                warnings.append(
                    f"{subject} is no more accurate than {baseline}. Its balanced accuracy is"
                    f" {self.balanced_accuracy:.1%}, where guessing gets {chance:.1%}."
                )
            else:
                warnings.append(f"{subject} is no better than {baseline}.")
        missed_classes = [repr(name) for name, recall in self.recalls.items() if not recall]
        if missed_classes:
            names = ", ".join(missed_classes[:_MAX_LISTED_CLASSES])
            if len(missed_classes) > _MAX_LISTED_CLASSES:
                names += f" and {len(missed_classes) - _MAX_LISTED_CLASSES} more"
            warnings.append(f"{subject} has a recall of 0 for {names}.")
        return warnings


def build_baseline_checks(results: Results) -> dict[str, BaselineCheck]:
    """Return the check of each evaluated model of a run, by stage."""
    return {
        stage: BaselineCheck.from_confusion(confusion, results["classes"])
        for stage, confusion in results.get("confusion", {}).items()
    }


def list_baseline_warnings(results: Results) -> list[str]:
    """Return the warnings of the baseline checks of all of a run's models."""
    return [
        text
        for stage, check in build_baseline_checks(results).items()
        for text in check.list_warnings(f"The {get_stage_display_name(stage)}")
    ]


def get_degradation_warning(results: Results) -> str | None:
    """Return a warning if a finished run's final ViT is far less accurate than round 0."""
    rounds = {
        entry["round"]: entry for entry in get_round_entries(results) if entry["stage"] == "vit"
    }
    best_round = results.get("kept_round")
    initial = results.get("head_start")
    final = rounds.get(max(rounds, default=0) if best_round is None else best_round)
    if not initial or not final or None in (initial["accuracy"], final["accuracy"]):
        return None
    variance = sum(
        entry["accuracy"] * (1 - entry["accuracy"]) / entry["test_examples"]
        for entry in (initial, final)
    )
    threshold = max(_MIN_ACCURACY_DROP, _MIN_STANDARD_ERRORS * math.sqrt(variance))
    # A loss that favours rare classes trades accuracy for balanced accuracy.
    is_rebalanced = (final.get("balanced_accuracy") or 0) > (initial.get("balanced_accuracy") or 1)
    if initial["accuracy"] - final["accuracy"] <= threshold or is_rebalanced:
        return None
    return (
        f"Training made the vit worse: its accuracy fell from {initial['accuracy']:.1%} in round 0"
        f" (the LDA head) to {final['accuracy']:.1%} in round {final['round']}. Lower train.lr, or"
        " set federation.keep_best=accuracy."
    )


def list_model_warnings(results: Results) -> list[str]:
    """Return every warning that follows from the metrics in `results`."""
    warnings = list_baseline_warnings(results)
    degradation_warning = get_degradation_warning(results)
    return [*warnings, degradation_warning] if degradation_warning else warnings


def list_run_warnings(results: Results) -> list[str]:
    """Return the stored warnings and those about the models, without duplicates."""
    return list(dict.fromkeys([*results.get("warnings", []), *list_model_warnings(results)]))


def log_model_warnings(results: Results) -> None:
    """Log the warnings about a finished run's models."""
    for warning in list_model_warnings(results):
        logger.warning("%s", warning)
