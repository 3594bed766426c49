"""The schedule of a stage's commits: after every step, or by elapsed time if rounds are short."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fl_crypt.methods.strategy import Strategy
from fl_crypt.runs.checkpoint import save_checkpoint
from fl_crypt.runs.commit_timer import CommitTimer
from fl_crypt.runs.results import Results
from fl_crypt.runs.snapshot import RunSnapshot, copy_strategy_state
from fl_crypt.system.errors import describe_error
from fl_crypt.system.logs import logger
from strategies.server.context import ServerContext


class RoundCommitter:
    """Commits the steps of one stage, and writes the TensorBoard events of the committed rounds.

    A deferred commit takes a snapshot instead, which is committed only if an exception follows.

    Args:
        context: The server's state.
        stage: The name of the stage that is being trained.
        strategy: The stage's strategy.
    """

    def __init__(self, context: ServerContext, stage: str, strategy: Strategy) -> None:
        self._context = context
        self._stage = stage
        # An unmasked sum and a privacy loss are irreversible, so their round must not be repeated.
        # A run with secure aggregation or DP-SGD has no cohorts.
        self._can_defer = context.cohorts is not None and not strategy.privacy_spent(1)
        self._timer = CommitTimer()
        self._is_checkpoint_stale = False
        self._strategy_state: dict[str, Any] = {}  # a copy, as of the latest deferred round
        self._snapshot: RunSnapshot | None = None

    def commit_training(self, round_seconds: float, *, is_evaluation_next: bool) -> None:
        """Commit a trained round, or defer that.

        Args:
            round_seconds: The round's duration. One that exceeds the interval is committed at once.
            is_evaluation_next: Whether the next step evaluates this round, and can commit both.
        """
        self._is_checkpoint_stale = True
        is_long_round = round_seconds >= self._timer.interval_seconds
        is_due = self._timer.is_commit_due() and not is_evaluation_next
        if not self._can_defer or is_long_round or is_due:
            self.commit_now()
            return
        self._strategy_state = copy_strategy_state(self._context.stage_states[self._stage].strategy)
        self._take_snapshot()

    def commit_evaluation(self) -> None:
        """Commit the latest round's metrics, unless the commit of that round is still deferred."""
        if self._snapshot and not self._timer.is_commit_due():
            self._take_snapshot()
        else:
            self.commit_now()

    def commit_now(self) -> None:
        """Commit the results and, if a round has changed it, the checkpoint."""
        run = self._context.run
        if self._is_checkpoint_stale:
            with self._timer.measure_commit():
                save_checkpoint(run, self._context.stage_states)
                run.commit()
        else:
            run.commit()
        self._is_checkpoint_stale = False
        self._snapshot = None
        self._strategy_state = {}
        self._write_events(run.results_dict)

    @contextmanager
    def commit_on_error(self) -> Iterator[None]:
        """If the block raises, commit the deferred steps without the incomplete one."""
        try:
            yield
        except BaseException:
            if self._snapshot:
                try:
                    self._write_events(self._snapshot.commit())
                except Exception as error:  # must not mask the block's exception
                    logger.warning("Could not store the latest rounds: %s", describe_error(error))
            raise

    def _take_snapshot(self) -> None:
        states = self._context.stage_states
        state = replace(states[self._stage], strategy=self._strategy_state)
        self._snapshot = RunSnapshot(self._context.run, states | {self._stage: state})

    def _write_events(self, results: Results) -> None:
        if self._context.config.report:
            self._context.event_writer.write_new_rounds(results)
