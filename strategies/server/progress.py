"""A stage's progress bar, and the estimate of its remaining time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fl_crypt.modes import Stage
from fl_crypt.system.progress import get_reporter

_MAX_SAMPLED_ROUNDS = 100  # the work of any further rounds is extrapolated


class ProgressTracker:
    """Reports a stage's progress, measured in training images.

    Args:
        stage: The stage that is being trained.
        example_counts: The training image count of each client, by client id.
        round_numbers: The rounds that are yet to run.
        sample_clients: Returns the ids of the clients of a round.

    Attributes:
        remaining_seconds: The estimated duration of the remaining rounds; 0 before the first.
    """

    def __init__(
        self,
        stage: Stage,
        example_counts: Sequence[int],
        round_numbers: range,
        sample_clients: Callable[[int], Sequence[int]],
    ) -> None:
        self.remaining_seconds = 0.0
        self._label = f"Training {stage.name}"
        self._work_by_client = [count * stage.epochs for count in example_counts]
        sampled_numbers = round_numbers[:_MAX_SAMPLED_ROUNDS]
        sampled_work = sum(self._get_work(sample_clients(number)) for number in sampled_numbers)
        self._total_work = sampled_work * len(round_numbers) // max(1, len(sampled_numbers))
        self._remaining_round_count = len(round_numbers)
        self._completed_work = 0
        get_reporter().start_task(self._label, self._total_work)

    def complete_client(self, client_id: int) -> None:
        """Advance the progress bar by one client's local round."""
        self._completed_work += self._work_by_client[client_id]
        get_reporter().set_completed(self._completed_work)

    @contextmanager
    def track_round(self, client_ids: Sequence[int]) -> Iterator[None]:
        """Time one round, and update `remaining_seconds`.

        The estimate uses only the latest round, because the first one may fill caches.
        """
        start_time = time.monotonic()
        work_before = self._completed_work
        round_work = self._get_work(client_ids)
        yield
        self._completed_work = work_before + round_work  # including the clients that failed
        seconds_per_image = (time.monotonic() - start_time) / round_work
        self._remaining_round_count -= 1
        remaining_work = self._total_work - self._completed_work
        if not self._remaining_round_count:  # an extrapolated total is inexact
            remaining_work = 0
        self.remaining_seconds = seconds_per_image * max(0, remaining_work)

    @contextmanager
    def track_setup_phase(self, label: str, client_ids: Sequence[int]) -> Iterator[None]:
        """Show a separate progress bar for work that precedes the first round."""
        get_reporter().start_task(label, self._get_work(client_ids))
        yield
        self._completed_work = 0
        get_reporter().start_task(self._label, self._total_work)

    def _get_work(self, client_ids: Sequence[int]) -> int:
        return sum(self._work_by_client[client_id] for client_id in client_ids)
