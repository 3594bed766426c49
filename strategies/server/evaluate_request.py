"""The request for an evaluation, and the pooling of the clients' metrics."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from flwr.app import MessageType, RecordDict

from fl_crypt.metrics import classification
from fl_crypt.modes import VIT
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import METRICS_RECORD, Values
from fl_crypt.protocol.messages import ClassificationCounts, EvaluateRequest, ProtocolError, Records
from fl_crypt.protocol.metric_fields import get_metric_fields
from fl_crypt.runs.results import (
    MetricsResult,
    RunResults,
    aggregate_comparisons,
)
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.logs import logger
from strategies.server.cohorts import CohortScheduler
from strategies.server.context import ServerContext
from strategies.server.requests import RequestHandler
from strategies.server.secure_aggregation import SecureAggregationError


class EvaluateRequestHandler(RequestHandler[ClassificationCounts]):
    """Requests an evaluation from each client that has images in the requested split.

    Under secure aggregation, the metrics' sum is unmasked only if every such client is in it. Two
    sums that differ by a client would reveal its label counts, whichever models they are for.
    Without the sum, only the accuracies are recorded, which the clients send unmasked.

    Args:
        context: Provides the clients and the aggregation protocol.
        request: The same for all clients.
        is_sum_withheld: Whether to leave the sum unused even if it is complete.
    """

    message_type = MessageType.EVALUATE

    def __init__(
        self, context: ServerContext, request: EvaluateRequest, *, is_sum_withheld: bool
    ) -> None:
        client_manager = context.client_manager
        self.request = request
        self._is_sum_withheld = is_sum_withheld
        self._is_secure = client_manager.is_secure
        self._is_interim = not request.exact and not request.validation
        self._class_count = len(client_manager.task.classes)
        self._counts_by_client: dict[int, tuple[int, int]] = {}  # images, and correct predictions
        self._confusions: list[classification.Confusion] = []

        split_sizes = {
            info.client_id: info.validation_examples if request.validation else info.test_examples
            for info in client_manager.clients
        }
        self._expected_example_counts = {
            client_id: math.ceil(request.fraction * size)
            for client_id, size in split_sizes.items()
            if size
        }
        # Under secure aggregation, a client without images still helps to mask the others.
        if not self._is_secure:
            split_sizes = {client_id: size for client_id, size in split_sizes.items() if size}
        aggregator = context.aggregation_protocol.create_aggregator(
            METRICS_RECORD,
            get_metric_fields(self._class_count, confusion=self._is_secure),
            split_sizes,
            required_client_ids=() if self._is_interim else self._expected_example_counts.keys(),
        )
        super().__init__(split_sizes.keys(), aggregator)

    @property
    def example_count(self) -> int:
        """The number of images that were evaluated."""
        return sum(example_count for example_count, _ in self._counts_by_client.values())

    @property
    def missing_client_ids(self) -> list[int]:
        """The clients that have not evaluated the requested number of images."""
        return [
            client_id
            for client_id, expected_count in self._expected_example_counts.items()
            if self._counts_by_client.get(client_id, (0, 0))[0] != expected_count
        ]

    def create_request_records(self, client_id: int) -> Records:
        return self.request.to_records()

    def parse_metadata(self, content: RecordDict) -> ClassificationCounts:
        counts = ClassificationCounts.from_records(content)
        confusion = counts.confusion
        if any(max(true, predicted) >= self._class_count for true, predicted, _ in confusion):
            raise ProtocolError("its confusion matrix has a class index that is out of range")
        is_complete = self._is_secure or sum(count for *_, count in confusion) == counts.examples
        if counts.correct > counts.examples or not is_complete:
            raise ProtocolError("its evaluation counts are inconsistent")
        return counts

    def record_metadata(self, client_id: int, metadata: ClassificationCounts) -> None:
        if metadata.examples:
            self._counts_by_client[client_id] = (metadata.examples, metadata.correct)
            self._confusions.append(metadata.confusion)

    def run_cohorts(
        self,
        cohorts: CohortScheduler,
        weights: dict[str, Weights],
        exclude_client: Callable[[int, ErrorCode | ProtocolError], None],
    ) -> bool:
        results = cohorts.evaluate(self.request, weights)
        for result in results or ():
            self._counts_by_client |= result.counts
            self._confusions.append(result.confusion)
            self.aggregator.add(min(result.counts), result.totals)
        return results is not None

    def approve_aggregation(self) -> bool:
        if self._is_secure and self.missing_client_ids:
            self._is_sum_withheld = True
        if not self._is_sum_withheld:
            with self._tolerate_interim_failure():
                self.aggregator.validate_contributors()
        return not self._is_sum_withheld

    def record_metrics(self, results: RunResults) -> MetricsResult:
        """Return the pooled metrics. Those of a test split also become the stage's in `results`.

        A metric is None if it cannot be computed, or needs a sum that is withheld.
        """
        client_accuracies = {
            client_id: correct_count / example_count
            for client_id, (example_count, correct_count) in self._counts_by_client.items()
        }
        metrics: Any = dict.fromkeys(MetricsResult.__annotations__)
        if client_accuracies:
            correct_count = sum(count for _, count in self._counts_by_client.values())
            metrics["accuracy"] = correct_count / self.example_count
            metrics |= classification.summarize_client_accuracies(list(client_accuracies.values()))

        confusion = None
        if not self._is_sum_withheld:
            with self._tolerate_interim_failure():
                sums = self.aggregator.compute_result()
                confusion = self._get_confusion(sums)
                metrics |= _compute_summed_metrics(sums, confusion, self.example_count)

        if not self.request.validation:
            _store_test_metrics(results, self.request.stage, metrics, confusion, client_accuracies)
        return cast(MetricsResult, metrics)

    def _get_confusion(self, sums: Values) -> list[list[int]]:
        """Return the pooled confusion matrix, as [true, predicted, count] entries."""
        if not self._is_secure:
            return classification.sum_confusions(self._confusions)
        matrix = sums["confusion"].round().astype(int)
        return [[*cell, int(matrix[*cell])] for cell in np.argwhere(matrix).tolist()]

    @contextmanager
    def _tolerate_interim_failure(self) -> Iterator[None]:
        """Withhold a failed interim sum, so that it does not fail the updates in the same step."""
        try:
            yield
        except SecureAggregationError as error:
            if not self._is_interim:
                raise
            self._is_sum_withheld = True
            logger.warning(
                "Only the accuracy is recorded; secure aggregation of the metrics failed: %s",
                error.cause,
            )


def _compute_summed_metrics(
    sums: Values, confusion: list[list[int]], example_count: int
) -> dict[str, Any]:
    """Return the metrics that need the sum of the clients' values."""
    return {
        "loss": sums["loss"] / example_count,
        **classification.compute_balanced_metrics(confusion),
        "macro_auc": classification.compute_macro_auc(sums["ranking"]),
        "calibration_error": float(np.abs(sums["calibration"]).sum() / example_count),
    }


