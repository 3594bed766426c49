"""The round loop, which trains one stage with any strategy, in any runtime."""

import time

from fl_crypt.methods.factory import load_head_init_strategy, load_strategy
from fl_crypt.methods.lda_head_init import HEAD_INIT_ROUND
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.modes import VIT, Stage
from fl_crypt.protocol.channel import METRICS_RECORD, UPDATE_RECORD
from fl_crypt.protocol.messages import TrainReply
from fl_crypt.runs.manifest import StageProgress
from fl_crypt.runs.privacy_record import record_privacy
from fl_crypt.runs.results import RoundResult, create_round_result
from fl_crypt.runs.unmasking_log import UnmaskingLog
from fl_crypt.system.logs import logger
from strategies.server.committer import RoundCommitter
from strategies.server.context import ServerContext
from strategies.server.evaluation import RoundEvaluator
from strategies.server.progress import ProgressTracker
from strategies.server.requests import RequestHandler, send_and_aggregate
from strategies.server.train_request import TrainRequestHandler


class RoundLoop:
    """Runs the remaining rounds of one stage, and has its models evaluated.

    Args:
        context: The server's state.
        stage: The stage to train.
        piggyback_evaluation: Whether to evaluate a round's model in the next round's message, which
            saves one transfer of the weights. `federation.keep_best` disables it.
    """

    def __init__(self, context: ServerContext, stage: Stage, *, piggyback_evaluation: bool) -> None:
        self._context = context
        self._run = context.run
        self._stage = stage
        self._state = context.stage_states[stage.name]
        self._progress = context.run.manifest.stages.setdefault(stage.name, StageProgress())
        self._round_numbers = range(self._progress.rounds_done + 1, stage.rounds + 1)
        self._example_counts = [client.train_examples for client in context.client_manager.clients]
        self._piggybacks_evaluation = (
            piggyback_evaluation and not context.config.federation.keep_best
        )
        self._has_invalidated_stages = False

        self._tracker = ProgressTracker(
            stage, self._example_counts, self._round_numbers, self._sample_clients
        )
        self._strategy = load_strategy(context.config)  # each stage starts with a new instance
        self._committer = RoundCommitter(context, stage.name, self._strategy)
        self._evaluator = RoundEvaluator(context, stage, self._tracker, self._committer)
        self._unmasking_log: UnmaskingLog | None = None
        if context.client_manager.is_secure:
            self._unmasking_log = UnmaskingLog(context.run, list(context.stage_states))

    def run(self) -> None:
        """Train and evaluate whatever is pending. A completed stage is left unchanged."""
        with self._committer.commit_on_error():
            if self._is_head_init_pending():
                self._run_head_init()
            for round_number in self._round_numbers:
                if not self._piggybacks_evaluation:
                    self._evaluator.evaluate_latest_round()
                if self._evaluator.should_stop_early():
                    break
                self._run_training_round(round_number)
            if self._stage.rounds and self._evaluator.is_final_evaluation_pending():
                self._evaluator.evaluate_final_model()  # commits any deferred rounds too

    def _is_head_init_pending(self) -> bool:
        is_enabled = self._stage.name == VIT and self._context.has_head_init
        return is_enabled and 1 in self._round_numbers and "head_start" not in self._run.results

    def _run_head_init(self) -> None:
        """Run and commit round 0, the LDA head initialisation, with every client."""
        client_ids = list(range(len(self._example_counts)))
        strategy = load_head_init_strategy(self._context.config)
        with self._tracker.track_setup_phase("Initialising the head", client_ids):
            result = self._run_round(strategy, HEAD_INIT_ROUND, client_ids)
            self._commit_round(result)
        logger.info(
            "Initialised the LDA head from the clients' features, %.0f s", result["seconds"]
        )

    def _run_training_round(self, round_number: int) -> None:
        """Sample the clients of a round, run it, and commit it."""
        client_ids = self._sample_clients(round_number)
        if self._context.privacy_budget:
            # Committed before the round, because a failed round spends the budget too.
            self._context.privacy_budget.record_round(client_ids)
            self._run.commit()

        self._progress.ended = False  # so that the clients get the latest round, not the best
        best_round = self._progress.best
        if best_round and best_round.number == self._progress.rounds_done:
            self._state.best_weights = self._state.weights

        with self._tracker.track_round(client_ids):
            result = self._run_round(self._strategy, round_number, client_ids)
            self._commit_round(result)

    def _run_round(
        self, strategy: Strategy, round_number: int, client_ids: list[int]
    ) -> RoundResult:
        """Aggregate updates from `client_ids`, and replace the global weights. Store nothing."""
        start_time = time.monotonic()
        context = self._context
        stage_name = self._stage.name
        server_round = ServerRound(
            stage=stage_name,
            number=round_number,
            clients=client_ids,
            examples=self._example_counts,
            weights=self._state.weights,
            layout=context.layouts[stage_name],
            state=self._state.strategy,
        )

        # Request the updates, and the evaluation of the previous round if that is pending.
        training = TrainRequestHandler(
            strategy,
            server_round,
            context.aggregation_protocol,
            self._unmasking_log,
            on_reply=self._tracker.complete_client,
        )
        if context.sampler.requires_all_clients(round_number):
            training.min_quorum = 1.0
        evaluation = self._evaluator.create_pending_request()
        handlers: list[RequestHandler] = [training, evaluation] if evaluation else [training]
        self._schedule_next_aggregations(round_number)
        send_and_aggregate(context, f"{stage_name} round {round_number}", stage_name, handlers)

        result = create_round_result(stage_name, round_number)
        self._state.weights, train_loss = training.compute_next_weights()
        # Round 0 has no training loss, and under DP-SGD the clients withhold it.
        if round_number != HEAD_INIT_ROUND and not context.privacy_budget:
            result["train_loss"] = train_loss

        # The evaluation belongs to the previous round, so it precedes the new client states.
        if evaluation:
            self._evaluator.record_latest_round(evaluation)
        self._record_train_replies(training.replies)
        weight_bytes = len(training.client_ids) * context.count_weight_bytes(stage_name)
        result["clients"] = sorted(training.replies)
        result["seconds"] = round(time.monotonic() - start_time, 3)
        result["bytes_to_clients"] = training.bytes_sent + weight_bytes
        result["bytes_from_clients"] = training.bytes_received
        return result

    def _commit_round(self, result: RoundResult) -> None:
        """Add the round's result, which is committed atomically with the checkpoint."""
        results = self._run.results
        round_number = result["round"]
        if not self._has_invalidated_stages:
            self._context.invalidate_stages_from(self._stage.name)
            self._has_invalidated_stages = True
        self._progress.rounds_done = round_number
        self._progress.scored = False
        if round_number == HEAD_INIT_ROUND:
            results["head_start"] = result
        else:
            privacy = self._strategy.privacy_spent(round_number)
            if privacy:
                record_privacy(self._run, privacy)
            if "privacy" in results:
                result["epsilon"] = results["privacy"]["epsilon"]
            results["rounds"].append(result)
        is_evaluated = self._evaluator.is_evaluation_scheduled(round_number)
        self._committer.commit_training(
            result["seconds"], is_evaluation_next=is_evaluated and not self._piggybacks_evaluation
        )

    def _sample_clients(self, round_number: int) -> list[int]:
        return self._context.sampler.sample_clients(self._stage.name, round_number)

    def _schedule_next_aggregations(self, round_number: int) -> None:
        """Announce the sums that follow this round, so that their setup needs no extra message."""
        if not self._context.client_manager.is_secure:
            return
        protocol = self._context.aggregation_protocol
        if round_number < self._stage.rounds:
            protocol.schedule_aggregation(UPDATE_RECORD, self._sample_clients(round_number + 1))
        if self._evaluator.is_evaluation_scheduled(round_number):
            protocol.schedule_aggregation(METRICS_RECORD, range(len(self._example_counts)))

    def _record_train_replies(self, replies: dict[int, TrainReply]) -> None:
        """Record each client's new state checksum, and any hardware that is new to the run."""
        machines = self._run.results["machines"]
        client_states = self._progress.client_states.copy()
        for client_id, reply in replies.items():
            if reply.state:
                client_states[client_id] = reply.state
            else:
                client_states.pop(client_id, None)
            if reply.machine not in machines:
                machines.append(reply.machine)
                logger.info("Training on %s", reply.machine)
        self._progress.client_states = client_states
