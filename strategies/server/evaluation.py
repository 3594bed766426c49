"""The schedule of a stage's evaluations, their log, and the choice of the best round."""

import textwrap
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from fl_crypt.config.schema import PERSONALIZE_ALL_KEY
from fl_crypt.modes import VIT, Stage
from fl_crypt.protocol.messages import EvaluateRequest
from fl_crypt.runs.manifest import BestRound, get_unevaluated_stages
from fl_crypt.runs.results import RunResults, has_partial_confusion
from fl_crypt.system.errors import RunError
from fl_crypt.system.logs import logger
from strategies.server.committer import RoundCommitter
from strategies.server.context import ServerContext
from strategies.server.evaluate_request import EvaluateRequestHandler, clear_test_metrics
from strategies.server.progress import ProgressTracker
from strategies.server.requests import send_and_aggregate


class RoundEvaluator:
    """Has a stage's models evaluated, records their metrics, and tracks the best round.

    With `federation.keep_best`, rounds are evaluated on the validation split. The test split then
    evaluates only the best round, and has no influence on its selection.

    Args:
        context: The server's state.
        stage: The stage that is being trained.
        tracker: Provides the remaining time for the log.
        committer: Commits the metrics.
    """

    def __init__(
        self,
        context: ServerContext,
        stage: Stage,
        tracker: ProgressTracker,
        committer: RoundCommitter,
    ) -> None:
        self._context = context
        self._run = context.run
        self._config = context.config.federation
        self._stage = stage
        self._tracker = tracker
        self._committer = committer
        self._progress = context.run.manifest.stages[stage.name]
        self._selection_metric = self._config.keep_best
        self._detect_partial_metric_sum()

    def is_evaluation_scheduled(self, round_number: int) -> bool:
        """Return whether a round is the last, or a multiple of `federation.evaluate_every`."""
        return round_number % self._config.evaluate_every == 0 or round_number == self._stage.rounds

    def create_pending_request(self) -> EvaluateRequestHandler | None:
        """Return the request that evaluates the latest round, or None if it needs none."""
        if self._progress.scored or not self.is_evaluation_scheduled(self._progress.rounds_done):
            return None
        return self._create_request(is_final=False)

    def evaluate_latest_round(self) -> None:
        """Evaluate the latest round in a step of its own and commit, unless it needs none.

        Raises:
            RunError: If `federation.keep_best` is set, and a client is missing.
        """
        evaluation = self.create_pending_request()
        if evaluation is None:
            return
        round_number = self._progress.rounds_done
        self._send_request(evaluation, round_number)
        if self._selection_metric and evaluation.missing_client_ids:
            raise RunError(
                "federation.keep_best compares all rounds on the same images, and the validation"
                f" of {self._stage.name} round {round_number} lacks"
                f" {describe_missing_clients(self._run.results, evaluation.missing_client_ids)}"
            )
        self.record_latest_round(evaluation)
        self._committer.commit_evaluation()

    def record_latest_round(self, evaluation: EvaluateRequestHandler) -> None:
        """Add the metrics of a completed `evaluation` to the stage's latest completed round."""
        results = self._run.results
        entries = reversed(results["rounds"] or [results["head_start"]])
        round_result: Any = next(entry for entry in entries if entry["stage"] == self._stage.name)
        round_result |= evaluation.record_metrics(results)
        round_result["test_examples"] = evaluation.example_count
        scored_split = self._context.client_manager.task.scored_split
        round_result["split"] = "validation" if self._selection_metric else scored_split
        self._progress.scored = True
        self._update_best_round(round_result)
        self._log_round(round_result, is_sample=evaluation.request.fraction < 1)

    def should_stop_early(self) -> bool:
        """Return whether `federation.patience` rounds have passed since the best, and log it.

        Only a round with a scheduled evaluation can be the last, because any other could be better.
        """
        if not self.is_evaluation_scheduled(self._progress.rounds_done):
            return False
        patience = self._config.patience
        best_round = self._progress.selected_round
        if patience is None or self._progress.rounds_done - best_round < patience:
            return False
        logger.info("Stopping early: no round since round %d was better", best_round)
        return True

    def is_final_evaluation_pending(self) -> bool:
        """Return whether the stage lacks a final evaluation by every client."""
        unevaluated_stages = get_unevaluated_stages(self._run.results, self._run.manifest)
        return not self._progress.ended or self._stage.name in unevaluated_stages

    def evaluate_final_model(self) -> None:
        """End the stage, and evaluate it on the test split in fp32, like the encrypted evaluation.

        If a client is missing, the stage gets no test metrics, and a resume evaluates it again.
        """
        if self._selection_metric:
            self.evaluate_latest_round()
        results = self._run.results
        selected_round = self._progress.selected_round
        self._progress.ended = True  # from here on, the clients get the selected round's weights
        if self._selection_metric and self._stage.name == VIT:
            results["kept_round"] = selected_round

        evaluation = self._create_request(is_final=True)
        self._send_request(evaluation, selected_round)
        self._progress.unevaluated_clients = evaluation.missing_client_ids
        if evaluation.missing_client_ids:
            clear_test_metrics(results, self._stage.name)
        elif self._selection_metric:
            accuracy = evaluation.record_metrics(results)["accuracy"]
            logger.info("Keeping round %d: test accuracy %s", selected_round, f"{accuracy:.1%}")
        else:
            self.record_latest_round(evaluation)
        self._committer.commit_now()

    def _create_request(self, *, is_final: bool) -> EvaluateRequestHandler:
        uses_validation_split = bool(self._selection_metric) and not is_final
        sample_size = self._config.interim_test_size
        fraction = 1.0
        if sample_size and not is_final and not uses_validation_split:  # selection uses all images
            test_count = sum(info.test_examples for info in self._context.client_manager.clients)
            fraction = min(1.0, sample_size / test_count)
        request = EvaluateRequest(
            stage=self._stage.name,
            validation=uses_validation_split,
            exact=is_final,
            fraction=fraction,
        )
        has_partial_sum = self._progress.partial_score_round == self._progress.selected_round
        return EvaluateRequestHandler(
            self._context, request, is_sum_withheld=is_final and has_partial_sum
        )

    def _send_request(self, evaluation: EvaluateRequestHandler, round_number: int) -> None:
        step = f"{self._stage.name} round {round_number} (evaluation)"
        send_and_aggregate(self._context, step, self._stage.name, [evaluation])

    def _update_best_round(self, round_result: dict[str, Any]) -> None:
        metric = self._selection_metric
        if not metric:
            return
        # No personalised model has been trained in round 0, so that round cannot be selected.
        if round_result["round"] == 0 and self._context.config.strategy.get(PERSONALIZE_ALL_KEY):
            return
        score = -round_result["loss"] if metric == "loss" else round_result[metric] or 0.0
        progress = self._progress
        if not progress.best or score > progress.best.score:
            progress.best = BestRound(
                number=round_result["round"], score=score, client_states=progress.client_states
            )
            # The best weights are the latest ones, so they need no separate copy.
            self._context.stage_states[self._stage.name].best_weights = None

    def _log_round(self, round_result: dict[str, Any], *, is_sample: bool) -> None:
        label = "validation accuracy" if round_result["split"] == "validation" else "accuracy"
        if is_sample:
            label = f"sample {label}"
        accuracy = round_result["accuracy"]
        details = [f"{label} not measured" if accuracy is None else f"{label} {accuracy:.1%}"]
        if round_result["loss"] is not None:
            details.append(f"loss {round_result['loss']:.3f}")
        details.append(f"{round_result['seconds']:.0f} s")
        remaining_seconds = round(self._tracker.remaining_seconds)
        if remaining_seconds:
            details.append(f"about {timedelta(seconds=remaining_seconds)} left")
        logger.info(
            "%s round %d/%d: %s",
            self._stage.name,
            round_result["round"],
            self._stage.rounds,
            ", ".join(details),
        )

    def _detect_partial_metric_sum(self) -> None:
        """Record whether the stored test metrics are from an unmasked sum that lacks a client.

        A complete sum for the same model would differ from it by exactly that client's values.
        """
        progress = self._progress
        covers_full_test_split = progress.ended or (
            progress.scored and not self._selection_metric and not self._config.interim_test_size
        )
        was_unmasked = self._context.client_manager.is_secure and not progress.unevaluated_clients
        is_partial = has_partial_confusion(self._run.results, self._stage.name)
        if was_unmasked and covers_full_test_split and is_partial:
            progress.partial_score_round = progress.selected_round


def describe_missing_clients(results: RunResults, client_ids: Sequence[int]) -> str:
    """Return the end of an error message: `client_ids`, the remedy, and their last fault."""
    reasons = [fault["reason"] for fault in results["faults"] if fault["client"] in client_ids]
    id_list = textwrap.shorten(", ".join(map(str, client_ids)), 200)
    cause = f". Last cause: {reasons[-1]}" if reasons else ""
    return f"client {id_list}; `fl-crypt resume` evaluates it again{cause}"