def _store_test_metrics(
    results: RunResults,
    stage: str,
    metrics: MetricsResult,
    confusion: list[list[int]] | None,
    client_accuracies: dict[int, float],
) -> None:
    """Replace the test metrics of `stage`. Those of the ViT are also the run's final metrics."""
    clear_test_metrics(results, stage)
    if confusion is not None:
        results.setdefault("confusion", {})[stage] = confusion
    if stage in results["models"] and not results["models"][stage]["encrypted"]:
        results["models"][stage]["plain_accuracy"] = metrics["accuracy"]
    if stage != VIT:
        return
    clients = results["clients"]
    for client in clients:
        client["plain_accuracy"] = client_accuracies.get(client["id"])
    # An interim evaluation may lack a client, which then has no weight.
    weights = [
        client["test_examples"] if client["id"] in client_accuracies else 0 for client in clients
    ]
    results["final"] = aggregate_comparisons(clients, weights)
    results["final_metrics"] = metrics


def clear_test_metrics(results: RunResults, stage: str) -> None:
    """Remove the test metrics of `stage`, except those of an encrypted evaluation."""
    results.get("confusion", {}).pop(stage, None)
    if stage in results["models"] and not results["models"][stage]["encrypted"]:
        results["models"][stage]["plain_accuracy"] = None
    if stage != VIT:
        return
    clients = results["clients"]
    for client in clients:
        if client["encrypted_accuracy"] is None:
            client["plain_accuracy"] = None
    test_counts = [client["test_examples"] for client in clients]
    results["final"] = aggregate_comparisons(clients, test_counts)
    results.pop("final_metrics", None)
